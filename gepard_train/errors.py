"""The one exception that stands for a user's mistake, and helpers to word it."""

import difflib
import errno
import importlib
import json
import os
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from types import ModuleType


class GepardError(Exception):
    """Bad input or a missing prerequisite. Commands print the message, without a traceback."""


class Interrupted(GepardError):
    """Work was stopped on request, and can be resumed."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise GepardError(message)


def suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1, cutoff=0.6)
    return f" Did you mean '{close[0]}'?" if close else ""


def some(names: Iterable[object], most: int = 5) -> str:
    """A list that stays short however many names there are."""
    listed = [str(name) for name in names]
    return ", ".join(listed[:most]) + (f" and {len(listed) - most} more" if len(listed) > most else "")


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(". ") if lines else type(error).__name__


def causes_of(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and those that led to it. Libraries wrap the one that says what happened."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def install_command(extra: str) -> str:
    """From where this copy came. The project is not on a package index, so its bare name would find nothing."""
    try:
        origin = json.loads(metadata.distribution("gepard-train").read_text("direct_url.json") or "{}")
    except (metadata.PackageNotFoundError, ValueError):
        origin = {}
    if "vcs_info" in origin:
        url = origin["url"].replace("file:///", "file://localhost/")  # Older pip takes no such URL without a host.
        return f'run: pip install "gepard-train[{extra}] @ git+{url}@{origin["vcs_info"]["commit_id"]}"'
    if "archive_info" in origin:
        return f'run: pip install "gepard-train[{extra}] @ {origin["url"]}"'
    pins = "" if extra == "vllm" else " -c constraints.txt"  # vLLM has narrower bounds of its own.
    return f'run in the gepard-train folder: pip install{pins} ".[{extra}]"'


def missing_extra(extra: str, reason: str) -> GepardError:
    return GepardError(f"This needs the '{extra}' extra ({reason}). To get it, {install_command(extra)}")


@contextmanager
def os_errors() -> Iterator[None]:
    """A full disk or a missing permission is the user's to mend, so it becomes a GepardError that says how."""
    try:
        yield
    except (GepardError, BrokenPipeError):
        raise
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        fix = "Free some disk space" if is_full else "Check the path and its permissions"
        where = f"{error.filename}: " if error.filename else ""
        raise GepardError(f"{where}{error.strerror or error}. {fix}, then give the command again.") from error
    except Exception as error:
        # safetensors and torch write files themselves, and give the system's reason only in their messages.
        if not any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT)):
            raise
        raise GepardError(f"{first_line(error)}. Free some disk space, then give the command again.") from error


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(extra, first_line(error)) from error
    except Exception as error:  # It is installed, beside a version of something else that it cannot work with.
        frames = traceback.extract_tb(error.__traceback__)
        fix = f"Use a new environment, and there {install_command(extra)}"
        if any("numba_cuda" in Path(frame.filename).parts for frame in frames):
            fix = "numba-cuda does not fit this numba, and nothing here needs it. Run: pip uninstall numba-cuda"
        raise GepardError(
            f"{module} is installed, but importing it fails ({type(error).__name__}: {first_line(error)}). {fix}"
        ) from error
