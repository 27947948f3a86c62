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
    "distil": "Teach a checkpoint to speak in one pass as it would with guidance.",
    "respell": "Find respellings that make a checkpoint say your terms rightly. It trains nothing.",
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
    "doctor": "Show what this machine can do or, with checkpoint=, that a model works on it.",
}
# A stage is `Config` and `run` of the module in stages/ that has its name, but for these.
_ELSEWHERE = {
    "eval": ("stages.evaluate", "Config", "run"),
    "dpo-sample": ("stages.dpo", "Config", "sample"),
    "dpo-score": ("stages.dpo", "Config", "score"),
    "dpo-pairs": ("stages.dpo", "Config", "pair"),
    "dpo-train": ("stages.dpo", "Config", "train"),
    "doctor": ("pipeline.doctor", "Config", "run"),
    "run": ("pipeline.run", "Config", "run"),
}
_ONLY_IN_RECIPES = {
    "own-speech": ("stages.own_speech", "Config", "run"),
    "hand-over": ("stages.hand_over", "Config", "run"),
    "before-and-after": ("stages.hand_over", "SamplesConfig", "before_and_after"),
    "builtin-corpus": ("demo.builtin_corpus", "Config", "run"),
    "demo-samples": ("demo.samples", "Config", "run"),
    "demo-voices": ("demo.recordings", "Config", "run"),
}


@dataclass(frozen=True)
class Stage:
    name: str
    config_class: Any
    run: Callable[[Any], Result]


def find_stage(name: str, in_recipe: bool = False) -> Stage:
    require(
        name in COMMANDS or (in_recipe and name in _ONLY_IN_RECIPES),
        f"There is no command '{name}'.{suggestion(name, COMMANDS)} `gepard-train --help` lists them.",
    )
    place, config_class, function = (_ELSEWHERE | _ONLY_IN_RECIPES).get(name, (f"stages.{name}", "Config", "run"))
    module = vars(importlib.import_module(f"gepard_train.{place}"))
    return Stage(name, module[config_class], module[function])
