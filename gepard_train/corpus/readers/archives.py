"""Unpacking ZIP and tar files. Only plain files are written, only inside the folder given, and only so much."""

import lzma
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import IO

from gepard_train import console, files
from gepard_train.corpus.readers.folder import MAX_FILES, Folder, is_audio, is_notes
from gepard_train.errors import GepardError, first_line, require, some

ENDINGS = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
# Speech packs to about half. Any archive may reach the allowance, since silence and text pack far better.
_MOST_EXPANSION = 100
_ALLOWANCE_BYTES = 1 << 30


def is_archive(path: Path | str) -> bool:
    return str(path).lower().endswith(ENDINGS)


def _stem(archive: Path) -> str:
    return archive.name[: -max(len(ending) for ending in ENDINGS if archive.name.lower().endswith(ending))]


@contextmanager
def archive_errors(name: object) -> Iterator[None]:
    try:
        yield
    # zipfile raises RuntimeError for a password, and its subclass for a method that it lacks.
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError) as error:
        raise GepardError(
            f"{name} cannot be unpacked ({first_line(error)}). Copy it again, or unpack it yourself."
        ) from error


def _zip_name(member: zipfile.ZipInfo) -> str:
    """macOS and Linux write UTF-8 names without the flag that says so, and zipfile then reads them as code page 437."""
    if member.flag_bits & 0x800:
        return member.filename
    name = member.filename.encode("cp437", "replace").decode("utf-8", "replace")
    return member.filename if "\ufffd" in name or "?" in name else name


def _members(archive: Path) -> Iterator[tuple[str, int, IO[bytes]]]:
    """Names, sizes and contents. Neither library reads more of a member than its stated size."""
    if archive.suffix.lower() == ".zip":
        with zipfile.ZipFile(archive) as packed:
            for entry in packed.infolist():
                if not entry.is_dir():
                    with packed.open(entry) as content:
                        yield _zip_name(entry), entry.file_size, content
        return
    with tarfile.open(archive, "r|*") as tar:
        for member in tar:
            if member.isfile() and (file := tar.extractfile(member)):
                yield member.name, member.size, file


def extract(archive: Path, folder: Path) -> None:
    room = max(_MOST_EXPANSION * archive.stat().st_size, _ALLOWANCE_BYTES)
    with archive_errors(archive):
        for count, (name, size, content) in enumerate(_members(archive), 1):
            parts = [part for part in PurePosixPath(name.replace("\\", "/")).parts if part.strip("/")]
            require(
                parts and ".." not in parts and ":" not in parts[0][:2],
                f"{archive} holds '{name[:200]}', which would lie outside its folder. Unpack what you need yourself.",
            )
            room -= size
            require(
                room >= 0 and count <= MAX_FILES,
                f"{archive} unpacks to over {_MOST_EXPANSION} times its size, or over {MAX_FILES:,} files. If that is "
                "right, unpack it yourself.",
            )
            # The folder has the archive's name already.
            target = folder.joinpath(*(parts[1:] if len(parts) > 1 and parts[0] == _stem(archive) else parts))
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("wb") as file:
                shutil.copyfileobj(content, file)


def _is_unpacked(archive: Path, loose: set[tuple[str, int]]) -> bool:
    """Whether most of its recordings lie in the source already, by their names and sizes. The first few tell."""
    with archive_errors(archive):
        names = ((PurePosixPath(name).name, size) for name, size, _ in _members(archive))
        first = list(islice((one for one in names if is_audio(one[0]) and not one[0].startswith(".")), 20))
    return sum(one in loose for one in first) > len(first) / 2


def unpacked(folder: Folder, workspace: Path) -> Folder:
    """The folder, with what its archives hold in their place. That is kept in `workspace` for the next build."""
    loose = {(path.name, path.stat().st_size) for path in folder.audio}
    copies = [path for path in folder.files if loose and is_archive(path) and _is_unpacked(path, loose)]
    archives = [path for path in folder.files if is_archive(path) and path not in copies]
    others = [path for path in folder.files if not is_archive(path)]
    is_one = len(archives) == 1 and all(map(is_notes, others))
    stamp = repr([(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in archives])
    root = workspace / (_stem(archives[0]) if is_one else folder.root.resolve().name)
    if archives and not ((root / ".stamp").is_file() and (root / ".stamp").read_text(encoding="utf-8") == stamp):
        console.say(f"Unpacking {some(archives, 2)} into {root}.")
        with files.atomic_folder(root) as scratch:
            for archive in archives:
                extract(
                    archive, scratch if is_one else scratch / Path(folder.relative(archive)).parent / _stem(archive)
                )
            files.write_text(scratch / ".stamp", stamp)
    inside = Folder(root).files if archives else []
    whole = Folder(root if is_one else folder.root, only=[*others, *inside], unpacked=root)
    whole.unused |= dict.fromkeys(copies, "its recordings lie unpacked in the source too")
    return whole
