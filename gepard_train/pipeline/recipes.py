"""Reading a recipe: its inputs, what it extends, and a validated config for every stage."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from pathlib import Path
from string import Template
from typing import Any

from gepard_train.errors import GepardError, require, some, suggestion
from gepard_train.files import shipped
from gepard_train.pipeline import composing, presets
from gepard_train.pipeline.registry import Stage, find_stage
from gepard_train.settings import flattened, overlaid

_PARTS = ("extends", "inputs", "stages", "follows")
_DEEPEST = 8


@dataclass(frozen=True)
class Planned:
    name: str
    kind: Stage
    config: Any
    # Composes its config afresh, which then no longer follows a run that has been set aside.
    compose: Callable[[], Any]
    followed: tuple[str, ...] = ()  # Keys that took their value from another stage.

    @property
    def out(self) -> Path | None:
        return getattr(self.config, "out", None)


@dataclass(frozen=True)
class Recipe:
    paths: list[Path]  # Its own file, and then those that it extends.
    inputs: dict[str, Any]
    stages: dict[str, dict[str, Any]]
    # STAGE.KEY to another STAGE.KEY, whose value it takes if only that one is given.
    follows: dict[str, str]

    def _lines(self, path: Path) -> list[str]:
        return path.read_text(encoding="utf-8-sig", errors="replace").splitlines()

    def description(self) -> str:
        """The comment at the top of its file."""
        return "\n".join(
            line[1:].strip() for line in takewhile(lambda line: line[:1] == "#", self._lines(self.paths[0]))
        )

    def comments(self) -> dict[str, str]:
        """The comment beside each input."""
        lines = [line for path in reversed(self.paths) for line in self._lines(path)]
        return {found[1]: found[2] for line in lines if (found := re.match(r"  (\w+):[^#]* # (.*)", line))}

    def takes_a_list(self, key: str) -> bool:
        """Whether an input, or STAGE.KEY, is the whole value of a key that does."""
        for name, stage in self.stages.items():
            own = [own for own, value in flattened(stage).items() if value == f"${key}"]
            own += [key.removeprefix(f"{name}.")] if key.startswith(f"{name}.") else []
            if any(composing.takes_a_list(find_stage(str(stage["command"]), True).config_class, one) for one in own):
                return True
        return False


def _recipe_file(name: str, folders: list[Path], beside: Path) -> Path:
    if name.endswith((".yaml", ".yml")):
        return beside / Path(name).expanduser()
    known = {path.stem: path for folder in reversed(folders) for path in sorted(folder.glob("*.yaml"))}
    require(
        name in known, f"recipe={name} is not known.{suggestion(name, known)} Use {', '.join(known)} or a YAML file."
    )
    return known[name]


def _read(paths: list[Path], folders: list[Path]) -> dict[str, Any]:
    """Reads the last of `paths`, and adds to them what it extends."""
    path = paths[-1]
    recipe = composing.read_yaml(path)
    unknown = [part for part in recipe if part not in _PARTS]
    require(not unknown, f"{path} has {some(unknown)}, and a recipe only {', '.join(_PARTS)}. Correct it.")
    require(len(paths) <= _DEEPEST, f"{path} extends itself. Name another recipe under extends.")
    if not (name := recipe.pop("extends", None)):
        return recipe
    parent = _recipe_file(str(name), folders, path.parent)
    if parent == path:  # A user's voice.yaml that extends ours.
        parent = _recipe_file(str(name), folders[-1:], path.parent)
    paths.append(parent)
    return overlaid(_read(paths, folders), recipe)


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
        if not isinstance(inputs[name], str | list):  # From Python. An input is put into text.
            inputs[name] = "null" if inputs[name] is None else str(inputs[name])
        require(inputs[name], f"{name}= is missing. Add --help to see the recipe's inputs.")
    return inputs


def read_recipe(name: str, config_dir: Path | None = None) -> Recipe:
    folders = [config_dir / "recipes", shipped("recipes")] if config_dir else [shipped("recipes")]
    paths = [_recipe_file(name, folders, Path())]
    tree = _read(paths, folders)
    stages = tree.get("stages")
    if isinstance(stages, dict):
        stages = {name: stage for name, stage in stages.items() if stage != "null"}
    if not isinstance(stages, dict) or not all(isinstance(s, dict) and "command" in s for s in stages.values()):
        raise GepardError(f"{paths[0]} needs `stages:`, each with a name, a `command:` and that command's keys.")
    parts = {part: tree.get(part) or {} for part in ("inputs", "follows")}
    for part, content in parts.items():
        require(isinstance(content, dict), f"{paths[0]}: `{part}:` should hold names with their values. Correct it.")
    return Recipe(paths, parts["inputs"], _in_order(stages, paths[0]), parts["follows"])


def _in_order(stages: dict[str, dict[str, Any]], path: Path) -> dict[str, dict[str, Any]]:
    """A stage stays where it is written, unless it says `after: STAGE` or `before: STAGE`."""
    names = list(stages)
    for name, stage in stages.items():
        for word, offset in (("before", 0), ("after", 1)):
            if other := stage.pop(word, None):
                names.remove(name)
                require(
                    other in names,
                    f"{path}: {name} has `{word}: {other}`, which is no other stage. Use {', '.join(names)}.",
                )
                names.insert(names.index(other) + offset, name)
    return {name: stages[name] for name in names}


def _followers(recipe: Recipe, given: dict[str, Any], inputs: dict[str, Any]) -> dict[str, Any]:
    """Each STAGE.KEY that is not set itself, and takes the value that another was set to."""
    written = flattened(recipe.stages)
    found: dict[str, Any] = {}
    for key, leader in recipe.follows.items():
        if key in written or key in given:
            continue
        if leader in given or leader in found:
            found[key] = (found | given)[leader]
        elif leader in written:
            found[key] = _filled(written[leader], inputs, recipe.paths[0])
    return found


def _keys_of_stage(name: str, kind: Stage, values: dict[str, Any]) -> dict[str, Any]:
    prefix = f"{name}."
    return {
        key.removeprefix(prefix): value
        for key, value in values.items()
        if key.startswith(prefix) and composing.find(kind.config_class, key.removeprefix(prefix))
    }


def _is_wanted(when: str, stage: dict[str, Any]) -> bool:
    name = str(stage.get("when")).removeprefix("$")
    require(str(when).lower() in ("true", "false"), f"{name}={when} is neither true nor false. Give one of them.")
    return str(when).lower() == "true"


def _one_unless_a_list(recipe: Recipe, key: str, value: Any) -> Any:
    """A key that is typed twice means what it means to a command."""
    if not isinstance(value, composing.Repeated):
        return value
    return value if recipe.takes_a_list(key) else value.last(key)


def planned_stages(name: str, given: dict[str, Any], config_dir: Path | None = None) -> list[Planned]:
    """All are validated before the first one runs."""
    recipe = read_recipe(name, config_dir)
    path = recipe.paths[0]
    for key in given:
        require(
            key in recipe.inputs or ("." in key and key.partition(".")[0] in recipe.stages),
            f"The recipe has no input '{key}'.{suggestion(key, recipe.inputs)} Its stages are "
            f"{', '.join(recipe.stages)}.",
        )
    given = {key: _one_unless_a_list(recipe, key, value) for key, value in given.items()}
    inputs = _inputs(recipe.inputs, given, path)
    followers = _followers(recipe, given, inputs)
    planned = []
    # A model that an earlier stage has yet to train takes the preset of the one that it will start from.
    presets_of: dict[str, str | None] = {}
    # Where a stage is switched off, later ones take the model that it would have started from.
    bypassed: dict[str, Any] = {}
    for stage_name, stage in recipe.stages.items():
        command = str(stage["command"])
        require(command != "run", f"{path}: a stage cannot run another recipe. Use `extends:`.")
        prefix = f"{stage_name}."
        own = {key: _filled(value, inputs, path) for key, value in flattened(stage).items() if key != "command"}
        own = {key: bypassed.get(value, value) if isinstance(value, str) else value for key, value in own.items()}
        if not _is_wanted(own.pop("when", "true"), stage):
            bypassed[f"{own.get('out')}/final"] = own.get("checkpoint")
            continue
        kind = find_stage(command, in_recipe=True)
        followed = _keys_of_stage(stage_name, kind, followers)
        own |= followed
        own |= {key.removeprefix(prefix): value for key, value in given.items() if key.startswith(prefix)}
        model = str(next(filter(None, map(own.get, presets.MODEL_KEYS)), ""))
        preset = presets_of[model] if model in presets_of else presets.preset_of(model) if model else None
        literal = [key for key, value in flattened(stage).items() if "$" not in str(value)]
        ours = [key for key in literal if prefix + key not in given and path.parent == shipped("recipes")]
        compose = partial(composing.build, command, kind.config_class, list(own.items()), config_dir, preset, ours)
        planned.append(Planned(stage_name, kind, compose(), compose, tuple(followed)))
        if command == "pretrain":
            preset = presets.preset_of_new(planned[-1].config)
        presets_of |= dict.fromkeys(
            (f"{own.get('out')}", f"{own.get('out')}/final", f"{own.get('out')}/adapter"), preset
        )
    return planned
