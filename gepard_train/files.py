"""Finding shipped files, writing that survives a crash, and reading that names the file when it fails."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from gepard_train.errors import GepardError, first_line, require


def shipped(*parts: str) -> Path:
    """A wheel carries these folders inside the package; a checkout has them beside it."""
    package = Path(__file__).resolve().parent
    root = package if (package / "conf").is_dir() else package.parent
    return root.joinpath(*parts)


class NewerFormat(GepardError):
    """The file is sound, but a later release wrote it."""


def sync(path: Path) -> None:
    if path.is_dir() and os.name == "nt":
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def beside(path: Path, suffix: str) -> Path:
    """A hidden neighbour of `path`: on the same file system, so that renaming it is atomic."""
    path = Path(os.path.abspath(path))
    return path.with_name(f".{path.name}.{suffix}")


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yields a scratch path, which becomes `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = beside(path, f"{os.getpid()}.partial")
    try:
        yield scratch
        sync(scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yields an empty folder, which takes the place of `path` only if the block succeeds."""
    path = path.resolve()  # Replace what a link points to, not the link.
    scratch, old = beside(path, "partial"), beside(path, "old")
    restore_folder(path)
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    try:
        yield scratch
        for written in scratch.rglob("*"):
            sync(written)
        if path.exists():
            shutil.rmtree(old, ignore_errors=True)
            path.rename(old)
        scratch.rename(path)
        sync(path.parent)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def carry_over(old: Path, new: Path, is_replaced: Callable[[str], bool]) -> None:
    """Copies what a user has put into a folder of ours, so that replacing the folder does not lose it."""
    for path in old.iterdir() if old.is_dir() else ():
        if not is_replaced(path.name):
            (shutil.copytree if path.is_dir() else shutil.copy2)(path, new / path.name)


def restore_folder(path: Path) -> None:
    """Undo a replacement that was killed between its two renames."""
    old = beside(path.resolve(), "old")
    if old.is_dir() and not path.exists():
        old.rename(path)


def is_vacant(folder: Path) -> bool:
    return not folder.exists() or (
        folder.is_dir() and all(entry.name.startswith(".") and entry.suffix == ".partial" for entry in folder.iterdir())
    )


def check_output_folder(folder: Path, kind: str, is_ours: bool) -> None:
    """A stage writes only into a folder that is empty, or that holds its own kind of result."""
    require(
        is_ours or is_vacant(folder),
        f"out={folder} holds other files, and is not {kind}. Choose an empty or new folder.",
    )


def check_output_file(path: Path, overwrite: bool) -> None:
    require(not path.is_dir(), f"out={path} is a folder. Give a file name.")
    require(overwrite or not path.exists(), f"{path} already exists. Choose another out=, or add overwrite=true.")


def unused_path(path: Path) -> Path:
    """`path`, or the first of name-2, name-3, ... that is free."""
    candidate, number = path, 1
    while candidate.exists():
        number += 1
        candidate = path.with_stem(f"{path.stem}-{number}")
    return candidate


@contextmanager
def exclusive(folder: Path, lock_file: Path | None = None) -> Iterator[None]:
    """Refuses a second process. The system frees the lock when its holder dies."""
    path = lock_file or beside(folder.resolve(), "lock")
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path, timeout=0, is_singleton=True)  # A singleton, so that a stage may lock inside its pipeline.
    try:
        lock.acquire()
    except Timeout:
        raise GepardError(f"Another process is writing to {folder}. Wait for it, or choose another out=.") from None
    try:
        yield
    finally:
        lock.release()


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        raise GepardError(f"{path} is missing. Restore it, or make {path.parent} again.") from None
    except ValueError as error:
        raise GepardError(f"{path} is not valid JSON ({first_line(error)}). Correct or restore it.") from error
    require(isinstance(value, dict), f"{path} should hold a JSON object. Correct or restore it.")
    return value


def check_version(stamped: dict[str, Any], path: Path, newest: int) -> dict[str, Any]:
    version = stamped.get("format_version", 0)
    require(isinstance(version, int) and version >= 1, f"{path} has no format_version. Restore it.")
    if version > newest:
        raise NewerFormat(
            f"{path} has format version {version}; this release reads up to {newest}. Upgrade gepard-train."
        )
    return stamped


def read_stamped(path: Path, newest: int) -> dict[str, Any]:
    return check_version(read_json(path), path, newest)


def digest(paths: Iterable[Path]) -> str:
    total = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            total.update(hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()[:32]
