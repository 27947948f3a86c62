"""What the user sees while a command runs. Results go to stdout, everything else to stderr."""

import os
import sys
from typing import Any

from tqdm import tqdm


def _is_silent_rank() -> bool:
    return os.environ.get("RANK", "0") != "0"


def say(message: str) -> None:
    if not _is_silent_rank():
        tqdm.write(message, file=sys.stderr)


def progress(description: str, total: int | None, unit: str, initial: int = 0) -> "tqdm[Any]":
    # In a log file every redraw is kept, so redraw rarely there.
    interval = 0.2 if sys.stderr.isatty() else 30
    return tqdm(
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
    """Must run before the libraries are imported. Child processes inherit it."""
    for name, value in {
        "TRANSFORMERS_VERBOSITY": "error",
        "HF_HUB_VERBOSITY": "error",
        "DATASETS_VERBOSITY": "error",
        "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "TOKENIZERS_PARALLELISM": "false",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_SILENT": "true",
        "PYTHONWARNINGS": "ignore",
    }.items():
        os.environ.setdefault(name, value)
