"""Runs the checks in turn, in a process that is replaced after a fault. It imports only the standard library."""

import argparse
import gc
import importlib
import itertools
import json
import multiprocessing
import os
import platform
import tempfile
import time
import traceback
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
PASSED = "passed"
FAILED = "failed"
SKIPPED = "skipped"
# Each one's module, and its seconds at most. Those that matter most come first, in case the time runs out.
CHECKS = {
    "device": ("parity", 120),
    "golden": ("parity", 90),
    "attention": ("parity", 60),
    "half_precision": ("parity", 120),
    "decoding": ("speaking", 120),
    "resuming": ("training", 150),
    "resuming_in_fp16": ("training", 150),
    "nanocodec": ("speaking", 150),
    "dataset": ("speaking", 120),
    "first_audio": ("speaking", 120),
    "two_gpus": ("training", 150),
    "benchmark_lora": ("training", 150),
    "benchmark_pretraining": ("training", 150),
    "benchmark_rollouts": ("training", 150),
    "compiling": ("training", 200),
}
_ALL_SECONDS = 580


@dataclass(frozen=True)
class Setting:
    folder: Path
    is_small: bool


class Skipped(Exception):
    pass


def _outcome(name: str, setting: Setting) -> dict[str, Any]:
    try:
        importlib.import_module("gepard_train.console").quieten_libraries()
        figures = getattr(importlib.import_module(f"gpu_check.{CHECKS[name][0]}"), name)(setting)
    except ModuleNotFoundError as error:
        return {"outcome": SKIPPED, "reason": f"it needs the package {error.name}"}
    except Skipped as reason:
        return {"outcome": SKIPPED, "reason": str(reason)}
    except (Exception, SystemExit) as error:
        details = traceback.format_exc().replace(str(ROOT), ".").replace(str(Path.home()), "~")
        return {"outcome": FAILED, "reason": f"{type(error).__name__}: {error}".splitlines()[0], "details": details}
    return {"outcome": PASSED, "figures": figures}


def _work(pipe: Connection, setting: Setting) -> None:
    os.environ.update(HF_HUB_OFFLINE="1", TQDM_DISABLE="1")
    with (setting.folder / "log.txt").open("a") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
        while name := pipe.recv():
            pipe.send(_outcome(name, setting))
            gc.collect()


class _Worker:
    def __init__(self, setting: Setting) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_work, args=(theirs, setting))
        self._process.start()
        theirs.close()

    def run(self, name: str, seconds: float) -> dict[str, Any]:
        self._pipe.send(name)
        try:
            if self._pipe.poll(seconds):
                return self._pipe.recv()
        except (EOFError, OSError):
            return {"outcome": FAILED, "reason": "its process died, perhaps for want of memory"}
        return {"outcome": FAILED, "reason": f"it had not finished after {seconds:.0f} s"}

    def finish(self) -> None:
        """So that it removes its semaphores."""
        self._pipe.send(None)
        self._process.join(20)

    def end(self) -> None:
        self._process.kill()
        self._process.join()


def _line(name: str, found: dict[str, Any]) -> str:
    figures = found.get("figures", {}).items()
    shown = [f"{key} {value:.3g}" if isinstance(value, float) else f"{key} {value}" for key, value in figures]
    return f"{found['outcome']:8}{name}: {found.get('reason') or ', '.join(shown)}"


def _run(names: list[str], setting: Setting, seconds: float, out: Path) -> list[str]:
    report: dict[str, Any] = {"format_version": 1, "python": platform.python_version(), "system": platform.platform()}
    report |= {"size": "small" if setting.is_small else "full", "checks": {}}
    deadline = time.monotonic() + seconds
    worker = _Worker(setting)
    try:
        for name in names:
            started = time.monotonic()
            limit = CHECKS[name][1] * max(seconds / _ALL_SECONDS, 1)
            found: dict[str, Any] = {"outcome": SKIPPED, "reason": f"the time was up; run it with --only {name}"}
            if started + limit / 4 < deadline:
                found = worker.run(name, min(limit, deadline - started))
            if found["outcome"] == FAILED:  # After a CUDA fault, every later call in that process fails too.
                worker.end()
                worker = _Worker(setting)
            report["checks"][name] = found | {"seconds": round(time.monotonic() - started, 1)}
            out.with_suffix(".partial").write_text(json.dumps(report, indent=2), encoding="utf-8")
            out.with_suffix(".partial").replace(out)
            print(_line(name, found), flush=True)
        worker.finish()
    finally:
        worker.end()
    return [found["outcome"] for found in report["checks"].values()]


def main() -> int:
    parser = argparse.ArgumentParser(prog="make gpu-check", description="Checks gepard-train on this machine's GPU.")
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=list(CHECKS))
    parser.add_argument("--small", action="store_true", help="a tiny model, which a CPU can run")
    parser.add_argument("--seconds", type=float, default=_ALL_SECONDS, help="the time for all of them")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check.json"))
    arguments = parser.parse_args()
    numbered = (arguments.out.with_stem(f"{arguments.out.stem}-{number}") for number in itertools.count(2))
    out = next(path for path in itertools.chain([arguments.out], numbered) if not path.exists())
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as folder:
        outcomes = _run(arguments.only, Setting(Path(folder), arguments.small), arguments.seconds, out)
    counts = ", ".join(f"{outcomes.count(kind)} {kind}" for kind in (PASSED, FAILED, SKIPPED))
    print(f"{counts}. {out} has it all, and is the file to send with a report.")
    return int(FAILED in outcomes or PASSED not in outcomes)
