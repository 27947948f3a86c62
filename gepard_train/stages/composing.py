"""From `conf/` and the user's keys to a validated config.

Hydra composes the tree. The user's values never pass through its grammar or its interpolation: each is taken as
typed, and converted by the type of its key.
"""

import os
import shutil
import tempfile
import types
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import yaml
from hydra import compose, initialize_config_dir
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from gepard_train import console
from gepard_train.errors import GepardError, first_line, require, suggestion
from gepard_train.files import shipped
from gepard_train.settings import Config, Settings, flattened

ANY_NAME = "NAME"
MAX_FILE_BYTES = 1 << 20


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


def _model_files(config_dir: Path | None) -> dict[str, Path]:
    folders = filter(None, (shipped("conf"), config_dir))
    return {path.stem: path for folder in folders for path in sorted((folder / "model").glob("*.yaml"))}


def model_choices() -> list[str]:
    return list(_model_files(None))


def _config_name(command: str) -> str:
    return "dpo" if command.startswith("dpo") else command


def defaults(command: str, model: str | None = None, config_dir: Path | None = None) -> dict[str, Any]:
    name, known = _config_name(command), _model_files(config_dir)
    if not shipped("conf", f"{name}.yaml").is_file():
        return {}
    require(
        model is None or model in known,
        f"model={model} is not known.{suggestion(str(model), known)} Use {' or '.join(known)}.",
    )
    # Both trees in one folder, so that a user's size can name ours among its defaults.
    with tempfile.TemporaryDirectory() as folder:
        shutil.copyfile(shipped("conf", f"{name}.yaml"), Path(folder, f"{name}.yaml"))
        Path(folder, "model").mkdir()
        for path in known.values():
            shutil.copyfile(path, Path(folder, "model", path.name))
        try:
            with initialize_config_dir(folder, version_base="1.3"):
                tree: Any = OmegaConf.to_container(compose(name, [f"model={model}"] if model else []), resolve=True)
        except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
            raise GepardError(
                f"{known[model or 'gepard']} cannot be composed ({first_line(error)}). Correct it."
            ) from error
    return tree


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
    if get_origin(item) is Literal or alternatives(item)[0] is int:
        return [part.strip(" '\"") for part in value.strip("[]").split(",") if part.strip()]
    # Paths may hold commas, so only brackets make a list of them.
    if value.startswith("[") and value.endswith("]") and not Path(value).exists():
        return [part.strip(" '\"") for part in value[1:-1].split(",") if part.strip()]
    return [value]


def _converted(key: str, value: Any, field: FieldInfo) -> Any:
    kinds = alternatives(field.annotation)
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


def build(command: str, kind: type[Config], pairs: Sequence[tuple[str, Any]], config_dir: Path | None = None) -> Config:
    """A later pair replaces an earlier one with the same key, and all come after the file in `config_dir`."""
    if config_dir:
        require(config_dir.is_dir(), f"config_dir={config_dir} is not a folder. Give one laid out like conf/.")
        own = config_dir / f"{_config_name(command)}.yaml"
        pairs = [*(flattened(read_yaml(own)).items() if own.is_file() else ()), *pairs]
    has_models = find(kind, "model.layers") is not None
    tree = defaults(command, dict(pairs).get("model") if has_models else None, config_dir)
    for key, value in pairs:
        if key == "model" and has_models:
            continue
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
    try:
        return kind(**tree)
    except ValidationError as error:
        raise _problem(command, error) from None


def key_and_value(argument: str) -> tuple[str, str]:
    key, equals, value = argument.partition("=")
    require(equals, f"'{argument}' is not key=value. Put quotes around a value with spaces: text=\"Hello there\".")
    return key.lstrip("+-"), value


def _with_files(command: str, kind: type[Config], config_files: Sequence[Any], given: dict[str, Any]) -> Config:
    from_files = [pair for path in config_files for pair in flattened(read_yaml(Path(path).expanduser())).items()]
    folder = given.get("config_dir") if find(kind, "config_dir") else given.pop("config_dir", None)
    return build(command, kind, [*from_files, *given.items()], Path(folder).expanduser() if folder else None)


def from_arguments(command: str, kind: type[Config], arguments: Sequence[str]) -> Config:
    config_files: list[str] = []
    typed: dict[str, Any] = {}
    for key, value in map(key_and_value, arguments):
        field = find(kind, key)
        if key == "config":
            config_files.append(value)
        elif field and get_origin(field.annotation) is list:  # Repeating such a key adds to it.
            typed[key] = typed.get(key, []) + _converted(key, value, field)
        elif field is None and key in typed:  # A recipe's input or a stage's key, which may take a list.
            typed[key] = [*(typed[key] if isinstance(typed[key], list) else [typed[key]]), value]
        else:
            if typed.get(key, value) != value:
                hint = " To put several in one table, use compare=." if (command, key) == ("eval", "checkpoint") else ""
                console.say(f"Warning: {key}= was given twice, and only the last value, {value}, counts.{hint}")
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
