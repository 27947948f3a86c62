"""Which preset a model takes its defaults from. The presets are in `conf/preset/`, and hold only numbers and judges."""

from functools import cache
from pathlib import Path
from typing import Any

from gepard_train import files, hub
from gepard_train.errors import GepardError
from gepard_train.methods.config import PretrainConfig
from gepard_train.model.config import METADATA_FILE, read_metadata
from gepard_train.model.sources import BUILTIN, PLAN_FILE, find_checkpoint, recorded_source

DEFAULT = "gepard"
_NARROW = "tiny"
# A model that names no preset gets the published one from this width up.
_LEAST_FULL_WIDTH = 512
_PUBLISHER = "nineninesix/"
# The keys that name the model which a command works on, the most telling first.
MODEL_KEYS = ("checkpoint", "codec_of")


def _named_or_by_width(named: str | None, width: int) -> str:
    return named or (DEFAULT if width >= _LEAST_FULL_WIDTH else _NARROW)


def preset_of_new(config: PretrainConfig) -> str:
    return _named_or_by_width(config.preset, config.model.width)


@cache
def _on_the_hub(name: str) -> str:
    """It downloads no weights, since a command's judges are checked before that."""
    if name.startswith(_PUBLISHER):
        return DEFAULT
    return str(read_metadata(hub.download_file(name, METADATA_FILE).parent).get("preset") or DEFAULT)


def preset_of(name: str) -> str | None:
    """None if the model cannot be found. The command will say why, or an earlier stage will have made it."""
    try:
        if name != BUILTIN and not Path(name).expanduser().is_dir():
            return _on_the_hub(name) if hub.is_hub_name(name) and not Path(name).parent.exists() else None
        source = find_checkpoint(name)
        return _named_or_by_width(read_metadata(source.folder).get("preset"), source.config.width)
    except GepardError:
        return None


def preset_for(keys: dict[str, Any]) -> str | None:
    """From a command's keys. DPO's later stages are given only the folder, which knows the model."""
    if name := next(filter(None, map(keys.get, MODEL_KEYS)), None):
        return preset_of(str(name))
    if keys.get("out") and (plan := Path(str(keys["out"])).expanduser() / PLAN_FILE).is_file():
        source = recorded_source(files.read_json(plan)["checkpoint"], plan.parent)
        return preset_of(str(source.folder)) if source else None
    return None
