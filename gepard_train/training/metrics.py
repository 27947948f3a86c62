"""Where a run's measurements go: `metrics.jsonl`, and Weights & Biases or TensorBoard if asked."""

import json
import math
from pathlib import Path
from typing import Any, Protocol

import soundfile

from gepard_train import files
from gepard_train.errors import GepardError, first_line, import_extra
from gepard_train.training.job import Job
from gepard_train.training.validation import saved_previews

TENSORBOARD_FOLDER = "tensorboard"
METRICS_FILE = "metrics.jsonl"


class Tracker(Protocol):
    def log(self, step: int, scalars: dict[str, float], previews: list[tuple[str, Path]]) -> None:
        """`previews` are this step's texts, each with its WAV file."""

    def close(self, has_failed: bool) -> None: ...


class Wandb:
    def __init__(self, job: Job, run_id: str) -> None:
        self._wandb = import_extra("wandb", "wandb")
        team, _, project = (job.trainer.wandb or "").rpartition("/")
        try:
            self._run = self._wandb.init(
                entity=team or None,
                project=project,
                name=job.out.resolve().name,
                id=run_id,
                resume="allow",
                # Its helper process outlives a run, and keeps the folder that it was started in.
                dir=job.out.resolve(),
                config=job.config,
            )
        except self._wandb.Error as error:
            raise GepardError(
                f"Weights & Biases did not start ({first_line(error)}). Run `wandb login`, or set WANDB_MODE=offline."
            ) from error
        # wandb drops a row whose own step is not above its last, and a resumed run takes some steps again. So its step
        # only counts rows, and the charts are drawn against ours.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, scalars: dict[str, float], previews: list[tuple[str, Path]]) -> None:
        audio = {f"preview/{n}": self._wandb.Audio(str(path), caption=text) for n, (text, path) in enumerate(previews)}
        self._run.log(scalars | audio)

    def close(self, has_failed: bool) -> None:
        self._run.finish(exit_code=int(has_failed))


class TensorBoard:
    def __init__(self, job: Job, resumed_step: int) -> None:
        import_extra("tensorboard", "tensorboard")
        from torch.utils.tensorboard import SummaryWriter

        # Steps after the checkpoint are about to be taken again, and purge_step hides what was logged for them.
        self._writer = SummaryWriter(str(job.out / TENSORBOARD_FOLDER), purge_step=resumed_step and resumed_step + 1)

    def log(self, step: int, scalars: dict[str, float], previews: list[tuple[str, Path]]) -> None:
        for name, value in scalars.items():
            if name != "step":
                self._writer.add_scalar(name, value, step)
        for number, (text, path) in enumerate(previews):
            samples, rate = soundfile.read(path, dtype="float32")
            self._writer.add_audio(f"preview/{number}", samples, step, sample_rate=rate)
            # TensorBoard reads text as Markdown. Indented, it is a code block, and stays as it was written.
            self._writer.add_text(f"preview/{number}", f"    {text}", step)

    def close(self, has_failed: bool) -> None:
        self._writer.close()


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
