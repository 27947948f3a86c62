"""`enrol`: a voice file, fitted to a little of one person's speech. The model does not change."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from gepard_train import console, files
from gepard_train.corpus.config import ExampleConfig
from gepard_train.corpus.store import CORPUS_FILE, Corpus
from gepard_train.errors import GepardError, require
from gepard_train.export.voices import typical_clip
from gepard_train.fsq import FRAME_RATE
from gepard_train.methods.config import SupervisedConfig, SupervisedTrainer
from gepard_train.model.enrolled_voice import SUFFIX, write_voice
from gepard_train.model.sources import Source, find_checkpoint
from gepard_train.scoring.config import Hearing, ListenConfig
from gepard_train.settings import LANGUAGE_TAG, Precision, Seed, Settings
from gepard_train.stages import dataset, training
from gepard_train.stages.result import Result
from gepard_train.training import launch

# Cloning takes up to 15 s, so with less there is nothing more to learn from.
_LEAST_SECONDS = 15
_LOOP: dict[str, Any] = {"epochs": 1, "warmup_steps": 5, "clip_norm": 1.0, "previews": 0}


class EnrolTrainer(Settings):
    steps: PositiveInt = 100
    """Optimiser steps."""
    batch_size: PositiveInt = 8
    """Clips in a step."""
    learning_rate: PositiveFloat
    """The peak rate."""
    seed: Seed = 0
    """Decides the batches."""
    accelerator: Literal["auto", "cpu", "cuda"] = "auto"
    """Where to train."""
    precision: Precision = "auto"
    """What to compute in."""
    frame_budget: int = Field(default=8_192, ge=64)
    """Frames in one packed pass. It sets the memory needed, and not the result."""


class Config(Settings):
    checkpoint: str
    """The model to fit the voice to: a folder, a Hub name, or builtin."""
    source: list[str] = Field(min_length=1)
    """From 15 seconds to a few minutes of one person: a corpus, or anything that `dataset` reads. Repeat the key."""
    out: Path | None = None
    """The voice file to write. Unset: the first free name like runs/enrolled.voice."""
    name: str | None = Field(default=None, min_length=1, max_length=200)
    """What the voice is called. Unset: the corpus's speaker, or the file's name."""
    language: str | None = Field(default=None, pattern=LANGUAGE_TAG)
    """The tag before each text, if source is not a corpus. Unset: the checkpoint's."""
    transcriber: str
    """The Whisper model that writes the texts, if source has none."""
    trainer: EnrolTrainer
    listen: Hearing = Hearing()
    only_under_seconds: PositiveFloat | None = None
    """For recipes: write nothing, and do not fail, with this much speech or more, or if enrolment does not suit."""
    dry_run: bool = False
    """Time a few steps, and say what the job would take in time, memory, disk and downloads. Nothing is kept."""
    overwrite: bool = False
    """Replace out if it exists."""


class Unsuitable(GepardError):
    """The model cannot clone, or the speech is not enough of one person."""


@training.with_dry_run
def run(config: Config) -> Result:
    # 1. Check the file and the judges, before the checkpoint is downloaded.
    out = config.out or files.unused_path(Path(f"runs/enrolled{SUFFIX}"))
    files.check_output_file(out, config.overwrite)
    require(not launch.is_under_launcher(), "`enrol` runs on one device. Give the command without a launcher.")
    config.check_offline()
    config.look_up()
    source = find_checkpoint(config.checkpoint)

    # What was transcribed and encoded stays here after a failure, so that the same command does not repeat it.
    work = files.beside(out, "enrolling")
    with files.exclusive(out):
        # 2. Read the speech.
        try:
            corpus = _suitable_corpus(config, source, work)
        except Unsuitable as reason:
            shutil.rmtree(work, ignore_errors=True)
            if config.only_under_seconds is None:
                raise
            return Result(None, f"Enrolment is left out: {reason}")

        # 3. Fit the prefix. It takes minutes, so it starts afresh and does not resume.
        shutil.rmtree(work / "run", ignore_errors=True)
        result = _fit(config, source, corpus, work / "run", out)
        shutil.rmtree(work)
    return result


def _suitable_corpus(config: Config, source: Source, work: Path) -> Corpus:
    if not config.listen.judges.speaker:
        raise Unsuitable("Enrolment chooses its result by the voice. Leave listen.judges.speaker= as it is.")
    if not source.config.slots:
        raise Unsuitable(f"{source.name} was trained without cloning, so it has no prefix to fit. Use `finetune`.")
    corpus = _corpus(config, source, work)
    corpus.check_codec(source.config.codec_id, config.checkpoint)
    if (speakers := corpus.description["speakers"]) > 1:
        raise Unsuitable(f"source= holds {speakers:,} speakers, and a voice is one person's. Give only theirs.")
    if (seconds := corpus.description["frames"] / FRAME_RATE) < _LEAST_SECONDS:
        raise Unsuitable(
            f"source= holds {seconds:.0f} s of usable speech, and enrolment needs {_LEAST_SECONDS} s or more. Record "
            "more, or give the recording itself as a reference."
        )
    if config.only_under_seconds and seconds >= config.only_under_seconds:
        raise Unsuitable(f"{seconds / 60:,.1f} minutes of speech are enough to train on.")
    return corpus


def _corpus(config: Config, source: Source, work: Path) -> Corpus:
    if len(config.source) == 1 and (Path(config.source[0]).expanduser() / CORPUS_FILE).is_file():
        return training.trainable_corpus(config.source[0])
    keys: dict[str, Any] = {"language": config.language or source.config.language, "normalise": source.config.normalise}
    keys["transcriber"] = config.transcriber
    # In English, listening has texts of its own. Otherwise it needs some of these.
    if not keys["language"] and not config.listen.judges.language:
        keys["validation_share"] = 0
    settings = dataset.Config(
        source=config.source, out=work / "corpus", codec_of=str(source.folder), overwrite=True, **keys
    )
    console.say(dataset.run(settings).summary.rpartition(": ")[2].capitalize())
    return Corpus(settings.out)


def _fit(config: Config, source: Source, corpus: Corpus, run: Path, out: Path) -> Result:
    from gepard_train.methods import enrol
    from gepard_train.scoring.listening import corpus_listener
    from gepard_train.training.history import read_history
    from gepard_train.training.loop import train
    from gepard_train.training.ranks import Ranks

    listen = ListenConfig(**dict(config.listen))
    trainer = SupervisedTrainer(**dict(config.trainer) | _LOOP)
    data = ExampleConfig(null_share=1)
    settings = SupervisedConfig(
        corpus=str(corpus.folder), out=run, dry_run=config.dry_run, trainer=trainer, data=data, listen=listen
    )
    first = typical_clip(corpus, data.reference_max_seconds, config.name or corpus.value(0, "speaker") or out.stem)
    # The voice is the null prefix, so no prompt clones.
    listener = corpus_listener(listen, corpus, False, first)
    run.mkdir(parents=True)
    with Ranks(trainer) as ranks:
        start = enrol.best_reference(source, first, corpus, listener, ranks)
        train(enrol.enrolment_job(settings, source, start, ranks).watched_by(settings, listen, listener), ranks)

    history = read_history(run)
    cloned = history.start
    goal = replace(history.goal, must_gain=True)
    chosen, _, reason = training.choose(training.heard_steps(run), cloned, goal)
    sentence = f"The result is {chosen.name if chosen else 'a clone of the best clip'}. {reason}"
    write_voice(enrol.enrolled_voice(source, start, corpus, chosen.folder if chosen else None), out)
    best = chosen.heard if chosen else cloned
    figures = {"step": best.step, "wer": best.wer, "similarity": best.similarity}
    figures |= {"cloning_wer": cloned.wer, "cloning_similarity": cloned.similarity}
    return Result(out, f"The voice is in {out}. Give it wherever a reference recording goes.\n{sentence}", figures)
