"""The stages by name. Listing them imports nothing, so that `gepard-train --help` answers at once."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gepard_train.errors import require, suggestion
from gepard_train.stages.result import Result

COMMANDS = {
    "dataset": "Turn recordings, or a tokenised dataset, into a corpus.",
    "inspect": "Write an HTML page on whether a corpus is fit to train on.",
    "pretrain": "Train a new model on a corpus.",
    "finetune": "Adapt a checkpoint to a corpus, with LoRA or in full.",
    "enrol": "Fit a small voice file to a minute of speech. The model does not change.",
    "dpo": "Run the four stages of DPO.",
    "dpo-sample": "DPO 1: sample rollouts from a checkpoint.",
    "dpo-score": "DPO 2: have the judges listen to the rollouts.",
    "dpo-pairs": "DPO 3: choose pairs of a good and a bad rollout.",
    "dpo-train": "DPO 4: train on the pairs.",
    "grpo": "Improve a checkpoint by reinforcement learning on its own speech. It needs no transcripts.",
    "eval": "Say whether a checkpoint is better or worse than another, with the evidence.",
    "merge": "Write any checkpoint or adapter as one servable folder.",
    "verify": "Check that vLLM will serve a checkpoint correctly.",
    "upload": "Put a checkpoint or a corpus on the Hugging Face Hub.",
    "speak": "Say a text, into a WAV file.",
    "serve": "Stream a checkpoint's speech to OpenAI and Cartesia clients.",
    "studio": "Open the studio in a browser: proofread, train, listen and choose.",
    "loadtest": "Measure a speech server's latency and throughput.",
    "run": "Run a recipe of several stages, such as recipe=voice or recipe=demo.",
    "doctor": "Report this machine's devices, extras, disk and reachable models.",
}
_ONLY_IN_RECIPES = (
    "before-and-after",
    "builtin-corpus",
    "check-tokenizer",
    "demo-samples",
    "demo-voices",
    "hand-over",
)
# A stage is the function `run` of the module that has its name, but for these.
_ELSEWHERE = {
    "eval": ("evaluate", "run"),
    "dpo-sample": ("dpo", "sample"),
    "dpo-score": ("dpo", "score"),
    "dpo-pairs": ("dpo", "pair"),
    "dpo-train": ("dpo", "train"),
}


@dataclass(frozen=True)
class Stage:
    name: str
    config_class: Any
    run: Callable[[Any], Result]
    # Finds a missing extra or a bad file, without the network.
    check: Callable[[Any], None]
    # Finds a wrong name of a judge, and downloads no weights.
    look_up: Callable[[Any], None]
    # Downloads what it will need, so that a recipe does not fail at that after hours of training.
    fetch: Callable[[Any], None]
    # Fills in the defaults that follow the checkpoint or the corpus, as far as those are on this machine.
    resolve: Callable[[Any], Any]
    # The defaults that differ when the job starts from checkpoint=builtin, by dotted key.
    with_builtin: dict[str, Any]
    # Whether it brings its own result up to date when its input changes, as opposed to starting again.
    updates_its_result: bool
    # Keys that name files which it can do without.
    optional_inputs: tuple[str, ...]


def find_stage(name: str, in_recipe: bool = False) -> Stage:
    require(
        name in COMMANDS or (in_recipe and name in _ONLY_IN_RECIPES),
        f"There is no command '{name}'.{suggestion(name, COMMANDS)} `gepard-train --help` lists them.",
    )
    module_name, function = _ELSEWHERE.get(name, (name.replace("-", "_"), "run"))
    demo = {"builtin-corpus": "builtin_corpus", "demo-samples": "samples", "demo-voices": "recordings"}.get(name)
    module = importlib.import_module(f"gepard_train.demo.{demo}" if demo else f"gepard_train.stages.{module_name}")
    return Stage(
        name,
        module.Config,
        getattr(module, function),
        getattr(module, "check", lambda config: None),
        getattr(module, "look_up", lambda config: None),
        getattr(module, "fetch", lambda config: None),
        getattr(module, "resolve", lambda config: config),
        getattr(module, "WITH_BUILTIN", {}),
        getattr(module, "UPDATES_ITS_RESULT", False),
        getattr(module, "OPTIONAL_INPUTS", ()),
    )
