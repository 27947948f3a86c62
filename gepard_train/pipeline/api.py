"""The stages as Python functions.

Keys are those of the command of the same name. A nested key is a dict, as in `trainer={"steps": 500}`. Each function
raises `GepardError` for a mistake, and returns a `Result`.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any

from gepard_train import console
from gepard_train.errors import os_errors
from gepard_train.pipeline import composing
from gepard_train.pipeline.registry import find_stage
from gepard_train.settings import flattened
from gepard_train.stages.result import Result

Place = str | os.PathLike[str]
Functions = Sequence[Callable[..., Any] | str]


def _call(name: str, named: dict[str, Any], keys: dict[str, Any]) -> Result:
    """In `named`, None means that the key is not given. In `keys` it is the value null."""
    console.quieten_libraries()
    stage = find_stage(name)
    named = {key: value for key, value in named.items() if value is not None}
    config = composing.from_values(name, stage.config_class, flattened(named | keys))
    with os_errors():
        return stage.run(config)


def dataset(source: Place | Sequence[Place] | None = None, *, out: Place | None = None, **keys: Any) -> Result:
    """Turns recordings into a corpus. `filter` is a function from a clip to whether to keep it."""
    return _call("dataset", {"source": source, "out": out}, keys)


def pretrain(
    corpus: Place | None = None, *, out: Place | None = None, callbacks: Functions | None = None, **keys: Any
) -> Result:
    """Trains a new model. Each of `callbacks` is called at every validation."""
    return _call("pretrain", {"corpus": corpus, "out": out, "callbacks": callbacks}, keys)


def finetune(
    corpus: Place | None = None,
    *,
    checkpoint: Place | None = None,
    out: Place | None = None,
    callbacks: Functions | None = None,
    **keys: Any,
) -> Result:
    """Adapts a checkpoint to a corpus. The result is the best that it heard, which may be the start."""
    named = {"corpus": corpus, "checkpoint": checkpoint, "out": out, "callbacks": callbacks}
    return _call("finetune", named, keys)


def distil(checkpoint: Place | None = None, *, out: Place | None = None, **keys: Any) -> Result:
    """Teaches a checkpoint to speak in one pass as it would with guidance. It needs no recordings."""
    return _call("distil", {"checkpoint": checkpoint, "out": out}, keys)


def enrol(
    checkpoint: Place | None = None,
    *,
    source: Place | Sequence[Place] | None = None,
    out: Place | None = None,
    **keys: Any,
) -> Result:
    """Fits a voice file to a little of one person's speech. Give the result's `out` wherever a reference goes."""
    return _call("enrol", {"checkpoint": checkpoint, "source": source, "out": out}, keys)


def dpo(
    checkpoint: Place | None = None, *, out: Place | None = None, rewards: Functions | None = None, **keys: Any
) -> Result:
    """Teaches a checkpoint to prefer its better samples. Each of `rewards` is a function from a clip to a number."""
    return _call("dpo", {"checkpoint": checkpoint, "out": out, "rewards": rewards}, keys)


def grpo(
    checkpoint: Place | None = None, *, out: Place | None = None, rewards: Functions | None = None, **keys: Any
) -> Result:
    """Improves a checkpoint by online RL on its own speech. Each of `rewards` is a function from a clip to a number."""
    return _call("grpo", {"checkpoint": checkpoint, "out": out, "rewards": rewards}, keys)


def evaluate(
    checkpoint: Place | None = None, *, out: Place | None = None, measures: Functions | None = None, **keys: Any
) -> Result:
    """Says whether a checkpoint is better or worse than its baseline. It is the command `eval`."""
    return _call("eval", {"checkpoint": checkpoint, "out": out, "measures": measures}, keys)


def merge(checkpoint: Place | None = None, *, out: Place | None = None, **keys: Any) -> Result:
    """Writes any checkpoint or adapter as one servable folder."""
    return _call("merge", {"checkpoint": checkpoint, "out": out}, keys)


def doctor(checkpoint: Place | None = None, *, out: Place | None = None, **keys: Any) -> Result:
    """Shows that a checkpoint works on this machine, or raises with what failed. Without one, it shows the machine."""
    return _call("doctor", {"checkpoint": checkpoint, "out": out}, keys)


def run(recipe: Place | None = None, *, out: Place | None = None, **keys: Any) -> Result:
    """Runs a recipe. Its inputs are further keys, and a stage's keys are a dict under that stage's name."""
    result = _call("run", {"recipe": recipe, "out": out}, keys)
    console.result(result.summary)
    return result
