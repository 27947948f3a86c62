"""Users' own functions as values of a config: rewards, measures, callbacks and filters."""

import hashlib
import importlib
import inspect
import runpy
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator

from gepard_train.errors import first_line, require


def _load(name: str) -> Callable[..., Any]:
    place, _, attribute = name.rpartition(":")
    if not place or not attribute:
        raise ValueError("name a function as FILE.py:NAME or MODULE:NAME")
    try:
        if place.endswith(".py"):
            names = runpy.run_path(str(Path(place).expanduser()))
        else:
            names = vars(importlib.import_module(place))
    except (ImportError, OSError, SyntaxError) as error:
        raise ValueError(f"{place} cannot be loaded ({first_line(error)})") from error
    if not callable(names.get(attribute)):
        raise ValueError(f"{place} has no function {attribute}")
    return names[attribute]


@dataclass(frozen=True)
class UserFunction:
    name: str  # FILE.py:NAME or MODULE:NAME. Stored configs hold this, and never the code.
    function: Callable[..., Any]

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)

    def __reduce__(self) -> tuple[Callable[[str], "UserFunction"], tuple[str]]:
        """A rank or a shard is another process, and loads the function again by its name."""
        place = self.name.rpartition(":")[0]
        is_in_a_file = place.endswith(".py") or getattr(sys.modules.get(place), "__file__", None)
        require(
            is_in_a_file and "<" not in getattr(self.function, "__qualname__", ""),
            f"Other processes cannot load the function {self.label}. Define it at the top level of a file and name it "
            "as FILE.py:NAME, or use trainer.devices=1 and shards=1.",
        )
        return user_function, (self.name,)

    @property
    def label(self) -> str:
        return self.name.rpartition(":")[2]

    @cached_property
    def identity(self) -> str:
        """Changes when the function is edited, so that results of the old one are not reused."""
        try:
            source = inspect.getsource(self.function)
        except (OSError, TypeError):  # Typed at a prompt, or an object with __call__.
            source = self.label
        return f"{self.label} {hashlib.sha256(source.encode()).hexdigest()[:8]}"


def user_function(given: Any) -> UserFunction:
    if isinstance(given, UserFunction):
        return given
    if callable(given):
        return UserFunction(f"{given.__module__}:{getattr(given, '__name__', type(given).__name__)}", given)
    return UserFunction(str(given), _load(str(given)))


Function = Annotated[UserFunction, PlainValidator(user_function), PlainSerializer(lambda function: function.name)]
