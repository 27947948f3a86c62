"""How many CPU cores this process may use, and how its threads wait."""

import os
from contextlib import suppress
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")
_SPINS = "3000"
_LOG2_OF_BLAS_CYCLES = "16"


def usable_cores() -> int:
    """A container often sees all of its host's cores, and may use only a few of them."""
    return min(_visible_cores(), _cpu_quota() or _visible_cores())


def _visible_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _cpu_quota() -> int | None:
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # Versions 2 and 1.
        with suppress(OSError, ValueError):  # Without a quota, it reads "max" or -1.
            quota, period = map(int, " ".join((_CGROUP / name).read_text() for name in names).split())
            return max(quota // period, 1) if quota > 0 else None
    return None


def set_thread_defaults() -> None:
    """They are read when torch and NumPy are imported. What the user has set stays."""
    if usable_cores() < _visible_cores():
        os.environ.setdefault("OMP_NUM_THREADS", str(usable_cores()))
    # A thread that spins while it waits takes the core from the one that it is waiting for, if the machine is busy.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", _SPINS)
    # NumPy's threads would spin for tens of milliseconds after each product, on the cores that torch needs next.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", _LOG2_OF_BLAS_CYCLES)
