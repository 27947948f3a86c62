"""`.command.json` in a recipe's folder: the recipe and the keys that it was last given, so that it can be taken up."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gepard_train import files
from gepard_train.model.sources import BUILTIN

FORMAT_VERSION = 1
COMMAND_FILE = ".command.json"
Keys = dict[str, list[str]]  # A key that is repeated has several values.


def _typed(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return str(value)


def write_command(out: Path, recipe: str, given: Mapping[str, Any]) -> None:
    """A function that was given from Python cannot be typed in a shell, and is left out."""
    listed = {key: value if isinstance(value, list) else [value] for key, value in given.items() if key != "out"}
    keys = {key: list(map(_typed, values)) for key, values in listed.items() if not any(map(callable, values))}
    record = {"format_version": FORMAT_VERSION, "recipe": recipe, "keys": keys, "given_in": os.getcwd()}
    files.write_json(out / COMMAND_FILE, record)


def read_command(out: Path) -> tuple[str, Keys] | None:
    """With paths that hold from the present working directory."""
    if not (out / COMMAND_FILE).is_file():
        return None
    record = files.read_stamped(out / COMMAND_FILE, FORMAT_VERSION)

    def from_here(key: str, value: str) -> str:
        there = os.path.join(record["given_in"], value)
        # A folder there may happen to be named like the recipe or the speaker.
        is_a_name = key.endswith("speaker") or value == BUILTIN or (key == "recipe" and not os.path.isfile(there))
        has_moved = record["given_in"] != os.getcwd()
        return there if has_moved and value and not is_a_name and os.path.exists(there) else value

    keys = {key: [from_here(key, value) for value in values] for key, values in record["keys"].items()}
    return from_here("recipe", record["recipe"]), keys
