"""What a recipe's folder records: which stages are finished and on what, and the command that was last given."""

import os
import re
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from gepard_train import console, files, migrations
from gepard_train.corpus.transcribing import MANIFEST, clips_folder
from gepard_train.model.sources import BUILTIN, read_run
from gepard_train.settings import CHANGE_NO_RESULT, differences, flattened
from gepard_train.stages.fingerprints import by_content, named_inputs
from gepard_train.stages.result import Result

FORMAT_VERSION = 2
_COMMAND_FORMAT_VERSION = 1
COMMAND_FILE = ".command.json"
Keys = dict[str, list[str]]  # A key that is repeated has several values.


def _keys_of(config: Any) -> dict[str, Any]:
    keys = {key: v for key, v in flattened(config.model_dump(mode="json")).items() if key not in CHANGE_NO_RESULT}
    functions = [*getattr(config, "rewards", ()), *getattr(config, "measures", ()), getattr(config, "filter", None)]
    keys["the functions' code"] = [function.identity for function in functions if function]
    return keys


def _record_file(out: Path) -> Path:
    return files.beside(out, "stage.json")


def stored_result(out: Path) -> Result | None:
    """What the stage that finished `out` returned then, whether or not its inputs have changed since."""
    path = _record_file(out)
    stored = files.read_stamped(path, FORMAT_VERSION) if path.is_file() and out.exists() else {}
    if stored.get("printed") is None:
        return None
    return Result(out, stored["printed"], stored.get("figures", {}), stored.get("closing", ""))


class StageRecord:
    """It lies beside the stage's `out`, so that the command finds that folder as it left it."""

    def __init__(self, config: Any, followed: Collection[str] = ()) -> None:
        """`followed` are keys that took a later stage's value. Another judge for `eval` must not redo the training."""
        self.out: Path = config.out
        self._path = _record_file(self.out)
        self._followed = set(followed)
        keys = _keys_of(config)
        inputs = by_content(keys)
        # A path counts by what it holds, so that a project's folder can move.
        plain = {key: value for key, value in keys.items() if key not in inputs and key not in followed}
        self._now = {"keys": plain, "inputs": inputs}
        self._paths = {key: set(map(Path, names)) for key, names in named_inputs(keys)}
        self._before = (
            files.read_stamped(self._path, FORMAT_VERSION) if self._path.is_file() and self.out.exists() else None
        )

    def _transcripts(self) -> str:
        """Those that `dataset` wrote beside its corpus. They are its output, and its input the next time."""
        manifests = sorted(clips_folder(self.out).glob(f"*/{MANIFEST}"))
        return files.digest(manifests) if manifests else ""

    @property
    def has_begun(self) -> bool:
        return self._before is not None

    def changes(self, just_made: Collection[Path] = ()) -> list[str]:
        """Why what is at `out` cannot stand. An unfinished stage judges changed keys itself, and resumes if it can."""
        if self._before is None:
            return []
        before, now = self._before["inputs"], self._now["inputs"]
        keys_before = migrations.stage_keys(self._before, read_run(self.out))
        # An input that only one release has a key for is no change, unless this very command has made it anew.
        known = (before.keys() & (now.keys() | self._now["keys"].keys() | self._followed)) | (
            now.keys() & keys_before.keys()
        )
        known |= {key for key, paths in self._paths.items() if not paths.isdisjoint(just_made)}
        changed = [f"{key} has changed" for key in sorted(known) if before.get(key) != now.get(key)]
        if self.result() and self._before.get("transcripts", "") != self._transcripts():
            changed.append("the transcripts were corrected")
        return changed + (differences(keys_before, self._now["keys"]) if self.result() else [])

    def result(self) -> Result | None:
        """What the stage returned, with its paths where they are now. None until it has finished."""
        if self._before is None or self._before["printed"] is None:
            return None
        summary = self._before["printed"].rstrip("\n")
        earlier = [Path(place) for place in migrations.stage_places(self._before, self.out.name)]
        texts = [self._relocated(text, earlier) for text in (summary, self._before.get("closing", ""))]
        return Result(self.out, texts[0], self._before.get("figures", {}), texts[1])

    def _relocated(self, text: str, earlier: list[Path]) -> str:
        """`earlier` is where `out` was, as given and as an absolute path. Its neighbours have moved with it."""
        moves = {
            f"{place.parent}/": f"{(self.out.absolute() if place.is_absolute() else self.out).parent}/"
            for place in reversed(earlier)
        }
        pattern = "|".join(map(re.escape, moves))
        return re.sub(rf"(?<![^\s='])({pattern})", lambda found: moves[found[1]], text) if moves else text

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

    def write(self, result: Result | None) -> None:
        """None marks the stage as begun."""
        places = [str(self.out), str(self.out.absolute())]
        record = {"format_version": FORMAT_VERSION, "places": places, "printed": result and result.summary}
        returned = {"figures": result.figures, "closing": result.closing} if result else {}
        record["transcripts"] = self._transcripts()
        files.write_json(self._path, record | returned | self._now)


def _typed(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return str(value)


def write_command(out: Path, recipe: str, given: Mapping[str, Any]) -> None:
    """A function that was given from Python cannot be typed in a shell, and is left out."""
    listed = {key: value if isinstance(value, list) else [value] for key, value in given.items() if key != "out"}
    keys = {key: list(map(_typed, values)) for key, values in listed.items() if not any(map(callable, values))}
    record = {"format_version": _COMMAND_FORMAT_VERSION, "recipe": recipe, "keys": keys, "given_in": os.getcwd()}
    files.write_json(out / COMMAND_FILE, record)


def read_command(out: Path) -> tuple[str, Keys] | None:
    """With paths that hold from the present working directory."""
    if not (out / COMMAND_FILE).is_file():
        return None
    record = files.read_stamped(out / COMMAND_FILE, _COMMAND_FORMAT_VERSION)

    def from_here(key: str, value: str) -> str:
        there = os.path.join(record["given_in"], value)
        # A folder there may happen to be named like the recipe or the speaker.
        is_a_name = key.endswith("speaker") or value == BUILTIN or (key == "recipe" and not os.path.isfile(there))
        has_moved = record["given_in"] != os.getcwd()
        return there if has_moved and value and not is_a_name and os.path.exists(there) else value

    keys = {key: [from_here(key, value) for value in values] for key, values in record["keys"].items()}
    return from_here("recipe", record["recipe"]), keys
