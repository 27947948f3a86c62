"""What an upload consists of: chosen file by file, so that nothing leaves by lying in the same folder."""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import yaml

from gepard_train import files, hub
from gepard_train.corpus import store
from gepard_train.errors import GepardError, require
from gepard_train.model import tokenizer
from gepard_train.model.config import BACKBONE_FILE, GEPARD_FILE, METADATA_FILE, WEIGHTS_FILE
from gepard_train.model.sources import BASE_FILE, RUN_FILE, STATE_FILE, saved_steps
from gepard_train.scrubbing import TOKEN, scrubbed, scrubbed_text, without_private_keys

Files = dict[str, Path | bytes]
_SERVABLE = (WEIGHTS_FILE, BACKBONE_FILE, GEPARD_FILE, METADATA_FILE, *tokenizer.FILES)
# What an earlier upload may have left that would be taken for a part of this one.
_REPLACED = {
    "model": (*_SERVABLE, "*.safetensors", "*.safetensors.index.json", BASE_FILE, STATE_FILE),
    "dataset": ("data-*.arrow",),
}
# Where a config may hold a path. Its other strings, such as a tokenizer's, can look like one and must stay.
_PATH_KEY = re.compile(r"name_or_path$|_file$|^codec_id$")
_TEXT = (".json", ".jsonl", ".md", ".yaml")
_AS_THEY_ARE = ("metrics.jsonl", "voice.json", "*.parquet", "rollouts/*.parquet", "scores/*.parquet")


@dataclass(frozen=True)
class Payload:
    kind: str  # model or dataset, as the Hub calls them.
    files: Files

    def replaces(self, name: str) -> bool:
        if "/" in name:
            return self.kind == "model" and name.startswith(f"{hub.SNAPSHOT_FOLDER}/")
        return any(fnmatch(name, pattern) for pattern in _REPLACED[self.kind])

    def size_of(self, name: str) -> int:
        content = self.files[name]
        return len(content) if isinstance(content, bytes) else content.stat().st_size

    def check_is_clean(self, token: str | None, folders: list[Path]) -> None:
        """The last guard, for a card of the user's own and for keys that scrubbing does not know."""
        places = {str(path) for folder in (*folders, Path.home()) for path in (folder.absolute(), folder.resolve())}
        starts = "|".join(re.escape(place) for place in places if len(Path(place).parts) > 1)
        for name, content in self.files.items():
            if not name.endswith(_TEXT) or Path(name).name in ("tokenizer.json", "vocab.json"):
                continue
            text = (content if isinstance(content, bytes) else content.read_bytes()).decode(errors="replace")
            require(
                not TOKEN.search(text) and not (token and token in text),
                f"{name} holds an access token, so nothing was uploaded. Take it out, and revoke it if it has spread.",
            )
            if starts and (path := re.search(rf"(?<![\w.])({starts})(?![\w.-])", text)):
                raise GepardError(f"{name} holds the local path {path[0]}, so nothing was uploaded. Take it out.")


def as_json(value: Any) -> bytes:
    return (json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode(errors="backslashreplace")


def _without_paths(tree: Any, key: str = "") -> Any:
    if isinstance(tree, dict):
        return {name: _without_paths(value, name) for name, value in tree.items()}
    return scrubbed_text(tree) if isinstance(tree, str) and _PATH_KEY.search(key) else tree


def cleaned(path: Path) -> Path | bytes:
    """The file itself, unless something had to be taken out of it."""
    is_description = path.name in (METADATA_FILE, "dataset_info.json")
    if not is_description and not path.name.endswith(("config.json", store.CORPUS_FILE)):
        return path
    stored = files.read_json(path)
    clean = scrubbed(stored) if is_description else _without_paths(stored)
    return path if clean == stored else as_json(clean)


def checkpoint_files(folder: Path) -> Files:
    return {name: cleaned(folder / name) for name in _SERVABLE if (folder / name).is_file()}


def corpus_files(corpus: store.Corpus) -> Files:
    """Not its report, which names the files that were rejected."""
    names = (store.CORPUS_FILE, "index.npy", "state.json", "dataset_info.json", *corpus.description["shards"])
    for name in names:
        require(
            store.owns(name) and Path(name).name == name and (corpus.folder / name).is_file(),
            f"The corpus {corpus.folder} is damaged: it lacks {name}. Make it again.",
        )
    for (row_id,) in corpus.columns("id"):
        require(
            not re.match(r"(/|[A-Za-z]:[/\\]).*[/\\]", row_id),
            f"The corpus {corpus.folder} has local paths for ids, such as {row_id}. Make it again from a table without "
            "them: they come from its id column, or from its audio's path.",
        )
    return {name: cleaned(corpus.folder / name) for name in names}


def left_out(folder: Path, payload: Payload) -> Iterator[str]:
    return (path.name for path in sorted(folder.glob("[!.]*")) if path.name not in payload.files)


def _base_record(record: dict[str, Any]) -> dict[str, Any]:
    """Its fingerprint is what identifies it; resuming names it again with checkpoint=."""
    return record if record["on_hub"] else record | {"places": [scrubbed_text(record["places"][-1])]}


def _step_files(step: Path) -> Files:
    from gepard_train.model import shards  # It imports torch, which nothing else here needs.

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
