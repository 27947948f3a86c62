"""A dry run is the real job in a scratch folder, with its long parts cut short. They note here what they left out."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

# Beside the run's folder, which the job expects to find empty.
_FILE = "left-out.jsonl"


def leave_out(out: Path, seconds: float, **figures: Any) -> None:
    with (out.parent / _FILE).open("a", encoding="utf-8") as file:
        file.write(json.dumps({"seconds": seconds} | figures) + "\n")


def left_out(out: Path) -> dict[str, Any]:
    """The seconds summed, and the last of each other figure."""
    path = out.parent / _FILE
    notes = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()] if path.is_file() else []
    figures = {name: value for note in notes for name, value in note.items()}
    return figures | {"seconds": sum(note["seconds"] for note in notes)}


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def peak_memory() -> int:
    """This process's, in bytes."""
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1_024)


def peak_gpu_memory(device: "torch.device") -> int:
    import torch

    return torch.cuda.max_memory_reserved(device) if device.type == "cuda" else 0
