"""What the three training commands do around the loop."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path

from gepard_train import console, files
from gepard_train.corpus.store import Corpus
from gepard_train.errors import import_extra, require
from gepard_train.model.default_voice import VOICE_FILE, DefaultVoice, record_voice
from gepard_train.model.sources import RUN_FILE, saved_steps
from gepard_train.training import launch
from gepard_train.training.config import TrainerConfig


def trainable_corpus(name: str) -> Corpus:
    corpus = Corpus(name)
    require(
        not corpus.index["validation"].all(),
        f"Every clip of corpus={name} is held out for validation. Make it again with validation_share=0.",
    )
    return corpus


def check_run_folder(out: Path, markers: Sequence[str] = (RUN_FILE,)) -> None:
    is_unstarted = [path.name for path in out.glob("*") if path.suffix != ".partial"] == [VOICE_FILE]
    require(
        files.is_vacant(out) or is_unstarted or any((out / marker).is_file() for marker in markers),
        f"out={out} already holds something that is not such a run. Choose an empty or new folder.",
    )


def train_and_export(
    work: Callable[[], None], trainer: TrainerConfig, out: Path, voice: DefaultVoice | None = None
) -> None:
    if trainer.wandb:
        import_extra("wandb", "wandb")
    launch.adopt_slurm()
    with files.exclusive(out) if launch.is_first_rank() else nullcontext():
        out.mkdir(parents=True, exist_ok=True)
        # From the start, so that every step has it; but a run that may yet refuse this command is not touched.
        if launch.is_first_rank() and not saved_steps(out) and not (out / "final").exists():
            record_voice(out, voice)
        launch.on_every_rank(work, trainer)
        if not launch.is_first_rank():
            return
        from gepard_train.export.merge import finish_run
        from gepard_train.training.checkpoints import best_step

        record_voice(out, voice)
        final, best = finish_run(out), best_step(out)
        if best and best != saved_steps(out)[-1]:
            console.say(f"Validation loss was lower at {best}; `gepard-train merge` can export that step instead.")
        print(f"The model is in {final}; its curves are in {out / 'report.html'}.")
