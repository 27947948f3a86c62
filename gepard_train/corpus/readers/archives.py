"""Unpacking ZIP and tar files. Only plain files are written, only inside the folder given, and only so much."""

import lzma
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO

from gepard_train import console, files
from gepard_train.corpus.readers.folder import MAX_FILES, Folder
from gepard_train.errors import GepardError, first_line, require, some

ENDINGS = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
# Speech packs to about half. Any archive may reach the allowance, since silence and text pack far better.
_MOST_EXPANSION = 100
_ALLOWANCE_BYTES = 1 << 30
_FILES_BESIDE = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".list", ".lab", ".srt", ".vtt", ".parquet")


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


def unpacked(folder: Folder, workspace: Path) -> Folder:
    """The archives of a folder, with the manifests beside them, in `workspace`. They are kept for the next build."""
    source = folder.root
    archives = [path for path in folder.files if is_archive(path)]
    beside = [path for path in folder.files if path.suffix.lower() in _FILES_BESIDE]
    is_one = len(archives) == 1 and not beside
    stamp = repr([(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in (*archives, *beside)])
    root = workspace / (_stem(archives[0]) if is_one else source.resolve().name)
    if (root / ".stamp").is_file() and (root / ".stamp").read_text(encoding="utf-8") == stamp:
        return Folder(root)
    console.say(f"Unpacking {some(archives, 2)} into {root}.")
    with files.atomic_folder(root) as scratch:
        for archive in archives:
            extract(archive, scratch if is_one else scratch / archive.parent.relative_to(source) / _stem(archive))
        for path in beside:
            (scratch / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, scratch / path.relative_to(source))
        files.write_text(scratch / ".stamp", stamp)
    return Folder(root)
