"""Settings for generating frames."""

import math

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from gepard_train.settings import Settings

MAX_FRAMES = 4_000


class Sampling(Settings):
    temperature: NonNegativeFloat = 0.3
    """0 is greedy."""
    cfg_scale: NonNegativeFloat = 1.0
    """Guidance towards the text. 1 is off, and needs no second pass."""
    cfg_frames: NonNegativeInt = 20
    """Guidance applies to this many first frames."""
    top_k: PositiveInt | None = None
    """Sample each channel from its most likely levels only."""
    repetition_penalty: PositiveFloat = 1.0
    """Above 1, discourages the levels that a channel used in the last 32 frames."""
    max_frames: int | None = Field(default=None, ge=1, le=MAX_FRAMES)
    """The cap on an utterance, at 21.5 frames a second. Unset: it follows the text's length."""
    stop_threshold: float = Field(default=0.5, gt=0, lt=1)
    """Speech ends when the stop head is this sure. Raise it if speech is cut short, and lower it if it runs on."""

    @property
    def stop_logit(self) -> float:
        return math.log(self.stop_threshold / (1 - self.stop_threshold))

    @property
    def is_guided(self) -> bool:
        return self.cfg_scale != 1 and self.cfg_frames > 0
