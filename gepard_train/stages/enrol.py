"""`enrol`: a voice file, fitted to a little of one person's speech. The model does not change."""

import shutil
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from gepard_train import console, files
from gepard_train.corpus.config import ExampleConfig
from gepard_train.corpus.store import CORPUS_FILE, Corpus
from gepard_train.errors import GepardError, require
from gepard_train.export.voices import typical_clip
from gepard_train.fsq import FRAME_RATE
from gepard_train.model.default_voice import DefaultVoice
from gepard_train.model.enrolled_voice import SUFFIX, write_voice
from gepard_train.model.sources import REPLAY_FOLDER, Source, find_checkpoint
from gepard_train.settings import LANGUAGE_TAG, Settings, flattened, with_defaults
from gepard_train.stages import dataset, dry_run, small_judges, training_run
from gepard_train.stages.result import Result
from gepard_train.synthesis.texts import read_prompts
from gepard_train.training import launch, rehearsal
from gepard_train.training.config import (
    FinetuneConfig,
    ListenConfig,
    LossConfig,
    Rates,
    ReplayConfig,
    SearchConfig,
    TrainerConfig,
)

if TYPE_CHECKING:
    from gepard_train.training.enrolment import Fit
    from gepard_train.training.objective import Job

WITH_BUILTIN: dict[str, Any] = {
    **small_judges.judges("listen.judges", small_judges.QUICK_RECOGNISER),
    "trainer.learning_rate": 1e-2,
    "method": "search",
}
look_up = training_run.look_up_judges
fetch = training_run.fetch_judges
# Cloning takes up to 15 s, so with less there is nothing more to learn from.
_LEAST_SECONDS = 15
_TEXTS_FOR_A_CLIP = 6
# The starts of the keys that only one method reads.
_OPTIMISING = ("steps", "epochs", "batch_size", "min_steps", "learning_rate", "rates", "warmup_steps", "weight_decay")
_LOOPING = ("beta2", "epsilon", "clip_norm", "validate_every", "wandb", "tensorboard")
_KEYS_OF = {
    "search": ("search.",),
    "likelihood": ("loss.", "replay.", "code_jitter", *(f"trainer.{key}" for key in _OPTIMISING + _LOOPING)),
}


class EnrolRates(Rates):
    voice: PositiveFloat = 1.0
    """The learning rate's multiplier for the prefix, which is all that trains."""


class EnrolTrainer(TrainerConfig):
    steps: PositiveInt | None = 100
    """Optimiser steps."""
    epochs: PositiveFloat = 10.0
    """Passes over the clips, when steps is null."""
    batch_size: PositiveInt = 8
    """Clips in a step."""
    learning_rate: PositiveFloat = 1e-3
    """The peak rate."""
    rates: EnrolRates = EnrolRates()
    warmup_steps: NonNegativeInt = 5
    """Steps of linear warm-up before the cosine, and at most a fifth of the run."""
    clip_norm: PositiveFloat = 1.0
    """The gradient's norm is cut to this."""
    devices: PositiveInt | None = 1
    """Ranks on this machine. A prefix is too small to gain from more."""
    validate_every: PositiveInt | None = 25
    """Steps between listening."""
    previews: NonNegativeInt = 0
    """Not used: nothing but the voice file is kept."""


class EnrolListening(ListenConfig):
    enabled: bool = True
    """Listening chooses the result, so there is no enrolment without it."""
    limit: PositiveInt = 24
    """At most this many texts."""


class Config(Settings):
    checkpoint: str
    """The model to fit the voice to: a folder, a Hub name, or builtin."""
    source: list[str] = Field(min_length=1)
    """From 20 seconds to a few minutes of one person: a corpus, or anything that `dataset` reads. Repeat the key."""
    out: Path | None = None
    """The voice file to write. Unset: the first free name like runs/enrolled.voice."""
    name: str | None = Field(default=None, min_length=1, max_length=200)
    """What the voice is called. Unset: the corpus's speaker, or the file's name."""
    language: str | None = Field(default=None, pattern=LANGUAGE_TAG)
    """The tag before each text, if source is not a corpus. Unset: the checkpoint's."""
    method: Literal["likelihood", "search"] = "likelihood"
    """Train the prefix on the recordings, or search for the one that sounds most like them. builtin gets search."""
    search: SearchConfig = SearchConfig()
    trainer: EnrolTrainer = EnrolTrainer()
    listen: EnrolListening = EnrolListening()
    loss: LossConfig = LossConfig()
    replay: ReplayConfig = ReplayConfig()
    code_jitter: float = Field(default=0.0, ge=0, le=1)
    """The share of input codes moved by one level, which keeps a small model from learning the clips by heart."""
    required: bool = True
    """false writes nothing, and does not fail, if the speech or the model does not suit. Recipes use it."""
    dry_run: bool = False
    """Time a few steps, and say what the job would take in time, memory, disk and downloads. Nothing is kept."""
    overwrite: bool = False
    """Replace out if it exists."""


class Unsuitable(GepardError):
    """The model cannot clone, or the speech is not enough of one person."""


def _changed_keys(config: Config) -> list[str]:
    """By their values, so that a config that was printed whole can be given again."""
    defaults = flattened(Config(checkpoint=config.checkpoint, source=config.source).model_dump())
    values = flattened(config.model_dump())
    return [key for key, value in values.items() if value not in (defaults[key], WITH_BUILTIN.get(key, defaults[key]))]


def resolve(config: Config) -> Config:
    """Changing a key that only one method reads chooses that method, so that the key is never ignored."""
    changed = _changed_keys(config)
    implied = {method: key for method, starts in _KEYS_OF.items() for key in changed if key.startswith(starts)}
    for method, key in implied.items():
        config = with_defaults(config, {"method": method})
        require(config.method == method, f"{key} is only for method={method}. Leave it out, or use that method alone.")
    return small_judges.with_defaults_for([config.checkpoint], config, WITH_BUILTIN)


def check(config: Config) -> None:
    training_run.check_listening(config)
    if config.search.texts:
        read_prompts(config.search.texts, "search.texts")


def _corpus(config: Config, source: Source, work: Path) -> Corpus:
    if len(config.source) == 1 and (Path(config.source[0]).expanduser() / CORPUS_FILE).is_file():
        return training_run.trainable_corpus(config.source[0])
    keys: dict[str, Any] = {"language": config.language or source.config.language, "normalise": source.config.normalise}
    # In English, listening has texts of its own. Otherwise it needs some of these.
    if not keys["language"] and not config.listen.judges.language:
        keys["validation_share"] = 0
    settings = dataset.Config(
        source=config.source, out=work / "corpus", codec_of=str(source.folder), overwrite=True, **keys
    )
    console.say(dataset.run(settings).summary.rpartition(": ")[2].capitalize())
    return Corpus(settings.out)


def _check_speech(corpus: Corpus) -> None:
    if (speakers := corpus.description["speakers"]) > 1:
        raise Unsuitable(f"source= holds {speakers:,} speakers, and a voice is one person's. Give only theirs.")
    if (seconds := corpus.description["frames"] / FRAME_RATE) < _LEAST_SECONDS:
        raise Unsuitable(
            f"source= holds {seconds:.0f} s of usable speech, and enrolment needs {_LEAST_SECONDS} s or more. Record "
            "more, or give the recording itself as a reference."
        )


def _as_finetune(config: Config, corpus: Corpus, run: Path) -> FinetuneConfig:
    """Every row has the null prefix, which is the one that is fitted."""
    return FinetuneConfig.model_construct(
        checkpoint=config.checkpoint,
        corpus=str(corpus.folder),
        out=run,
        dry_run=config.dry_run,
        method="full",
        trainer=config.trainer,
        data=ExampleConfig(null_share=1, code_jitter=config.code_jitter),
        loss=config.loss,
        listen=config.listen,
        replay=config.replay,
    )


def _job(config: FinetuneConfig, source: Source, start: DefaultVoice) -> "Job":
    from gepard_train.training.enrolment import enrolment_job

    return enrolment_job(config, source, start)


def _train(config: FinetuneConfig, source: Source, corpus: Corpus, start: DefaultVoice) -> "Fit":
    from gepard_train.training.enrolment import best_of_run
    from gepard_train.training.replay import write_replay

    if config.replay.clips:
        write_replay(config, source, corpus, start, config.out / REPLAY_FOLDER)
    launch.on_every_rank(partial(training_run.train_job, partial(_job, config, source, start)), config.trainer)
    return best_of_run(source, start, corpus, config.out)


def _enrol(config: Config, source: Source, out: Path, work: Path) -> Result:
    # 1. Read the speech, and find the clip that the model clones best.
    if not source.config.slots:
        raise Unsuitable(f"{source.name} was trained without cloning, so it has no prefix to fit. Use `finetune`.")
    corpus = _corpus(config, source, work)
    corpus.check_codec(source.config.codec_id, config.checkpoint)
    _check_speech(corpus)
    from gepard_train.export.cloning import best_reference
    from gepard_train.training.enrolment_search import search

    first = typical_clip(
        corpus, ExampleConfig().reference_max_seconds, config.name or corpus.value(0, "speaker") or out.stem
    )
    start = best_reference(source, first, str(corpus.folder), config.listen, _TEXTS_FOR_A_CLIP)

    # 2. Fit the prefix, starting from that clip's. It takes minutes, so it starts afresh and does not resume.
    run = work / "run"
    shutil.rmtree(run, ignore_errors=True)
    run.mkdir(parents=True)
    settings = _as_finetune(config, corpus, run)
    if config.method == "search":
        voice, best, cloned = search(settings, config.search, source, start)
    else:
        voice, best, cloned = _train(settings, source, corpus, start)
    if config.dry_run:
        rehearsal.leave_out(out, **rehearsal.left_out(run))

    # 3. Keep the step that sounded best.
    write_voice(voice, out)
    account = f"Step {best.step:,} was the best: {best}. Cloning the best clip: {cloned}."
    if not best.step:
        account = f"Warning: no step did better than cloning the best clip ({cloned}), so the voice is just that."
    figures = {"step": best.step, "wer": best.wer, "similarity": best.similarity}
    figures |= {"cloning_wer": cloned.wer, "cloning_similarity": cloned.similarity}
    return Result(out, f"{account}\nThe voice is in {out}. Give it wherever a reference recording goes.", figures)


def _run(config: Config) -> Result:
    out = config.out or files.unused_path(Path(f"runs/enrolled{SUFFIX}"))
    files.check_output_file(out, config.overwrite)
    require(not launch.is_under_launcher(), "`enrol` runs on one device. Give the command without a launcher.")
    can_listen = config.listen.enabled and config.listen.judges.speaker
    if not can_listen and not config.required:
        return Result(None, "Enrolment is left out, since it needs listening and a judge of the speaker.")
    require(
        can_listen,
        "Enrolment chooses its result by listening to the voice. Leave listen= and listen.judges.speaker= as they are.",
    )
    check(config)
    look_up(config)
    source = find_checkpoint(config.checkpoint)
    # What was transcribed and encoded stays here after a failure, so that the same command does not repeat it.
    work = files.beside(out, "enrolling")
    with files.exclusive(out):
        try:
            result = _enrol(config, source, out, work)
        except Unsuitable as reason:
            shutil.rmtree(work, ignore_errors=True)
            if config.required:
                raise
            return Result(None, f"Enrolment is left out: {reason}")
        shutil.rmtree(work)
    return result


def run(config: Config) -> Result:
    config = resolve(config)
    return dry_run.rehearse(config, _run, fetch) if config.dry_run else _run(config)
