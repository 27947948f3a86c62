"""What a run's folder says about itself, and whether a command may continue it."""

import platform
import uuid
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml

import gepard_train
from gepard_train import console, files
from gepard_train.errors import require
from gepard_train.model.config import lineage_of, read_metadata
from gepard_train.model.sources import RUN_FILE, saved_steps
from gepard_train.scrubbing import scrubbed
from gepard_train.settings import differences
from gepard_train.training.objective import Job

FORMAT_VERSION = 1


def identity_of(job: Job) -> dict[str, Any]:
    """The batch size and the seed are in it because, with the step, they are the position in the data."""
    return {
        "stage": job.stage,
        "trainer": job.trainer.model_dump(include={"batch_size", "seed", "optimiser"}),
    } | job.identity


def open_run(job: Job) -> str:
    """Starts or continues the run, and returns its id."""
    path: Path = job.out / RUN_FILE
    run = {
        "format_version": FORMAT_VERSION,
        "id": uuid.uuid4().hex[:12],
        "identity": identity_of(job),
        "config": job.config,
    }
    if path.is_file() and saved_steps(job.out):
        before = files.read_stamped(path, FORMAT_VERSION)
        conflicts = differences(before["identity"], identity_of(job))
        require(
            not conflicts,
            f"{job.out} holds another run: {'; '.join(conflicts)}. Restore that to resume, or choose another out=.",
        )
        for change in differences(before["config"], job.config):
            console.say(f"Changed since the run was last started: {change}.")
        run["id"] = before["id"]
    else:
        require(
            not (job.out / "final").exists(),
            f"{job.out} holds a finished model, and no checkpoint to resume from. Choose another out=.",
        )
    files.write_json(path, run)
    files.write_text(job.out / "config.yaml", yaml.safe_dump(job.config, sort_keys=False, allow_unicode=True))
    return str(run["id"])


def training_metadata(job: Job, step: int, epoch: float, validation_loss: float | None) -> dict[str, Any]:
    earlier = read_metadata(job.parent.folder) if job.parent else {}
    parent = job.parent and (job.parent.hub_name or f"local checkpoint {job.parent.fingerprint}")
    config = scrubbed(job.config, without=("out", "wandb"))
    this = {"stage": job.stage, "global_step": step, "validation_loss": validation_loss, "data": job.data}
    return {
        "schema_version": 1,
        **this,
        "saved_at": datetime.now(UTC).isoformat(timespec="seconds"),
        "epoch": round(epoch, 4),
        "base_model": earlier.get("base_model") or config.get("model", {}).get("backbone"),
        "finetuned_from": parent,
        "lineage": [*lineage_of(earlier), this | {"finetuned_from": parent}],
        # DPO trains the default voice on its own rollouts. Fine-tuning trains it on other people's speech.
        "voice": earlier.get("voice") if job.stage == "dpo" else None,
        "environment": {"python": platform.python_version(), "gepard_train": gepard_train.__version__}
        | {package: version(package) for package in ("torch", "transformers", "peft")},
        "config": config,
    }
