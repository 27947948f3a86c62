"""What the user sees while a command runs. Results go to stdout, everything else to stderr."""

import math
import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from tqdm import tqdm

# Warnings of libraries that a user can do nothing about, by the start of their text. Any other is shown.
_KNOWN_NOISE: tuple[tuple[type[Warning], str], ...] = (
    # They speak to a library's developers, and Python hides the first kind by default.
    (DeprecationWarning, ""),
    (FutureWarning, ""),
    (SyntaxWarning, ""),
    (Warning, "IProgress not found"),  # tqdm then draws a plain bar.
    (UserWarning, "pkg_resources is deprecated"),
)


def _is_silent_rank() -> bool:
    return os.environ.get("RANK", "0") != "0"


def say(message: str) -> None:
    if not _is_silent_rank():
        tqdm.write(message, file=sys.stderr)


@cache
def say_once(message: str) -> None:
    say(message)


def result(text: str) -> None:
    if text and not _is_silent_rank():
        print(text, flush=True)


def size(count: float) -> str:
    """Of bytes."""
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{math.ceil(count / 1e6)} MB"


def _cell(name: str, value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.1%}" if name.endswith(("wer", "run_on", "cut_short")) else f"{value:.4g}"
    return str(value)


def table(rows: Sequence[Mapping[str, Any]]) -> str:
    """Aligned columns, for a terminal. A column with no value is left out."""
    names = list(dict.fromkeys(name for row in rows for name, value in row.items() if value is not None))
    lines = [names, *([_cell(name, row.get(name)) for name in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines) if rows else ""


def progress(description: str, total: int | None, unit: str, initial: int = 0) -> "tqdm[Any]":
    from tqdm.auto import tqdm as notebook_or_terminal_bar

    # In a log file every redraw is kept, so redraw rarely there.
    interval = 0.2 if sys.stderr.isatty() or "ipykernel" in sys.modules else 30
    return notebook_or_terminal_bar(
        desc=description,
        total=total,
        unit=f" {unit}",
        initial=initial,
        mininterval=interval,
        maxinterval=max(interval, 10),
        dynamic_ncols=True,
        disable=_is_silent_rank(),
    )


def hide_loading_bars() -> None:
    """Those of transformers, whose own switch would hide the bars of downloads too."""
    from transformers.utils import logging

    logging.set_tqdm_hook(lambda make, arguments, named: make(*arguments, **named | {"disable": True}))


def quieten_libraries() -> None:
    """Must run before the libraries are imported. Child processes inherit the variables, and call it for the rest."""
    for name, value in {
        "TRANSFORMERS_VERBOSITY": "error",
        "HF_HUB_VERBOSITY": "error",
        "DATASETS_VERBOSITY": "error",
        "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "TOKENIZERS_PARALLELISM": "false",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_SILENT": "true",
    }.items():
        os.environ.setdefault(name, value)
    for category, message in _KNOWN_NOISE:
        warnings.filterwarnings("ignore", message, category)
