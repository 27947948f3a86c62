"""From `conf/` and the user's keys to a validated config. Later layers win:

1. `conf/COMMAND.yaml`, and that command's part of the model's preset;
2. what a run recorded, if an earlier release began it;
3. `config_dir=`, `config=`, and the keys that were typed.

Hydra composes the tree. The user's values never pass through its grammar or its interpolation: each is taken as
typed, and converted by the type of its key.
"""

import os
import shutil
import tempfile
import types
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import yaml
from hydra import compose, initialize_config_dir
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError
from pydantic.fields import FieldInfo

import gepard_train
from gepard_train import console, files
from gepard_train.errors import GepardError, first_line, require, suggestion
from gepard_train.files import shipped
from gepard_train.model.sources import RUN_FILE, read_run
from gepard_train.pipeline import presets
from gepard_train.settings import CHANGE_NO_RESULT, Config, Settings, flattened, overlaid
from gepard_train.training.config import RunConfig

ANY_NAME = "NAME"
MAX_FILE_BYTES = 1 << 20
_GROUPS = ("model", "preset", "judges")


def alternatives(annotation: Any) -> list[Any]:
    """The members of a union, without their constraints."""
    if get_origin(annotation) is Annotated:
        return alternatives(get_args(annotation)[0])
    if get_origin(annotation) in (Union, types.UnionType):
        return [member for argument in get_args(annotation) for member in alternatives(argument)]
    return [annotation]


def leaves(kind: type[Settings], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every dotted key. Where users name the entries of a table, the key has NAME in that place."""
    for name, field in kind.model_fields.items():
        inner, path = alternatives(field.annotation)[0], prefix + name
        if get_origin(inner) is dict:
            inner, path = get_args(inner)[1], f"{path}.{ANY_NAME}"
        if isinstance(inner, type) and issubclass(inner, Settings):
            yield from leaves(inner, f"{path}.")
        else:
            yield path, field


def find(kind: type[Settings], key: str) -> FieldInfo | None:
    parts = key.split(".")
    for path, field in leaves(kind):
        pattern = path.split(".")
        if len(pattern) == len(parts) and all(p in (ANY_NAME, part) for p, part in zip(pattern, parts, strict=True)):
            return field
    return None


def takes_a_list(kind: type[Settings], key: str) -> bool:
    field = find(kind, key)
    return field is not None and get_origin(alternatives(field.annotation)[0]) is list


class Repeated(list[str]):
    """The values of a key that was typed more than once, before it is known whether that key takes a list."""

    def last(self, key: str) -> str:
        if len(set(self)) > 1:
            hint = " To put several in one table, use eval's compare=." if key == "checkpoint" else ""
            console.say(f"Warning: {key}= was given twice, and only the last value, {self[-1]}, counts.{hint}")
        return self[-1]


def choices(group: str, config_dir: Path | None = None) -> dict[str, Path]:
    """The files of a group of `conf/`, by name."""
    folders = filter(None, (shipped("conf"), config_dir))
    return {path.stem: path for folder in folders for path in sorted((folder / group).glob("*.yaml"))}


def _config_name(command: str) -> str:
    return "dpo" if command.startswith("dpo") else command


@contextmanager
def _conf_folder(config_dir: Path | None) -> Iterator[str]:
    """With the user's groups in one tree with ours, so that a file of theirs can name ours among its defaults."""
    if config_dir is None:
        yield str(shipped("conf"))
        return
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(shipped("conf"), folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
        for group in _GROUPS:
            for path in choices(group, config_dir).values():
                shutil.copyfile(path, Path(folder, group, path.name))
        yield folder


def _composed(name: str, chosen: dict[str, str], config_dir: Path | None) -> dict[str, Any]:
    """`conf/NAME.yaml`, with those files of its groups."""
    for group, choice in chosen.items():
        known = choices(group, config_dir)
        require(choice in known, f"{group}={choice} is not known.{suggestion(choice, known)} Use {' or '.join(known)}.")
    try:
        with _conf_folder(config_dir) as folder, initialize_config_dir(folder, version_base="1.3"):
            tree: Any = OmegaConf.to_container(compose(name, list(map("=".join, chosen.items()))), resolve=True)
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
        culprit = next((choices(group, config_dir)[choice] for group, choice in chosen.items()), config_dir)
        raise GepardError(f"{culprit} cannot be composed ({first_line(error)}). Correct it.") from error
    return tree


@cache
def _shipped(name: str, *chosen: tuple[str, str]) -> dict[str, Any]:
    return _composed(name, dict(chosen), None)


def _tree(name: str, chosen: dict[str, str], config_dir: Path | None) -> dict[str, Any]:
    return _composed(name, chosen, config_dir) if config_dir else deepcopy(_shipped(name, *chosen.items()))


def has_preset(command: str) -> bool:
    return _config_name(command) in _shipped("presets")


def defaults(
    command: str, preset: str = presets.DEFAULT, model: str | None = None, config_dir: Path | None = None
) -> dict[str, Any]:
    name = _config_name(command)
    has_file = shipped("conf", f"{name}.yaml").is_file()
    own = _tree(name, {"model": model} if model else {}, config_dir) if has_file else {}
    return overlaid(own, _tree("presets", {"preset": preset}, config_dir)[name]) if has_preset(command) else own


def _recorded(kind: type[Settings], out: Any) -> dict[str, Any]:
    """A run keeps the settings that it began with, whatever a later release would choose."""
    run = read_run(Path(str(out)).expanduser()) if out and issubclass(kind, RunConfig) else None
    if run is None or run["began_with"] == gepard_train.__version__:
        return {}
    lasting = {key: value for key, value in run["config"].items() if key not in (*CHANGE_NO_RESULT, "rewards")}
    return {key: value for key, value in lasting.items() if find(kind, key)}


def read_yaml(path: Path) -> dict[str, Any]:
    """Every scalar comes back as text, like a typed value: to YAML, `no` is false and `1e-4` is a word."""
    require(path.is_file(), f"{path} does not exist. Give the path of a YAML file.")
    require(path.stat().st_size <= MAX_FILE_BYTES, f"{path} is over 1 MB, too large for a config.")
    try:
        tree = yaml.load(path.read_bytes(), yaml.BaseLoader) or {}
    except yaml.YAMLError as error:
        raise GepardError(f"{path} is not valid YAML: {' '.join(str(error).split())}. Correct it.") from error
    require(isinstance(tree, dict), f"{path} should hold keys with values, such as `out: runs/mine`.")
    return tree


def _as_list(value: str, item: Any) -> list[str]:
    if get_origin(item) is Literal or alternatives(item)[0] in (int, float):
        return [part.strip(" '\"") for part in value.strip("[]").split(",") if part.strip()]
    # Paths may hold commas, so only brackets make a list of them.
    if value.startswith("[") and value.endswith("]") and not Path(value).exists():
        return [part.strip(" '\"") for part in value[1:-1].split(",") if part.strip()]
    return [value]


def _converted(key: str, value: Any, field: FieldInfo) -> Any:
    kinds = alternatives(field.annotation)
    if isinstance(value, Repeated):  # Repeating a key that takes a list adds to it.
        if get_origin(kinds[0]) is not list:
            return _converted(key, value.last(key), field)
        return [item for one in value for item in _converted(key, one, field) or ()]
    if isinstance(value, list) and value and get_origin(kinds[0]) is not list:
        raise GepardError(f"{key}= takes one value, and was given {len(value)}. Keep one.")
    if not isinstance(value, str):
        return [value] if callable(value) and get_origin(kinds[0]) is list else value
    if type(None) in kinds and value in ("null", "None", ""):
        return None
    if get_origin(kinds[0]) is list:
        return _as_list(value, get_args(kinds[0])[0])
    if kinds[0] is Path:
        require(value, f"{key}= is empty. Give a path.")
        return Path(value).expanduser()
    return value


def _unknown(command: str, kind: type[Settings], key: str) -> GepardError:
    known = [path for path, _ in leaves(kind)]
    within = [path for path in known if path.endswith(f".{key}") or path.startswith(f"{key}.")]
    hint = f" Did you mean '{within[0]}'?" if within else suggestion(key, known)
    return GepardError(f"`{command}` has no key '{key}'.{hint} `gepard-train {command} --help` lists the keys.")


def _problem(command: str, error: ValidationError) -> GepardError:
    problem = error.errors()[0]
    key = ".".join(part for part in problem["loc"] if isinstance(part, str))
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "missing":
        message = f"{key}= is missing"
    elif not isinstance(problem["input"], dict):
        message = f"{key}={problem['input']}: {message}"
    return GepardError(f"{message}. `gepard-train {command} --help` explains the keys.")


def build(
    command: str,
    kind: type[Config],
    pairs: Sequence[tuple[str, Any]],
    config_dir: Path | None = None,
    preset: str | None = None,
    ours: Collection[str] = (),
) -> Config:
    """A later pair replaces an earlier one with the same key. `preset` is for a model that does not exist yet.

    The keys in `ours` are a shipped recipe's choices. Like defaults, they give way to what a run began with.
    """
    if config_dir:
        require(config_dir.is_dir(), f"config_dir={config_dir} is not a folder. Give one laid out like conf/.")
        own = config_dir / f"{_config_name(command)}.yaml"
        pairs = [*(flattened(read_yaml(own)).items() if own.is_file() else ()), *pairs]
    given = {key: value[-1] if isinstance(value, Repeated) else value for key, value in pairs}
    groups = {"model"} if find(kind, "model.layers") else {"preset"} if has_preset(command) else set()
    model = given.get("model") if "model" in groups else None
    places = defaults(command, model=model, config_dir=config_dir) | given
    if "preset" in groups:
        preset = given.get("preset") or preset or presets.preset_for(places) or presets.DEFAULT
    tree = defaults(command, preset or presets.DEFAULT, model, config_dir)
    if given.keys() & {"trainer.batch_size", "trainer.epochs"}:  # The default would overrule what the user chose.
        tree.get("trainer", {}).pop("min_steps", None)
    if "judges.speaker" in given and find(kind, "listen.judges.speaker"):  # A job has one judge of the voice.
        pairs = [("listen.judges.speaker", given["judges.speaker"]), *pairs]
    recorded = _recorded(kind, places.get("out"))
    passed_over = groups | (recorded.keys() & ours)
    pairs = [*recorded.items(), *(pair for pair in pairs if pair[0] not in passed_over)]
    for key, value in pairs:
        if find(kind, f"{key}.enabled"):  # listen=true is short for listen.enabled=true.
            key = f"{key}.enabled"
        field = find(kind, key)
        if field is None and kind.model_config.get("extra") == "allow":
            tree[key] = value
            continue
        is_section = any(path.startswith(f"{key}.") for path, _ in leaves(kind))
        if field is None and not (is_section and value in ("null", None)):
            raise _unknown(command, kind, key)
        *parents, name = key.split(".")
        branch = tree
        for parent in parents:
            branch[parent] = branch.get(parent) or {}
            branch = branch[parent]
        branch[name] = _converted(key, value, field) if field else None
    for name, source in list(tree.get("sources", {}).items()):
        if source.get("path") in ("null", None) and "path" in source:  # That takes the source out.
            del tree["sources"][name]
    try:
        return kind(**tree)
    except ValidationError as error:
        raise _problem(command, error) from None


def key_and_value(argument: str) -> tuple[str, str]:
    key, equals, value = argument.partition("=")
    require(equals, f"'{argument}' is not key=value. Put quotes around a value with spaces: text=\"Hello there\".")
    return key.lstrip("+-"), value


def _keys_in(path: Path, kind: type[Settings]) -> dict[str, Any]:
    """The config.yaml of a run that an earlier release began may hold keys that exist no more."""
    stored = flattened(read_yaml(path))
    run = path.with_name(RUN_FILE)
    is_old = run.is_file() and files.read_json(run).get("began_with") != gepard_train.__version__
    return {key: value for key, value in stored.items() if not is_old or find(kind, key)}


def _with_files(command: str, kind: type[Config], config_files: Sequence[Any], given: dict[str, Any]) -> Config:
    from_files = [pair for path in config_files for pair in _keys_in(Path(path).expanduser(), kind).items()]
    folder = given.get("config_dir") if find(kind, "config_dir") else given.pop("config_dir", None)
    return build(command, kind, [*from_files, *given.items()], Path(folder).expanduser() if folder else None)


def from_arguments(command: str, kind: type[Config], arguments: Sequence[str]) -> Config:
    config_files: list[str] = []
    typed: dict[str, Any] = {}
    for key, value in map(key_and_value, arguments):
        if key == "config":
            config_files.append(value)
        elif key in typed:
            typed[key] = Repeated([*(typed[key] if isinstance(typed[key], Repeated) else [typed[key]]), value])
        else:
            typed[key] = value
    return _with_files(command, kind, config_files, typed)


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def from_values(command: str, kind: type[Config], values: dict[str, Any]) -> Config:
    """From the dotted keys of a call in Python."""
    given = {key: _plain(value) for key, value in values.items()}
    return _with_files(command, kind, [given.pop("config")] if "config" in given else [], given)
