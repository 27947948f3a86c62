"""Enrolment: a fine-tune in which nothing trains but one speaker prefix."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from gepard_train import fsq
from gepard_train.corpus.store import Corpus
from gepard_train.methods.config import SupervisedConfig
from gepard_train.methods.supervised import supervised_job
from gepard_train.model import shards
from gepard_train.model.default_voice import DefaultVoice
from gepard_train.model.enrolled_voice import EnrolledVoice
from gepard_train.model.loading import bake, load_model
from gepard_train.model.sources import Source
from gepard_train.scoring import choice
from gepard_train.scoring.listening import Listener
from gepard_train.synthesis.api import Synthesiser
from gepard_train.training.job import Job
from gepard_train.training.ranks import Ranks

_PREFIX = "voice.null_prefix"
_COMPARED_SECONDS = 30
_RIVALS = 5
_TEXTS_FOR_A_CLIP = 6


def best_reference(
    source: Source, first: DefaultVoice, corpus: Corpus, listener: Listener, ranks: Ranks
) -> DefaultVoice:
    """Of `first` and the clips nearest to it in length, the one that the model clones best."""
    model = Synthesiser(load_model(source).to(ranks.device), dtype=ranks.dtype)
    rows = corpus.training_rows
    nearest = rows[np.argsort(np.abs(corpus.index["frames"][rows].astype(int) - len(first.codes)))][: _RIVALS + 1]
    clips = (corpus.codes(row)[: len(first.codes)] for row in nearest)
    voices = [first, *(DefaultVoice(first.name, codes) for codes in clips if not np.array_equal(codes, first.codes))]
    heard = []
    for number, voice in enumerate(voices):
        bake(model.model, voice)
        heard.append(listener.hear(model, number, limit=_TEXTS_FOR_A_CLIP)[0])
    return voices[choice.best(heard, heard[0], listener.goal).step]


def enrolment_job(config: SupervisedConfig, source: Source, start: DefaultVoice, ranks: Ranks) -> Job:
    """Every row has the null prefix, which begins as that of `start`."""
    model = load_model(source)
    bake(model, start)
    model.requires_grad_(False)
    model.voice.null_prefix.requires_grad_(True)
    job = supervised_job("enrol", config, model, ranks, {})
    return replace(job, parent=source, rates={}, saves_only_what_trains=True)


def _other_speech(corpus: Corpus, reference: np.ndarray) -> np.ndarray:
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


def enrolled_voice(source: Source, start: DefaultVoice, corpus: Corpus, step: Path | None) -> EnrolledVoice:
    """With the prefix of that step or, for None, the cloned one."""
    model = load_model(source)
    bake(model, start)
    prefix = shards.ShardReader(step).weights()[_PREFIX] if step else model.voice.null_prefix.detach()
    assert model.decoder_fingerprint is not None
    # The file may be shared, so it does not give away where the model lies.
    name = source.hub_name or f"the checkpoint '{'/'.join(source.folder.resolve().parts[-2:])}'"
    speech = _other_speech(corpus, start.codes)
    return EnrolledVoice(start.name, prefix.numpy().copy(), name, model.decoder_fingerprint, start.codes, speech)
