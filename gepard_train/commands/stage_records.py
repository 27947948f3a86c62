"""Which stages of a recipe are finished, and on what. A stage is redone only when that has changed."""

import shutil
from pathlib import Path
from typing import Any

from gepard_train import console, files
from gepard_train.commands.fingerprints import by_content
from gepard_train.settings import differences, flattened

FORMAT_VERSION = 1
_CHANGE_NO_RESULT = {
    *("out", "overwrite", "device", "workers", "shards", "fail_on_regression"),
    *(f"trainer.{key}" for key in ("accelerator", "devices", "shard_size", "frame_budget", "activation_checkpointing")),
    *(f"trainer.{key}" for key in ("compile", "save_every", "keep", "previews", "log_every", "wandb")),
}


class StageRecord:
    """It lies beside the stage's `out`, so that the command finds that folder as it left it."""

    def __init__(self, config: Any) -> None:
        self.out: Path = config.out
        self._path = files.beside(self.out, "stage.json")
        keys = {key: v for key, v in flattened(config.model_dump(mode="json")).items() if key not in _CHANGE_NO_RESULT}
        inputs = by_content(keys)
        # A path counts by what it holds, so that a project's folder can move.
        self._now = {"keys": {key: value for key, value in keys.items() if key not in inputs}, "inputs": inputs}
        self._before = (
            files.read_stamped(self._path, FORMAT_VERSION) if self._path.is_file() and self.out.exists() else None
        )

    @property
    def has_begun(self) -> bool:
        return self._before is not None

    def changes(self) -> list[str]:
        """Why what is at `out` cannot stand. An unfinished stage judges changed keys itself, and resumes if it can."""
        if self._before is None:
            return []
        before, now = self._before["inputs"], self._now["inputs"]
        changed = [
            f"{key} has changed" for key in sorted(before.keys() | now.keys()) if before.get(key) != now.get(key)
        ]
        return changed + (differences(self._before["keys"], self._now["keys"]) if self.printed is not None else [])

    @property
    def printed(self) -> str | None:
        """What the stage printed as its result. None until it has finished."""
        return self._before["printed"] if self._before else None

    def set_aside(self, folder: Path, reasons: list[str], keep_a_copy: bool) -> None:
        """Stages that go to the same folder still find one another there."""
        folder.mkdir(parents=True, exist_ok=True)
        kept = files.unused_path(folder / self.out.name)
        if keep_a_copy:
            with files.atomic_folder(kept) as scratch:
                shutil.copytree(self.out, scratch, dirs_exist_ok=True)
        else:
            with files.exclusive(self.out):
                self.out.rename(kept)
        self._before = None
        console.say(f"Redoing it: {'; '.join(reasons[:3])}. The earlier result is in {kept}.")

    def write(self, printed: str | None) -> None:
        files.write_json(self._path, {"format_version": FORMAT_VERSION, "printed": printed} | self._now)
