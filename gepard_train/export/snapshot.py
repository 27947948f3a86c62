"""A run's newest step with all that resuming needs, and nothing that tells of its owner's machine."""

import hashlib
from pathlib import Path
from typing import Any

import yaml

from gepard_train import files, hub
from gepard_train.errors import require
from gepard_train.export.parcel import Files, as_json, cleaned
from gepard_train.model import shards
from gepard_train.model.sources import BASE_FILE, RUN_FILE, STATE_FILE, saved_steps
from gepard_train.scrubbing import scrubbed, scrubbed_text, without_private_keys

_AS_THEY_ARE = ("metrics.jsonl", "voice.json", "*.parquet", "rollouts/*.parquet", "scores/*.parquet")


def _base_record(record: dict[str, Any]) -> dict[str, Any]:
    """Its fingerprint is what identifies it; resuming names it again with checkpoint=."""
    return record if record["on_hub"] else record | {"places": [scrubbed_text(record["places"][-1])]}


def _step_files(step: Path) -> Files:
    shards.check_sound(step)
    state = shards.read_state(step)
    found = {name: cleaned(step / name) for name in state["digests"]}
    if BASE_FILE in found:
        found[BASE_FILE] = as_json(_base_record(files.read_json(step / BASE_FILE)))
    for name, content in found.items():
        if isinstance(content, bytes):  # As `files.digest` will find it.
            state["digests"][name] = hashlib.sha256(hashlib.sha256(content).digest()).hexdigest()[:32]
    return {f"{step.name}/{name}": content for name, content in (found | {STATE_FILE: as_json(state)}).items()}


def _records(run: Path) -> Files:
    record = files.read_json(run / RUN_FILE)
    config = scrubbed(record["config"], without=("out", "wandb"))
    found: Files = {
        RUN_FILE: as_json(record | {"identity": without_private_keys(record["identity"]), "config": config}),
        "config.yaml": yaml.safe_dump(config, sort_keys=False, allow_unicode=True).encode(),
    }
    for name in ("dpo.json", "pairs.json", "scores/judges.json"):
        if (run / name).is_file():
            stored = files.read_json(run / name)
            stored |= {key: without_private_keys(stored[key]) for key in ("settings", "judges") if key in stored}
            if isinstance(stored.get("checkpoint"), dict):
                stored["checkpoint"] = _base_record(stored["checkpoint"])
            found[name] = as_json(stored)
    return found


def snapshot_files(run: Path) -> Files:
    require(
        (run / RUN_FILE).is_file() and saved_steps(run),
        f"{run} is not a run with a saved step, so it has no snapshot. Give the run's folder as snapshot=.",
    )
    found: Files = {path.relative_to(run).as_posix(): path for name in _AS_THEY_ARE for path in sorted(run.glob(name))}
    found |= _records(run) | _step_files(saved_steps(run)[-1])
    return {f"{hub.SNAPSHOT_FOLDER}/{name}": content for name, content in found.items()}
