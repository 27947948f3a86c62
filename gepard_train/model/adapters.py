"""LoRA adapters that share one copy of their base, so that each row of a batch can have its own."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gepard_train.devices import to_device
from gepard_train.errors import require, some
from gepard_train.model import lora
from gepard_train.model.gepard import Gepard
from gepard_train.model.loading import stored_tensors
from gepard_train.model.sources import Source

_DOWN, _UP = ".lora_A.default.weight", ".lora_B.default.weight"
_STOP_HEAD = ("stop_head.weight", "stop_head.bias")


@dataclass(frozen=True, eq=False)
class Adapter:
    # For each layer that it changes, W x becomes W x + up (down x). The scale is in `up`.
    updates: dict[nn.Module, tuple[Tensor, Tensor]]
    # The weight and bias that take the base's place, since DPO trains the stop head too.
    stop_head: tuple[Tensor, ...] | None


def load_adapter(source: Source, base: Gepard) -> Adapter:
    config = lora.read_peft_config(source.folder)
    tensors = {
        name: tensor.to(base.device, torch.float32, copy=True) for name, tensor in stored_tensors(source).items()
    }
    others = [name for name in tensors if not name.endswith((_DOWN, _UP)) and name not in _STOP_HEAD]
    require(not others, f"{source.name} also changes {some(others)}, so it needs a server of its own.")
    modules = dict(base.decoder.backbone.named_modules(prefix="model"))
    updates = {}
    for name in (name.removesuffix(_DOWN) for name in tensors if name.endswith(_DOWN)):
        require(name in modules and name + _UP in tensors, f"{source.name} is damaged at {name}. Restore it.")
        updates[modules[name]] = (tensors[name + _DOWN], tensors[name + _UP] * (config.lora_alpha / config.r))
    return Adapter(updates, tuple(tensors[name] for name in _STOP_HEAD) if _STOP_HEAD[0] in tensors else None)


def _add_update(down: Tensor, up: Tensor, positions: Tensor, _: nn.Module, inputs: tuple[Tensor], out: Tensor) -> None:
    out.index_add_(1, positions, F.linear(F.linear(inputs[0].index_select(1, positions), down), up).to(out.dtype))


def _replace_stop(head: tuple[Tensor, ...], rows: Tensor, _: nn.Module, inputs: tuple[Tensor], out: Tensor) -> None:
    out.index_copy_(0, rows, F.linear(inputs[0].index_select(0, rows), *head).to(out.dtype))


@contextmanager
def adapted(model: Gepard, adapters: Sequence[Adapter | None], lengths: Sequence[int]) -> Iterator[None]:
    """For one pass over packed rows of these lengths, each with one output. Without adapters it costs nothing."""
    with ExitStack() as hooks:
        for adapter in dict.fromkeys(filter(None, adapters)):
            is_its = np.array([one is adapter for one in adapters])
            positions = to_device(np.flatnonzero(np.repeat(is_its, lengths)), model.device)
            for module, (down, up) in adapter.updates.items():
                hooks.enter_context(module.register_forward_hook(partial(_add_update, down, up, positions)))
            if adapter.stop_head:
                hook = partial(_replace_stop, adapter.stop_head, to_device(np.flatnonzero(is_its), model.device))
                hooks.enter_context(model.decoder.stop_head.register_forward_hook(hook))
        yield
