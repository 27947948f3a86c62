"""What a method gives the loop."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from gepard_train.model import lora
from gepard_train.model.gepard import Gepard
from gepard_train.model.sources import Source
from gepard_train.scoring.config import ListenConfig
from gepard_train.scoring.listening import Listener
from gepard_train.synthesis.api import Synthesiser
from gepard_train.synthesis.config import Sampling
from gepard_train.synthesis.samples import Prompt
from gepard_train.training.config import RunConfig, TrainerConfig
from gepard_train.training.ranks import Ranks
from gepard_train.user_functions import UserFunction

# Speaker slots and prompt take positions too. They are allowed for without tokenising every rank's texts.
PROMPT_ALLOWANCE = 32
_CPU_PASS_VALUES = 1_536 * 1_024


def pass_size(model: Gepard, ranks: Ranks) -> int:
    """A CPU gains nothing from a larger pass than this, and only fills its memory."""
    on_a_cpu = _CPU_PASS_VALUES // model.config.width
    return min(ranks.frame_budget, on_a_cpu) if ranks.device.type == "cpu" else ranks.frame_budget


@dataclass(frozen=True)
class MicroBatch:
    """What one pass gives. Each value is scaled so that its sum over micro-batches and ranks is the step's own."""

    loss: Tensor
    metrics: dict[str, Tensor] = field(default_factory=dict)
    positions: int = 0
    frames: int = 0


class Objective(Protocol):
    """Make it before the model is placed on its device."""

    items: int  # The clips, pairs or prompts that batches are drawn from.
    positions_per_step: float
    has_validation: bool
    # The metric whose rise means that the run has diverged, and the rise that does, in shares of its first value.
    watched_loss: str
    diverged_at: float

    @property
    def steps_per_epoch(self) -> int: ...

    def summary(self) -> str: ...

    def micro_batches(self, step: int | None) -> Iterator[MicroBatch]:
        """A step's passes, or the validation's for None. The loop runs each backward before it asks for the next."""

    def token_ids(self) -> set[int]:
        """This rank's part of every id that a prompt will hold. Asked only when the text table trains."""

    def names(self, step: int) -> list[str]:
        """What a step trained on, for finding the cause of a bad one."""

    def prompts(self, count: int) -> list[Prompt]:
        """To speak at each validation."""


@dataclass(frozen=True)
class Job:
    stage: str  # As training_metadata.json has it: pretrain, sft, distil, dpo, grpo or enrol.
    out: Path
    trainer: TrainerConfig
    model: Gepard
    objective: Objective
    # The whole resolved config, and the part of the run that resuming must not change.
    config: dict[str, Any]
    identity: dict[str, Any]
    parent: Source | None = None  # What the job started from, and so an adapter's base.
    data: dict[str, Any] = field(default_factory=dict)  # For the model card.
    continues: Source | None = None  # The step of an earlier phase whose weights it goes on from.
    rates: Mapping[str, float] = field(default_factory=dict)  # Each group's multiple of the learning rate. Unset: 1.
    speakers: Mapping[str, np.ndarray] = field(default_factory=dict)  # The references of those that it will carry.
    listener: Listener | None = None
    callbacks: Sequence[UserFunction] = ()
    times_heard: int = 4
    patience: int | None = None
    # For a run that will be distilled: gives its model as it will then speak. Its steps are heard as that.
    as_distilled: Callable[[Synthesiser], tuple[Synthesiser, Sampling]] | None = None
    saves_only_what_trains: bool = False  # Its steps are then no checkpoints, and only its own stage reads them.

    def watched_by(self, config: RunConfig, listen: ListenConfig, listener: Listener | None) -> "Job":
        patience = dict(listen).get("patience")
        return replace(self, listener=listener, times_heard=listen.times, patience=patience, callbacks=config.callbacks)

    @property
    def is_dry_run(self) -> bool:
        return bool(self.config.get("dry_run"))

    @property
    def saves_every_weight(self) -> bool:
        """An adapter's base is not saved again."""
        return not (self.saves_only_what_trains or lora.attached_config(self.model))
