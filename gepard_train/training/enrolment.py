"""Enrolment as a job for the loop: a fine-tune in which nothing but the null prefix trains."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from gepard_train import fsq
from gepard_train.corpus.store import Corpus
from gepard_train.model import shards
from gepard_train.model.default_voice import DefaultVoice
from gepard_train.model.enrolled_voice import EnrolledVoice
from gepard_train.model.loading import bake, load_model
from gepard_train.model.sources import REPLAY_FOLDER, Source, saved_steps, step_of
from gepard_train.synthesis.voices import ReferenceVoice
from gepard_train.training.choosing import choosing_texts, prompts_in_turn, spoken_language
from gepard_train.training.config import FinetuneConfig
from gepard_train.training.history import History, StepFigures, most_similar
from gepard_train.training.jobs import supervised_job
from gepard_train.training.objective import Job, Listening

_PREFIX = "voice.null_prefix"
_COMPARED_SECONDS = 30


def other_speech(corpus: Corpus, reference: np.ndarray) -> np.ndarray:
    """Clips end to end, for judges to compare with. Speech cloned from `reference` would be too like that very clip."""
    frames = round(_COMPARED_SECONDS * fsq.FRAME_RATE)
    clips = []
    for row in np.random.default_rng(0).permutation(corpus.training_rows):
        codes = corpus.codes(row)
        if not np.array_equal(codes[: len(reference)], reference):
            clips.append(codes)
        if sum(map(len, clips)) >= frames:
            break
    return np.concatenate(clips or [reference])[:frames]


def enrolment_job(config: FinetuneConfig, source: Source, start: DefaultVoice) -> Job:
    model = load_model(source)
    bake(model, start)
    model.requires_grad_(False)
    model.voice.null_prefix.requires_grad_(True)
    corpus = Corpus(config.corpus)
    replay = Corpus(config.out / REPLAY_FOLDER) if config.replay.clips else None
    job = supervised_job("enrol", config, corpus, model, {}, source, replay=replay)
    target = ReferenceVoice(start.name, other_speech(corpus, start.codes))
    prompts = prompts_in_turn(choosing_texts(config.listen, corpus), [target], clones=False)
    listening = Listening(config.listen, prompts, spoken_language(config.listen, corpus))
    return replace(job, listening=listening, saves_only_what_trains=True)


def best_figures(history: History, run: Path) -> StepFigures:
    """Step 0 competes too, so the result is never worse than cloning."""
    saved = {0, *map(step_of, saved_steps(run))}
    return most_similar(one for one in history.steps if one.step in saved and history.is_good(one))


def fitted_voice(source: Source, start: DefaultVoice, corpus: Corpus, run: Path, step: int) -> EnrolledVoice:
    model = load_model(source)
    bake(model, start)
    prefix = model.voice.null_prefix.detach()
    if step:
        prefix = shards.ShardReader(run / f"checkpoint-{step}").weights()[_PREFIX]
    assert model.decoder_fingerprint is not None
    # The file may be shared, so it does not give away where the model lies.
    name = source.hub_name or f"the checkpoint '{'/'.join(source.folder.resolve().parts[-2:])}'"
    speech = other_speech(corpus, start.codes)
    return EnrolledVoice(start.name, prefix.numpy().copy(), name, model.decoder_fingerprint, start.codes, speech)
