"""A stage of the demo: recordings, made on the spot by Piper."""

from pathlib import Path

from pydantic import PositiveInt

from gepard_train import console, files
from gepard_train.errors import import_extra
from gepard_train.settings import Settings
from gepard_train.stages.result import Result


class Config(Settings):
    out: Path
    clips: PositiveInt
    prompts: PositiveInt


def check(config: Config) -> None:
    import_extra("piper", "demo")


def run(config: Config) -> Result:
    from gepard_train.demo.recordings import record, write_texts

    if files.is_vacant(config.out):
        record(config.out, config.clips)
    write_texts(config.out, config.prompts)
    console.say(f"The recordings are in {config.out}.")
    return Result(config.out)
