"""Starting the ranks: here, or by recognising a launcher that has done so already."""

import os
import socket
import tempfile
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from gepard_train import console
from gepard_train.cores import usable_cores
from gepard_train.errors import GepardError, require
from gepard_train.processes import Child, ChildDied, Send, run_children
from gepard_train.training.config import TrainerConfig

if TYPE_CHECKING:
    import torch

# Ranks that we start meet through a file, because torch's TCP store would listen on every interface.
STORE_VARIABLE = "GEPARD_RANK_STORE"


def adopt_slurm() -> None:
    """Describes the tasks of an `srun` in the variables that torchrun and accelerate set."""
    environment = os.environ
    # Under `srun --pty`, only the first task has a terminal. The others never run the command.
    is_shell = "SLURM_PTY_PORT" in environment
    if "RANK" in environment or is_shell or int(environment.get("SLURM_STEP_NUM_TASKS", 1)) == 1:
        return
    from lightning.fabric.plugins.environments import SLURMEnvironment

    tasks, nodes = int(environment["SLURM_STEP_NUM_TASKS"]), int(environment["SLURM_STEP_NUM_NODES"])
    require(tasks % nodes == 0, f"srun started {tasks} tasks on {nodes} nodes. Use --ntasks-per-node.")
    environment.update(
        RANK=environment["SLURM_PROCID"],
        LOCAL_RANK=environment["SLURM_LOCALID"],
        GROUP_RANK=environment["SLURM_NODEID"],
        WORLD_SIZE=str(tasks),
        LOCAL_WORLD_SIZE=str(tasks // nodes),
    )
    environment.setdefault(
        "MASTER_ADDR", SLURMEnvironment.resolve_root_node_address(environment["SLURM_STEP_NODELIST"])
    )
    environment.setdefault("MASTER_PORT", str(15_000 + int(environment["SLURM_JOB_ID"]) % 10_000))


def world_size() -> int:
    """Above 1 only inside a rank."""
    return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1


def is_under_launcher() -> bool:
    """Whether other processes were started with the same command."""
    adopt_slurm()
    return world_size() > 1


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def first_device(config: TrainerConfig) -> "torch.device":
    from gepard_train.devices import choose_device

    return choose_device(config.accelerator, "trainer.accelerator")


def _usable_gpus(config: TrainerConfig) -> int:
    from gepard_train.devices import gpus

    return 0 if first_device(config).type == "cpu" else len(gpus().usable)


def _local_ranks(config: TrainerConfig, is_small: bool) -> int:
    if not (visible := _usable_gpus(config)):
        return config.devices or 1
    require(
        (config.devices or 0) <= visible, f"trainer.devices={config.devices}, but {visible} GPUs are usable. Lower it."
    )
    if is_small and visible > 1 and not config.devices:
        console.say(f"This run is small, so it takes one of the {visible} GPUs. trainer.devices={visible} takes all.")
        return 1
    return config.devices or visible


def _check_launcher(config: TrainerConfig) -> None:
    unset = [name for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_ADDR") if name not in os.environ]
    require(not unset, f"The launcher did not set {', '.join(unset)}. Use torchrun, accelerate launch or srun.")
    here, visible = int(os.environ["LOCAL_WORLD_SIZE"]), _usable_gpus(config)
    require(
        not visible or here <= visible,
        f"{here} ranks were started on this machine, and each sees {visible} GPUs. Start one rank for each GPU, and "
        "let every rank see them all (under SLURM, --gres=gpu:N and not --gpus-per-task).",
    )


def _rank_main(work: Callable[[], Any], send: Send) -> None:
    work()


def _shared_environment(count: int, folder: str) -> dict[str, str]:
    loopback = next((name for _, name in socket.if_nameindex() if name.startswith("lo")), "lo")
    defaults = {
        "OMP_NUM_THREADS": str(max(usable_cores() // count, 1)),
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
    }
    return {name: os.environ.get(name, value) for name, value in defaults.items()} | {
        STORE_VARIABLE: os.path.join(folder, "store"),
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
        "GROUP_RANK": "0",
    }


def _spawn(work: Callable[[], Any], count: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        shared = _shared_environment(count, folder)
        ranks = [
            Child(partial(_rank_main, work), shared | {"RANK": str(n), "LOCAL_RANK": str(n)}) for n in range(count)
        ]
        try:
            run_children(ranks, stop_gently=True)
        except ChildDied as died:
            cause = "It was killed, perhaps for want of memory: lower trainer.frame_budget. " * (died.status == -9)
            raise GepardError(
                f"Rank {died.number} ended with status {died.status}. {cause}The same command resumes the run."
            ) from None


def on_every_rank(config: TrainerConfig, work: Callable[..., Any], *arguments: Any, is_small: bool = False) -> None:
    """Calls `work(*arguments)` here, unless this process has to start the ranks. So they must be picklable.

    A small run would spend longer on gathering its shards than several GPUs could save.
    """
    if world_size() > 1:
        _check_launcher(config)
    # Some job systems set RANK=0 and WORLD_SIZE=1 for any job, which must not overrule a number that the user gave.
    is_started = world_size() > 1 or ("RANK" in os.environ and not config.devices)
    count = 1 if is_started else _local_ranks(config, is_small and not config.shard_size)
    total = max(count, world_size())
    require(
        total % (config.shard_size or total) == 0,
        f"trainer.shard_size={config.shard_size} does not divide the {total} ranks. Choose a divisor, or unset it.",
    )
    if count == 1:
        work(*arguments)
    else:
        _spawn(partial(work, *arguments), count)
