"""Which is the simplest way to a voice that sounds as good as the best: cloning, enrolment or a fine-tune?"""

from dataclasses import replace

import numpy as np

from gepard_train.corpus.store import Corpus
from gepard_train.devices import release_memory
from gepard_train.model.enrolled_voice import EnrolledVoice
from gepard_train.model.sources import Source
from gepard_train.scoring import measures
from gepard_train.scoring.config import Duration
from gepard_train.scoring.panel import Panel
from gepard_train.scoring.scores import score
from gepard_train.synthesis.api import load
from gepard_train.synthesis.samples import Sample, generate
from gepard_train.synthesis.voices import ReferenceVoice
from gepard_train.training.choosing import choosing_texts, prompts_in_turn, spoken_language
from gepard_train.training.config import ListenConfig
from gepard_train.training.history import StepFigures, is_no_harder, most_similar

CLONING = "base"
ENROLMENT = "enrolment"
FINE_TUNE = "fine-tune"
_MOST_CLIPS = 12


def simplest_as_good(heard: dict[str, StepFigures], margin: float) -> str:
    """`heard` runs from the simplest way, cloning. A fine-tune is in it only if its own checks have passed it."""
    sound = {way: one for way, one in heard.items() if way == FINE_TUNE or is_no_harder(one, heard[CLONING], margin)}
    best = most_similar(sound.values())
    least_similarity = (best.similarity or 0) - measures.SIMILARITY.notable
    return next(
        way
        for way, one in sound.items()
        if (one.similarity or 0) >= least_similarity and is_no_harder(one, best, margin)
    )


def hear_the_ways(
    base: Source, enrolled: EnrolledVoice, tuned: Source | None, corpus: Corpus, listen: ListenConfig
) -> dict[str, StepFigures]:
    """All say the same texts with the same noise, and are compared with speech that none of them was fitted to."""
    texts = choosing_texts(listen, corpus)
    held_out = [corpus.codes(row) for row in corpus.validation_rows[:_MOST_CLIPS]]
    target = ReferenceVoice(enrolled.name, np.concatenate(held_out) if held_out else enrolled.speech)
    ways: dict[str, tuple[Source, ReferenceVoice | None]] = {
        CLONING: (base, ReferenceVoice(enrolled.name, enrolled.reference)),
        ENROLMENT: (base, ReferenceVoice.of_enrolled(enrolled)),
    }
    if tuned:
        ways[FINE_TUNE] = (tuned, None)
    panel = None
    heard = {}
    for number, (way, (source, voice)) in enumerate(ways.items()):
        model = load(source.folder, listen.device)
        panel = panel or Panel(listen.judges, spoken_language(listen, corpus), model.codec, model.model.device)
        spoken: list[Sample] = list(generate(model, prompts_in_turn(texts, [voice], clones=True)))
        samples = [replace(one, prompt=replace(one.prompt, voice=target)) for one in spoken]
        figures: dict = measures.figures(score(samples, panel, Duration()))
        heard[way] = StepFigures(number, **figures)
        del model
        release_memory()
    return heard
