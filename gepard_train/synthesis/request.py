"""One utterance, as the decode loop is asked for it and fills it in."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor

from gepard_train.model.adapters import Adapter
from gepard_train.synthesis.config import Sampling


@dataclass(eq=False)
class Request:
    prompt: Sequence[int]
    prefix: Tensor  # [K, width]
    sampling: Sampling
    max_frames: int
    rng: np.random.Generator
    frames: list[np.ndarray] = field(default_factory=list)
    stopped: bool = False  # False at the end means that it reached its cap.
    adapter: Adapter | None = None  # A fine-tune of the loop's model, for this request alone.

    @property
    def is_finished(self) -> bool:
        return self.stopped or len(self.frames) >= self.max_frames

    @property
    def wants_guidance(self) -> bool:
        return self.sampling.is_guided and len(self.frames) < self.sampling.cfg_frames

    @property
    def codes(self) -> np.ndarray:
        return np.stack(self.frames)


class Branch(NamedTuple):
    """A row of the batch. A guided request has a second one, without its text, while guidance lasts."""

    request: Request
    has_text: bool
