"""Each action is one of the command line's commands. This is how it is shown, checked and run."""

import io
import shlex
import sys
import threading
from collections.abc import Mapping
from contextlib import redirect_stderr

from gepard_train.errors import GepardError
from gepard_train.pipeline import composing
from gepard_train.pipeline.records import Keys
from gepard_train.pipeline.registry import find_stage
from gepard_train.stages.result import Result
from gepard_train.studio.wording import reworded

# Hydra keeps its state in a global, and each request has a thread of its own.
COMPOSING = threading.Lock()


def words_of(keys: Mapping[str, list[str]]) -> list[str]:
    return [f"{key}={value}" for key, values in keys.items() for value in values]


def keys_of(words: list[str]) -> Keys:
    keys: Keys = {}
    for key, value in map(composing.key_and_value, words):
        keys.setdefault(key, []).append(value)
    return keys


def quoted(words: list[str]) -> str:
    """For a shell, with the quotes around the value alone, as people type them."""
    parts = (word.partition("=") for word in words)
    return " ".join(shlex.quote(key) + equals + (shlex.quote(value) if equals else "") for key, equals, value in parts)


def shown(arguments: list[str]) -> str:
    return f"gepard-train {quoted(arguments)}"


def call(arguments: list[str]) -> Result:
    """In this process. It suits what takes seconds; the rest are jobs."""
    stage = find_stage(arguments[0])
    try:
        with COMPOSING:
            config = composing.from_arguments(stage.name, stage.config_class, arguments[1:])
        return stage.run(config)
    except GepardError as error:
        raise GepardError(reworded(str(error))) from error


def printed_by(arguments: list[str]) -> str:
    """Runs it, and returns its remarks. The terminal gets them too."""
    remarks = io.StringIO()
    try:
        with redirect_stderr(remarks):
            call(arguments)
    finally:
        sys.stderr.write(remarks.getvalue())
    return remarks.getvalue()
