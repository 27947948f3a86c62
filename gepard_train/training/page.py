"""A run's `report.html`: one file, with how it went, its samples and its curves."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from statistics import fmean
from typing import Any

from gepard_train import files
from gepard_train.audio.reading import read_recording
from gepard_train.audio.writing import mp3_bytes
from gepard_train.fsq import SAMPLE_RATE
from gepard_train.model.config import read_metadata
from gepard_train.model.sources import DISTIL_FOLDER, saved_steps, step_of
from gepard_train.pages import charts, render
from gepard_train.scoring import choice
from gepard_train.scoring.choice import Heard
from gepard_train.scoring.comparisons import UNCLEAR, WORSE
from gepard_train.training.history import History, read_history
from gepard_train.training.metrics import read_metrics
from gepard_train.training.validation import saved_previews

# By title, each chart's metrics and their legends. A name that ends in / stands for all that start with it.
_CHARTS = {
    "Reward": {"reward": "reward"},
    "The reward's terms": {"reward/": ""},
    "KL divergence from the start": {"kl": "KL divergence"},
    "Share of rollouts that never stopped": {"capped": "never stopped"},
    "Word errors and failures": {
        "wer": "words wrong (WER)",
        "run_on": "clips that run on",
        "cut_short": "clips cut short",
    },
    "Speaker similarity": {"similarity": "this run"},
    "Speaking rate, characters a second": {"speaking_rate": "this run"},
    "Loss": {"loss": "training clips", "validation_loss": "held-out clips"},
    "Stop loss": {"stop_loss": "training clips", "validation_stop_loss": "held-out clips"},
    "Pairs ranked rightly": {"accuracy": "training pairs", "validation_accuracy": "held-out pairs"},
    "Gradient norm": {"gradient_norm/": ""},
    "Learning rate": {"learning_rate": "learning rate"},
    "Speaker regularisers": {"contrast_loss": "contrast between speakers", "diversity_loss": "diversity of queries"},
    "Drift and collapse": {
        "text_table_cosine": "text embeddings' cosine to the start",
        "query_similarity": "cosine between speaker queries",
        "null_share": "share of clips without a reference",
    },
    "The samples' mean length, seconds": {"preview_seconds": "length"},
    "Frames a second": {"frames_per_second": "frames a second"},
}
# Every table of steps has these, after the job's own goal.
_ALWAYS_SHOWN = ("wer", "similarity")
_PREVIEW_ROWS = 8
# A model that has not learnt to stop goes on to the cap, and the page would carry all of that.
_LONGEST_PLAYER_SECONDS = 20
_UNHEARD = "No judge listened to this run, so the result is its last step."


@dataclass(frozen=True)
class Aim:
    """What the job is after, and how far it has come."""

    name: str
    wanted: str  # Which way it should move.
    start: str
    reached: str | None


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
    aim: Aim | None = None
    # By step, each measure's name and its value in words. The job's goal comes first.
    figures: dict[int, dict[str, str]] = field(default_factory=dict)
    # By step, whatever ran on or was cut off.
    faults: dict[int, str] = field(default_factory=dict)

    def standing(self, step: int) -> str:
        if step == 0:
            return "before training"
        if step == self.best:
            return "the best, kept"
        return "kept" if step in self.kept else "not kept"


def _shown(name: str, heard: Heard | None) -> str | None:
    value = getattr(heard, name) if heard else None
    return None if value is None else choice._MEASURES[name].shown(value)


def _aim(history: History, reached: Heard | None) -> Aim | None:
    """The first of the job's aims that its judges measure."""
    for name in history.goal.aims if history.steps else ():
        if start := _shown(name, history.steps[0]):
            measure = choice._MEASURES[name]
            wanted = {1: "higher is better", -1: "lower is better", 0: "it should be the speaker's own"}
            return Aim(measure.name, wanted[measure.direction], start, _shown(name, reached))
    return None


def _figures(history: History) -> dict[int, dict[str, str]]:
    names = dict.fromkeys([*history.goal.aims[:1], *_ALWAYS_SHOWN])
    return {
        one.step: {choice._MEASURES[name].name: shown for name in names if (shown := _shown(name, one))}
        for one in history.steps
    }


def _faults(history: History, records: list[dict[str, Any]]) -> dict[int, str]:
    found: dict[int, list[str]] = defaultdict(list)
    for one in history.steps:
        for share, fault in ((one.run_on, "ran on"), (one.cut_short, "were cut short")):
            found[one.step] += [f"{max(share, 0.01):.0%} of the judged clips {fault}"] if share else []
    for record in records:
        if (stopped := record.get("preview_stop_rate")) is not None and stopped < 1:
            found[record["step"]].append(f"{1 - stopped:.0%} of the samples never stopped, and were cut off")
    return {step: "; ".join(faults) for step, faults in found.items() if faults}


def _result(run: Path, history: History) -> Heard | None:
    """What was heard of the model in final/."""
    assert history.verdict is not None
    step = history.verdict["step"]
    if step is None:
        history, step = read_history(run / DISTIL_FOLDER), read_metadata(run / "final").get("global_step")
    elif step and history.is_guided:  # It speaks in one pass, and only the search for guidance heard it so.
        search = run / "guidance.json"
        return Heard(**files.read_json(search)["one_pass"] | {"step": step}) if search.is_file() else None
    return next((one for one in history.steps if one.step == step), None)


def _cautions(heard: Heard, history: History) -> list[str]:
    """What "nothing was clearly worse" leaves out."""
    goal = history.goal
    names = dict.fromkeys([*goal.aims, *choice.GUARDED])
    changes = filter(None, (choice.compared(name, heard, history.steps[0], goal) for name in names))
    losses = [
        f"{one.measure.name} went from {one.measure.shown(one.baseline or 0)} to {one.measure.shown(one.candidate)}"
        for one in changes
        if one.outcome == UNCLEAR and one.gain < -one.notable
    ]
    cautions = [f"Not known: {', and '.join(losses)}, which may be chance or a real loss."] if losses else []
    if heard.similarity is not None and goal.other_speakers is not None and heard.similarity <= goal.other_speakers:
        cautions.append(f"It sounds no more like the speaker than strangers do ({goal.other_speakers:.3f}).")
    return cautions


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
        leader, seconds_left = _result(run, history), 0.0
    elif leader:
        tone, reason = choice.verdict(leader, history.steps[0], history.goal)
        which = "The best step" if records and "epoch" in records[-1] and not seconds_left else "The best step so far"
        sentence = f"{which} is {leader.step:,}. {'With guidance it' if history.is_guided else 'It'} is {reason}."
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
    if leader and leader.step and (cautions := _cautions(leader, history)):
        tone, sentence = WORSE if tone == WORSE else "mixed", " ".join([str(sentence), *cautions])
    return Summary(
        "" if tone == UNCLEAR else str(tone),
        str(sentence),
        best,
        kept,
        similarities,
        *marks,
        seconds_left,
        _aim(history, leader),
        _figures(history),
        _faults(history, records),
    )


def _curves(records: list[dict[str, Any]], legends: dict[str, str]) -> dict[str, list[tuple[float, float]]]:
    """By their legends."""
    curves: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for record in records:
        for name, value in record.items():
            group, slash, part = name.partition("/")
            if group + slash in legends and value is not None:
                curves[legends[group + slash] or part.replace("_", " ")].append((record["step"], value))
    return curves


def _charts(records: list[dict[str, Any]], summary: Summary, history: History) -> list[charts.Chart]:
    """That of the job's goal comes first."""
    goal = history.goal.aims[0]
    drawn = []
    # The metrics hold only the measures that every job has, and `reward` there is that of the rollouts.
    if goal == "reward" or not any(goal in legends for legends in _CHARTS.values()):
        points = [(one.step, getattr(one, goal)) for one in history.steps if getattr(one, goal) is not None]
        title = f"The job's goal: {choice._MEASURES[goal].name}"
        drawn += [charts.lines(title, "step", {"this run": points})] if points else []
    marks = {
        "similarity": {"other speakers": summary.other_speakers, "own recordings": summary.own_recordings},
        "speaking_rate": {"the speaker's own": history.goal.own_rate},
    }
    for title, legends in sorted(_CHARTS.items(), key=lambda chart: goal not in chart[1]):
        if curves := _curves(records, legends):
            drawn.append(charts.lines(title, "step", curves, marks.get(next(iter(legends)))))
    return drawn


@lru_cache(maxsize=256)
def _url(path: Path, modified: int) -> str:
    """The page is written again every few minutes. `modified` tells a step that a resumed run has spoken anew."""
    recording = read_recording(path)
    return render.data_url("audio/mpeg", mp3_bytes(recording.samples[: _LONGEST_PLAYER_SECONDS * SAMPLE_RATE]))


def _samples(run: Path, last_step: int, summary: Summary) -> dict[int, list[tuple[str, str, str]]]:
    """By step, each text, its file and its audio: of the start, every kept step, and some others, evenly spaced."""
    spoken = {step: clips for step, clips in saved_previews(run).items() if step <= last_step}
    newest_first = list(reversed(spoken))
    spaced = newest_first[:: max(-(-len(spoken) // _PREVIEW_ROWS), 1)]
    return {
        step: [
            (text, path.relative_to(run).as_posix(), _url(path.resolve(), path.stat().st_mtime_ns))
            for text, path in spoken[step]
        ]
        for step in newest_first
        if step in (0, *summary.kept, *spaced)
    }


def write_page(run: Path) -> None:
    records = read_metrics(run)
    last = next((record for record in reversed(records) if "epoch" in record), None)
    if last is None:
        return
    summary = summary_of(run, records)
    history = read_history(run)
    drawn = _charts(records, summary, history)
    if channels := [loss or 0 for loss in last.get("channel_loss", [])]:
        drawn.append(charts.bars("Loss per channel, at the last step", "channel", channels))
    render.write(
        run / "report.html",
        "run.html",
        name=run.resolve().name,
        last=last,
        summary=summary,
        history=history,
        spoken=_samples(run, last["step"], summary),
        has_distillation=(run / DISTIL_FOLDER / "report.html").is_file(),
        charts=drawn,
    )
