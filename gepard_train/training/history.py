"""`listening.json`: what a run heard at each validation, and the rule that chooses its best step."""

import hashlib
from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from gepard_train import files

FORMAT_VERSION = 1
HISTORY_FILE = "listening.json"
# A recogniser hears no error in a clip that says its text and then never stops, so WER alone would let that through.
_RUN_ON_MARGIN = 0.1
# What a run that is rewarded may lose or change, and still be good.
_SIMILARITY_MARGIN = 0.02
_PACE_MARGIN = 0.1


@dataclass(frozen=True)
class StepFigures:
    step: int
    wer: float
    similarity: float | None = None
    speaking_rate: float | None = None  # Characters a second.
    run_on: float = 0.0
    cut_short: float = 0.0
    seconds: float = 0.0  # What listening to it took.

    def __str__(self) -> str:
        return f"WER {self.wer:.1%}" + ("" if self.similarity is None else f", similarity {self.similarity:.3f}")


def text_hash(text: str) -> str:
    """A checkpoint may be published, so it records the texts that chose it without showing them."""
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def most_similar(candidates: Iterable[StepFigures]) -> StepFigures:
    """Where similarity is not measured, or is equal, the lower WER wins, and then the later step."""
    return max(candidates, key=lambda one: (one.similarity or 0, -one.wer, one.step))


def is_no_harder(one: StepFigures, yardstick: StepFigures, margin: float) -> bool:
    return one.wer <= yardstick.wer + margin and one.run_on <= yardstick.run_on + _RUN_ON_MARGIN


def _keeps_voice_and_pace(one: StepFigures, start: StepFigures) -> bool:
    """A figure that was not measured does not count against it."""
    if one.similarity is not None and start.similarity and one.similarity < start.similarity - _SIMILARITY_MARGIN:
        return False
    return not (one.speaking_rate and start.speaking_rate) or (
        abs(one.speaking_rate / start.speaking_rate - 1) <= _PACE_MARGIN
    )


@dataclass
class History:
    # Figures can be compared only if the texts, and the judges and voices that `settings` names, were the same.
    texts: list[str] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    margin: float = 0.0
    from_nothing: bool = False
    steps: list[StepFigures] = field(default_factory=list)  # Step 0 comes first.
    # For a run that is rewarded: the weights of "wer" and "similarity" in the choice among its good steps.
    worth: dict[str, float] | None = None

    @property
    def yardstick(self) -> StepFigures:
        """The start. A model that starts from nothing has to keep up with its own most intelligible step instead."""
        return min(self.steps, key=lambda one: (one.wer, one.run_on)) if self.from_nothing else self.steps[0]

    def is_good(self, one: StepFigures) -> bool:
        has_cheated = self.worth is not None and not _keeps_voice_and_pace(one, self.yardstick)
        return is_no_harder(one, self.yardstick, self.margin) and not has_cheated

    def _merit(self, one: StepFigures) -> tuple[float, int]:
        assert self.worth is not None
        return self.worth["similarity"] * (one.similarity or 0) - self.worth["wer"] * one.wer, one.step

    def best(self, saved: Collection[int]) -> StepFigures | None:
        """Of the saved steps that are good, the most similar or the one of most worth. Else the most intelligible."""
        trained = [one for one in self.steps if one.step in saved]
        if good := [one for one in trained if self.is_good(one)]:
            return most_similar(good) if self.worth is None else max(good, key=self._merit)
        return min(trained, key=lambda one: (one.wer, -one.step), default=None)

    def keeps_getting_worse(self, patience: int | None) -> bool:
        """Speech often suffers at the peak rate and recovers as the rate falls, so a run that is mending goes on."""
        if patience is None or self.from_nothing or len(self.steps) <= patience:
            return False
        last = self.steps[-patience:]
        return not any(map(self.is_good, last)) and last[-1].wer >= last[0].wer

    def write(self, run: Path) -> None:
        files.write_json(run / HISTORY_FILE, {"format_version": FORMAT_VERSION} | asdict(self))


def read_history(run: Path) -> History:
    """An empty one, if the run has not listened."""
    if not (run / HISTORY_FILE).is_file():
        return History()
    stored = files.read_stamped(run / HISTORY_FILE, FORMAT_VERSION)
    steps = [StepFigures(**one) for one in stored["steps"]]
    return History(
        stored["texts"], stored["settings"], stored["margin"], stored["from_nothing"], steps, stored.get("worth")
    )
