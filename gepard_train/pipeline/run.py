"""`run`: a recipe, which is several stages in a row from one YAML file."""

import re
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
from gepard_train.errors import GepardError, require, suggestion
from gepard_train.model.config import GEPARD_FILE
from gepard_train.model.enrolled_voice import SUFFIX as VOICE_SUFFIX
from gepard_train.model.sources import BUILTIN
from gepard_train.pipeline.recipes import Planned, planned_stages
from gepard_train.pipeline.records import StageRecord, write_command
from gepard_train.settings import Settings, flattened, with_defaults
from gepard_train.stages.fingerprints import named_inputs
from gepard_train.stages.result import Result
from gepard_train.training import dry_run, launch

_CONTROLS = ("stop_after", "skip", "redo")
# A user may have taken the stages that make these out of the recipe.
_OPTIONAL_INPUTS = ("evaluation", "enrolment")
# These write their result whole, and refuse to run over one. The others take up what they find.
_WRITE_WHOLE = ("merge", "hand-over", "enrol", "respell")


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
    named = {key: getattr(config, key) for key in _CONTROLS}
    controls = {
        key: [name.strip() for name in value.strip("[]").split(",")] if value else [] for key, value in named.items()
    }
    stages = planned_stages(config.recipe, flattened(config.model_extra or {}), config.config_dir)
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
            for name in names if key not in _OPTIONAL_INPUTS else ():
                path = Path(name).expanduser()
                may_be_on_hub = hub.is_hub_name(name) and not is_audio(name) and path.suffix not in SUFFIXES
                is_made = any(path.resolve().is_relative_to(out) for out in made)
                require(
                    path.exists() or name == BUILTIN or may_be_on_hub or is_made,
                    f"{stage.name}.{key}={name} does not exist, and no earlier stage makes it. Correct the path.",
                )
        if stage.out:
            made.append(stage.out.resolve())


def _get_ready(stages: list[Planned]) -> None:
    """Every name and extra is checked before the first download."""
    for stage in stages:
        stage.config.check_offline()
    for stage in stages:
        stage.config.look_up()
    for stage in stages:
        stage.config.fetch()


def _run_stage(stage: Planned, is_redone: bool, earlier_folder: Callable[[Path], Path], just_made: set[Path]) -> Result:
    """Adds its folder to `just_made`, unless it was finished already."""
    config = stage.config
    if stage.out is None or getattr(config, "dry_run", False):
        require(stage.out is None, f"{stage.name}.dry_run=true would leave later stages nothing. Give dry_run=true.")
        return stage.kind.run(config)
    record = StageRecord(config, stage.followed)
    # `dataset` brings its corpus up to date, so that only new recordings are encoded.
    updates = stage.kind.name == "dataset"
    if updates and record.has_begun:  # What is there is this stage's own.
        config = with_defaults(config, {"shrink": config.overwrite}).model_copy(update={"overwrite": True})
    # An unfinished stage resumes even with redo=, so that an interrupted command can be given again as it was.
    reasons = ["you asked for it"] if is_redone and record.result() else record.changes(just_made)
    # Anything else at that place is the user's, and the stage refuses it.
    is_a_model = any((stage.out / folder / GEPARD_FILE).is_file() for folder in (".", "final"))
    is_a_result = is_a_model or (stage.out.is_file() and stage.out.suffix == VOICE_SUFFIX)
    if stage.kind.name in _WRITE_WHOLE and not record.result() and is_a_result:
        reasons = ["there is no record of how its result was made"]
    if reasons:
        record.set_aside(earlier_folder(record.out.parent), reasons, keep_a_copy=updates)
        config = config if updates else stage.compose()
        record = record if updates else StageRecord(config, stage.followed)
    if finished := record.result():
        console.say("Finished earlier.")
        # With that key it reads its stored verdict, and fails as it did.
        return stage.kind.run(config) if getattr(config, "fail_on_regression", False) else finished
    record.write(None)
    try:
        result = stage.kind.run(config)
    except GepardError as error:  # In a recipe, that key belongs to the stage.
        error.args = (re.sub(r"(?<![\w.])overwrite=", f"{stage.name}.overwrite=", str(error)),)
        raise
    record.write(result)
    if record.out.exists():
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


def _dry_run(stages: list[Planned]) -> Result:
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
    stages = [stage for stage in everything[:last] if stage.name not in controls["skip"]]
    folders = [stage.out.parent for stage in everything if stage.out]
    if not folders:
        return _run_stages(stages, controls["redo"], None)

    # 2. Lock the whole folder, or a second command could change what this one's later stages read.
    out = folders[-1]
    with files.exclusive(out, out / ".recipe.lock"):
        if config.dry_run:
            return _dry_run(stages)
        # So that the studio can take the job up with the same keys.
        lasting = config.model_dump(include={"skip", "config_dir"}, exclude_none=True)
        write_command(out, config.recipe, flattened(config.model_extra or {}) | lasting)
        return _run_stages(stages, controls["redo"], out)


def _run_stages(stages: list[Planned], redone: list[str], out: Path | None) -> Result:
    """Passes over those that are finished."""
    started = time.monotonic()
    earlier_folder = cache(lambda parent: files.unused_path(parent / "earlier"))
    figures: dict[str, Any] = {}
    closings = []
    just_made: set[Path] = set()
    for number, stage in enumerate(stages, 1):
        console.say(f"\n[{number}/{len(stages)}] {stage.name} ({(time.monotonic() - started) / 60:.1f} minutes in)")
        if number == 1 or hasattr(stage.config, "trainer"):  # Again before hours of work, now that there is a corpus.
            _get_ready(stages[number - 1 :])
        result = _run_stage(stage, stage.name in redone, earlier_folder, just_made)
        console.result(result.summary)
        figures |= result.figures
        closings.append(result.closing)

    # What the user must not miss comes last.
    return Result(out, "\n".join(filter(None, closings)), figures)
