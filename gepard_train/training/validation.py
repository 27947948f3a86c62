"""What a run does with its model at a validation, beside the loss: previews, listening, and users' callbacks."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gepard_train.synthesis.api import Synthesiser
from gepard_train.synthesis.samples import Prompt
from gepard_train.training.history import History
from gepard_train.training.listening import Listener
from gepard_train.training.objective import Job
from gepard_train.training.previews import Previews
from gepard_train.training.ranks import Ranks
from gepard_train.training.whole_model import WholeModel


@dataclass(frozen=True)
class Validation:
    """What a user's callback is given. If it returns a dict of numbers, they are logged too."""

    step: int
    out: Path
    metrics: Mapping[str, Any]
    model: Synthesiser  # As it is at this step. Its `generate` speaks.


class Validator:
    """Every rank has one, and calls it at the same steps. Make it before the model is sharded."""

    def __init__(self, job: Job, previews: list[Prompt], ranks: Ranks, resumed_step: int) -> None:
        self._job = job
        self._ranks = ranks
        self._model = WholeModel(job.model, ranks) if previews or job.listening or job.callbacks else None
        self._previews = None
        self._listener = None
        if previews and ranks.is_first:
            self._previews = Previews(job.out, previews, job.model.config.codec_id, str(ranks.device))
        if job.listening and ranks.is_first:
            self._listener = Listener(job, job.listening, ranks, resumed_step)

    @property
    def history(self) -> History:
        return self._listener.history if self._listener else History()

    def has_yet_to_hear(self, step: int) -> bool:
        return self._ranks.from_first(self._listener is not None and not self._listener.has_heard(step))

    def has_time(self, step: int, steps: int, seconds_a_step: float) -> bool:
        """A user who sets trainer.validate_every gets every validation, whatever they cost."""
        if self._job.listening is None or self._job.trainer.validate_every:
            return True
        return self._ranks.from_first(self._listener is not None and self._listener.is_due(step, steps, seconds_a_step))

    def count(self, steps: int, every: int, seconds_a_step: float, seconds_each: float) -> int:
        """About how many validations `has_time` will allow after the one at the start."""
        most = -(-steps // every)
        if self._job.listening is None or self._job.trainer.validate_every:
            return most
        share = self._job.listening.config.time_share
        return min(max(int(steps * seconds_a_step * share / (1 - share) / seconds_each) - 1, 1), most)

    def gives_up(self) -> bool:
        if self._job.listening is None:
            return False
        return self._ranks.from_first(self.history.keeps_getting_worse(self._job.listening.config.patience))

    def preview_the_start(self) -> None:
        """For a run that does not listen, so that its page has the base model to compare with."""
        if self._job.parent is None or not self._ranks.from_first(self._previews is not None):
            return
        with self._model.speaking() if self._model else nullcontext() as model:
            if model is not None and self._previews:
                self._previews.speak(model, 0)

    def run(self, step: int, metrics: Mapping[str, Any]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        with self._model.speaking() if self._model else nullcontext() as model:
            if model is None:
                return found
            if self._previews:
                found |= self._previews.speak(model, step)
            if self._listener:
                found |= self._listener.listen(model, step)
            for callback in self._job.callbacks:
                returned = callback(Validation(step, self._job.out, {**metrics, **found}, model))
                if isinstance(returned, Mapping):
                    found |= {f"{callback.label}/{name}": float(value) for name, value in returned.items()}
        return found
