"""Sources at a URL, through fsspec. WebDataset and Parquet shards are streamed, and other files are copied first."""

import glob
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from gepard_train import console, files
from gepard_train.corpus.config import ReaderConfig
from gepard_train.corpus.readers import huggingface, manifests, webdataset
from gepard_train.corpus.readers.archives import is_archive
from gepard_train.corpus.readers.clip import Clip, Reading
from gepard_train.corpus.readers.folder import Folder, is_audio
from gepard_train.corpus.readers.hub_datasets import chosen_files
from gepard_train.corpus.readers.shards import in_file_system, stamp_in
from gepard_train.errors import GepardError, first_line, require

_STAMPS_FILE = ".stamps.json"
_FILES_BETWEEN_SAVES = 5_000


def is_url(name: str) -> bool:
    return bool(re.match(r"[a-z][a-z0-9+]+://", name))


def path_in(url: str) -> Path:
    """Up to its first pattern. It serves only to name things."""
    parts = takewhile(lambda part: not glob.has_magic(part), url.partition("://")[2].split("/"))
    return Path("/source", *(part for part in parts if part != ".."))


@contextmanager
def _url_errors(url: str) -> Iterator[None]:
    try:
        yield
    except GepardError:
        raise
    except Exception as error:  # Each file system has errors of its own. A missing one names the package to install.
        raise GepardError(
            f"source={url} cannot be read ({first_line(error)}). Check the address and your access to it."
        ) from error


class Listing(NamedTuple):
    system: Any
    root: str  # The folder above every file.
    stamps: dict[str, str]  # By each file's name within that.


def listing(url: str) -> Listing:
    """Of a folder, a pattern such as train/*.tar, or one file."""
    from fsspec.core import url_to_fs

    with _url_errors(url):
        system, path = url_to_fs(url)
        if glob.has_magic(path):
            root, found = re.split(r"[*?\[]", path)[0].rpartition("/")[0], system.glob(path, detail=True)
        elif system.isdir(path):
            root, found = path.rstrip("/"), system.find(path, detail=True)
        else:
            root, found = path.rpartition("/")[0], {path: system.info(path)}
    stamps = {
        name.removeprefix(root).lstrip("/"): stamp_in(one) for name, one in found.items() if one["type"] == "file"
    }
    # Hidden files are not input, and a name with .. must not lead out of the folder for the copy.
    shown = sorted(name for name in stamps if not any(part.startswith(".") for part in PurePosixPath(name).parts))
    require(shown, f"source={url} holds no files. Check the address.")
    return Listing(system, root, {name: stamps[name] for name in shown})


def _copied(url: str, found: Listing, workspace: Path) -> Folder:
    """Only what is new or has changed is fetched."""
    root = workspace / path_in(f"://{found.root}").name
    known = files.read_json(root / _STAMPS_FILE) if (root / _STAMPS_FILE).is_file() else {}
    wanted = [name for name, stamp in found.stamps.items() if known.get(name) != stamp or not (root / name).is_file()]
    if wanted:
        console.say(f"Copying {len(wanted):,} files of {url} into {root}.")
    for start in range(0, len(wanted), _FILES_BETWEEN_SAVES):
        names = wanted[start : start + _FILES_BETWEEN_SAVES]
        for folder in {(root / name).parent for name in names}:
            folder.mkdir(parents=True, exist_ok=True)
        with _url_errors(url):
            found.system.get([f"{found.root}/{name}" for name in names], [str(root / name) for name in names])
        known |= {name: found.stamps[name] for name in names}
        files.write_json(root / _STAMPS_FILE, known)
    for name in known.keys() - found.stamps.keys():  # A manifest would still find them.
        (root / name).unlink(missing_ok=True)
    return Folder(root, only=[root / name for name in found.stamps])


def _streamed(url: str, clips: Iterable[Clip]) -> Iterator[Clip]:
    with _url_errors(url):
        yield from clips


def fetch(url: str, config: ReaderConfig, workspace: Path, notes: list[str]) -> Reading | Folder:
    """The rows of its shards, or a folder with a copy of its files."""
    found = listing(url)
    if list(found.stamps) == [path_in(url).name] and url.lower().endswith(manifests.SUFFIXES) and not is_archive(url):
        return _copied(url, listing(url.rpartition("/")[0]), workspace)  # A manifest's recordings lie beside it.
    tables = [name for name in found.stamps if name.endswith(".parquet") and Path(name).stem != "metadata"]
    packed = tables or [name for name in found.stamps if name.lower().endswith(webdataset.ENDINGS)]
    if not packed or any(map(is_audio, found.stamps)):
        return _copied(url, found, workspace)
    paths = [f"{found.root}/{name}" for name in chosen_files(packed, config, url, notes)]
    shards = [in_file_system(found.system.unstrip_protocol(path), found.system, path) for path in paths]
    with _url_errors(url):
        if tables:
            reading = huggingface.read_tables(shards, Folder(Path(url), only=[]), config)
        elif webdataset.is_webdataset(shards[0]):
            reading = webdataset.reading_of(shards, config)
        else:
            return _copied(url, found, workspace)
    read = {path.removeprefix(f"{found.root}/") for path in paths}
    reason = "it lies beside the shards that were read; give it as a source of its own"
    reading.unused = {name: reason for name in found.stamps if name not in read}
    return replace(reading, clips=_streamed(url, reading.clips))
