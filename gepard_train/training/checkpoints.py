"""Saving, finding and rotating a run's `checkpoint-N/` folders."""

import math
import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from gepard_train import console, files
from gepard_train.errors import GepardError, require
from gepard_train.model import lora, shards, speakers, text_rows
from gepard_train.model.checkpoint import write_description, write_tensors
from gepard_train.model.config import METADATA_FILE
from gepard_train.model.sources import BASE_FILE, STATE_FILE, saved_steps, step_of
from gepard_train.training.job import Job
from gepard_train.training.optimiser import LossScaling, Optimiser
from gepard_train.training.ranks import Ranks, local_part

_WINDOW_STEPS = 20
# The mean of fewer clips says more about those clips than about the model.
_FEWEST_CLIPS = 16


@dataclass
class LossTrend:
    """For noticing a loss that stays finite but climbs, as it does when the rate is far too high."""

    steps: int = 0
    mean: float = 0.0
    first: float | None = None
    lowest: float | None = None
    # A step from when the mean was lowest, and its loss. Its batch can be measured again, free of a new batch's luck.
    probe_step: int | None = None
    probe_loss: float = 0.0

    def add(self, step: int, loss: float, batch_size: int) -> None:
        self.steps += 1
        self.mean += (loss - self.mean) / min(self.steps, _WINDOW_STEPS)
        if self.steps * batch_size >= _FEWEST_CLIPS:
            self.first = self.mean if self.first is None else self.first
            self.lowest = self.mean if self.lowest is None else min(self.lowest, self.mean)
        if self.probe_step is None or loss <= self.mean == self.lowest:
            self.probe_step = step
            self.probe_loss = loss

    def rise_to(self, loss: float) -> float:
        """How far `loss` is above the lowest recent mean, as a share of the first loss.

        Against the lowest itself, a harmless wobble near zero would look large.
        """
        return (loss - self.lowest) / self.first if self.first and self.lowest is not None else 0.0


@dataclass
class Progress:
    """Batches, rate and dropout all follow from the seed and `step`, so this is all the state beside the tensors."""

    step: int = 0
    skipped: int = 0
    validation_loss: float | None = None
    trend: LossTrend = field(default_factory=LossTrend)
    scaling: LossScaling = field(default_factory=LossScaling)


def _tensors(job: Job, optimiser: Optimiser) -> dict[str, Tensor]:
    weights = job.model.state_dict() if job.saves_every_weight else optimiser.parameters
    if isinstance(table := job.model.decoder.backbone.embed_tokens, text_rows.UsedRows):
        weights = {**weights, text_rows.WHOLE: table.whole}
    return {shards.WEIGHTS + name: tensor for name, tensor in weights.items()} | optimiser.moments()


def _describe(job: Job, folder: Path, final_place: Path, metadata: dict[str, Any]) -> None:
    write_description(job.model, folder)
    files.write_json(folder / METADATA_FILE, metadata)
    speakers.write_references(folder, job.speakers)
    if adapter := lora.attached_config(job.model):
        assert job.parent is not None
        adapter.save_pretrained(str(folder))
        files.write_json(folder / BASE_FILE, job.parent.as_base_of(final_place))


def save(job: Job, optimiser: Optimiser, ranks: Ranks, progress: Progress, metadata: dict[str, Any]) -> None:
    """The folder gets its name only when every rank has written, so one that has the name is whole."""
    folder, scratch = job.out / f"checkpoint-{progress.step}", job.out / ".checkpoint.partial"
    tensors = _tensors(job, optimiser)
    broken = torch.stack([~local_part(tensor).isfinite().all().to(ranks.device) for tensor in tensors.values()]).sum()
    require(
        not ranks.sum(broken),
        f"The weights are no longer numbers at step {progress.step}, and were not saved. Lower trainer.learning_rate "
        "and give the command again: it resumes from the last checkpoint.",
    )
    try:
        if ranks.is_first:
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir()
            _describe(job, scratch, folder, metadata)
        written = list(scratch.iterdir()) if ranks.is_first else []
        ranks.barrier()
        if ranks.rank < ranks.shards:  # The other replicas hold the same.
            own = {name: local_part(t).cpu() for name, t in tensors.items() if ranks.is_first or isinstance(t, DTensor)}
            written.append(shards.shard_path(scratch, ranks.rank))
            write_tensors(own, written[-1])
        for path in written:
            files.sync(path)
        digests = ranks.gathered({path.name: files.digest([path]) for path in written})
        if ranks.is_first:
            state = {"format_version": shards.FORMAT_VERSION, "shards": ranks.shards} | asdict(progress)
            files.write_json(
                scratch / STATE_FILE, state | {"digests": {n: d for one in digests for n, d in one.items()}}
            )
            scratch.rename(folder)
            files.sync(job.out)
    except (OSError, GepardError) as error:
        shutil.rmtree(scratch, ignore_errors=True)
        raise GepardError(
            f"Step {progress.step} could not be saved: {str(error).rstrip('.')}. Earlier checkpoints are intact, and "
            "the same command resumes from the newest."
        ) from error


def best_step(run: Path) -> Path | None:
    losses = {}
    for folder in saved_steps(run):
        try:
            loss = shards.read_state(folder)["validation_loss"]
        except GepardError:
            continue
        if loss is not None and math.isfinite(loss):
            losses[folder] = loss
    return min(losses, key=losses.__getitem__, default=None)


def rotate(run: Path, keep: int, chosen_step: int | None = None) -> None:
    """Keeps the newest, the one with the lowest validation loss, and the one that listening has chosen."""
    best, doomed = best_step(run), run / ".checkpoint.removing"
    for folder in saved_steps(run)[:-keep]:
        if folder != best and step_of(folder) != chosen_step:
            shutil.rmtree(doomed, ignore_errors=True)
            shutil.rmtree(folder.rename(doomed))  # Renamed first, so that a kill leaves no half of a checkpoint.


def newest_sound(run: Path) -> Path | None:
    """Damaged checkpoints after it are renamed, never deleted."""
    damaged: dict[Path, GepardError] = {}
    for folder in reversed(saved_steps(run)):
        try:
            shards.check_sound(folder)
        except files.NewerFormat:
            raise
        except GepardError as error:
            damaged[folder] = error
            continue
        for bad in damaged:
            aside = bad.rename(files.unused_path(bad.with_name(f"damaged-{bad.name}")))
            console.say(f"{bad.name} is damaged, and is now {aside.name}. Falling back to {folder.name}.")
        return folder
    require(not damaged, f"Every checkpoint in {run} is damaged. Restore one from a backup, or choose another out=.")
    return None


def uses_muon(job: Job, saved: Path | None) -> bool:
    """A run keeps the optimiser whose state it has."""
    if saved is None:
        return job.trainer.optimiser == "muon"
    reader = shards.ShardReader(saved)
    return any(f"momentum/{name}" in reader for name, _ in job.model.named_parameters())


@torch.no_grad()
def restore(folder: Path, job: Job, optimiser: Optimiser, ranks: Ranks) -> Progress:
    reader, state = shards.ShardReader(folder), shards.read_state(folder)
    for name, tensor in _tensors(job, optimiser).items():
        own, start = local_part(tensor), ranks.first_row(tensor)
        require(name in reader, f"{folder} lacks {name}: it belongs to another run. Choose another out=.")
        if len(own):
            own.copy_(reader.rows(name, start, start + len(own)))
    optimiser.set_updates(state["step"] - state["skipped"])
    trend = LossTrend(**state.get("trend", {}))
    scaling = LossScaling(**state.get("scaling", {}))
    return Progress(step_of(folder), state["skipped"], state["validation_loss"], trend, scaling)
