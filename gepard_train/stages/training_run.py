"""What the training stages do around the loop: start the ranks, then export the step that is the result."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from gepard_train import console, files
from gepard_train.corpus.store import Corpus
from gepard_train.errors import import_extra, require
from gepard_train.model.default_voice import VOICE_FILE, DefaultVoice, record_voice
from gepard_train.model.sources import REPLAY_FOLDER, RUN_FILE, saved_steps, step_of
from gepard_train.stages.result import Result
from gepard_train.synthesis.texts import read_prompts
from gepard_train.training import launch
from gepard_train.training.config import ListenConfig, TrainerConfig
from gepard_train.training.history import History, StepFigures, read_history

if TYPE_CHECKING:
    from gepard_train.training.objective import Job


class Listens(Protocol):
    @property
    def listen(self) -> ListenConfig: ...


def trainable_corpus(name: str) -> Corpus:
    corpus = Corpus(name)
    require(
        not corpus.index["validation"].all(),
        f"Every clip of corpus={name} is held out for validation. Make it again with validation_share=0.",
    )
    return corpus


def check_run_folder(out: Path, markers: Sequence[str] = (RUN_FILE,)) -> None:
    names = {path.name for path in out.glob("*") if path.suffix != ".partial"}
    is_unstarted = names - {REPLAY_FOLDER} == {VOICE_FILE}
    files.check_output_folder(out, "such a run", is_unstarted or any((out / marker).is_file() for marker in markers))


def check_listening(config: Listens) -> None:
    if config.listen.enabled:
        config.listen.judges.check("listen.judges")
        if config.listen.texts and Path(config.listen.texts).expanduser().exists():
            read_prompts(config.listen.texts, "listen.texts")


def look_up_judges(config: Listens) -> None:
    if config.listen.enabled:
        config.listen.judges.look_up("listen.judges")


def fetch_judges(config: Listens) -> None:
    if config.listen.enabled:
        config.listen.judges.fetch()


def train_job(make_job: Callable[[], "Job"]) -> None:
    from gepard_train.training.loop import train

    train(make_job())


def _account(history: History, best: StepFigures) -> str:
    if history.from_nothing:
        return f"Step {best.step:,} was the best: {best}."
    if history.is_good(best):
        return f"Step {best.step:,} was the best: {best}. At the start: {history.steps[0]}."
    fault = "harder to understand than the start"
    if history.worth is not None:
        fault += ", or lost its voice or its pace"
    return f"Warning: every step was {fault} ({history.steps[0]}). Step {best.step:,} was the least bad: {best}."


def _export(out: Path, listened: bool, dtype: str | None) -> Result:
    from gepard_train.export.merge import finish_run
    from gepard_train.model.shards import read_state
    from gepard_train.training.checkpoints import best_step

    steps = {step_of(folder): folder for folder in saved_steps(out)}
    history = read_history(out) if listened else History()
    best = history.best(steps)
    chosen = steps[best.step if best else max(steps)]
    final = finish_run(out, chosen, dtype)
    lines = [f"The model is in {final}; its curves are in {out / 'report.html'}."]
    figures: dict[str, Any] = {"step": step_of(chosen), "validation_loss": read_state(chosen)["validation_loss"]}
    if best:
        lines.insert(0, _account(history, best))
        figures |= {name: value for name, value in asdict(best).items() if name != "seconds"}
    elif (lowest := best_step(out)) and lowest != chosen:
        console.say(f"Validation loss was lower at {lowest}. Loss says little about speech; listen=true measures it.")
    return Result(out, "\n".join(lines), figures)


def train_and_export(
    make_job: Callable[[], "Job"],
    trainer: TrainerConfig,
    out: Path,
    voice: DefaultVoice | None = None,
    listens: bool = False,
    prepare: Callable[[], None] = lambda: None,
    dtype: str | None = None,
    is_small: bool = False,
) -> Result:
    """`make_job` is called on every rank, so it must be picklable. `prepare` is called once, before them."""
    if trainer.wandb:
        import_extra("wandb", "wandb")
    if trainer.tensorboard:
        import_extra("tensorboard", "tensorboard")
    launch.adopt_slurm()
    with files.exclusive(out) if launch.is_first_rank() else nullcontext():
        out.mkdir(parents=True, exist_ok=True)
        # From the start, so that every step has it; but a run that may yet refuse this command is not touched.
        if launch.is_first_rank() and not saved_steps(out) and not (out / "final").exists():
            record_voice(out, voice)
        prepare()
        launch.on_every_rank(partial(train_job, make_job), trainer, is_small)
        if not launch.is_first_rank():
            return Result(out)
        record_voice(out, voice)
        return _export(out, listens, dtype)
