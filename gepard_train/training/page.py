"""A run's `report.html`: one file, with how it went, its samples and its curves."""

from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from statistics import fmean
from typing import Any

from gepard_train.audio.reading import read_recording
from gepard_train.audio.writing import mp3_bytes
from gepard_train.fsq import SAMPLE_RATE
from gepard_train.model.sources import saved_steps, step_of
from gepard_train.pages import charts, render
from gepard_train.scoring import choice
from gepard_train.scoring.comparisons import UNCLEAR
from gepard_train.training.history import History, read_history
from gepard_train.training.metrics import read_metrics
from gepard_train.training.validation import saved_previews

# By title, the metrics of each chart. A name that ends in / stands for all that start with it.
_CHARTS = {
    "Reward": ("reward",),
    "The reward's terms": ("reward/",),
    "KL divergence from the start": ("kl",),
    "Share of rollouts that never stopped": ("capped",),
    "Word errors and failures": ("wer", "run_on", "cut_short"),
    "Speaker similarity": ("similarity",),
    "Speaking rate, characters a second": ("speaking_rate",),
    "Loss": ("loss", "validation_loss"),
    "Stop loss": ("stop_loss", "validation_stop_loss"),
    "Pairs ranked rightly": ("accuracy", "validation_accuracy"),
    "Gradient norm": ("gradient_norm/",),
    "Learning rate": ("learning_rate",),
    "Speaker regularisers": ("contrast_loss", "diversity_loss"),
    "Drift and collapse": ("text_table_cosine", "query_similarity", "null_share"),
    "Samples' length, and share that stopped": ("preview_seconds", "preview_stop_rate"),
    "Frames a second": ("frames_per_second",),
}
_PREVIEW_ROWS = 8
# A model that has not learnt to stop goes on to the cap, and the page would carry all of that.
_LONGEST_PLAYER_SECONDS = 20
_UNHEARD = "No judge listened to this run, so the result is its last step."


@dataclass(frozen=True)
class Summary:
    """How a run is doing. Its page and the studio both say this."""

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


def summary_of(run: Path, records: list[dict[str, Any]]) -> Summary:
    """`records` are the run's metrics."""
    history = read_history(run)
    kept = [step_of(folder) for folder in saved_steps(run)]
    leader = history.most_promising(kept)
    seconds_left = (records[-1].get("seconds_left") if records else None) or 0.0
    best, similarity = (leader.step, leader.similarity) if leader else (None, None)
    if history.verdict:
        tone, sentence, best, similarity = map(history.verdict.get, ("outcome", "sentence", "step", "similarity"))
        seconds_left = 0.0
    elif leader:
        tone, reason = choice.verdict(leader, history.steps[0], history.goal)
        sentence = (
            f"The best step so far is {leader.step:,}. {'With guidance it' if history.is_guided else 'It'} is {reason}."
        )
    elif history.steps:
        tone, sentence = "", f"No trained step has been heard and kept yet. At the start: {history.steps[0]}."
    elif rewards := [one["reward"] for one in records if one.get("reward") is not None]:
        tone, sentence = _by_reward(rewards)
    else:
        tone, sentence = _by_loss(records)
    heard = {"Before training": history.steps[0].similarity} if history.steps else {}
    heard["The result" if history.verdict else "The best step"] = similarity
    similarities = [(name, value) for name, value in heard.items() if value is not None]
    marks = history.goal.other_speakers, history.goal.own_recordings
    return Summary("" if tone == UNCLEAR else str(tone), str(sentence), best, kept, similarities, *marks, seconds_left)


def _charts(records: list[dict[str, Any]], summary: Summary) -> list[charts.Chart]:
    logged = dict.fromkeys(name for record in records for name in record)
    marks = {"other speakers": summary.other_speakers, "own recordings": summary.own_recordings}
    drawn = []
    for title, wanted in _CHARTS.items():
        names = [name for one in wanted for name in logged if name == one or (one[-1] == "/" and name.startswith(one))]
        curves = {name: [(one["step"], one[name]) for one in records if one.get(name) is not None] for name in names}
        if curves := {name: points for name, points in curves.items() if points}:
            drawn.append(charts.lines(title, "step", curves, marks if "similarity" in curves else {}))
    return drawn


@lru_cache(maxsize=256)
def _url(path: Path, modified: int) -> str:
    """The page is written again every few minutes. `modified` tells a step that a resumed run has spoken anew."""
    recording = read_recording(path)
    return render.data_url("audio/mpeg", mp3_bytes(recording.samples[: _LONGEST_PLAYER_SECONDS * SAMPLE_RATE]))


def _samples(run: Path, last_step: int, summary: Summary, history: History) -> list[dict[str, Any]]:
    """The start, every step that was kept, and some of the others, evenly spaced."""
    spoken = {step: clips for step, clips in saved_previews(run).items() if step <= last_step}
    newest_first = list(reversed(spoken))
    spaced = newest_first[:: max(-(-len(spoken) // _PREVIEW_ROWS), 1)]
    figures = {one.step: one for one in history.steps}
    return [
        {
            "step": step,
            "standing": summary.standing(step),
            "figures": figures.get(step),
            "players": [
                (text, path.relative_to(run).as_posix(), _url(path.resolve(), path.stat().st_mtime_ns))
                for text, path in spoken[step]
            ],
        }
        for step in newest_first
        if step in (0, *summary.kept, *spaced)
    ]


def write_page(run: Path) -> None:
    records = read_metrics(run)
    last = next((record for record in reversed(records) if "epoch" in record), None)
    if last is None:
        return
    summary = summary_of(run, records)
    history = read_history(run)
    drawn = _charts(records, summary)
    if channels := [loss or 0 for loss in last.get("channel_loss", [])]:
        drawn.append(charts.bars("Loss per channel, at the last step", "channel", channels))
    render.write(
        run / "report.html",
        "run.html",
        name=run.resolve().name,
        last=last,
        summary=summary,
        history=history,
        spoken=_samples(run, last["step"], summary, history),
        charts=drawn,
    )
