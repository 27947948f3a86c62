"""A run's `report.html`: one file, with how it went, its samples and its curves."""

from functools import lru_cache
from pathlib import Path
from typing import Any

from gepard_train.audio.reading import read_recording
from gepard_train.audio.writing import mp3_bytes
from gepard_train.fsq import SAMPLE_RATE
from gepard_train.pages import charts, render
from gepard_train.training.account import Account, account_of
from gepard_train.training.history import History, read_history
from gepard_train.training.metrics import read_metrics
from gepard_train.training.previews import saved_previews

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


def _charts(records: list[dict[str, Any]], account: Account) -> list[charts.Chart]:
    logged = dict.fromkeys(name for record in records for name in record)
    marks = {"other speakers": account.other_speakers, "own recordings": account.own_recordings}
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


def _samples(run: Path, last_step: int, account: Account, history: History) -> list[dict[str, Any]]:
    """The start, every step that was kept, and some of the others, evenly spaced."""
    spoken = {step: clips for step, clips in saved_previews(run).items() if step <= last_step}
    newest_first = list(reversed(spoken))
    spaced = newest_first[:: max(-(-len(spoken) // _PREVIEW_ROWS), 1)]
    figures = {one.step: one for one in history.steps}
    return [
        {
            "step": step,
            "standing": account.standing(step),
            "figures": figures.get(step),
            "players": [
                (text, path.relative_to(run).as_posix(), _url(path.resolve(), path.stat().st_mtime_ns))
                for text, path in spoken[step]
            ],
        }
        for step in newest_first
        if step in (0, *account.kept, *spaced)
    ]


def write_page(run: Path) -> None:
    records = read_metrics(run)
    last = next((record for record in reversed(records) if "epoch" in record), None)
    if last is None:
        return
    account = account_of(run, records)
    history = read_history(run)
    drawn = _charts(records, account)
    if channels := [loss or 0 for loss in last.get("channel_loss", [])]:
        drawn.append(charts.bars("Loss per channel, at the last step", "channel", channels))
    render.write(
        run / "report.html",
        "run.html",
        name=run.resolve().name,
        last=last,
        account=account,
        history=history,
        spoken=_samples(run, last["step"], account, history),
        charts=drawn,
    )
