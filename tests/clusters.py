"""Ray for the tests. It runs only in a network namespace that has nothing but loopback. This imports no torch."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

TESTS = Path(__file__).parent
ADDRESS = "127.0.0.1:6379"
# At 0, Ray keeps to 127.0.0.1. At 1, it looks for an outward address, and only then lets a second node start.
_CLUSTERS = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
# `python -m gepard_train.corpus.ray_node`, where the address that Ray finds is loopback's.
_NODE_ON_LOOPBACK = f"""
import os, sys
os.environ["{_CLUSTERS}"] = "1"
from ray._private import services
services.get_node_ip_address = lambda address=None: "127.0.0.1"
os.environ["{_CLUSTERS}"] = "0"
from gepard_train.corpus import ray_node
ray_node.main(sys.argv[1:])
"""
NODE = [sys.executable, "-m", "node_on_loopback"]
# With processes of its own too, so that none of Ray's outlives a test.
_ISOLATED = ["unshare", "--net", "--map-root-user", "--pid", "--fork", "--kill-child", "--mount-proc"]
# Every Python process runs this first. It notes who reaches beyond loopback, and each tar that a worker begins.
_WATCHER = """
import os, sys

def note(name, line):
    with open(os.path.join(os.environ["WATCHED_IN"], name), "a") as file:
        file.write(f"{line}\\n")

def watch(event, arguments):
    if event == "open" and is_worker and str(arguments[0]).endswith(".tar"):
        note("begun.log", arguments[0])
    elif event in ("socket.connect", "socket.getaddrinfo"):
        host = arguments[0] if event == "socket.getaddrinfo" else isinstance(arguments[1], tuple) and arguments[1][0]
        if host and host not in ("127.0.0.1", "localhost", "::1"):
            note("outside.log", (host, sys.orig_argv[:3]))

is_worker = any("default_worker" in word for word in sys.orig_argv)
sys.addaudithook(watch)
"""


def lines(name):
    return Path(name).read_text().splitlines() if Path(name).exists() else []


def isolated(scenario, *arguments, watched=True, seconds=600):
    """Calls a function of this module in the namespace, and returns what it returns."""
    if not shutil.which("unshare") or subprocess.run([*_ISOLATED, "true"]).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("network namespaces are not available")
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:  # A socket's path must be short.
        Path(scratch, "sitecustomize.py").write_text(_WATCHER if watched else "")
        Path(scratch, "node_on_loopback.py").write_text(_NODE_ON_LOOPBACK)
        paths = os.pathsep.join([scratch, str(TESTS), str(TESTS.parent)])
        environment = os.environ | {"PYTHONPATH": paths, "RAY_TMPDIR": scratch, "WATCHED_IN": os.getcwd()}
        environment["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
        command = [*_ISOLATED, sys.executable, __file__, scenario.__name__, json.dumps(arguments, default=str)]
        subprocess.run(command, env=environment, check=True, timeout=seconds)
    assert not lines("outside.log")
    return json.loads(Path("returned.json").read_text())


def _dataset(keys):
    return [sys.executable, "-m", "gepard_train", "dataset", *(f"{key}={value}" for key, value in keys.items())]


def _two_nodes():
    """Each has one core. Returns the process of the one that is not the head."""
    os.environ[_CLUSTERS] = "0"
    shared = ["--block", "--num-cpus=1", "--node-ip-address=127.0.0.1", f"--object-store-memory={500 << 20}"]
    for count, own in enumerate((["--head", "--port=6379"], [f"--address={ADDRESS}"]), 1):
        node = subprocess.Popen([*NODE, *shared, *own], stdout=subprocess.DEVNULL)
        subprocess.run([*NODE, "wait", ADDRESS, str(count)], check=True, timeout=120)
    return node


def _kill(process):
    family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.kill()


def commands(*every):
    """Returns what each printed, and its seconds."""
    found = []
    for keys in every:
        started = time.monotonic()
        done = subprocess.run(_dataset(keys), capture_output=True, text=True)
        found.append({"status": done.returncode, "said": done.stderr, "seconds": time.monotonic() - started})
    return found


def on_two_nodes(*every):
    _two_nodes()
    return commands(*(keys | {"ray": ADDRESS} for keys in every))


def with_losses(keys, lose_node_at, lose_driver_at):
    """The second node is killed, and then the driver, when so many shards are finished. Returns how many were."""
    node, command = _two_nodes(), _dataset(keys | {"ray": ADDRESS})
    driver = subprocess.Popen(command)

    def finished():
        return len(list(Path(f".{keys['out']}.shards").glob("*.arrow")))

    def has_work():
        return any("MapWorker" in " ".join(one.cmdline()) for one in psutil.Process(node.pid).children(recursive=True))

    found = []
    for count, victim in ((lose_node_at, node), (lose_driver_at, driver)):
        while finished() < count:
            assert driver.poll() is None
            time.sleep(0.02)
        assert victim is driver or has_work()
        _kill(victim)
        found.append(finished())
    subprocess.run(command, check=True)
    return found


def with_a_lost_node(keys, lose_at):
    """The driver goes on to the end."""
    node = _two_nodes()
    driver = subprocess.Popen(_dataset(keys | {"ray": ADDRESS}))
    while len(list(Path(f".{keys['out']}.shards").glob("*.arrow"))) < lose_at:
        assert driver.poll() is None
        time.sleep(0.02)
    _kill(node)
    return driver.wait(300)


def under_slurm(keys):
    """The script that ships, with stand-ins for SLURM's commands which start both nodes here."""
    programs = {
        "scontrol": "echo 127.0.0.1; echo 127.0.0.1",
        "srun": 'while [[ $1 == --* ]]; do shift; done; exec "$1" -m node_on_loopback "${@:4}"',
    }
    Path("slurm").mkdir()
    for name, program in programs.items():
        Path("slurm", name).write_text(f"#!/usr/bin/env bash\n{program}\n")
        Path("slurm", name).chmod(0o755)
    job = {"SLURM_JOB_ID": "12", "SLURM_JOB_NODELIST": "node[1-2]", "SLURM_CPUS_PER_TASK": "1"}
    own = {"PATH": f"{Path('slurm').resolve()}:{os.environ['PATH']}", _CLUSTERS: "0"}
    command = ["bash", TESTS.parent / "scripts/dataset.slurm", *_dataset(keys)[4:]]
    return subprocess.run(command, env=os.environ | job | own | {"PYTHON": sys.executable}).returncode


def measured(script, *arguments):
    """Runs a driver. Returns its seconds, those of all cores in this namespace, and its largest resident size in GB."""
    started, peak, used = time.monotonic(), 0, {}
    driver = subprocess.Popen([sys.executable, script, *map(str, arguments)])
    while driver.poll() is None:
        for one in psutil.process_iter():
            with suppress(psutil.NoSuchProcess):
                used[one.pid] = sum(one.cpu_times()[:2])
                peak = max(peak, one.memory_info().rss) if one.pid == driver.pid else peak
        time.sleep(0.5)
    assert driver.returncode == 0
    own = {"driver_core_seconds": used[driver.pid], "driver_gb": peak / 1e9}
    return {"seconds": time.monotonic() - started, "core_seconds": sum(used.values()) - used[os.getpid()]} | own


if __name__ == "__main__":
    subprocess.run([sys.executable, TESTS / "on_loopback.py", "[]"], check=True)
    Path("returned.json").write_text(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
