"""Timing the two sides in turn, each in a process of its own so that its peak memory is its own."""

import importlib
import multiprocessing
import os
import re
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

import torch

from bench.workload import Done, Workload
from gepard_train import console
from gepard_train.devices import compute_dtype
from gepard_train.processes import exit_with_parent
from gepard_train.training.plan import matrix_rate

_contestant: Any = None
# A layer's weights are multiplied once forwards, once for the inputs' gradient, and once for their own.
_PRODUCTS = {"rollouts": 1, "lora": 2, "pretrain": 3}
_LOSSES_AGREE_WITHIN = 0.01


def _enter(side: str, task: str, work: Workload, repeats: int) -> None:
    global _contestant
    exit_with_parent()
    os.environ["TQDM_DISABLE"] = "1"
    _contestant = importlib.import_module(f"bench.{side}").contestant(task, work, repeats)


def _repeat(device: str) -> tuple[Done, float]:
    started = time.perf_counter()
    done = _contestant()
    if device == "cuda":
        torch.cuda.synchronize()
    return done, time.perf_counter() - started


def _peak_gigabytes(device: str) -> float:
    if device == "cuda":
        return torch.cuda.max_memory_allocated() / 1e9
    if (status := Path("/proc/self/status")).is_file():  # getrusage would count the parent's peak too.
        return int(re.findall(r"VmHWM:\s*(\d+)", status.read_text())[0]) * 1_024 / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1_024) / 1e9


def _flops_a_position(work: Workload, task: str) -> float:
    """Only the layers' matrices. Attention, adapters, heads, guidance and recomputation count as overhead."""
    m = work.pretrain_config().model
    layer = m.width * (3 * m.heads * m.head_dim + 2 * m.kv_heads * m.head_dim + 3 * m.mlp_width)
    return 2 * layer * m.layers * _PRODUCTS[task]


def _summary(runs: list[tuple[Done, float]], rates: list[float], flops: float, peak: float) -> dict[str, Any]:
    (first, warm_up_seconds), timed = runs[0], runs[1:]
    return {
        "frames_per_second": median(done.frames / seconds for done, seconds in timed),
        "utilisation": median(done.real_positions * flops / seconds for done, seconds in timed) / median(rates),
        "peak_memory_gb": peak,
        "padding": 1 - sum(done.real_positions for done, _ in runs) / sum(done.computed_positions for done, _ in runs),
        "first_loss": first.loss,
        "warm_up_seconds": warm_up_seconds,
        "repeats": [{"frames": done.frames, "seconds": seconds} for done, seconds in timed],
    }


def _take_turns(task: str, work: Workload, repeats: int, sides: tuple[str, ...]) -> dict[str, dict[str, Any]]:
    """The first turn warms up, and is not counted."""
    context, device = multiprocessing.get_context("spawn"), torch.device(work.device)
    runs: dict[str, list[tuple[Done, float]]] = {side: [] for side in sides}
    rates = []
    with ExitStack() as stack, console.progress(task, repeats + 1, "turns") as bar:
        workers = {side: stack.enter_context(ProcessPoolExecutor(1, context)) for side in sides}
        for side, worker in workers.items():
            worker.submit(_enter, side, task, work, repeats).result()
        for _ in range(repeats + 1):
            for side, worker in workers.items():
                runs[side].append(worker.submit(_repeat, work.device).result())
            rates.append(
                matrix_rate(device, compute_dtype(device, work.lora_config().trainer.precision), thorough=True)
            )
            bar.update()
        peaks = {side: worker.submit(_peak_gigabytes, work.device).result() for side, worker in workers.items()}
    flops = _flops_a_position(work, task) if task in _PRODUCTS else 0
    return {
        side: _summary(runs[side], rates, flops, peaks[side]) | {"matrix_gflops": median(rates) / 1e9} for side in sides
    }


def contest(task: str, work: Workload, repeats: int) -> dict[str, Any]:
    if task == "loader":
        ours = _take_turns(task, work, repeats, ("ours",))["ours"]
        return {name: ours[name] for name in ("frames_per_second", "repeats")}
    found = _take_turns(task, work, repeats, ("baseline", "ours"))
    ours, theirs = found["ours"], found["baseline"]
    turns = list(zip(ours["repeats"], theirs["repeats"], strict=True))
    if any(one["frames"] != other["frames"] for one, other in turns):
        raise SystemExit(f"{task}: the two sides did not do the same work.")
    if ours["first_loss"] and abs(ours["first_loss"] / theirs["first_loss"] - 1) > _LOSSES_AGREE_WITHIN:
        raise SystemExit(f"{task}: our loss is {ours['first_loss']}, and the baseline's {theirs['first_loss']}.")
    return {"ratio": median(other["seconds"] / one["seconds"] for one, other in turns)} | ours | {"baseline": theirs}
