"""Choosing, by listening, which of a speaker's clips a model clones best."""

from dataclasses import replace
from typing import Any

import numpy as np

from gepard_train.corpus.store import Corpus
from gepard_train.model.default_voice import DefaultVoice
from gepard_train.model.sources import Source
from gepard_train.scoring import measures
from gepard_train.scoring.config import Duration
from gepard_train.scoring.panel import Panel
from gepard_train.scoring.scores import Scored, score
from gepard_train.synthesis.api import load
from gepard_train.synthesis.samples import generate
from gepard_train.synthesis.voices import ReferenceVoice
from gepard_train.training.choosing import choosing_prompts, spoken_language
from gepard_train.training.config import ListenConfig
from gepard_train.training.history import StepFigures, is_no_harder, most_similar

_RIVALS = 5
_TEXTS = 16


def best_reference(
    source: Source, first: DefaultVoice, corpus_name: str, listen: ListenConfig, texts: int = _TEXTS
) -> DefaultVoice:
    """By the rule that chooses a step: the most similar among those no harder to understand than `first`."""
    corpus = Corpus(corpus_name)
    model = load(source.folder, listen.device)
    panel = Panel(listen.judges, spoken_language(listen, corpus), model.codec, model.model.device)
    prompts = choosing_prompts(listen, corpus, source.config, first)[:texts]

    rows = corpus.training_rows
    nearest_in_length = rows[np.argsort(np.abs(corpus.index["frames"][rows].astype(int) - len(first.codes)))]
    clips = [corpus.codes(row)[: len(first.codes)] for row in nearest_in_length[: _RIVALS + 2]]
    *rivals, judged_against = [codes for codes in clips if not np.array_equal(codes, first.codes)] or [first.codes]
    # Each would be most like itself, so all are compared with one clip that is not among them.
    target = ReferenceVoice(first.name, judged_against)

    def heard(codes: np.ndarray) -> list[Scored]:
        voice = ReferenceVoice(first.name, codes)
        samples = generate(model, [replace(prompt, voice=voice) for prompt in prompts])
        return score([replace(one, prompt=replace(one.prompt, voice=target)) for one in samples], panel, Duration())

    candidates = [first.codes, *rivals]
    found: list[dict[str, Any]] = [measures.figures(heard(codes)) for codes in candidates]
    figures = [StepFigures(number, **one) for number, one in enumerate(found)]
    best = most_similar(one for one in figures if is_no_harder(one, figures[0], listen.margin))
    return DefaultVoice(first.name, candidates[best.step])
