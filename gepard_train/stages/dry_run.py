"""`dry_run=true`: what a training command would take in time, memory, disk and downloads."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gepard_train import console
from gepard_train.errors import require
from gepard_train.model.sources import find_checkpoint
from gepard_train.stages.result import Result
from gepard_train.training import launch, rehearsal


def cached_bytes() -> int:
    """Of all that has been downloaded from the Hub."""
    from huggingface_hub import constants

    return sum(path.stat().st_size for path in Path(constants.HF_HUB_CACHE).glob("*/blobs/*"))


def duration(seconds: float) -> str:
    return f"{seconds / 3_600:.1f} hours" if seconds >= 5_400 else f"{seconds / 60:.1f} minutes"


def downloads(count: int) -> str:
    return f"{console.size(count)}, which are now in the cache" if count > 0 else "none that the cache lacked"


def _account(figures: dict[str, Any]) -> str:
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


def rehearse(config: Any, run: Callable[[Any], object], fetch: Callable[[Any], None]) -> Result:
    """`run` is the stage itself. It gets the config with `out` in a scratch folder, on the disk that it would use."""
    require(not launch.is_under_launcher(), "dry_run=true starts its own ranks. Give the command without a launcher.")
    cached = cached_bytes()
    # Before the clock starts, since the real job will find them in the cache.
    fetch(config)
    if checkpoint := getattr(config, "checkpoint", None):
        find_checkpoint(checkpoint)
    nearest = next(folder for folder in Path(config.out or "runs").absolute().parents if folder.is_dir())
    with tempfile.TemporaryDirectory(prefix=".dry-run-", dir=nearest) as scratch:
        out = Path(scratch) / "run"
        seconds = rehearsal.timed(lambda: run(config.model_copy(update={"out": out})))
        figures = rehearsal.left_out(out)
    figures["seconds"] += seconds
    figures["memory_bytes"] = max(figures.get("memory_bytes", 0), rehearsal.peak_memory())
    figures["downloaded_bytes"] = max(cached_bytes() - cached, 0)
    return Result(None, _account(figures), figures)
