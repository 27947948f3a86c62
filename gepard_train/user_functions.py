"""Users' own functions as values of a config: rewards, measures, callbacks and filters."""

import hashlib
import importlib
import inspect
import runpy
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from numbers import Number
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, PlainSerializer, PlainValidator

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


def _source(thing: Any) -> str:
    try:
        return inspect.getsource(thing)
    except (OSError, TypeError):  # Built in, or typed at a prompt.
        return getattr(thing, "__qualname__", "")


def _description(value: Any, depth: int = 3) -> Any:
    """A function's code, and the constants and helpers that it uses. Lists and other state are left out."""
    if isinstance(value, Number | str | None):
        return value
    if not depth:
        return None
    parts: Any = ()
    if isinstance(value, tuple):
        parts = value
    elif isinstance(value, partial):
        parts = (value.func, *value.args, *chain(*value.keywords.items()))
    elif inspect.ismethod(value):
        parts = (value.__func__, value.__self__)
    elif inspect.isfunction(value):
        used = inspect.getclosurevars(value)
        names = sorted({**used.globals, **used.nonlocals}.items())
        parts = (_source(value), value.__defaults__, *chain(*names))
    elif callable(value) and not inspect.isclass(value):
        parts = (_source(type(value)), *getattr(value, "__dict__", {}).values())
    return [_description(part, depth - 1) for part in parts]


@dataclass(frozen=True)
class FunctionName:
    """Stands for a function in a process that records it and never calls it."""

    name: str
    identity: str


@dataclass(frozen=True)
class UserFunction:
    name: str  # FILE.py:NAME or MODULE:NAME. Stored configs hold this, and never the code.
    function: Callable[..., Any]

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)

    def __reduce__(self) -> tuple[Callable[[str], "UserFunction"], tuple[str]]:
        """A rank or a shard is another process, and loads the function again by its name."""
        module = sys.modules.get(self._place)
        is_in_a_module = getattr(module, "__file__", None) and getattr(module, self.label, None) is self.function
        require(
            self._place.endswith(".py") or (is_in_a_module and self._place != "__main__"),
            f"Other processes cannot load the function {self.label}. Define it at the top level of a file and name it "
            "as FILE.py:NAME, or use trainer.devices=1 and shards=1.",
        )
        return user_function, (self.name,)

    @property
    def _place(self) -> str:
        return self.name.rpartition(":")[0]

    @property
    def label(self) -> str:
        return self.name.rpartition(":")[2]

    @cached_property
    def identity(self) -> str:
        """Changes when the function is edited, so that results of the old one are not reused."""
        is_file = self._place.endswith(".py")
        content = (
            Path(self._place).expanduser().read_bytes() if is_file else ascii(_description(self.function)).encode()
        )
        return f"{self.label} {hashlib.sha256(content).hexdigest()[:8]}"


def user_function(given: Any) -> UserFunction:
    if isinstance(given, UserFunction):
        return given
    if callable(given):
        named = given.func if isinstance(given, partial) else given
        return UserFunction(f"{named.__module__}:{getattr(named, '__name__', type(named).__name__)}", given)
    return UserFunction(str(given), _load(str(given)))


def _with_distinct_labels(functions: list[UserFunction]) -> list[UserFunction]:
    """What a function returns is stored under its label."""
    labels = [function.label for function in functions]
    if twice := [label for label in labels if labels.count(label) > 1]:
        raise ValueError(f"two functions are called {twice[0]}, and each needs a name of its own")
    return functions


Function = Annotated[UserFunction, PlainValidator(user_function), PlainSerializer(lambda function: function.name)]
Functions = Annotated[list[Function], AfterValidator(_with_distinct_labels)]
