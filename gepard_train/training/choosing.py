"""What a run says in order to choose its best step: the texts, and the voices that they are said in."""

from collections.abc import Sequence
from itertools import cycle

import numpy as np

from gepard_train.corpus.store import Corpus
from gepard_train.errors import require
from gepard_train.files import shipped
from gepard_train.model.config import GepardConfig
from gepard_train.model.default_voice import DefaultVoice
from gepard_train.prompt import primary_language
from gepard_train.synthesis.inputs import MAX_CHARACTERS
from gepard_train.synthesis.samples import Prompt
from gepard_train.synthesis.texts import read_prompts
from gepard_train.synthesis.voices import ReferenceVoice, corpus_voices
from gepard_train.text.languages import check_english
from gepard_train.training.config import ListenConfig

_MOST_VOICES = 8
_TEXTS_TO_TELL_THE_LANGUAGE = 200
# Unlike the seeds of DPO's rollouts and of `eval`, so that no step is chosen on the noise that later measures it.
_SEED_STREAM = (2**32 - 2,) * 3


def spoken_language(config: ListenConfig, corpus: Corpus) -> str:
    return config.judges.language or corpus.sources[0]["language"] or "en"


def given_or_shipped_texts(config: ListenConfig) -> list[str]:
    return read_prompts(config.texts or shipped("data", "eval", "choosing.txt"), "listen.texts")[: config.limit]


def prompts_in_turn(texts: Sequence[str], voices: Sequence[ReferenceVoice | None], clones: bool) -> list[Prompt]:
    return [
        Prompt(text, voice, (*_SEED_STREAM, number), clones=clones)
        for number, (text, voice) in enumerate(zip(texts, cycle(voices)))
    ]


def choosing_texts(config: ListenConfig, corpus: Corpus) -> list[str]:
    if config.texts:
        return given_or_shipped_texts(config)
    if not (config.judges.language or corpus.sources[0]["language"]):
        own = corpus.training_rows[:_TEXTS_TO_TELL_THE_LANGUAGE]
        check_english([corpus.value(row, "text") for row in own], "listen.judges.language")
    if primary_language(spoken_language(config, corpus)) == "en":
        return given_or_shipped_texts(config)
    # Half of the first source's held-out texts. `eval` leaves these out, and gives its verdict on the rest.
    rows = corpus.validation_rows[corpus.index["source"][corpus.validation_rows] == 0]
    texts = dict.fromkeys(corpus.value(row, "text") for row in np.random.default_rng(0).permutation(rows))
    usable = [text for text in texts if len(text) <= MAX_CHARACTERS]
    require(usable, "The corpus holds out no text to listen to. Give a file as listen.texts=, or set listen=false.")
    return usable[::2][: config.limit]


def choosing_prompts(
    config: ListenConfig, corpus: Corpus, model: GepardConfig, default: DefaultVoice | None
) -> list[Prompt]:
    """In the voice that the result will be served with, or else in those of the corpus, in turn."""
    voices = [ReferenceVoice(default.name, default.codes)] if default else corpus_voices(corpus, _MOST_VOICES, 0)
    # A corpus without speakers trains the default voice itself.
    clones = model.slots > 0 and bool(default or corpus.description["speakers"])
    return prompts_in_turn(choosing_texts(config, corpus), voices, clones)
