"""How a run is doing, in words, from what its folder holds. Its page and the studio both say this."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gepard_train.model.sources import saved_steps, step_of
from gepard_train.training.history import History, StepFigures, read_history

# A smaller rise in similarity is nothing that a listener would notice.
_NOTABLE_SIMILARITY = 0.01


@dataclass(frozen=True)
class Account:
    tone: str  # better, mixed, worse, or empty while nothing can be said.
    sentence: str
    best: int | None = None
    kept: list[int] = field(default_factory=list)
    similarities: list[tuple[str, float]] = field(default_factory=list)
    # The marks that similarity lies between, where the run measured them.
    other_speakers: float | None = None
    own_recordings: float | None = None

    def standing(self, step: int) -> str:
        if step == 0:
            return "before training"
        if step == self.best:
            return "the best, kept"
        return "kept" if step in self.kept else "not kept"


def _by_listening(history: History, best: StepFigures) -> tuple[str, str]:
    start = history.steps[0]
    if history.from_nothing:
        return "", f"The best step is {best.step:,}: {best}."
    if not history.is_good(best):
        is_closer = (best.similarity or 0) - (start.similarity or 0) >= _NOTABLE_SIMILARITY
        opening = "The voice came closer, but every" if is_closer else "Training did not go well: every"
        return "mixed" if is_closer else "worse", (
            f"{opening} step is harder to understand than the start. The least bad is step {best.step:,}: {best}. "
            f"At the start: {start}."
        )
    figures = f"The best step is {best.step:,}: {best}. At the start: {start}."
    if (best.similarity or 0) - (start.similarity or 0) >= _NOTABLE_SIMILARITY:
        return "better", f"Training went well: the voice came closer, and the words did not suffer. {figures}"
    return "", f"The words did not suffer, but no gain in the voice was measured. {figures}"


def _by_loss(records: list[dict[str, Any]]) -> tuple[str, str]:
    losses = [(one["validation_loss"], one["step"]) for one in records if one.get("validation_loss") is not None]
    caution = "No judge listened to this run, so the result is its last step. Loss says little about speech: listen."
    if len(losses) < 2:
        return "", caution
    first, last = losses[0][0], losses[-1][0]
    lowest, step = min(losses)
    if last > first:
        return (
            "worse",
            f"The validation loss rose from {first:.3f} to {last:.3f}. It was lowest at step {step:,}. {caution}",
        )
    if last > lowest:
        return "mixed", (
            f"The validation loss fell from {first:.3f} to {lowest:.3f} at step {step:,}, and then rose to {last:.3f}. "
            f"{caution}"
        )
    return "", f"The validation loss fell from {first:.3f} to {last:.3f}, and is lowest at the last step. {caution}"


def account_of(run: Path, records: list[dict[str, Any]]) -> Account:
    """`records` are the run's metrics."""
    history = read_history(run)
    kept = [step_of(folder) for folder in saved_steps(run)]
    best = history.best(kept)
    if best:
        tone, sentence = _by_listening(history, best)
    elif history.steps:
        tone, sentence = "", f"No trained step has been heard and kept yet. At the start: {history.steps[0]}."
    else:
        tone, sentence = _by_loss(records)
    if records and records[-1].get("seconds_left"):
        sentence = f"So far, at step {records[-1]['step']:,}. {sentence}"
    heard = {"Before training": history.steps[0]} if history.steps else {}
    heard |= {f"Step {best.step:,}": best} if best else {}
    marks: dict[str, Any] = next((one for one in reversed(records) if "similarity_of_other_speakers" in one), {})
    return Account(
        tone,
        sentence,
        best=best.step if best else None,
        kept=kept,
        similarities=[(name, one.similarity) for name, one in heard.items() if one.similarity is not None],
        other_speakers=marks.get("similarity_of_other_speakers"),
        own_recordings=marks.get("similarity_of_own_recordings"),
    )
