"""Where a run's measurements go: `metrics.jsonl`, and Weights & Biases if asked."""

import json
import math
from pathlib import Path
from typing import Any

from gepard_train import files
from gepard_train.errors import GepardError, first_line, import_extra
from gepard_train.training import previews
from gepard_train.training.objective import Job

METRICS_FILE = "metrics.jsonl"


def read_metrics(run: Path) -> list[dict[str, Any]]:
    path, records = run / METRICS_FILE, []
    for line in path.read_bytes().splitlines() if path.is_file() else []:
        try:
            records.append(json.loads(line))
        except ValueError:  # A kill can leave half a line.
            continue
    return records


def _plain(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, float):
        return float(f"{value:.7g}") if math.isfinite(value) else None
    return [_plain(item) for item in value] if isinstance(value, list) else value


def _start_wandb(job: Job, run_id: str) -> Any:
    wandb = import_extra("wandb", "wandb")
    team, _, project = (job.trainer.wandb or "").rpartition("/")
    try:
        run = wandb.init(
            entity=team or None,
            project=project,
            name=job.out.resolve().name,
            id=run_id,
            resume="allow",
            dir=job.out.resolve(),  # Its helper process outlives a run, and keeps the folder that it was started in.
            config=job.config,
        )
    except wandb.Error as error:
        raise GepardError(
            f"Weights & Biases did not start ({first_line(error)}). Run `wandb login`, or set WANDB_MODE=offline."
        ) from error
    # wandb drops a row whose own step is not above its last, and a resumed run takes some steps again. So its step
    # only counts rows, and the charts are drawn against ours.
    run.define_metric("*", step_metric="step")
    return run


class Metrics:
    def __init__(self, job: Job, run_id: str, resumed_step: int) -> None:
        self._path = job.out / METRICS_FILE
        # Steps after the checkpoint are about to be taken again.
        kept = [record for record in read_metrics(job.out) if resumed_step and record["step"] <= resumed_step]
        files.write_text(self._path, "".join(json.dumps(record) + "\n" for record in kept))
        self._wandb = _start_wandb(job, run_id) if job.trainer.wandb else None

    def log(self, record: dict[str, Any]) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({name: _plain(value) for name, value in record.items()}) + "\n")
        if self._wandb:
            scalars = {name: value for name, value in record.items() if isinstance(value, int | float)}
            channels = {f"channel_loss/{n:02d}": loss for n, loss in enumerate(record.get("channel_loss", []))}
            self._wandb.log(scalars | channels | self._previews(record["step"]))

    def _previews(self, step: int) -> dict[str, Any]:
        folder = self._path.parent / previews.FOLDER
        if not (folder / f"step-{step}-0.wav").is_file():
            return {}
        texts = files.read_json(folder / previews.PROMPTS_FILE)["texts"]
        paths = {number: folder / f"step-{step}-{number}.wav" for number in range(len(texts))}
        audio = import_extra("wandb", "wandb").Audio
        return {f"preview/{n}": audio(str(path), caption=texts[n]) for n, path in paths.items() if path.is_file()}

    def close(self, has_failed: bool = False) -> None:
        if self._wandb:
            self._wandb.finish(exit_code=int(has_failed))
