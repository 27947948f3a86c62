"""How a run is doing, in words, from what its folder holds. Its page and the studio both say this."""

from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from gepard_train import files
from gepard_train.model.sources import RUN_FILE, saved_steps, step_of
from gepard_train.training.history import History, StepFigures, read_history
from gepard_train.training.metrics import read_metrics

# A smaller rise in similarity is nothing that a listener would notice.
_NOTABLE_SIMILARITY = 0.01
_NOTABLE_WER = 0.005
_UNHEARD = "No judge listened to this run, so the result is its last step."
_OTHERS = "similarity_of_other_speakers"
_OWN = "similarity_of_own_recordings"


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
    seconds_left: float = 0.0

    def standing(self, step: int) -> str:
        if step == 0:
            return "before training"
        if step == self.best:
            return "the best, kept"
        return "kept" if step in self.kept else "not kept"


def _of_a_rewarded_run(history: History, best: StepFigures) -> tuple[str, str]:
    """Its aim is fewer errors in the same voice, where a fine-tune's is a closer voice."""
    start = history.steps[0]
    if not history.is_good(best):
        return "worse", (
            "Training did not go well: every step is harder to understand than the start, or has lost its voice or its "
            f"pace. The least bad is step {best.step:,}: {best}. At the start: {start}."
        )
    figures = f"The best step is {best.step:,}: {best}. At the start: {start}."
    if start.wer - best.wer >= _NOTABLE_WER:
        return "better", f"Training went well: fewer words were misheard, and the voice and pace held. {figures}"
    return "", f"The voice and pace held, but no gain in the words was measured. {figures}"


def _by_listening(history: History, best: StepFigures) -> tuple[str, str]:
    start = history.steps[0]
    if history.from_nothing:
        return "", f"The best step is {best.step:,}: {best}."
    if history.worth is not None:
        return _of_a_rewarded_run(history, best)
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


def _by_reward(rewards: list[float]) -> tuple[str, str]:
    """Each step has other prompts, so the two ends are means."""
    count = max(len(rewards) // 5, 1)
    return "", (
        f"The mean reward went from {fmean(rewards[:count]):.3f} to {fmean(rewards[-count:]):.3f}. {_UNHEARD} A reward "
        "can rise while the speech gets worse: listen."
    )


def _by_loss(records: list[dict[str, Any]]) -> tuple[str, str]:
    losses = [(one["validation_loss"], one["step"]) for one in records if one.get("validation_loss") is not None]
    caution = f"{_UNHEARD} Loss says little about speech: listen."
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


def _marks(records: list[dict[str, Any]]) -> dict[str, Any]:
    return next((one for one in reversed(records) if _OTHERS in one), {})


def _own_recordings(marks: dict[str, Any], checkpoint: str | None) -> float | None:
    """A run with no corpus, such as a polish, takes the mark of the run that it started from."""
    if marks and checkpoint and _OWN not in marks:
        earlier = _marks(read_metrics(Path(checkpoint).parent))
        # The strangers score the same only against the same references, and by the same judge.
        if earlier and abs(earlier[_OTHERS] - marks[_OTHERS]) < 1e-4:
            marks = earlier
    return marks.get(_OWN)


def account_of(run: Path, records: list[dict[str, Any]]) -> Account:
    """`records` are the run's metrics."""
    history = read_history(run)
    kept = [step_of(folder) for folder in saved_steps(run)]
    best = history.best(kept)
    if best:
        tone, sentence = _by_listening(history, best)
    elif history.steps:
        tone, sentence = "", f"No trained step has been heard and kept yet. At the start: {history.steps[0]}."
    elif rewards := [one["reward"] for one in records if one.get("reward") is not None]:
        tone, sentence = _by_reward(rewards)
    else:
        tone, sentence = _by_loss(records)
    config = files.read_json(run / RUN_FILE).get("config", {})
    seconds_left = (records[-1].get("seconds_left") if records else None) or 0.0
    if seconds_left and history.keeps_getting_worse(config.get("listen", {}).get("patience")):
        sentence = f"It stopped early, at step {records[-1]['step']:,}. {sentence}"
        seconds_left = 0.0
    elif seconds_left:
        sentence = f"So far, at step {records[-1]['step']:,}. {sentence}"
    heard = {"Before training": history.steps[0]} if history.steps else {}
    heard |= {f"Step {best.step:,}": best} if best else {}
    marks = _marks(records)
    return Account(
        tone,
        sentence,
        best=best.step if best else None,
        kept=kept,
        similarities=[(name, one.similarity) for name, one in heard.items() if one.similarity is not None],
        other_speakers=marks.get(_OTHERS),
        own_recordings=_own_recordings(marks, config.get("checkpoint")),
        seconds_left=seconds_left,
    )
