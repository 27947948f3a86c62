"""A dry run is the real job in a scratch folder, with its long parts cut short. They note here what they left out."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gepard_train import console

if TYPE_CHECKING:
    import torch


SCRATCH_PREFIX = ".dry-run-"


def _notes_file(out: Path) -> Path:
    """Beside the run's folder, which the job expects to find empty."""
    return next(folder for folder in out.parents if folder.name.startswith(SCRATCH_PREFIX)) / "left-out.jsonl"


def leave_out(out: Path, seconds: float, **figures: Any) -> None:
    with _notes_file(out).open("a", encoding="utf-8") as file:
        file.write(json.dumps({"seconds": seconds} | figures) + "\n")


def left_out(out: Path) -> dict[str, Any]:
    """Time, steps and disk summed over the job's phases, and the largest of each other figure."""
    path = _notes_file(out)
    notes = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()] if path.is_file() else []
    names = {name for note in notes for name in note} | {"seconds"}
    values = {name: [note[name] for note in notes if name in note] for name in names}
    return {name: sum(own) if name in ("seconds", "steps", "disk_bytes") else max(own) for name, own in values.items()}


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


def cached_bytes() -> int:
    """Of all that has been downloaded from the Hub."""
    from huggingface_hub import constants

    return sum(path.stat().st_size for path in Path(constants.HF_HUB_CACHE).glob("*/blobs/*"))


def duration(seconds: float) -> str:
    return f"{seconds / 3_600:.1f} hours" if seconds >= 5_400 else f"{seconds / 60:.1f} minutes"


def downloads(count: int) -> str:
    return f"{console.size(count)}, which are now in the cache" if count > 0 else "none that the cache lacked"


def summary(figures: dict[str, Any]) -> str:
    memory = console.size(figures["memory_bytes"])
    if figures.get("gpu_memory_bytes"):
        memory = f"{console.size(figures['gpu_memory_bytes'])} on each GPU, and {memory} on the host"
    lines = ["Dry run: nothing was kept. From its start, the job would take"]
    if "steps" in figures:
        pace = f"{figures['steps']:,} steps of {figures['seconds_a_step']:.2f} s"
        lines.append(f"  Time:      about {duration(figures['seconds'])}, with {pace}")
        lines.append(f"  Disk:      up to {console.size(figures['disk_bytes'])}")
    else:
        lines.append(f"  Time:      about {duration(figures['seconds'])}, and more for training, which was not timed")
    return "\n".join([*lines, f"  Memory:    {memory}", f"  Downloads: {downloads(figures['downloaded_bytes'])}"])
