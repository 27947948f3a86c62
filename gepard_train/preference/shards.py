"""Spreading a stage's chunks over processes and GPUs, under one progress bar."""

import os
import signal
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from gepard_train import console
from gepard_train.cores import usable_cores
from gepard_train.devices import choose_device, gpus, memory_errors
from gepard_train.errors import GepardError
from gepard_train.preference.config import DpoConfig
from gepard_train.preference.workspace import Workspace
from gepard_train.processes import Child, ChildDied, Send, run_children

# Given its chunks, its device, and a function to call with each number of rollouts done.
Work = Callable[[list[int], str, Callable[[int], Any]], None]


def shard_devices(config: DpoConfig) -> list[str]:
    device = choose_device(config.device)
    spreads = device.type != "cpu" and ":" not in config.device
    present = list(map(str, gpus().usable if spreads else [device]))
    return [present[n % len(present)] for n in range(len(present) if config.shards == "auto" else config.shards)]


def _shard_main(work: Work, chunks: list[int], device: str, threads: int, send: Send) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which ends the shards.
    torch.set_num_threads(threads)
    if device.startswith("cuda"):
        torch.cuda.set_device(device)
    with memory_errors("Lower batch_size or shards"):
        work(chunks, device, send)


def _in_processes(work: Work, chunks: list[int], devices: list[str], advance: Callable[[int], Any]) -> None:
    threads = int(os.environ.get("OMP_NUM_THREADS") or max(usable_cores() // len(devices), 1))
    shards = [
        Child(partial(_shard_main, work, chunks[number :: len(devices)], device, threads))
        for number, device in enumerate(devices)
    ]
    try:
        run_children(shards, advance)
    except ChildDied as died:
        raise GepardError(
            f"A shard ended with status {died.status}. If memory ran out, lower shards. The same command resumes."
        ) from None


def spread(name: str, work: Work, chunks: list[int], devices: list[str], workspace: Workspace) -> None:
    """With several devices, `work` must be picklable. How many there are changes only rounding."""
    size = workspace.plan["settings"]["sample"]["rollouts"]
    total, left = len(workspace.groups) * size, sum(len(workspace.groups_in(chunk)) for chunk in chunks) * size
    workspace.remove_scratch_files()
    with console.progress(name, total, "rollouts", total - left) as bar:
        if len(devices := devices[: len(chunks)]) == 1:
            work(chunks, devices[0], bar.update)
        else:
            _in_processes(work, chunks, devices, bar.update)
