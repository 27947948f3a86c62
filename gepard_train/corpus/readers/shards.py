"""Files that hold many rows each, on disk or at a URL. They are streamed, and a cluster reads them side by side."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from gepard_train.corpus.config import ReaderConfig

# What file systems call the mark that changes with a file's content. The first that one has is used.
_MARKS = ("ETag", "etag", "md5Hash", "blob_id", "mtime", "LastModified", "last_modified", "updated", "created")
_READING_KEYS = {"audio_column", "text_column", "speaker_column", "encoding"}


class Shard(NamedTuple):
    name: str
    open: Callable[[], IO[bytes]]
    stamp: Callable[[], str]  # It changes when the file does.

    def identity(self, config: ReaderConfig) -> str:
        """All that its rows depend on."""
        return repr((self.name, self.stamp(), config.model_dump(include=_READING_KEYS)))


def _opened(path: Path) -> IO[bytes]:
    return path.open("rb")


def _stamp_on_disk(path: Path) -> str:
    found = path.stat()
    return f"{found.st_size} {found.st_mtime_ns}"


def on_disk(path: Path) -> Shard:
    return Shard(str(path), partial(_opened, path), partial(_stamp_on_disk, path))


def stamp_in(details: Mapping[str, Any]) -> str:
    """From what fsspec says of a file."""
    return f"{details.get('size')} {next((details[mark] for mark in _MARKS if details.get(mark)), '')}"


def _stamp_at(system: Any, path: str) -> str:
    return stamp_in(system.info(path))


def in_file_system(name: str, system: Any, path: str) -> Shard:
    return Shard(name, partial(system.open, path, "rb"), partial(_stamp_at, system, path))
