"""This process's place among the ranks: Fabric, FSDP2, the collectives, and a whole copy of the model to speak with."""

import copy
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from gepard_train.devices import autocast, compute_dtype, gpus, to_device
from gepard_train.model.gepard import Gepard
from gepard_train.synthesis.api import Synthesiser
from gepard_train.training import launch
from gepard_train.training.config import TrainerConfig

Value = TypeVar("Value")
# The other ranks wait in one collective while the first downloads its judges and listens. NCCL's own limit is minutes.
_LONGEST_WAIT = timedelta(hours=2)


def local_part(tensor: Tensor) -> Tensor:
    """This rank's rows, sharing their memory."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    """A collective: every rank must call it."""
    tensor = tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


class Ranks:
    def __init__(self, config: TrainerConfig) -> None:
        self.device = launch.first_device(config)
        self.dtype = compute_dtype(self.device, config.precision)
        self.count = launch.world_size()
        self.shards = config.shard_size or self.count
        self.rank = 0
        # What the loop multiplies each loss by, so that small gradients survive in fp16.
        self.loss_scale = 1.0
        # The most frames in a pass. The loop lowers it when memory runs out.
        self.frame_budget = config.frame_budget
        self._checkpointing = config.activation_checkpointing
        self._fabric: Any = None
        if self.count > 1:
            self._join()
        self.is_first = self.rank == 0

    def _join(self) -> None:
        from lightning.fabric import Fabric
        from lightning.fabric.plugins.environments import TorchElasticEnvironment
        from lightning.fabric.strategies import ModelParallelStrategy

        logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.ERROR)
        logging.getLogger("lightning.fabric").setLevel(logging.ERROR)
        if store := os.environ.get(launch.STORE_VARIABLE):
            distributed.init_process_group(
                "nccl" if self.device.type == "cuda" else "gloo",
                store=distributed.FileStore(store, self.count),
                rank=int(os.environ["RANK"]),
                world_size=self.count,
                timeout=_LONGEST_WAIT,
            )
        here = int(os.environ["LOCAL_WORLD_SIZE"])
        self._fabric = Fabric(
            accelerator=self.device.type,
            devices=here if self.device.type == "cpu" else [one.index for one in gpus().usable[:here]],
            num_nodes=self.count // here,
            strategy=ModelParallelStrategy(
                self._shard, data_parallel_size=self.count, tensor_parallel_size=1, timeout=_LONGEST_WAIT
            ),
            plugins=TorchElasticEnvironment(),
        )
        self._fabric.launch()
        self.device = self._fabric.device
        self.rank = self._fabric.global_rank

    @property
    def is_half(self) -> bool:
        return self.dtype != torch.float32

    @property
    def gradient_scale(self) -> float:
        """What `backward` multiplies by. FSDP averages the ranks' gradients, which the count undoes."""
        return self.count * self.loss_scale

    def autocast(self) -> torch.autocast:
        return autocast(self.device, self.dtype)

    def barrier(self) -> None:
        if self._fabric:
            self._fabric.barrier()

    def _shard(self, model: Any, mesh: DeviceMesh) -> nn.Module:
        mesh = mesh["data_parallel"]
        if self.shards < self.count:
            shape = (self.count // self.shards, self.shards)
            mesh = init_device_mesh(self.device.type, shape, mesh_dim_names=("replicate", "shard"))
        policy = MixedPrecisionPolicy(self.dtype if self.is_half else None, torch.float32, cast_forward_inputs=False)
        backbone = model.decoder.backbone
        # The two halves are separate roots, because a step runs the voice once and the decoder several times.
        modules = [*backbone.layers, model.decoder]
        if any(parameter.requires_grad for parameter in model.voice.parameters()):
            modules.append(model.voice)
        else:
            model.voice.to(self.device)
        for module in modules:
            fully_shard(module, mesh=mesh, mp_policy=policy)
        return model

    def place(self, model: Gepard) -> None:
        """Moves the model to the device, in place, and shards it if there are several."""
        if self._checkpointing:
            self.recompute_layers(model)
        if self._fabric:
            self._fabric.setup_module(model)
        else:
            model.to(self.device)

    def recompute_layers(self, model: Gepard) -> None:
        model.decoder.backbone.gradient_checkpointing_enable({"use_reentrant": False})

    def backward(self, share: Tensor) -> None:
        """`share` is this rank's part of a sum over ranks."""
        (share * self.gradient_scale).backward()

    def sum(self, tensor: Tensor) -> Tensor:
        if self.count > 1:
            tensor = tensor.detach().clone()
            distributed.all_reduce(tensor)
        return tensor.detach()

    def totals(self, values: dict[str, Tensor]) -> dict[str, Any]:
        """Sums over ranks, as floats or lists of them, in one collective and one wait for the device."""
        joined = torch.cat([to_device(value.detach().float().flatten(), self.device) for value in values.values()])
        parts = self.sum(joined).cpu().split([value.numel() for value in values.values()])
        return {name: part.view_as(values[name]).tolist() for name, part in zip(values, parts, strict=True)}

    def reshard(self, model: Gepard) -> None:
        """FSDP leaves a root whole after a forward pass, expecting the backward one that validation never makes."""
        for module in (model.decoder, model.voice):
            if isinstance(module, FSDPModule):
                module.reshard()

    def from_first(self, value: Value) -> Value:
        return self._fabric.broadcast(value) if self._fabric else value

    def gathered(self, value: Value) -> list[Value]:
        values = [value] * self.count
        if self.count > 1:
            distributed.all_gather_object(values, value)
        return values

    def first_row(self, tensor: Tensor) -> int:
        """Where this rank's rows begin in the whole tensor."""
        return self.rank % self.shards * -(-len(tensor) // self.shards) if isinstance(tensor, DTensor) else 0

    def __enter__(self) -> "Ranks":
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        """After an error the others may be in any collective, and would never reach this one."""
        if self.count > 1 and error is None:
            self.barrier()
            distributed.destroy_process_group()


class WholeModel:
    """Sharded ranks would have to decode in lockstep, so a rank that speaks does it alone, with a whole copy.

    Make it before the model is sharded.
    """

    def __init__(self, model: Gepard, ranks: Ranks, on_every_rank: bool = False) -> None:
        self._trained = model
        self._ranks = ranks
        self._speaker: Synthesiser | None = None
        if ranks.is_first or on_every_rank:
            self._speaker = Synthesiser(model if ranks.count == 1 else copy.deepcopy(model), dtype=ranks.dtype)

    @torch.no_grad()
    def _gather(self) -> None:
        own = dict(self._speaker.model.named_parameters()) if self._speaker else {}
        for name, parameter in self._trained.named_parameters():
            if parameter.requires_grad:
                gathered = whole(parameter)
                if own:
                    own[name].copy_(gathered)

    @contextmanager
    def speaking(self) -> Iterator[Synthesiser | None]:
        """Every rank must enter it. Those that do not speak get None."""
        if self._ranks.count > 1:
            self._gather()
        if self._speaker:
            self._speaker.model.to(self._ranks.device).eval()
        # Layers that were compiled for training would be compiled again for decoding, which takes a minute.
        with torch.compiler.set_stance("force_eager"):
            yield self._speaker
