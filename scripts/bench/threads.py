"""Training steps with our default threads, OpenMP's own and one thread, on an idle machine and on a busy one.

Run it as: PYTHONPATH=scripts python -m bench.threads
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from gepard_train import console
from gepard_train.cores import usable_cores

_SETTINGS = {"ours": {}, "OpenMP's own": {"GOMP_SPINCOUNT": "300000"}, "one thread": {"OMP_NUM_THREADS": "1"}}
_SMALL = {"model.width": 256, "model.heads": 4, "model.head_dim": 64, "model.mlp_width": 768}
_SECONDS = 12


@contextmanager
def _every_core_busy() -> Iterator[None]:
    others = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(usable_cores())]
    try:
        yield
    finally:
        for other in others:
            other.kill()
            other.wait()


def _measure() -> None:
    console.quieten_libraries()
    from bench.ours import Training
    from bench.workload import Workload

    with tempfile.TemporaryDirectory() as folder:
        work = Workload(Path(folder), "cpu", 4, 8, 0, 400, 500, _SMALL)
        work.create()
        step = Training("lora", work)

        def frames_a_second() -> float:
            rates: list[float] = []
            until = time.perf_counter() + _SECONDS
            while (started := time.perf_counter()) < until:
                rates.append(step().frames / (time.perf_counter() - started))
            return median(rates)

        idle = frames_a_second()
        with _every_core_busy():
            print(f"{idle:,.0f} frames/s when idle, and {frames_a_second():,.0f} when busy")


def main() -> None:
    plain = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    for name, variables in _SETTINGS.items():
        command = [sys.executable, "-m", "bench.threads", "--measure"]
        print(f"{name}: {subprocess.check_output(command, env=plain | variables, text=True).strip()}", flush=True)


if __name__ == "__main__":
    _measure() if "--measure" in sys.argv else main()
