"""Noticing a run whose loss stays finite but climbs, as it does when the rate is far too high."""

from dataclasses import dataclass

_WINDOW_STEPS = 20
# The mean of fewer clips says more about those clips than about the model.
_FEWEST_CLIPS = 16


@dataclass
class LossTrend:
    """It is saved with each step, so that a resumed run decides as one that never stopped."""

    steps: int = 0
    mean: float = 0.0
    first: float | None = None
    lowest: float | None = None

    def add(self, loss: float, batch_size: int) -> None:
        self.steps += 1
        self.mean += (loss - self.mean) / min(self.steps, _WINDOW_STEPS)
        if self.steps * batch_size >= _FEWEST_CLIPS:
            self.first = self.mean if self.first is None else self.first
            self.lowest = self.mean if self.lowest is None else min(self.lowest, self.mean)

    def rise_to(self, loss: float) -> float:
        """How far `loss` is above the lowest recent mean, as a share of the first loss.

        Against the lowest itself, a harmless wobble near zero would look large.
        """
        return (loss - self.lowest) / self.first if self.first and self.lowest is not None else 0.0
