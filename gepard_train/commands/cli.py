"""`gepard-train <command> key=value ...`"""

import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import gepard_train
from gepard_train import console
from gepard_train.errors import GepardError, Interrupted, os_errors
from gepard_train.pipeline.registry import COMMANDS, find_stage

_FLAGS = ("-h", "--help", "--cfg", "-m", "--multirun")


def _overview() -> str:
    listing = "\n".join(f"  {name:<12}{summary}" for name, summary in COMMANDS.items())
    return (
        f"usage: gepard-train <command> key=value ...\n\n{listing}\n\n`gepard-train <command> --help` lists its keys.\n"
        "--cfg prints the config that the keys give. --multirun runs each value of a list such as lora.rank=8,16."
    )


def dispatch(arguments: Sequence[str]) -> None:
    if not arguments or arguments[0] in ("-h", "--help", "help"):
        print(_overview())
        return
    if arguments[0] == "--version":
        print(f"gepard-train {gepard_train.__version__}")
        return
    from gepard_train.commands import help_text, multirun
    from gepard_train.pipeline import composing

    name, *rest = arguments
    stage = find_stage(name)
    flags = set(rest) & set(_FLAGS)
    # Hydra's users write `--cfg job`.
    keys = [word for word in rest if word not in flags and not (word == "job" and "--cfg" in flags)]
    if flags & {"-h", "--help"}:
        print(help_text.of_stage(stage, keys))
    elif "--cfg" in flags:
        print(help_text.resolved(stage, composing.from_arguments(name, stage.config_class, keys)), end="")
    elif flags:
        console.result(multirun.run(stage, keys).summary)
    else:
        console.result(stage.run(composing.from_arguments(name, stage.config_class, keys)).summary)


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
    try:
        with os_errors():
            dispatch(sys.argv[1:])
            sys.stdout.flush()
    except BrokenPipeError:  # As after `| head`. Python would report it again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        _leave(141)
    except (Interrupted, KeyboardInterrupt) as stop:
        console.say(str(stop) or "Interrupted. The same command continues from what was saved.")
        _leave(130)
    except GepardError as error:
        print(f"error: {error}", file=sys.stderr)
        _leave(1)
