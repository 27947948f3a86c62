"""LoRA adapters on the backbone, through peft."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.lora import Linear
from torch import Tensor

from gepard_train import files
from gepard_train.errors import GepardError, first_line, require
from gepard_train.model.gepard import Gepard
from gepard_train.model.recipe import LoraConfig
from gepard_train.model.text_rows import AddedRows

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
_PEFT_PREFIX, _BACKBONE_PREFIX = "base_model.model.", "model."


def peft_config(settings: LoraConfig) -> peft.LoraConfig:
    alpha = int(settings.alpha) if settings.alpha.is_integer() else settings.alpha
    return peft.LoraConfig(
        r=settings.rank,
        lora_alpha=alpha,  # type: ignore[arg-type]
        lora_dropout=settings.dropout,
        target_modules=list(settings.targets),
        layers_to_transform=settings.layers,
        layers_pattern="layers" if settings.layers else None,
    )


def read_peft_config(folder: Path) -> peft.LoraConfig:
    files.read_json(folder / CONFIG_FILE)  # Without it, peft would take the path for a Hub name.
    try:
        config = peft.LoraConfig.from_pretrained(str(folder))
    except (TypeError, ValueError, KeyError) as error:
        raise GepardError(f"{folder / CONFIG_FILE} is malformed ({first_line(error)}). Restore it.") from error
    assert isinstance(config, peft.LoraConfig)
    return config


def attach(model: Gepard, config: peft.LoraConfig) -> None:
    """Adds adapters and freezes everything else."""
    count = len(model.decoder.backbone.layers)
    wanted: Any = config.layers_to_transform or [0]
    require(
        max(wanted) < count, f"lora.layers names layer {max(wanted)}, and the model has 0 to {count - 1}. Lower it."
    )
    model.requires_grad_(False)
    model.decoder_fingerprint = None
    peft.inject_adapter_in_model(config, model.decoder.backbone)


def train_last_tokens(model: Gepard, count: int) -> None:
    """Beside the adapters, since no layer could make up for a row that has never been trained."""
    backbone, end = model.decoder.backbone, model.config.special_tokens.tokeniser_length
    if count:
        backbone.set_submodule("embed_tokens", AddedRows(backbone.embed_tokens.weight, end - count, count))


def attached_config(model: Gepard) -> peft.LoraConfig | None:
    return getattr(model.decoder.backbone, "peft_config", {}).get("default")


@contextmanager
def switched_off(model: Gepard) -> Iterator[None]:
    """Inside it, the model is the one that its adapters were attached to."""
    layers = [module for module in model.decoder.backbone.modules() if isinstance(module, Linear)]
    for layer in layers:
        layer.enable_adapters(False)
    try:
        yield
    finally:
        for layer in layers:
            layer.enable_adapters(True)


def scale(model: Gepard, strength: float) -> None:
    """Multiplies each adapter's update. Tensors that were trained whole, such as DPO's stop head, stay as they are."""
    for module in model.decoder.backbone.modules():
        if isinstance(module, Linear):
            module.scale_layer(strength)


@torch.no_grad()
def rounding_error(model: Gepard, dtype: str) -> float:
    """How far the adapters' update is from what is left of it after a cast to `dtype`, as a share of its size."""
    lost = total = 0.0
    for module in model.decoder.backbone.modules():
        if isinstance(module, Linear):
            weight, update = module.weight, module.get_delta_weight("default")
            after, before = (tensor.to(getattr(torch, dtype)).float() for tensor in (weight + update, weight))
            lost, total = lost + (after - before - update).square().sum().item(), total + update.square().sum().item()
    return (lost / total) ** 0.5 if total else 0.0


@torch.no_grad()
def fold_in(model: Gepard) -> None:
    """Adds each adapter to its weight, in the weight's fp32, and removes it."""
    backbone = model.decoder.backbone
    for name, module in list(backbone.named_modules()):
        if isinstance(module, Linear):
            module.merge()
            backbone.set_submodule(name, module.get_base_layer())
    if isinstance(backbone.embed_tokens, AddedRows):
        backbone.embed_tokens = backbone.embed_tokens.folded_in()
    del backbone.peft_config
    model.requires_grad_(True)


def to_peft_names(published: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        _PEFT_PREFIX + name.removeprefix(_BACKBONE_PREFIX).replace(".default.", "."): tensor
        for name, tensor in published.items()
    }


def from_peft_names(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        _BACKBONE_PREFIX + name.removeprefix(_PEFT_PREFIX).replace(".weight", ".default.weight"): tensor
        for name, tensor in stored.items()
    }
