"""What a run's folder says about itself, and whether a command may continue it."""

import platform
import uuid
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

import yaml

import gepard_train
from gepard_train import console, files
from gepard_train.errors import require
from gepard_train.model.config import lineage_of, read_metadata
from gepard_train.model.sources import RUN_FILE, RUN_FORMAT_VERSION, read_run
from gepard_train.scrubbing import scrubbed
from gepard_train.settings import differences
from gepard_train.training.history import text_hash
from gepard_train.training.job import Job

# The starts of the keys that resuming may change, and that decide what a step does to the weights.
_SHAPE_THE_UPDATES = (
    *("data.", "loss.", "lora.", "beta ", "chosen_weight ", "kl.", "reward.", "rewards ", "sample."),
    *(
        f"trainer.{key}"
        for key in ("learning_rate", "rates", "warmup", "weight_decay", "beta2", "epsilon", "clip_norm")
    ),
)


def identity_of(job: Job) -> dict[str, Any]:
    """The batch size and the seed are in it because, with the step, they are the position in the data."""
    return {
        "stage": job.stage,
        "trainer": job.trainer.model_dump(include={"batch_size", "seed", "optimiser"}),
    } | job.identity


def _write(job: Job, run_id: str, began_with: str = gepard_train.__version__) -> None:
    run = {"format_version": RUN_FORMAT_VERSION, "id": run_id, "began_with": began_with}
    files.write_json(job.out / RUN_FILE, run | {"identity": identity_of(job), "config": job.config})
    files.write_text(job.out / "config.yaml", yaml.safe_dump(job.config, sort_keys=False, allow_unicode=True))


def check_run(job: Job) -> str:
    """Starts the run, or checks that the one in its folder is the same. Returns its id."""
    if before := read_run(job.out):
        conflicts = differences(before["identity"], identity_of(job))
        require(
            not conflicts,
            f"{job.out} holds another run: {'; '.join(conflicts)}. Restore that to resume, or choose another out=.",
        )
        return str(before["id"])
    require(
        not (job.out / "final").exists(),
        f"{job.out} holds a finished model, and no checkpoint to resume from. Choose another out=.",
    )
    run_id = uuid.uuid4().hex[:12]
    _write(job, run_id)
    return run_id


def record_run(job: Job, run_id: str, is_finished: bool) -> None:
    """A changed setting applies to the steps that are left. With none left it would do nothing, so it is refused."""
    if not (before := read_run(job.out)):
        return
    changes = differences(before["config"], job.config)
    too_late = [change for change in changes if change.startswith(_SHAPE_THE_UPDATES)]
    require(
        not (is_finished and too_late),
        f"{job.out} has finished training, so this would change nothing: {'; '.join(too_late)}. Choose another out= to "
        "train with it from the start. To go on with it, raise trainer.steps, or after an early stop add "
        "listen.patience=null.",
    )
    for change in changes:
        console.say(f"Changed since the run was last started: {change}.")
    if before["retired"] and not is_finished:
        console.say(f"The run goes on without {' and '.join(before['retired'])}, which this release no longer has.")
    _write(job, run_id, before["began_with"])


def training_metadata(job: Job, step: int, epoch: float, validation_loss: float | None) -> dict[str, Any]:
    before = job.continues or job.parent
    earlier = read_metadata(before.folder) if before else {}
    parent = job.parent and job.parent.as_parent
    config = scrubbed(job.config, without=("out", "wandb"))
    listened_to = job.listener.texts if job.listener else []
    this = {"stage": job.stage, "global_step": step, "validation_loss": validation_loss, "data": job.data}
    return {
        "schema_version": 1,
        **this,
        "saved_at": datetime.now(UTC).isoformat(timespec="seconds"),
        "epoch": round(epoch, 4),
        "base_model": earlier.get("base_model") or config.get("model", {}).get("backbone"),
        "finetuned_from": parent,
        "preset": earlier.get("preset") or config.get("preset"),
        # `eval` leaves these texts out, wherever the model has been copied to.
        "listened_to": sorted({*earlier.get("listened_to", ()), *map(text_hash, listened_to)}),
        "lineage": [*lineage_of(earlier), this | {"finetuned_from": parent}],
        # The other methods train the default voice on its own speech. Fine-tuning trains it on other people's speech.
        "voice": None if job.stage == "sft" else earlier.get("voice"),
        "environment": {"python": platform.python_version(), "gepard_train": gepard_train.__version__}
        | {package: version(package) for package in ("torch", "transformers", "peft")},
        "config": config,
    }
