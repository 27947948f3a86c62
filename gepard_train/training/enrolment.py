"""`enrol method=likelihood`, as a job for the loop: a fine-tune in which nothing but the null prefix trains."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gepard_train import fsq
from gepard_train.corpus.store import Corpus
from gepard_train.model import shards
from gepard_train.model.default_voice import DefaultVoice
from gepard_train.model.enrolled_voice import EnrolledVoice
from gepard_train.model.gepard import Gepard
from gepard_train.model.loading import bake, load_model
from gepard_train.model.sources import REPLAY_FOLDER, Source, saved_steps, step_of
from gepard_train.synthesis.voices import ReferenceVoice
from gepard_train.training.choosing import choosing_texts, prompts_in_turn, spoken_language
from gepard_train.training.config import FinetuneConfig
from gepard_train.training.history import StepFigures, most_similar, read_history
from gepard_train.training.jobs import supervised_job
from gepard_train.training.objective import Job, Listening

_PREFIX = "voice.null_prefix"
_COMPARED_SECONDS = 30


class Fit(NamedTuple):
    voice: EnrolledVoice
    best: StepFigures  # Of that voice.
    cloned: StepFigures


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


def unfitted_voice(source: Source, model: Gepard, start: DefaultVoice, corpus: Corpus) -> EnrolledVoice:
    """All of the voice file, with the model's null prefix in place of the fitted one."""
    assert model.decoder_fingerprint is not None
    # The file may be shared, so it does not give away where the model lies.
    name = source.hub_name or f"the checkpoint '{'/'.join(source.folder.resolve().parts[-2:])}'"
    prefix = model.voice.null_prefix.detach().cpu().numpy().copy()
    speech = other_speech(corpus, start.codes)
    return EnrolledVoice(start.name, prefix, name, model.decoder_fingerprint, start.codes, speech)


def best_of_run(source: Source, start: DefaultVoice, corpus: Corpus, run: Path) -> Fit:
    """Step 0 competes too, so the result is never worse than cloning."""
    history = read_history(run)
    saved = {0, *map(step_of, saved_steps(run))}
    best = most_similar(one for one in history.steps if one.step in saved and history.is_good(one))
    model = load_model(source)
    bake(model, start)
    voice = unfitted_voice(source, model, start, corpus)
    if best.step:
        prefix = shards.ShardReader(run / f"checkpoint-{best.step}").weights()[_PREFIX]
        voice = replace(voice, prefix=prefix.numpy().copy())
    return Fit(voice, best, history.steps[0])
