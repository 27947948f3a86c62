"""`run`: a recipe, which is several stages in a row from one YAML file."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import ConfigDict

from gepard_train import console, files, hub
from gepard_train.corpus.readers.folder import is_audio
from gepard_train.corpus.readers.manifests import SUFFIXES
from gepard_train.errors import require, suggestion
from gepard_train.model.sources import BUILTIN
from gepard_train.settings import Settings, flattened, is_given
from gepard_train.stages import dry_run
from gepard_train.stages.fingerprints import named_inputs
from gepard_train.stages.last_command import write_command
from gepard_train.stages.recipes import Planned, planned_stages, read_recipe
from gepard_train.stages.result import Result
from gepard_train.stages.stage_records import StageRecord, was_ever_begun
from gepard_train.training import launch

_CONTROLS = ("stop_after", "skip", "redo")


class Config(Settings):
    model_config = ConfigDict(extra="allow")

    recipe: str
    """voice, vocabulary, polish, short-phrases, new-language, full-finetune, pretrain, builtin, demo, or a YAML
    file. Its inputs are further keys, and STAGE.KEY= sets a key of a stage. `run recipe=NAME --help` shows them."""
    stop_after: str | None = None
    """The last stage to run this time."""
    skip: str | None = None
    """Stages to leave out, with commas between them."""
    redo: str | None = None
    """Stages to run again although they are finished. What they made before is kept in earlier/."""
    dry_run: bool = False
    """Build the corpus, which is kept. Then time each training stage, and say what it would take."""
    config_dir: Path | None = None
    """A folder of your own defaults and model sizes for the stages, and of recipes under recipes/."""


def _plan(config: Config) -> tuple[list[Planned], dict[str, list[str]]]:
    """All the recipe's stages, and those that each of `_CONTROLS` names."""
    given = flattened(config.model_extra or {})
    controls: dict[str, list[str]] = {key: [] for key in _CONTROLS}
    declared = read_recipe(config.recipe, config.config_dir).inputs
    for key in _CONTROLS:
        if (value := getattr(config, key)) and key in declared:  # A user's recipe had an input of that name first.
            given[key] = value
        elif value:
            controls[key] = [name.strip() for name in value.strip("[]").split(",")]
    if "dry_run" in declared and is_given(config, "dry_run"):
        given["dry_run"] = str(config.dry_run).lower()
    stages = planned_stages(config.recipe, given, config.config_dir)
    known = [stage.name for stage in stages]
    for key, names in controls.items():
        for name in names:
            require(name in known, f"{key}={name} is not a stage.{suggestion(name, known)} Use {', '.join(known)}.")
    return stages, controls


def _check_inputs_exist(stages: list[Planned]) -> None:
    """A mistyped path must neither wait for the training before it, nor count as a change that sets a result aside."""
    made: list[Path] = []
    for stage in stages:
        for key, names in named_inputs(flattened(stage.config.model_dump(mode="json"))):
            for name in names if key not in stage.kind.optional_inputs else ():
                path = Path(name).expanduser()
                may_be_on_hub = hub.is_hub_name(name) and not is_audio(name) and path.suffix not in SUFFIXES
                is_made = any(path.resolve().is_relative_to(out) for out in made)
                require(
                    path.exists() or name == BUILTIN or may_be_on_hub or is_made,
                    f"{stage.name}.{key}={name} does not exist, and no earlier stage makes it. Correct the path.",
                )
        if stage.out:
            made.append(stage.out.resolve())


def _passed_over(stages: list[Planned]) -> list[str]:
    """Optional stages that the job got past without, as one from an earlier release has. They would redo its result."""
    return [
        stage.name
        for number, stage in enumerate(stages, 1)
        if not getattr(stage.config, "required", True)
        and not was_ever_begun(stage.out)
        and any(was_ever_begun(later.out) for later in stages[number:])
    ]


def _get_ready(stages: list[Planned]) -> None:
    """Every name and extra is checked before the first download."""
    for stage in stages:
        stage.kind.check(stage.config)
    for stage in stages:
        stage.kind.look_up(stage.config)
    for stage in stages:
        stage.kind.fetch(stage.config)


def _run_stage(stage: Planned, is_redone: bool, earlier_folder: Callable[[Path], Path], just_made: set[Path]) -> Result:
    """Adds its folder to `just_made`, unless it was finished already."""
    config = stage.config
    if stage.out is None or getattr(config, "dry_run", False):
        require(stage.out is None, f"{stage.name}.dry_run=true would leave later stages nothing. Give dry_run=true.")
        return stage.kind.run(config)
    record = StageRecord(config, stage.followed)
    if stage.kind.updates_its_result and record.has_begun:  # What is there is this stage's own.
        # Resolved first, so that the keys which follow `overwrite` follow the user's.
        config = stage.kind.resolve(config).model_copy(update={"overwrite": True})
    # An unfinished stage resumes even with redo=, so that an interrupted command can be given again as it was.
    if reasons := ["you asked for it"] if is_redone and record.result() else record.changes(just_made):
        record.set_aside(earlier_folder(record.out.parent), reasons, keep_a_copy=stage.kind.updates_its_result)
    if finished := record.result():
        console.say("Finished earlier.")
        # With that key it reads its stored verdict, and fails as it did.
        return stage.kind.run(config) if getattr(config, "fail_on_regression", False) else finished
    record.write(None)
    result = stage.kind.run(config)
    record.write(result)
    just_made.add(record.out)
    return result


def _is_there(stage: Planned, made: list[Path]) -> bool:
    """Whether it needs nothing from a stage that has yet to run."""
    keys = named_inputs(flattened(stage.config.model_dump(mode="json")))
    paths = [Path(name).expanduser() for _, names in keys for name in names]
    return all(path.exists() or not any(path.is_relative_to(out) for out in made) for path in paths)


def _is_on_the_hub(stage: Planned) -> bool:
    """Such a source may be terabytes."""
    sources = [one.path for one in stage.config.sources.values()] + list(stage.config.source or [])
    return any(not Path(name).expanduser().exists() for name in sources) and not (stage.out and stage.out.exists())


def _rehearse(stages: list[Planned]) -> Result:
    cached = dry_run.cached_bytes()
    _get_ready(stages)
    made = [stage.out for stage in stages if stage.out]
    earlier_folder = cache(lambda parent: files.unused_path(parent / "earlier"))
    # A model that is yet to be trained is as large, and as quick, as the one that it starts from.
    stand_ins: dict[str, str] = {}
    seconds: dict[str, float] = {}
    untimed = []
    for stage in stages:
        if (checkpoint := getattr(stage.config, "checkpoint", None)) and stage.out:
            stand_ins[str(stage.out / "final")] = checkpoint = stand_ins.get(checkpoint, checkpoint)
            stage = replace(stage, config=stage.config.model_copy(update={"checkpoint": checkpoint}))
        builds_a_corpus = stage.kind.name == "dataset" and not _is_on_the_hub(stage)
        if not _is_there(stage, made) or not (builds_a_corpus or hasattr(stage.config, "dry_run")):
            untimed.append(stage.name)
            continue
        console.say(f"\n{stage.name}")
        if builds_a_corpus:
            result = _run_stage(stage, False, earlier_folder, set())
        else:
            result = stage.kind.run(stage.config.model_copy(update={"dry_run": True}))
            seconds[stage.name] = result.figures["seconds"]
        console.result(result.summary)
    lines = [f"Training ({', '.join(seconds)}) would take about {dry_run.duration(sum(seconds.values()))}."]
    if not seconds:
        lines = ["No training could be timed yet. Make its corpus with stop_after=, and give this command again."]
    lines += [f"Not timed: {', '.join(untimed)}."] if untimed else []
    lines.append(f"Downloads: {dry_run.downloads(dry_run.cached_bytes() - cached)}.")
    return Result(None, "\n".join(lines), {"seconds": sum(seconds.values())})


def run(config: Config) -> Result:
    # 1. Validate every stage, and choose those that run this time.
    everything, controls = _plan(config)
    require(
        not launch.is_under_launcher(),
        "A recipe starts its own ranks. Under a launcher, give the training command itself.",
    )
    _check_inputs_exist(everything)
    last = max((n for n, stage in enumerate(everything, 1) if stage.name in controls["stop_after"]), default=None)
    passed_over = [name for name in _passed_over(everything) if name not in controls["redo"] + controls["skip"]]
    for name in passed_over:
        console.say(f"This job began without the stage '{name}', and goes on without it. redo={name} adds it.")
    stages = [stage for stage in everything[:last] if stage.name not in controls["skip"] + passed_over]
    if config.dry_run and "dry_run" not in read_recipe(config.recipe, config.config_dir).inputs:
        return _rehearse(stages)
    folders = [stage.out.parent for stage in everything if stage.out]
    if folders:  # So that the studio can take the job up with the same keys.
        lasting = config.model_dump(include={"skip", "config_dir"}, exclude_none=True)
        write_command(folders[-1], config.recipe, flattened(config.model_extra or {}) | lasting)

    # 2. Run them, passing over those that are finished.
    started = time.monotonic()
    earlier_folder = cache(lambda parent: files.unused_path(parent / "earlier"))
    figures: dict[str, Any] = {}
    closings = []
    just_made: set[Path] = set()
    for number, stage in enumerate(stages, 1):
        console.say(f"\n[{number}/{len(stages)}] {stage.name} ({(time.monotonic() - started) / 60:.1f} minutes in)")
        if number == 1 or hasattr(stage.config, "trainer"):  # Again before hours of work, now that there is a corpus.
            _get_ready(stages[number - 1 :])
        result = _run_stage(stage, stage.name in controls["redo"], earlier_folder, just_made)
        console.result(result.summary)
        figures |= result.figures
        closings.append(result.closing)

    # 3. What the user must not miss comes last.
    return Result(folders[-1] if folders else None, "\n".join(filter(None, closings)), figures)
