"""`finetune`: a checkpoint, trained on a corpus's recordings, with its guidance then distilled into one pass."""

import math
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from gepard_train import console, files
from gepard_train.corpus.store import Corpus
from gepard_train.export.voices import for_finetuning
from gepard_train.fsq import FRAME_RATE
from gepard_train.methods.config import FinetuneConfig as Config
from gepard_train.model.default_voice import DefaultVoice, record_voice
from gepard_train.model.sources import DISTIL_FOLDER, Source, saved_steps, step_of
from gepard_train.scoring.choice import Goal
from gepard_train.stages import training
from gepard_train.stages.respell import is_used_up
from gepard_train.stages.result import Result
from gepard_train.synthesis.texts import read_prompts
from gepard_train.synthesis.voices import ReferenceVoice, named_speakers
from gepard_train.text.terms import read_terms
from gepard_train.training import launch

if TYPE_CHECKING:
    from gepard_train.methods.guidance import Teachers
    from gepard_train.scoring.listening import Listener
    from gepard_train.training.ranks import Ranks

_HOURS_FOR_SEVERAL_GPUS = 20
Terms = dict[str, str | None]


@training.with_dry_run
def run(config: Config) -> Result:
    # 1. Check the corpus, the folder and the judges, before the checkpoint is downloaded.
    corpus = training.trainable_corpus(config.corpus)
    training.check_before_training(config)
    if config.distil.prompts:
        read_prompts(config.distil.prompts, "distil.prompts")
    has_terms = config.terms and not is_used_up(config.terms)
    terms = read_terms(config.terms, "terms") if config.terms and has_terms else {}
    source = training.starting_model(config.checkpoint, config.out)
    corpus.check_codec(source.config.codec_id, config.checkpoint)
    if config.distil.enabled and not config.listen.enabled:
        console.say("Without listening no guidance can be chosen, so the run does not end with distillation.")

    # 2. Choose the voice that the result will speak in.
    voice = for_finetuning(config.voice, corpus, source, config.data, config.out)

    # 3. Train both phases, and export the best of their steps and the starting model.
    is_small = config.method == "lora" and corpus.description["frames"] < _HOURS_FOR_SEVERAL_GPUS * 3_600 * FRAME_RATE
    with training.opened_run(config.out, voice):
        if config.terms and not terms:
            reason = "Respellings mend every term, so there is nothing to train for."
            final = training.export_start(config.out, source, voice, reason)
            return Result(config.out, f"The model is in {final}.\n{training.in_words(None, reason)}", {"step": 0})
        launch.on_every_rank(config.trainer, _train, config, source, voice, terms, is_small=is_small)
        if config.distils and launch.is_first_rank():
            return training.export_best(config.out, source, voice, _candidates(config))
        return training.export_result(config.out, source, voice, config.listen.enabled)


def _goal(corpus: Corpus, source: Source, terms: Terms) -> Goal:
    if terms:
        return Goal(["missed_terms", "wer"], must_gain=True)
    return Goal() if source.knows(corpus.sources[0]["language"]) else Goal(["cer"], must_gain=True)


def _named_voices(config: Config, source: Source) -> list[ReferenceVoice]:
    named = named_speakers(Corpus(config.corpus), config.data.reference_max_seconds) if source.config.slots else {}
    return [ReferenceVoice(name, codes) for name, codes in named.items()]


def _new_default(voice: DefaultVoice | None, listener: "Listener") -> ReferenceVoice | None:
    """The voice that the result has without a reference, unless that stays as it was."""
    heard = listener.prompts[0]
    return heard.voice if voice or not heard.clones else None


def _train(config: Config, source: Source, voice: DefaultVoice | None, terms: Terms) -> None:
    """Every rank runs this. The first phase's loss is `Supervised`, in `methods/supervised.py`."""
    from gepard_train.methods.guidance import Guidance, load_teachers
    from gepard_train.methods.supervised import finetuning_job
    from gepard_train.scoring.listening import corpus_listener
    from gepard_train.training.loop import train
    from gepard_train.training.ranks import Ranks

    corpus = Corpus(config.corpus)
    with Ranks(config.trainer) as ranks:
        listener = None
        if config.listen.enabled:
            goal, named = _goal(corpus, source, terms), _named_voices(config, source)
            listener = corpus_listener(config.listen, corpus, source.config.slots > 0, voice, goal, terms, named)
            if ranks.is_first and not saved_steps(config.out):
                _cut_long_clips(config, source, listener, ranks)
        ranks.barrier()
        job = finetuning_job(config, source, voice, ranks).watched_by(config, config.listen, listener)
        teachers = None
        if listener and config.distils:
            # In one pass these steps may well be hard to understand. So they are heard as distillation will leave
            # them, and since that guidance is only a first guess, no result of it stops the run.
            teachers = load_teachers(source, config.guidance, _new_default(voice, listener), ranks, terms)
            as_distilled = partial(teachers.speaker, Guidance.first_of(config.guidance))
            job = replace(job, as_distilled=as_distilled, patience=None)
        train(job, ranks)
        del job
        if listener and teachers:
            _distil(config, source, voice, named, teachers, listener, ranks)


def _cut_long_clips(config: Config, source: Source, listener: "Listener", ranks: "Ranks") -> None:
    from gepard_train.corpus import phrases

    corpus = Corpus(config.corpus)
    panel = listener.load_judges(source.config.codec_id, ranks.device, config.trainer.precision)
    over = config.cut_over_seconds or math.inf
    cuts = phrases.find_cuts(corpus, over, panel.codec.decode, panel.transcribe, listener.language)
    phrases.write_cuts(config.out, corpus, cuts)


def _distil(
    config: Config,
    source: Source,
    voice: DefaultVoice | None,
    named: list[ReferenceVoice],
    teachers: "Teachers",
    listener: "Listener",
    ranks: "Ranks",
) -> None:
    """The second phase. Its loss is `Distillation`, in `methods/distil.py`."""
    from gepard_train.methods import distil, guidance
    from gepard_train.training.loop import train

    # 1. Take the first phase's best step, and listen for the guidance that suits it.
    tuned = ranks.from_first(_best_first_step(config) if ranks.is_first else None)
    assert tuned is not None
    model = guidance.load_frozen(tuned, ranks)
    out = config.out / DISTIL_FOLDER
    if ranks.is_first:
        earlier = guidance.read_search(config.out)
        found = guidance.search(config.out, tuned, model, teachers, config.guidance, listener, is_thorough=False)
        if out.exists() and (
            earlier is None or (earlier.fingerprint, earlier.chosen) != (found.fingerprint, found.chosen)
        ):
            console.say(f"The earlier distillation is now {out.rename(files.unused_path(out))}.")
    chosen = ranks.from_first(found.chosen if ranks.is_first else None)
    if config.dry_run:  # After so few steps the search says nothing, and the real job may well distil.
        chosen = guidance.Guidance.first_of(config.guidance)
    if chosen is None:
        console.say("No guidance did better than one pass, so there is nothing to distil.")
        return

    # 2. Teach that guidance to the same weights.
    if ranks.is_first:
        out.mkdir(exist_ok=True)
        record_voice(out, voice)
    prompts = distil.prompts_for_corpus(config, source, listener, _new_default(voice, listener), named)
    job = distil.second_phase_job(config, tuned, source, prompts, teachers.of(model, chosen), chosen, ranks)
    train(replace(job.watched_by(config, config.listen, listener), patience=None), ranks)


def _best_first_step(config: Config) -> Source:
    from gepard_train.training.history import read_history

    steps = {one.heard.step: one.folder for one in training.heard_steps(config.out)}
    best = read_history(config.out).most_promising(steps)
    assert best is not None
    return Source(str(steps[best.step]), steps[best.step])


def _candidates(config: Config) -> list[training.Candidate]:
    """The first phase's best step in one pass, and the steps of its distillation."""
    from gepard_train.methods.guidance import read_search

    tuned, found = _best_first_step(config).folder, read_search(config.out)
    assert found is not None
    plain = training.Candidate(f"step {step_of(tuned):,}, without distillation", tuned, found.one_pass)
    return [plain, *training.heard_steps(config.out / DISTIL_FOLDER, " of the distillation")]
