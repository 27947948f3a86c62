"""Reading a recipe: its inputs, what it extends, and a validated config for every stage."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import takewhile
from operator import attrgetter
from pathlib import Path
from string import Template
from typing import Any

from gepard_train.errors import GepardError, require, some, suggestion
from gepard_train.files import shipped
from gepard_train.settings import flattened, is_given, overlaid, with_defaults
from gepard_train.stages import composing, small_judges
from gepard_train.stages.registry import Stage, find_stage

_PARTS = ("extends", "inputs", "stages", "follows")
_DEEPEST = 8


@dataclass(frozen=True)
class Planned:
    name: str
    kind: Stage
    config: Any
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

    def keys_set_by(self, key: str) -> Iterator[tuple[Stage, str]]:
        """The stages' keys that get the whole value of an input, or of STAGE.KEY."""
        for name, stage in self.stages.items():
            own = [own for own, value in flattened(stage).items() if value == f"${key}"]
            own += [key.removeprefix(f"{name}.")] if key.startswith(f"{name}.") else []
            yield from ((find_stage(str(stage["command"]), in_recipe=True), one) for one in own)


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
    return Recipe(paths, parts["inputs"], stages, parts["follows"])


def _follow(planned: dict[str, Planned], follower: str, leader: str) -> None:
    name, _, key = follower.partition(".")
    leading_name, _, leading_key = str(leader).partition(".")
    if name not in planned or leading_name not in planned:  # A recipe that extends this one took the stage out.
        return
    config, leading = planned[name].config, planned[leading_name].config
    if composing.find(type(config), key) and is_given(leading, leading_key) and not is_given(config, key):
        config = with_defaults(config, {key: attrgetter(leading_key)(leading)})
        planned[name] = replace(planned[name], config=config, followed=(*planned[name].followed, key))


def _is_wanted(when: str, stage: dict[str, Any]) -> bool:
    name = str(stage.get("when")).removeprefix("$")
    require(str(when).lower() in ("true", "false"), f"{name}={when} is neither true nor false. Give one of them.")
    return str(when).lower() == "true"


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
    inputs = _inputs(recipe.inputs, given, path)
    planned = {}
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
        pairs = list(own.items())
        pairs += [(key.removeprefix(prefix), value) for key, value in given.items() if key.startswith(prefix)]
        kind = find_stage(command, in_recipe=True)
        planned[stage_name] = Planned(stage_name, kind, composing.build(command, kind.config_class, pairs, config_dir))
    for follower, leader in recipe.follows.items():
        _follow(planned, follower, leader)
    # A later stage starts from a model that does not exist yet, so it goes by what the stages before it started from.
    stages = []
    is_small = False
    for one in planned.values():
        is_small |= small_judges.any_comes_from_builtin(
            getattr(one.config, k, None) for k in ("checkpoint", "codec_of")
        )
        stages.append(replace(one, config=with_defaults(one.config, one.kind.with_builtin)) if is_small else one)
    return stages
