"""What the training stages share: opening a run's folder, a dry run, and exporting the best model as the result."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gepard_train import console, files, migrations
from gepard_train.corpus.phrases import CUTS_FILE
from gepard_train.corpus.store import Corpus
from gepard_train.errors import import_extra, require
from gepard_train.model.config import read_metadata
from gepard_train.model.default_voice import VOICE_FILE, DefaultVoice, record_voice
from gepard_train.model.sources import RUN_FILE, Source, find_checkpoint, saved_steps, step_of
from gepard_train.stages.result import Result
from gepard_train.training import dry_run, launch
from gepard_train.training.config import RunConfig

if TYPE_CHECKING:
    from gepard_train.scoring.choice import Goal, Heard

_FIGURES = ("wer", "similarity", "speaking_rate", "run_on", "cut_short")


def with_dry_run(stage: Callable[..., Result]) -> Callable[..., Result]:
    """With `dry_run=true`, the stage gets a scratch folder as `out`, and the loop cuts its training short."""

    @wraps(stage)
    def run(config: Any, *arguments: Any) -> Result:
        if not config.dry_run:
            return stage(config, *arguments)
        require(
            not launch.is_under_launcher(), "dry_run=true starts its own ranks. Give the command without a launcher."
        )
        cached = dry_run.cached_bytes()
        # Before the clock starts, since the real job will find them in the cache.
        config.fetch()
        if checkpoint := dict(config).get("checkpoint"):
            find_checkpoint(checkpoint)
        nearest = next(folder for folder in Path(config.out or "runs").absolute().parents if folder.is_dir())
        with tempfile.TemporaryDirectory(prefix=dry_run.SCRATCH_PREFIX, dir=nearest) as scratch:
            out = Path(scratch) / "run"
            seconds = dry_run.timed(lambda: stage(config.model_copy(update={"out": out}), *arguments))
            figures = dry_run.left_out(out)
        figures["seconds"] += seconds
        figures["memory_bytes"] = max(figures.get("memory_bytes", 0), dry_run.peak_memory())
        figures["downloaded_bytes"] = max(dry_run.cached_bytes() - cached, 0)
        return Result(None, dry_run.summary(figures), figures)

    return run


def trainable_corpus(name: str) -> Corpus:
    corpus = Corpus(name)
    require(
        not corpus.index["validation"].all(),
        f"Every clip of corpus={name} is held out for validation. Make it again with validation_share=0.",
    )
    return corpus


def check_run_folder(out: Path, markers: Sequence[str] = (RUN_FILE,)) -> None:
    names = {path.name for path in out.glob("*") if path.suffix != ".partial"}
    is_unstarted = names <= {VOICE_FILE, CUTS_FILE, migrations.HELD_CORPUS}
    files.check_output_folder(out, "such a run", is_unstarted or any((out / marker).is_file() for marker in markers))


def check_before_training(config: RunConfig, markers: Sequence[str] = (RUN_FILE,)) -> None:
    """The folder, the extras and the judges' names. It downloads no weights."""
    check_run_folder(config.out, markers)
    if config.trainer.wandb:
        import_extra("wandb", "wandb")
    if config.trainer.tensorboard:
        import_extra("tensorboard", "tensorboard")
    config.check_offline()
    config.look_up()


def starting_model(name: str, out: Path) -> Source:
    source = find_checkpoint(name)
    source.check_can_start(out)
    return source


@contextmanager
def opened_run(out: Path, voice: DefaultVoice | None = None) -> Iterator[None]:
    """Makes the folder, and refuses a second process on it."""
    launch.adopt_slurm()
    with files.exclusive(out) if launch.is_first_rank() else nullcontext():
        out.mkdir(parents=True, exist_ok=True)
        # From the start, so that every step has it; but a run that may yet refuse this command is not touched.
        if launch.is_first_rank() and not saved_steps(out) and not (out / "final").exists():
            record_voice(out, voice)
        yield


@dataclass(frozen=True)
class Candidate:
    """A trained model that may become the result."""

    name: str
    folder: Path
    heard: "Heard"


def heard_steps(run: Path, suffix: str = "") -> list[Candidate]:
    """The steps that were both saved and heard."""
    from gepard_train.training.history import read_history

    saved = {step_of(folder): folder for folder in saved_steps(run)}
    heard = [one for one in read_history(run).steps if one.step in saved]
    return [Candidate(f"step {one.step:,}{suffix}", saved[one.step], one) for one in heard]


def choose(candidates: Sequence[Candidate], start: "Heard", goal: "Goal") -> tuple[Candidate | None, str, str]:
    """The one to hand over, or None for the starting model. Then the outcome, and the reason as a sentence."""
    from gepard_train.scoring import choice

    heard = [one.heard for one in candidates]
    figures = choice.most_promising(heard, start, goal)
    leader = next(one for one in candidates if one.heard is figures)
    outcome, reason = choice.verdict(figures, start, goal)
    if choice.best(heard, start, goal) is start:
        return None, outcome, f"The best try, {leader.name}, was {reason}."
    return leader, outcome, f"It is {reason}."


def in_words(chosen: Candidate | None, reason: str) -> str:
    return f"The result is {chosen.name if chosen else 'the starting model, untrained'}. {reason}"


def export_start(out: Path, start: Source, voice: DefaultVoice | None, reason: str) -> Path:
    from gepard_train.export.merge import Options, finish_run

    # A recipe's last stage reads "untrained" to tell the user that its result is the model that they gave it.
    original = read_metadata(start.folder).get("untrained", {}).get("fingerprint", start.fingerprint)
    metadata = {"finetuned_from": start.as_parent, "global_step": 0}
    untrained = {"untrained": {"fingerprint": original, "reason": reason}}
    return finish_run(out, start, None, Options(voice=voice, metadata=metadata | untrained))


def export_last_step(out: Path, start: Source | None, voice: DefaultVoice | None, dtype: str | None = None) -> Result:
    """For a run that did not listen."""
    from gepard_train.export.merge import Options, finish_run
    from gepard_train.model.shards import read_state
    from gepard_train.training.checkpoints import best_step

    record_voice(out, voice)
    last = saved_steps(out)[-1]
    final = finish_run(out, Source(str(last), last), start, Options(voice=voice, dtype=dtype))
    if (lowest := best_step(out)) and lowest != last:
        console.say(f"Validation loss was lower at {lowest}. Loss says little about speech; listen=true measures it.")
    figures = {"step": step_of(last), "validation_loss": read_state(last)["validation_loss"]}
    return Result(out, f"The model is in {final}; its curves are in {out / 'report.html'}.", figures)


def export_best(out: Path, start: Source | None, voice: DefaultVoice | None, candidates: Sequence[Candidate]) -> Result:
    """Writes the best of `candidates` and the starting model as `final/`, and says which that is and why."""
    from gepard_train.export.merge import Options, finish_run
    from gepard_train.model.shards import read_state
    from gepard_train.training import page
    from gepard_train.training.history import read_history

    record_voice(out, voice)
    history = read_history(out)
    if start:
        chosen, outcome, reason = choose(candidates, history.start, history.goal)
    else:  # Pretraining has nothing to fall back on.
        leader = history.most_promising([one.heard.step for one in candidates])
        chosen = next(one for one in candidates if one.heard == leader)
        outcome, reason = "", f"It has {chosen.heard}."
    heard = chosen.heard if chosen else history.start
    figures: dict[str, Any] = {name: getattr(heard, name) for name in _FIGURES} | {"step": 0, "validation_loss": None}
    if chosen:
        final = finish_run(out, Source(str(chosen.folder), chosen.folder), start, Options(voice=voice))
        figures |= {"step": step_of(chosen.folder), "validation_loss": read_state(chosen.folder)["validation_loss"]}
    else:
        assert start is not None
        final = export_start(out, start, voice, reason)
    sentence = in_words(chosen, reason)
    own_step = None if chosen and chosen.folder.parent != out else figures["step"]
    history.verdict = {"outcome": outcome, "sentence": sentence, "similarity": heard.similarity, "step": own_step}
    history.write(out)
    page.write_page(out)
    return Result(out, f"The model is in {final}; its report is {out / 'report.html'}.\n{sentence}", figures)


def export_result(out: Path, start: Source | None, voice: DefaultVoice | None, listened: bool) -> Result:
    if not launch.is_first_rank():
        return Result(out)
    return export_best(out, start, voice, heard_steps(out)) if listened else export_last_step(out, start, voice)
