"""Child processes that never outlive their parent: training's ranks, and DPO's shards."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from multiprocessing.context import SpawnContext, SpawnProcess
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any

from gepard_train import console
from gepard_train.errors import GepardError

Send = Callable[[Any], None]


class _Process(SpawnProcess):
    def start(self) -> None:
        """A spawned child first runs the parent's script again, which would start a user's whole job a second time."""
        script = sys.modules["__main__"]
        sys.modules["__main__"] = ModuleType("__main__")
        try:
            super().start()
        finally:
            sys.modules["__main__"] = script


class Spawning(SpawnContext):
    """For starting children. With it, a user's script needs no `if __name__ == "__main__"`."""

    Process = _Process


def exit_with_parent() -> None:
    """Call in a child. After a kill -9 of the parent it would otherwise keep its GPU, and keep writing."""
    console.quieten_libraries()
    parent = multiprocessing.parent_process()
    assert parent is not None

    def watch() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


@dataclass(frozen=True)
class Child:
    # It must be picklable. It is given a function that sends a message to the parent.
    work: Callable[[Send], Any]
    environment: Mapping[str, str] = field(default_factory=dict)


class ChildDied(GepardError):
    """A child ended without saying why."""

    def __init__(self, number: int, status: int) -> None:
        super().__init__(f"Process {number} ended with status {status}.")
        self.number = number
        self.status = status


def _child_main(pickled_work: bytes, environment: Mapping[str, str], parent: Connection) -> None:
    os.environ.update(environment)
    exit_with_parent()
    try:
        # These are the parent's own bytes. Reading them may import torch, which has to find the environment set.
        pickle.loads(pickled_work)(parent.send)
    except (GepardError, OSError, KeyboardInterrupt) as error:
        parent.send(error)
        os._exit(1)  # A rank's clean exit would wait for the other ranks.


@contextmanager
def _passing_on_signals(children: Sequence[BaseProcess]) -> Iterator[None]:
    def ask_to_stop(*_: Any) -> None:
        for child in children:
            if child.is_alive():
                child.terminate()

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, ask_to_stop) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _wait_for(children: Sequence[BaseProcess], pipes: list[Connection], on_message: Send) -> None:
    while True:
        statuses = [child.exitcode for child in children]
        # A child sends its error before it ends, so reading after the statuses cannot miss one.
        for pipe in list(pipes):
            try:
                while pipe.poll():
                    message = pipe.recv()
                    if isinstance(message, BaseException):
                        raise message
                    on_message(message)
            except EOFError:
                pipes.remove(pipe)
        if failed := [(status, number) for number, status in enumerate(statuses) if status]:
            status, number = min(failed)  # A signal is negative. It is the cause, and the rest are its effects.
            raise ChildDied(number, status)
        running = [child.sentinel for child, status in zip(children, statuses, strict=True) if status is None]
        if not running:
            return
        wait([*running, *pipes], timeout=1)


def run_children(children: Sequence[Child], on_message: Send = lambda message: None, stop_gently: bool = False) -> None:
    """Returns when all have finished. The first error ends the others, and is raised here.

    With `stop_gently`, Ctrl-C and SIGTERM are passed on as SIGTERM, so that the children can save first.
    """
    context = Spawning()
    processes: list[BaseProcess] = []
    pipes = []
    try:
        with _passing_on_signals(processes) if stop_gently else nullcontext():
            for child in children:
                ours, theirs = context.Pipe(duplex=False)
                process = context.Process(
                    target=_child_main, args=(pickle.dumps(child.work), child.environment, theirs)
                )
                process.start()
                theirs.close()
                processes.append(process)
                pipes.append(ours)
            _wait_for(processes, pipes, on_message)
    finally:
        for started in processes:
            started.kill()  # A rank would otherwise wait for ever in a collective.
            started.join()
