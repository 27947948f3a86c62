"""A run's `report.html`: its curves and previews, with no account or server."""

from pathlib import Path

from gepard_train import files
from gepard_train.model.sources import saved_steps, step_of
from gepard_train.pages import charts, render
from gepard_train.training import previews
from gepard_train.training.history import read_history
from gepard_train.training.metrics import read_metrics

_CHARTS = {
    "Word errors and failures": ("wer", "run_on", "cut_short"),
    "Speaker similarity": ("similarity",),
    "Speaking rate, characters a second": ("speaking_rate",),
    "Loss": ("loss", "validation_loss"),
    "Stop loss": ("stop_loss", "validation_stop_loss"),
    "Pairs ranked rightly": ("accuracy", "validation_accuracy"),
    "Gradient norm": tuple(f"gradient_norm/{g}" for g in ("backbone", "text_table", "audio", "stop_head", "voice")),
    "Learning rate": ("learning_rate",),
    "Speaker regularisers": ("contrast_loss", "diversity_loss"),
    "Drift and collapse": ("text_table_cosine", "query_similarity", "null_share"),
    "Previews": ("preview_seconds", "preview_stop_rate"),
    "Frames a second": ("frames_per_second",),
}
_PREVIEW_ROWS = 12


def write_page(run: Path) -> None:
    records = read_metrics(run)
    last = next((record for record in reversed(records) if "epoch" in record), None)
    if last is None:
        return
    drawn = []
    for title, names in _CHARTS.items():
        curves = {name: [(r["step"], r[name]) for r in records if r.get(name) is not None] for name in names}
        if any(curves.values()):
            drawn.append(charts.lines(title, "step", {name: points for name, points in curves.items() if points}))
    if channels := [loss or 0 for loss in last.get("channel_loss", [])]:
        drawn.append(charts.bars("Loss per channel, at the last step", "channel", channels))
    folder = run / previews.FOLDER
    spoken = [record for record in records if (folder / f"step-{record['step']}-0.wav").is_file()]
    texts = files.read_json(folder / previews.PROMPTS_FILE)["texts"] if spoken else []
    context = {"name": run.resolve().name, "last": last, "charts": drawn, "texts": texts}
    history = read_history(run)
    context |= {"history": history, "best": history.best([step_of(step) for step in saved_steps(run)])}
    render.write(run / "report.html", "run.html", **context, spoken=spoken[:: -max(len(spoken) // _PREVIEW_ROWS, 1)])
