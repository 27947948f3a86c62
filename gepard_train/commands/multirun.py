"""Reading `--multirun`: which keys are swept, and over what."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gepard_train.errors import require
from gepard_train.pipeline import composing
from gepard_train.pipeline.recipes import planned_stages, read_recipe
from gepard_train.pipeline.registry import Stage
from gepard_train.pipeline.sweep import sweep
from gepard_train.stages.result import Result

# A comma that is not inside brackets, and has no backslash before it.
_SEPARATOR = re.compile(r"(?<!\\),(?![^\[]*\])")


def _takes_a_list(stage: Stage, key: str, typed: dict[str, str]) -> bool:
    if stage.name != "run":
        return composing.takes_a_list(stage.config_class, key)
    if key in ("skip", "redo"):
        return True
    if "recipe" not in typed or key == "recipe":
        return False
    config_dir = Path(typed["config_dir"]).expanduser() if "config_dir" in typed else None
    recipe = read_recipe(_SEPARATOR.split(typed["recipe"])[0], config_dir)
    return recipe.takes_a_list(key)


def split(stage: Stage, arguments: Sequence[str]) -> tuple[list[str], dict[str, list[str]]]:
    """The arguments that every run shares, and the values of each swept key."""
    typed = dict(map(composing.key_and_value, arguments))
    shared: list[str] = []
    swept: dict[str, list[str]] = {}
    for key, value in map(composing.key_and_value, arguments):
        values = [part.replace("\\,", ",") for part in _SEPARATOR.split(value)]
        # Commas alone already make one list for such a key, so only several bracketed lists are a sweep.
        if _takes_a_list(stage, key, typed) and not all(part.startswith("[") for part in values):
            values = [value]
        if len(values) > 1:
            swept[key] = list(dict.fromkeys(values))
        else:
            shared.append(f"{key}={values[0]}")
    return shared, swept


def run(stage: Stage, arguments: Sequence[str]) -> Result:
    has_out = "out" in stage.config_class.model_fields or stage.name == "run"
    require(has_out, f"`{stage.name}` writes no folder, so it cannot be swept. Leave --multirun out.")
    shared, swept = split(stage, arguments)
    require("out" not in swept, "--multirun puts each run in a folder under out=, so give one out=.")

    def build(own: dict[str, str]) -> Any:
        others = [argument for argument in shared if composing.key_and_value(argument)[0] not in own]
        config = composing.from_arguments(stage.name, stage.config_class, [*others, *map("=".join, own.items())])
        if stage.name == "run":
            planned_stages(config.recipe, config.model_extra, config.config_dir)
        return config

    # out= may also come from a config file.
    out = getattr(build({key: values[0] for key, values in swept.items()}), "out", None)
    return sweep(stage, swept, Path(out or f"runs/{stage.name}-sweep").expanduser(), build)
