"""The sets of cases: held-out text, terms, general sentences, odd texts and short phrases."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import cycle
from pathlib import Path
from typing import TypeVar

import numpy as np

from gepard_train.audio.codecs import Codec
from gepard_train.audio.reading import BadAudio, read_recording
from gepard_train.corpus.spoken import spoken_language
from gepard_train.corpus.store import NO_SPEAKER, Corpus, text_key
from gepard_train.errors import GepardError, require
from gepard_train.evaluation.config import NONE, EvalConfig
from gepard_train.evaluation.models import texts_that_chose
from gepard_train.files import shipped
from gepard_train.fsq import FRAME_RATE
from gepard_train.model.default_voice import baked_voice
from gepard_train.model.sources import Source
from gepard_train.prompt import primary_language
from gepard_train.scoring.comparisons import FEWEST_GROUPS
from gepard_train.scoring.measures import is_short
from gepard_train.scoring.terms import VERDICT, in_sentences
from gepard_train.synthesis.inputs import MAX_CHARACTERS
from gepard_train.synthesis.samples import Prompt, Sample
from gepard_train.synthesis.texts import Item, read_items, read_list, read_prompts
from gepard_train.synthesis.voices import (
    ReferenceVoice,
    corpus_voices,
    own_rows,
    read_voices,
    voice_of_file,
    voice_of_row,
)
from gepard_train.text.languages import check_english
from gepard_train.text.spoken_words import words
from gepard_train.text.terms import read_terms
from gepard_train.training.history import text_hash

HELD_OUT, TERMS, GENERAL, EDGES, SHORT = "held-out text", "terms", "general text", "odd text", "short phrases"
_MOST_PHRASES = 60
_MOST_VOICES, _OWN_PHRASES, _LONGEST_RECORDING = 50, 24, 120
# Rollouts are seeded by three numbers, so no evaluation repeats one that DPO trained on.
_SEED_STREAM = (2**32 - 1,) * 3
Thing = TypeVar("Thing")


@dataclass(frozen=True, eq=False)
class Case(Prompt):
    """A prompt of an evaluation. Within a set, its seed tells it from the others."""

    real_speech: np.ndarray | Path | None = None  # A person saying it: codes, or a recording.
    wav: Path | None = None  # What a benchmark's list calls its audio.

    @property
    def subject(self) -> str:
        """Cases with the same subject tend to fail together."""
        return self.terms[0].written if len(self.terms) == 1 and self.real_speech is None else self.text


def case_of(sample: Sample) -> Case:
    assert isinstance(sample.prompt, Case)
    return sample.prompt


@dataclass(frozen=True)
class CaseSet:
    name: str
    cases: list[Case]
    is_shipped: bool = False  # And so in English, whatever the model was trained on.


def _drawn(things: Sequence[Thing], config: EvalConfig, limit: int | None = None) -> list[Thing]:
    places = np.random.default_rng(config.seed).permutation(len(things))[: limit or config.limit]
    return [things[place] for place in sorted(places)]


def _seeded(cases: list[Case], config: EvalConfig) -> list[Case]:
    return [replace(case, seed=(*_SEED_STREAM, config.seed, number)) for number, case in enumerate(cases)]


def _check_recording(path: Path) -> None:
    try:
        read_recording(path, max_seconds=_LONGEST_RECORDING)
    except BadAudio as error:
        raise GepardError(f"The recording {path} cannot be used: {error}.") from error


def _from_items(everything: list[Item], config: EvalConfig, voices: list[ReferenceVoice], codec: Codec) -> list[Case]:
    """A row's reference is its own, or else one of `voices`, or else another recording of its speaker."""
    of_file, turns, cases = cache(lambda path, name: voice_of_file(path, codec, name)), cycle(voices or [None]), []
    recordings: dict[str | None, list[Path]] = {}
    for item in everything:
        recordings.setdefault(item.speaker, []).extend(filter(None, [item.recording]))
    # The largest file is likely the longest, and the best to clone from.
    longest = cache(lambda speaker: sorted(recordings[speaker], key=lambda path: -path.stat().st_size)[:2])
    for item in _drawn(everything, config):
        voice = of_file(item.reference, item.speaker) if item.reference else next(turns)
        if voice is None and item.speaker:
            other = next((path for path in longest(item.speaker) if path != item.recording), None)
            voice = of_file(other, item.speaker) if other else None
        if item.recording:
            _check_recording(item.recording)
        cases.append(Case(item.text, voice, real_speech=item.recording, wav=item.wav))
    return cases


def _from_corpus(
    corpus: Corpus, source: Source, config: EvalConfig, voices: list[ReferenceVoice], language: str
) -> list[Case]:
    index, turns = corpus.index, cycle(voices or [None])
    # Replayed rows in another language would be spoken with the wrong tag, and misheard.
    tags = [primary_language(source["language"] or "") for source in corpus.sources]
    wanted = primary_language(language) if primary_language(language) in tags else ""
    rows = [
        row
        for row in own_rows(corpus, corpus.validation_rows)
        if tags[index["source"][row]] == wanted and len(corpus.value(row, "text")) <= MAX_CHARACTERS
    ]
    used = texts_that_chose(source)
    rows = [row for row in rows if text_hash(corpus.value(row, "text")) not in used]
    training_speakers = index["speaker"][corpus.training_rows]
    baked = baked_voice(source)

    @cache
    def voice_of(speaker: int) -> ReferenceVoice | None:
        own = corpus.training_rows[training_speakers == speaker]
        if speaker == NO_SPEAKER or not len(own):
            return None
        # The baseline then clones from the very clip that the candidate will be served with.
        if baked and baked.name == corpus.value(own[0], "speaker"):
            return ReferenceVoice(baked.name, baked.codes)
        voice = voice_of_row(corpus, own[np.abs(index["frames"][own] - 8 * FRAME_RATE).argmin()])
        return replace(voice, is_carried=voice.name in source.config.speakers)

    return [
        Case(
            corpus.value(row, "text"),
            next(turns) or voice_of(int(index["speaker"][row])),
            real_speech=corpus.codes(row),
        )
        for row in _drawn(rows, config)
    ]


def _openings(cases: list[Case], lengths: Sequence[int], count: int) -> list[str]:
    """The first words of held-out sentences: short phrases in a language for which none ship."""
    cut = (" ".join(case.text.split()[:length]) for case, length in zip(cases, cycle(lengths)))
    return list(dict.fromkeys(text for text in cut if words(text)))[:count]


def _listed(name: str | None, key: str) -> list[str]:
    return [] if name == NONE else read_prompts(name or shipped("data", "eval", f"{key}.txt"), key)


def case_sets(config: EvalConfig, source: Source, corpus: Corpus | None, codec: Codec, language: str) -> list[CaseSet]:
    voices = read_voices(config.voices, source, lambda: codec, _MOST_VOICES, config.seed)
    if config.texts:
        from_corpus = corpus_voices(corpus, _MOST_VOICES, config.seed) if corpus and not voices else []
        items = list(dict.fromkeys(read_list(config.texts, "texts") or read_items(config.texts, "texts")))
        held_out = _from_items(items, config, voices or from_corpus, codec)
    else:
        held_out = _from_corpus(corpus, source, config, voices, language) if corpus else []
    voices = voices or list(dict.fromkeys(case.voice for case in held_out if case.voice))

    def in_turn(texts: Sequence[str], repeats: int = 1, limit: int | None = None) -> list[Case]:
        # Terms are wanted in the voice that the model has, as well as in that of whoever recorded them.
        turns = cycle([*voices, None] if config.goal == "terms" and not config.voices else voices or [None])
        return [Case(text, next(turns)) for text in _drawn(texts, config, limit) for _ in range(repeats)]

    short = CaseSet(SHORT, in_turn(_listed(config.short, "short"), config.repeats), config.short is None)
    if config.short is None and held_out and primary_language(language) != "en":
        # A few longer ones too, so that the chart shows where the failures end.
        phrases = _openings(held_out, (1, 2), _OWN_PHRASES) + _openings(held_out, (3, 4, 6), _OWN_PHRASES // 2)
        short = CaseSet(SHORT, in_turn(list(dict.fromkeys(phrases)), config.repeats))
    if config.short is None and config.goal == "short-phrases":
        own = [case for case in held_out if is_short(case.text)]
        own = _drawn(
            list({text_key(case.text): case for case in own}.values()), config, min(config.limit, _MOST_PHRASES)
        )
        if len(own) >= FEWEST_GROUPS:
            short = CaseSet(SHORT, [case for case in own for _ in range(config.repeats)])
            held_out = [case for case in held_out if not is_short(case.text)]
    terms = _drawn(list(read_terms(config.terms, "terms")), config) if config.terms else []
    sentences = [text for term in terms for text in in_sentences(term, VERDICT, language)]
    sets = [
        CaseSet(HELD_OUT, held_out),
        CaseSet(TERMS, in_turn(sentences, limit=len(sentences))),
        CaseSet(
            GENERAL, in_turn(_listed(config.general, "general"), limit=config.general_limit), config.general is None
        ),
        CaseSet(EDGES, in_turn(_listed(config.edges, "edges")), config.edges is None),
        short,
    ]
    if not (config.judges.language or source.config.language or (corpus and spoken_language(corpus))):
        check_english([case.text for one in sets if not one.is_shipped for case in one.cases])
    require(any(one.cases for one in sets), "There is nothing to speak. Give texts=, or leave out general=none.")
    return [replace(one, cases=_seeded(one.cases, config)) for one in sets if one.cases]
