"""Where a run's measurements go: `metrics.jsonl`, and Weights & Biases or TensorBoard if asked."""

import json
import math
from pathlib import Path
from typing import Any

from gepard_train import files
from gepard_train.training.objective import Job
from gepard_train.training.previews import saved_previews
from gepard_train.training.trackers import TensorBoard, Tracker, Wandb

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


class Metrics:
    def __init__(self, job: Job, run_id: str, resumed_step: int) -> None:
        self._path = job.out / METRICS_FILE
        # Steps after the checkpoint are about to be taken again.
        kept = [record for record in read_metrics(job.out) if resumed_step and record["step"] <= resumed_step]
        files.write_text(self._path, "".join(json.dumps(record) + "\n" for record in kept))
        self._trackers: list[Tracker] = []
        if job.trainer.wandb:
            self._trackers.append(Wandb(job, run_id))
        if job.trainer.tensorboard:
            self._trackers.append(TensorBoard(job, resumed_step))

    def log(self, record: dict[str, Any]) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({name: _plain(value) for name, value in record.items()}) + "\n")
        if not self._trackers:
            return
        scalars = {name: value for name, value in record.items() if isinstance(value, int | float)}
        scalars |= {f"channel_loss/{n:02d}": loss for n, loss in enumerate(record.get("channel_loss", []))}
        spoken = saved_previews(self._path.parent).get(record["step"], []) if "preview_seconds" in record else []
        for tracker in self._trackers:
            tracker.log(record["step"], scalars, spoken)

    def close(self, has_failed: bool = False) -> None:
        for tracker in self._trackers:
            tracker.close(has_failed)
