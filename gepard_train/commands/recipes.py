"""Reading a recipe: its inputs, what it extends, and a validated config for every stage."""

from dataclasses import dataclass
from pathlib import Path
from string import Template
from types import ModuleType
from typing import Any

from gepard_train.commands import composing
from gepard_train.commands.cli import command_module
from gepard_train.errors import GepardError, require, some, suggestion
from gepard_train.resources import shipped
from gepard_train.settings import flattened, overlaid

_PARTS = ("extends", "inputs", "stages")
_DEEPEST = 8


@dataclass(frozen=True)
class Stage:
    name: str
    module: ModuleType
    config: Any


def _recipe_file(name: str, folders: list[Path], beside: Path) -> Path:
    if name.endswith((".yaml", ".yml")):
        return beside / Path(name).expanduser()
    known = {path.stem: path for folder in reversed(folders) for path in sorted(folder.glob("*.yaml"))}
    require(
        name in known, f"recipe={name} is not known.{suggestion(name, known)} Use {', '.join(known)} or a YAML file."
    )
    return known[name]


def _read(path: Path, folders: list[Path], depth: int = 0) -> dict[str, Any]:
    recipe = composing.read_yaml(path)
    unknown = [part for part in recipe if part not in _PARTS]
    require(not unknown, f"{path} has {some(unknown)}, and a recipe only {', '.join(_PARTS)}. Correct it.")
    require(depth < _DEEPEST, f"{path} extends itself. Name another recipe under extends.")
    if not (name := recipe.pop("extends", None)):
        return recipe
    parent = _recipe_file(str(name), folders, path.parent)
    if parent == path:  # A user's voice.yaml that extends ours.
        parent = _recipe_file(str(name), folders[-1:], path.parent)
    return overlaid(_read(parent, folders, depth + 1), recipe)


def _filled(value: Any, inputs: dict[str, Any], path: Path) -> Any:
    """Inputs are put in once, and never read again for placeholders."""
    if isinstance(value, list):
        return [_filled(item, inputs, path) for item in value]
    if isinstance(value, str) and isinstance(several := inputs.get(value.removeprefix("$")), list) and value[0] == "$":
        return several
    require(
        not isinstance(value, str)
        or not any(isinstance(inputs.get(n), list) for n in Template(value).get_identifiers()),
        f"An input in '{value}' of {path} takes one value, and was given several. Keep one.",
    )
    try:
        return Template(value).substitute(inputs)
    except (KeyError, ValueError, TypeError):
        raise GepardError(
            f"{path}: '{value}' names no input of the recipe. Add it under inputs, or write $$ for $."
        ) from None


def _inputs(declared: dict[str, Any], given: dict[str, Any], path: Path) -> dict[str, Any]:
    """A default may use the inputs before it. One without a default has to be given."""
    inputs: dict[str, Any] = {"data": str(shipped("data"))}
    for name, default in declared.items():
        inputs[name] = given[name] if name in given else _filled(default, inputs, path)
        require(inputs[name], f"{name}= is missing. The top of {path} says what the recipe's inputs are.")
    return inputs


def planned_stages(name: str, given: dict[str, Any], config_dir: Path | None = None) -> list[Stage]:
    """All are validated before the first one runs."""
    folders = [config_dir / "recipes", shipped("recipes")] if config_dir else [shipped("recipes")]
    path = _recipe_file(name, folders, Path())
    recipe = _read(path, folders)
    stages, declared = recipe.get("stages"), recipe.get("inputs") or {}
    if isinstance(stages, dict):
        stages = {name: stage for name, stage in stages.items() if stage != "null"}
    if not isinstance(stages, dict) or not all(isinstance(s, dict) and "command" in s for s in stages.values()):
        raise GepardError(f"{path} needs `stages:`, each with a name, a `command:` and that command's keys.")
    require(isinstance(declared, dict), f"{path}: `inputs:` should hold names with their defaults. Correct it.")
    for key in given:
        known = key in declared or ("." in key and key.partition(".")[0] in stages)
        require(
            known, f"The recipe has no input '{key}'.{suggestion(key, declared)} Its stages are {', '.join(stages)}."
        )
    inputs, planned = _inputs(declared, given, path), []
    for stage_name, stage in stages.items():
        command, prefix = str(stage.pop("command")), f"{stage_name}."
        require(command != "run", f"{path}: a stage cannot run another recipe. Use `extends:`.")
        pairs = [(key, _filled(value, inputs, path)) for key, value in flattened(stage).items()]
        pairs += [(key.removeprefix(prefix), value) for key, value in given.items() if key.startswith(prefix)]
        module = command_module(command, in_recipe=True)
        planned.append(Stage(stage_name, module, composing.build(command, module.Config, pairs, config_dir)))
    return planned
