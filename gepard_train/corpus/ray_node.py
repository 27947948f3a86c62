"""`python -m gepard_train.corpus.ray_node OPTIONS` is `ray start OPTIONS`, for a node that tells nobody of itself.

`python -m gepard_train.corpus.ray_node wait HOST:PORT COUNT` returns when the cluster has so many nodes.
"""

import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from unittest.mock import patch

from gepard_train.errors import import_extra

PRIVATE = {"RAY_USAGE_STATS_ENABLED": "0"}
_LONGEST_WAIT_SECONDS = 600


@contextmanager
def without_dashboard() -> Iterator[None]:
    """Ray starts the process of its dashboard and statistics even when both are off, and has no option against that.

    The process would ask a cloud's metadata service where it runs, and report to Ray's makers that statistics are off.
    """
    node = import_extra("ray._private.node", "ray").Node
    # The server for remote clients is not needed either, and its fixed port may be another job's.
    with patch.object(node, "start_api_server"), patch.object(node, "start_ray_client_server"):
        yield


def _wait(address: str, count: int) -> None:
    ray = import_extra("ray", "ray")
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    while time.monotonic() < deadline:
        with suppress(ConnectionError):
            ray.init(address, logging_level=logging.ERROR, ignore_reinit_error=True)
            if sum(node["Alive"] for node in ray.nodes()) >= count:
                return
        time.sleep(1)
    sys.exit(f"The cluster at {address} did not get {count} nodes. See what they printed as they started.")


def main(options: list[str]) -> None:
    os.environ.update(PRIVATE)
    if options[:1] == ["wait"]:
        _wait(options[1], int(options[2]))
        return
    head = ["--include-dashboard=false"] if "--head" in options else []
    with without_dashboard():
        import_extra("ray.scripts.scripts", "ray").start(["--disable-usage-stats", *head, *options])


if __name__ == "__main__":
    main(sys.argv[1:])
