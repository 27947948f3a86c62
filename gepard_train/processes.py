"""Child processes that never outlive their parent."""

import multiprocessing
import os
import threading

from gepard_train import console


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def exit_with_parent() -> None:
    """Call in a child. After a kill -9 of the parent it would otherwise keep its GPU, and keep writing."""
    console.quieten_libraries()
    parent = multiprocessing.parent_process()
    assert parent is not None

    def watch() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
