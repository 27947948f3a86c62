"""Recipes: several commands in a row, from one YAML file."""

import time
from pathlib import Path
from string import Template
from typing import Any

from pydantic import ConfigDict

from gepard_train import console
from gepard_train.commands import composing
from gepard_train.commands.cli import command_module
from gepard_train.errors import GepardError, require, suggestion
from gepard_train.resources import shipped
from gepard_train.settings import Settings, flattened


class Config(Settings):
    model_config = ConfigDict(extra="allow")

    recipe: str
    """A shipped recipe's name, or a YAML file. Its inputs are further keys, and STAGE.KEY= sets a key of a stage."""


def _recipe_file(name: str) -> Path:
    if name.endswith((".yaml", ".yml")):
        return Path(name).expanduser()
    known = sorted(path.stem for path in shipped("recipes").glob("*.yaml"))
    require(
        name in known, f"recipe={name} is not known.{suggestion(name, known)} Use {', '.join(known)} or a YAML file."
    )
    return shipped("recipes", f"{name}.yaml")


def _filled(value: Any, inputs: dict[str, str], path: Path) -> Any:
    """Inputs are put in once, and never read again for placeholders."""
    if isinstance(value, list):
        return [_filled(item, inputs, path) for item in value]
    try:
        return Template(value).substitute(inputs)
    except (KeyError, ValueError, TypeError):
        raise GepardError(
            f"{path}: '{value}' names no input of the recipe. Add it under inputs, or write $$ for $."
        ) from None


def planned_stages(config: Config) -> list[tuple[str, Any, Any]]:
    """Each stage's name, module and config. All are validated before the first one runs."""
    path, given = _recipe_file(config.recipe), flattened(config.model_extra or {})
    recipe = composing.read_yaml(path)
    stages, inputs = recipe.get("stages"), recipe.get("inputs") or {}
    if not isinstance(stages, dict) or not all(isinstance(s, dict) and "command" in s for s in stages.values()):
        raise GepardError(f"{path} needs `stages:`, each with a name, a `command:` and that command's keys.")
    for key in given:
        known = key in inputs or ("." in key and key.partition(".")[0] in stages)
        require(known, f"The recipe has no input '{key}'.{suggestion(key, inputs)} Its stages are {', '.join(stages)}.")
    inputs = inputs | {key: value for key, value in given.items() if key in inputs} | {"data": str(shipped("data"))}
    planned = []
    for name, stage in stages.items():
        command = stage.pop("command")
        pairs = [(key, _filled(value, inputs, path)) for key, value in flattened(stage).items()]
        pairs += [(key.removeprefix(f"{name}."), value) for key, value in given.items() if key.startswith(f"{name}.")]
        module = command_module(command, in_recipe=True)
        planned.append((name, module, composing.build(command, module.Config, pairs)))
    return planned


def run(config: Config) -> None:
    stages = planned_stages(config)
    for _, module, stage in stages:
        getattr(module, "check_ready", lambda _: None)(stage)
    started = time.monotonic()
    for number, (name, module, stage) in enumerate(stages, 1):
        console.say(f"\n[{number}/{len(stages)}] {name} ({(time.monotonic() - started) / 60:.1f} minutes in)")
        module.run(stage)
