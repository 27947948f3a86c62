"""The unmerged LoRA checkpoints of the model's own trainer: every weight, adapters among them, and no config."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import Field, PositiveFloat, PositiveInt, ValidationError

from gepard_train import files, hub
from gepard_train.errors import GepardError, require
from gepard_train.model.config import METADATA_FILE, known_keys
from gepard_train.model.headers import read_header
from gepard_train.prompt import Repetition
from gepard_train.settings import Settings

_ADAPTERS = (".lora_A", ".lora_B")


class LoraSettings(Settings):
    rank: PositiveInt = Field(strict=True)
    alpha: PositiveFloat
    repetition: Repetition


class Split(NamedTuple):
    whole: dict[str, Any]  # Under their published names.
    adapters: dict[str, Any]  # Under peft's.
    modules: list[str]


def names_adapters(names: Iterable[str]) -> bool:
    return any(name.endswith(_ADAPTERS) for name in names)


def holds_adapters(weights: Path) -> bool:
    return weights.is_file() and names_adapters(read_header(weights))


def split(tensors: Mapping[str, Any]) -> Split:
    adapters = {f"{name}.default.weight": tensor for name, tensor in tensors.items() if name.endswith(_ADAPTERS)}
    whole = {name.replace(".base.", "."): tensor for name, tensor in tensors.items() if not name.endswith(_ADAPTERS)}
    return Split(whole, adapters, sorted({name.rpartition(".lora_")[0] for name in adapters}))


def _section(tree: Any, *keys: str) -> dict[str, Any]:
    for key in keys:
        tree = tree.get(key) if isinstance(tree, dict) else None
    return tree if isinstance(tree, dict) else {}


def read_settings(folder: Path) -> LoraSettings:
    """Nothing is assumed: a wrong alpha or repetition would merge without a fault, and speak wrongly."""
    path = folder / METADATA_FILE
    config = _section(files.read_json(path), "config")
    lora, layout = _section(config, "finetune", "lora"), _section(config, "text_layout")
    rank, alpha = lora.get("rank", lora.get("r")), lora.get("alpha", lora.get("lora_alpha"))
    require(
        rank is not None and alpha is not None,
        f"{path} does not give rank and alpha under config.finetune.lora. Add those that training used.",
    )
    repetition = _section(layout, "repetition") or _section(layout, "text_repetition") or layout
    require(
        "enabled" in repetition,
        f"{path} does not say whether short texts were repeated. Add config.text_layout.enabled, as training had it.",
    )
    try:
        return known_keys(
            LoraSettings, {"rank": rank, "alpha": alpha, "repetition": known_keys(Repetition, repetition)}
        )
    except ValidationError as error:
        problem = error.errors()[0]
        raise GepardError(f"{path}: '{problem['loc'][0]}': {problem['msg']}. Correct it.") from error


def parent_name(folder: Path) -> str:
    name = files.read_json(folder / METADATA_FILE).get("finetuned_from")
    require(
        isinstance(name, str) and name and (hub.is_hub_name(name) or Path(name).expanduser().is_dir()),
        f"{folder} is an unmerged LoRA checkpoint, and takes its configs from its parent, which is not there "
        f"(finetuned_from is {name!r}). Run `gepard-train merge` with base= naming the checkpoint it was trained on.",
    )
    return str(name)
