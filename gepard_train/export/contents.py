"""A checkpoint as vLLM would find it: its files as they are, with nothing repaired or assumed."""

import codecs
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from gepard_train import files, hub
from gepard_train.errors import require
from gepard_train.model.config import BACKBONE_FILE, GEPARD_FILE, WEIGHTS_FILE
from gepard_train.model.headers import Stored, read_header
from gepard_train.model.sources import DESCRIPTIONS, Source, locate, within_run


@dataclass(frozen=True)
class Contents:
    source: Source
    # For each safetensors file, its tensors. vLLM loads every such file in the folder.
    headers: dict[str, dict[str, Stored]]
    # A repo's weights are not downloaded, only their header.
    has_values: bool = True

    @classmethod
    def of_folder(cls, source: Source) -> "Contents":
        return cls(source, {path.name: read_header(path) for path in sorted(source.folder.glob("*.safetensors"))})

    @property
    def folder(self) -> Path:
        return self.source.folder

    @property
    def tensors(self) -> dict[str, Stored]:
        return self.headers[WEIGHTS_FILE]

    @cached_property
    def backbone(self) -> dict[str, Any]:
        return files.read_json(self.folder / BACKBONE_FILE)

    @cached_property
    def gepard(self) -> dict[str, Any]:
        return files.read_json(self.folder / GEPARD_FILE)

    @property
    def cloning(self) -> dict[str, Any]:
        return self.gepard.get("voice_cloning") or {}

    @property
    def slots(self) -> int:
        """As Omni counts them: it does not look at `voice_cloning.enabled`."""
        return (self.cloning.get("compressor") or {}).get("num_queries", 8)

    def has_byte_order_mark(self, name: str) -> bool:
        with (self.folder / name).open("rb") as file:
            return file.read(3) == codecs.BOM_UTF8


def _of_repo(source: Source) -> Contents:
    from huggingface_hub import HfApi

    api, (repo, _), commit = HfApi(), hub.split_revision(source.name), source.folder.name
    headers = {}
    with hub.download_errors(source.name):
        for name in api.list_repo_files(repo, revision=commit):
            if name.endswith(".safetensors") and "/" not in name:
                tensors = api.parse_safetensors_file_metadata(repo, name, revision=commit).tensors
                headers[name] = {key: Stored(t.dtype, tuple(t.shape), (0, 0)) for key, t in tensors.items()}
    return Contents(source, headers, has_values=False)


def find_contents(name: str, with_weights: bool) -> Contents:
    patterns = (*DESCRIPTIONS, "*.safetensors") if with_weights else DESCRIPTIONS
    source = within_run(Source(name, locate(name, "checkpoint", patterns)))
    require(source.folder.is_dir(), f"checkpoint={name} is a file. Give the folder that holds it.")
    if with_weights or source.is_builtin or Path(name).expanduser().exists():
        return Contents.of_folder(source)
    # A repo that holds a whole run has its checkpoint further in.
    return _of_repo(source) if source.hub_name else find_contents(name, with_weights=True)
