"""The files of a `checkpoint-N/`: each rank's rows of every tensor, and a `state.json` that vouches for them.

They are plain safetensors, so resuming unpickles nothing, and any number of ranks can read what another wrote.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gepard_train import files
from gepard_train.errors import require
from gepard_train.model.checkpoint import read_tensors
from gepard_train.model.sources import STATE_FILE
from gepard_train.model.text_rows import with_whole_table

# Version 2 may hold the text table in parts: see `text_rows`.
FORMAT_VERSION = 2
WEIGHTS = "weights/"


def shard_path(folder: Path, shard: int) -> Path:
    return folder / f"shard-{shard:05d}.safetensors"


def read_state(folder: Path) -> dict[str, Any]:
    return files.read_stamped(folder / STATE_FILE, FORMAT_VERSION)


def check_sound(folder: Path) -> None:
    for name, expected in read_state(folder)["digests"].items():
        require(
            (folder / name).is_file() and files.digest([folder / name]) == expected,
            f"{folder / name} is missing, cut off or altered. Use an earlier checkpoint of that run.",
        )


class ShardReader:
    def __init__(self, folder: Path) -> None:
        self._shards = [read_tensors(shard_path(folder, shard)) for shard in range(read_state(folder)["shards"])]

    def __contains__(self, name: str) -> bool:
        return name in self._shards[0]

    def rows(self, name: str, start: int = 0, stop: int | None = None) -> Tensor:
        """A range of the whole tensor's first dimension. Only those rows are read from disk."""
        parts, offset = [], 0
        for shard in self._shards:
            if name in shard:
                parts.append(shard[name][max(start - offset, 0) : None if stop is None else max(stop - offset, 0)])
                offset += len(shard[name])
        return torch.cat(parts)

    def weights(self) -> dict[str, Tensor]:
        names = [name for name in self._shards[0] if name.startswith(WEIGHTS)]
        return with_whole_table({name.removeprefix(WEIGHTS): self.rows(name) for name in names})
