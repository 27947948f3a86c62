"""A run's `report.html`: its curves and previews, with no account or server."""

from pathlib import Path

from gepard_train import files
from gepard_train.pages import charts, render
from gepard_train.training import previews
from gepard_train.training.metrics import read_metrics

_CHARTS = {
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
    if not records:
        return
    drawn = []
    for title, names in _CHARTS.items():
        curves = {name: [(r["step"], r[name]) for r in records if r.get(name) is not None] for name in names}
        if any(curves.values()):
            drawn.append(charts.lines(title, "step", {name: points for name, points in curves.items() if points}))
    if channels := [loss or 0 for loss in records[-1].get("channel_loss", [])]:
        drawn.append(charts.bars("Loss per channel, at the last step", "channel", channels))
    folder = run / previews.FOLDER
    spoken = [record for record in records if (folder / f"step-{record['step']}-0.wav").is_file()]
    texts = files.read_json(folder / previews.PROMPTS_FILE)["texts"] if spoken else []
    context = {"name": run.resolve().name, "last": records[-1], "charts": drawn, "texts": texts}
    render.write(run / "report.html", "run.html", **context, spoken=spoken[:: -max(len(spoken) // _PREVIEW_ROWS, 1)])
