"""Recipes: several commands in a row, from one YAML file."""

import io
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path

from pydantic import ConfigDict

from gepard_train import console, files, hub
from gepard_train.commands.fingerprints import named_inputs
from gepard_train.commands.recipes import Stage, planned_stages
from gepard_train.commands.stage_records import StageRecord
from gepard_train.corpus.readers.folder import is_audio
from gepard_train.corpus.readers.manifests import SUFFIXES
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


def _check_inputs_exist(stages: list[Stage]) -> None:
    """A mistyped path must neither wait for the training before it, nor count as a change that sets a result aside."""
    made: list[Path] = []
    for stage in stages:
        for key, names in named_inputs(flattened(stage.config.model_dump(mode="json"))):
            for name in names:
                path = Path(name).expanduser()
                may_be_on_hub = hub.is_hub_name(name) and not is_audio(name) and path.suffix not in SUFFIXES
                require(
                    path.exists() or may_be_on_hub or any(path.resolve().is_relative_to(out) for out in made),
                    f"{stage.name}.{key}={name} does not exist, and no earlier stage makes it. Correct the path.",
                )
        made += [out.resolve() for out in [getattr(stage.config, "out", None)] if out]


def _run_stage(stage: Stage, earlier_folder: Callable[[Path], Path]) -> None:
    config = stage.config
    if getattr(config, "out", None) is None:
        stage.module.run(config)
        return
    record, updates_itself = StageRecord(config), getattr(stage.module, "UPDATES_ITS_RESULT", False)
    if updates_itself and record.has_begun:  # What is there is this stage's own, and has a copy if it was finished.
        config = config.model_copy(update={"overwrite": True})
    if reasons := record.changes():
        record.set_aside(earlier_folder(record.out.parent), reasons, keep_a_copy=updates_itself)
    if record.printed is not None:
        console.say("Finished earlier.")
        if getattr(config, "fail_on_regression", False):  # It reads its stored verdict, and fails as it did.
            stage.module.run(config)
        else:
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
    _check_inputs_exist(stages)
    started, earlier_folder = time.monotonic(), cache(lambda parent: files.unused_path(parent / "earlier"))
    for number, stage in enumerate(stages, 1):
        console.say(f"\n[{number}/{len(stages)}] {stage.name} ({(time.monotonic() - started) / 60:.1f} minutes in)")
        if number == 1 or hasattr(stage.config, "trainer"):  # Again before hours of work, now that there is a corpus.
            for later in stages[number - 1 :]:
                getattr(later.module, "check_ready", lambda _: None)(later.config)
        _run_stage(stage, earlier_folder)
