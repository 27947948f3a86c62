"""Train, fine-tune and run Gepard text-to-speech models.

The names below are the whole public API. Submodules may change between releases.
"""

import importlib
from typing import TYPE_CHECKING, Any

from gepard_train.cores import set_thread_defaults
from gepard_train.errors import GepardError

if TYPE_CHECKING:
    from gepard_train.pipeline.api import (
        dataset,
        distil,
        doctor,
        dpo,
        enrol,
        evaluate,
        finetune,
        grpo,
        merge,
        pretrain,
        run,
    )
    from gepard_train.stages.result import Result
    from gepard_train.synthesis.api import Speech, Synthesiser, load
    from gepard_train.text.normalising import normalise

__version__ = "0.2.0"
__all__ = [
    "GepardError",
    "Result",
    "Speech",
    "Synthesiser",
    "dataset",
    "distil",
    "doctor",
    "dpo",
    "enrol",
    "evaluate",
    "finetune",
    "grpo",
    "load",
    "merge",
    "normalise",
    "pretrain",
    "run",
]

set_thread_defaults()  # Here, since it has to come before torch is imported.


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, and `gepard-train --help` must not wait for it.
    if name in __all__:
        home = "synthesis.api" if name in ("Speech", "Synthesiser", "load") else "pipeline.api"
        home = "text.normalising" if name == "normalise" else home
        return getattr(importlib.import_module(f"gepard_train.{home}"), name)
    raise AttributeError(f"module 'gepard_train' has no attribute '{name}'")
