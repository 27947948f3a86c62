"""The loss scale of fp16. It is saved with each step, so that a run resumes exactly."""

from collections.abc import Iterator
from dataclasses import dataclass

_STEPS_TO_DOUBLE = 200
_LARGEST = 2.0**24
_SMALLEST = 2.0**-4


@dataclass
class LossScaling:
    scale: float = 2.0**12
    steady_steps: int = 0

    def attempts(self) -> Iterator[float]:
        """A step that fails at every one of them is at fault itself, and leaves the scale as it was."""
        scale = self.scale
        while scale >= _SMALLEST:
            yield scale
            scale /= 2

    def worked_at(self, scale: float) -> None:
        self.steady_steps = self.steady_steps + 1 if scale == self.scale else 0
        self.scale = scale
        if self.steady_steps == _STEPS_TO_DOUBLE:
            self.scale = min(2 * scale, _LARGEST)
            self.steady_steps = 0
