"""Jobs on Ray Data. Ray places the actors, hands out the jobs as they have room, and repeats those that are lost."""

import logging
import math
import os
import pickle
import platform
import secrets
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

from gepard_train import console, files
from gepard_train.audio.codecs import FILE_VARIABLE
from gepard_train.cores import usable_cores
from gepard_train.corpus.config import LOCAL
from gepard_train.corpus.ray_node import PRIVATE, without_dashboard
from gepard_train.corpus.workers import MOST_MODELS_ON_CPUS, Job, Result, Step, Tick, Workers
from gepard_train.errors import GepardError, first_line, import_extra, os_errors, require

# One computes while the other decodes or writes.
_ACTORS_ON_A_GPU = 2
# Ray repeats a lost job for ever. Its own limit would also count the calls to a node whose loss it has yet to notice.
_MOST_ATTEMPTS = 5
# Only jobs and their small results pass through Ray, whose default is a third of the memory.
_STORE_BYTES = 1 << 30
# With fewer jobs than this for each actor, one that is queued at a busy actor would keep the others idle.
_FEWEST_TO_QUEUE = 8
# They say where the models are, and a node may have been started without them.
_PASSED_ON = (FILE_VARIABLE, "HF_HOME", "HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_ENDPOINT")
# Without this, Ray takes 127.0.0.1 to mean the machine's outward address, and looks for that.
_ONLY_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


class _Driver(NamedTuple):
    """What an actor takes over, so that paths and names mean the same to it."""

    folder: str
    environment: dict[str, str]
    mark: Path  # A folder that only this build has made. A node that cannot see it has a disk of its own.


class _Actor:
    def __init__(self, step: Step, work: Callable[[Any, Tick], Any], driver: _Driver) -> None:
        self._step, self._work, self._driver = step, work, driver
        self._is_ready = False

    def _get_ready(self) -> None:
        require(
            os.path.isdir(self._driver.folder) and self._driver.mark.is_dir(),
            f"The node {platform.node()} does not see {self._driver.mark.parents[1]} or {self._driver.folder}. "
            "Give the command in a folder that all nodes share, with out= in one too.",
        )
        os.chdir(self._driver.folder)
        os.environ.update(self._driver.environment)
        console.quieten_libraries()
        self._is_ready = True

    @contextmanager
    def _attempt(self, place: int) -> Iterator[None]:
        """Its file, with a byte for each attempt, stays only if this process dies."""
        tally = self._driver.mark / f"{self._step.name}-{place}"
        with tally.open("ab") as file:
            file.write(b".")
            attempts = file.tell()
        require(
            attempts <= _MOST_ATTEMPTS,
            f"{_MOST_ATTEMPTS} workers died on one job while {self._step.name}, perhaps for want of memory. Give the "
            "command again with fewer workers=; it continues where it was.",
        )
        yield
        tally.unlink(missing_ok=True)

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        """Jobs and results are this build's own objects. A user's mistake comes back as a result, to be raised."""
        ticks: list[int] = []
        done: tuple[Any, str | None]
        try:
            with os_errors():
                if not self._is_ready:
                    self._get_ready()
                with self._attempt(row["place"]):
                    done = (self._work(pickle.loads(row["job"]), ticks.append), None)
        except GepardError as error:
            done = (None, str(error))
        return {"place": row["place"], "done": pickle.dumps(done), "ticks": sum(ticks)}


class Cluster(Workers):
    def __init__(self, ray: Any, mark: Path, most_actors: int | None) -> None:
        self._ray, self._most_actors = ray, most_actors
        self._driver = _Driver(os.getcwd(), {name: os.environ[name] for name in _PASSED_ON if name in os.environ}, mark)

    def _actors(self, step: Step) -> tuple[int, dict[str, float]]:
        """How many the cluster has room for now, and what each takes."""
        nodes = [node["Resources"] for node in self._ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        require(nodes, "The Ray cluster has no node with a CPU. Start its workers, and give the command again.")
        if step.uses_gpu and (gpus := sum(int(node.get("GPU", 0)) for node in nodes)):
            each = math.ceil(self._most_actors / gpus) if self._most_actors else _ACTORS_ON_A_GPU
            # Ray counts in ten-thousandths.
            needs = {"num_cpus": 1.0, "num_gpus": 10_000 // each / 10_000}
            room = sum(min(int(node["CPU"]), each * int(node.get("GPU", 0))) for node in nodes)
        else:
            is_limited = (step.uses_gpu or step.has_model) and not self._most_actors
            cores = math.ceil(min(node["CPU"] for node in nodes) / MOST_MODELS_ON_CPUS) if is_limited else 1
            needs, room = {"num_cpus": cores}, sum(int(node["CPU"] // cores) for node in nodes)
        return min(room, self._most_actors or room), needs

    def results(
        self, step: Step, work: Callable[[Job, Tick], Result], jobs: Sequence[Job]
    ) -> Iterator[tuple[int, Result]]:
        if not jobs:
            return
        data = self._ray.data
        room, needs = self._actors(step)
        queued = 2 if len(jobs) >= _FEWEST_TO_QUEUE * room else 1
        rows = [{"place": place, "job": pickle.dumps(job)} for place, job in enumerate(jobs)]
        dataset = data.from_items(rows, override_num_blocks=len(rows)).map(
            _Actor,
            fn_constructor_args=(step, work, self._driver),
            compute=data.ActorPoolStrategy(size=min(room, len(jobs)), max_tasks_in_flight_per_actor=queued),
            **needs,
        )
        del rows
        errors = self._ray.exceptions
        try:
            with console.progress(step.name, step.total, step.unit) as bar:
                for batch in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
                    for row in batch.to_pylist():
                        result, mistake = pickle.loads(row["done"])
                        require(not mistake, mistake)
                        bar.update(row["ticks"])
                        yield row["place"], result
        except (errors.RayActorError, errors.OutOfMemoryError, errors.ObjectLostError) as error:
            raise GepardError(
                f"Ray lost its workers while {step.name} ({first_line(error)}). If they ran out of memory, "
                "add fewer workers=. The same command continues where it was."
            ) from error


def _start_here(ray: Any) -> None:
    constants = import_extra("ray._private.ray_constants", "ray")
    with without_dashboard(), patch.object(constants, "ENABLE_RAY_CLUSTER", False):
        options = {"num_cpus": usable_cores(), "object_store_memory": _STORE_BYTES, "include_dashboard": False}
        ray.init(LOCAL, _node_ip_address="127.0.0.1", logging_level=logging.ERROR, log_to_driver=False, **options)


def _join(ray: Any, address: str) -> None:
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise GepardError(
            f"ray={address} cannot be joined ({first_line(error)}). Give the command on a node of a running cluster, "
            "with its head's HOST:PORT, or use ray=local."
        ) from error


@contextmanager
def connected(address: str, out: Path, most_actors: int | None) -> Iterator[Cluster]:
    """A program that has joined a cluster already stays in it."""
    with ExitStack() as stack:
        is_ours = "ray" not in sys.modules or not sys.modules["ray"].is_initialized()
        if is_ours:
            stack.enter_context(patch.dict(os.environ, PRIVATE | (_ONLY_LOOPBACK if address == LOCAL else {})))
        ray = import_extra("ray", "ray")
        data = import_extra("ray.data", "ray")
        if is_ours:
            stack.callback(ray.shutdown)
            _start_here(ray) if address == LOCAL else _join(ray, address)
            logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        settings: dict[str, Any] = {"enable_progress_bars": False, "print_on_execution_start": False}
        settings |= {"execution_no_progress_timeout_s": -1}  # One job may be a day's recording.
        stack.enter_context(patch.multiple(data.DataContext.get_current(), **settings))
        marks = files.beside(out.resolve(), "driver")
        shutil.rmtree(marks, ignore_errors=True)
        (mark := marks / secrets.token_hex(4)).mkdir(parents=True)
        stack.callback(shutil.rmtree, marks, ignore_errors=True)
        yield Cluster(ray, mark, most_actors)
