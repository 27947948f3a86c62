"""Recipes: several commands in a row, from one YAML file."""

import io
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path

from pydantic import ConfigDict

from gepard_train import console, files
from gepard_train.commands.recipes import Stage, planned_stages
from gepard_train.commands.stage_records import StageRecord
from gepard_train.errors import require
from gepard_train.settings import Settings, flattened
from gepard_train.training import launch


class Config(Settings):
    model_config = ConfigDict(extra="allow")

    recipe: str
    """voice, vocabulary, short-phrases, new-language, full-finetune, pretrain, demo, or a YAML file. Its inputs are
    further keys, and STAGE.KEY= sets a key of a stage."""
    config_dir: Path | None = None
    """A folder of your own defaults and model sizes for the stages, and of recipes under recipes/."""


def _run_stage(stage: Stage, earlier_folder: Callable[[Path], Path]) -> None:
    config = stage.config
    if getattr(config, "out", None) is None:
        stage.module.run(config)
        return
    record = StageRecord(config)
    if reasons := record.changes():
        updates_itself = getattr(stage.module, "UPDATES_ITS_RESULT", False)
        record.set_aside(earlier_folder(record.out.parent), reasons, keep_a_copy=updates_itself)
        config = config.model_copy(update={"overwrite": True}) if updates_itself else config
    if record.printed is not None:
        console.say("Finished earlier.")
        print(record.printed, end="", flush=True)
        return
    record.write(None)
    try:
        with redirect_stdout(printed := io.StringIO()):
            stage.module.run(config)
    finally:
        print(printed.getvalue(), end="", flush=True)
    record.write(printed.getvalue())


def run(config: Config) -> None:
    stages = planned_stages(config.recipe, flattened(config.model_extra or {}), config.config_dir)
    require(
        launch.world_size() == 1, "A recipe starts its own ranks. Under a launcher, give the training command itself."
    )
    for stage in stages:
        getattr(stage.module, "check_ready", lambda _: None)(stage.config)
    started, earlier_folder = time.monotonic(), cache(lambda parent: files.unused_path(parent / "earlier"))
    for number, stage in enumerate(stages, 1):
        console.say(f"\n[{number}/{len(stages)}] {stage.name} ({(time.monotonic() - started) / 60:.1f} minutes in)")
        _run_stage(stage, earlier_folder)
