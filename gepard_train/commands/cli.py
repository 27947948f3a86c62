"""`gepard-train <command> key=value ...`"""

import errno
import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence
from types import ModuleType
from typing import NoReturn

import gepard_train
from gepard_train import console
from gepard_train.errors import GepardError, Interrupted, require, suggestion

COMMANDS = {
    "dataset": "Turn recordings, or a tokenised dataset, into a corpus.",
    "inspect": "Write an HTML page on whether a corpus is fit to train on.",
    "pretrain": "Train a new model on a corpus.",
    "finetune": "Adapt a checkpoint to a corpus, with LoRA or in full.",
    "dpo": "Run the four stages of DPO.",
    "dpo-sample": "DPO 1: sample rollouts from a checkpoint.",
    "dpo-score": "DPO 2: have the judges listen to the rollouts.",
    "dpo-pairs": "DPO 3: choose pairs of a good and a bad rollout.",
    "dpo-train": "DPO 4: train on the pairs.",
    "eval": "Say whether a checkpoint is better or worse than another, with the evidence.",
    "merge": "Write any checkpoint or adapter as one servable folder.",
    "verify": "Check that vLLM will serve a checkpoint correctly.",
    "upload": "Put a checkpoint or a corpus on the Hugging Face Hub.",
    "speak": "Say a text, into a WAV file.",
    "serve": "Stream a checkpoint's speech to OpenAI and Cartesia clients.",
    "loadtest": "Measure a speech server's latency and throughput.",
    "run": "Run a recipe of several stages, such as recipe=voice or recipe=demo.",
    "doctor": "Report this machine's devices, extras, disk and reachable models.",
}
_ONLY_IN_RECIPES = ("builtin-corpus", "check-tokenizer", "demo-voices", "demo-samples")


def command_module(name: str, in_recipe: bool = False) -> ModuleType:
    require(
        name in COMMANDS or (in_recipe and name in _ONLY_IN_RECIPES),
        f"There is no command '{name}'.{suggestion(name, COMMANDS)} `gepard-train --help` lists them.",
    )
    return importlib.import_module(f"gepard_train.commands.{name.replace('-', '_')}")


def _overview() -> str:
    listing = "\n".join(f"  {name:<12}{summary}" for name, summary in COMMANDS.items())
    return (
        f"usage: gepard-train <command> key=value ...\n\n{listing}\n\n`gepard-train <command> --help` lists its keys."
    )


def dispatch(arguments: Sequence[str]) -> None:
    if not arguments or arguments[0] in ("-h", "--help", "help"):
        print(_overview())
        return
    if arguments[0] == "--version":
        print(f"gepard-train {gepard_train.__version__}")
        return
    from gepard_train.commands import composing, help_text

    name, *rest = arguments
    module = command_module(name)
    if {"-h", "--help"} & set(rest):
        print(help_text.of_command(name, COMMANDS[name], module.Config))
    else:
        module.run(composing.from_arguments(name, module.Config, rest))


def _explained(error: OSError) -> str:
    fix = (
        "Free some disk space" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Check the path and its permissions"
    )
    where = f"{error.filename}: " if error.filename else ""
    return f"{where}{error.strerror or error}. {fix}, then give the command again."


def _leave(status: int) -> NoReturn:
    if "RANK" in os.environ:  # A rank's clean exit waits for the others, who may be waiting for it.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    sys.exit(status)


def main() -> None:
    console.quieten_libraries()
    if isinstance(sys.stdout, io.TextIOWrapper):  # A path that the terminal cannot show must not fail a finished job.
        sys.stdout.reconfigure(errors="backslashreplace")
    if not sys.warnoptions:
        warnings.simplefilter("ignore")
    try:
        dispatch(sys.argv[1:])
    except (Interrupted, KeyboardInterrupt) as stop:
        console.say(str(stop) or "Interrupted. The same command continues from what was saved.")
        _leave(130)
    except (GepardError, OSError) as error:
        print(f"error: {_explained(error) if isinstance(error, OSError) else error}", file=sys.stderr)
        _leave(1)
