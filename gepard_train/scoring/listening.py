"""Listening to a model in order to choose: the texts, the voices, and the marks that real speech sets."""

import hashlib
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pyarrow import parquet

from gepard_train import console, fsq
from gepard_train.audio import levels
from gepard_train.audio.codecs import BUILTIN_ID, load_codec
from gepard_train.corpus.spoken import spoken_language
from gepard_train.corpus.store import LAYERS, Corpus
from gepard_train.devices import choose_device
from gepard_train.errors import require
from gepard_train.files import shipped
from gepard_train.model.default_voice import DefaultVoice
from gepard_train.prompt import primary_language
from gepard_train.scoring.choice import Goal, Heard, compared
from gepard_train.scoring.comparisons import WORSE
from gepard_train.scoring.config import Duration, Hearing
from gepard_train.scoring.measures import spoken_letters
from gepard_train.scoring.panel import Panel, Score, Scored, score
from gepard_train.scoring.terms import CHOOSING, heard_terms, in_sentences, term_recordings, with_terms
from gepard_train.settings import Precision
from gepard_train.synthesis.api import Synthesiser
from gepard_train.synthesis.config import Sampling
from gepard_train.synthesis.inputs import MAX_CHARACTERS
from gepard_train.synthesis.samples import Prompt, Sample, generate
from gepard_train.synthesis.texts import read_prompts
from gepard_train.synthesis.voices import ReferenceVoice, corpus_voices, own_rows, speaker_count
from gepard_train.text.languages import check_english
from gepard_train.user_functions import UserFunction

# Unlike the seeds of rollouts and of `eval`, so that nothing is chosen on the noise that later measures it.
_SEED_STREAM = (2**32 - 2,) * 3
_MOST_VOICES = 8
_CLIPS_OF_A_SPEAKER = 12
_CLIPS_OF_EACH_STRANGER = 3
_TEXTS_TO_TELL_THE_LANGUAGE = 200
# After this many texts, a model that is harder to understand beyond any doubt is heard no further.
_FIRST_TEXTS = 12
_BEYOND_DOUBT = 0.99


@dataclass(eq=False)
class Listener:
    """Every model says the same texts with the same noise, so that they can be compared in pairs."""

    config: Hearing
    prompts: list[Prompt]
    language: str
    goal: Goal
    corpus: str | None = None  # Its clips set the goal's marks.
    rewards: Sequence[UserFunction] = ()
    terms: Mapping[str, str | None] = field(default_factory=dict)  # The user's, each with any respelling.
    start: Heard | None = None  # The model that the job started from, once it has been heard.
    _panel: Panel | None = field(default=None, init=False)
    _scores: dict[tuple[int, bytes], Score] = field(default_factory=dict, init=False)

    @property
    def texts(self) -> list[str]:
        return [prompt.text for prompt in self.prompts]

    @property
    def settings(self) -> dict[str, Any]:
        """Figures can be compared only if these and the texts were the same."""
        voices = b"".join(prompt.voice.codes.tobytes() for prompt in self.prompts if prompt.voice)
        judges = self.config.judges_for(self.language).model_dump() | {"language": self.language}
        return {"judges": judges, "voices": hashlib.sha256(voices).hexdigest()[:16]}

    def load_judges(self, codec_id: str, models_device: torch.device, precision: Precision = "auto") -> Panel:
        if self._panel:
            return self._panel
        device = models_device if self.config.device == "auto" else choose_device(self.config.device)
        voices = [prompt.voice for prompt in self.prompts]
        judges = self.config.judges_for(self.language)
        judges = judges if any(voices) else judges.model_copy(update={"speaker": None})
        self._panel = panel = Panel(
            judges,
            self.language,
            load_codec(codec_id, str(device)),
            device,
            precision=precision,
            functions=self.rewards,
        )
        corpus = Corpus(self.corpus) if self.corpus else None
        terms = heard_terms(self.terms, term_recordings(self.terms, corpus, self.language), panel)
        self.prompts = with_terms(self.prompts, terms, self.language)
        marks = _own_marks(panel, voices, corpus) if corpus else {}
        strangers = other_speakers(self._panel, voices)
        self.goal = replace(self.goal, margin=self.config.margin, other_speakers=strangers, **marks)
        return self._panel

    def hear(
        self, model: Synthesiser, step: int, sampling: Sampling = Sampling(), limit: int | None = None
    ) -> tuple[Heard, list[Scored]]:
        started = time.perf_counter()
        self.load_judges(model.model.config.codec_id, model.model.device)
        numbers = range(len(self.prompts))[:limit]
        with console.progress("listening", len(numbers), "clips") as bar:
            bar.leave = False
            scored = self._scored(model, numbers[:_FIRST_TEXTS], sampling)
            bar.update(len(scored))
            words = self.start and compared("wer", Heard.of(step, scored), self.start, Goal(), _BEYOND_DOUBT)
            if not (words and words.outcome == WORSE and words.gain < -(self.config.margin or 0)):
                scored += self._scored(model, numbers[_FIRST_TEXTS:], sampling)
        return Heard.of(step, scored, time.perf_counter() - started), scored

    def _scored(self, model: Synthesiser, numbers: range, sampling: Sampling) -> list[Scored]:
        """Speech that the judges have heard before is not heard again."""
        assert self._panel is not None
        speakers = {n: model.for_text(self.prompts[n].text, self.prompts[n].language) for n in numbers}
        spoken: dict[int, Sample] = {}
        for speaker in dict.fromkeys(speakers.values()):
            own = [number for number in numbers if speakers[number] is speaker]
            said = generate(speaker, [replace(self.prompts[number], sampling=sampling) for number in own])
            spoken.update(zip(own, said, strict=True))
        samples = [spoken[number] for number in numbers]
        keys = [(n, hashlib.sha256(one.codes.tobytes()).digest()) for n, one in zip(numbers, samples, strict=True)]
        new = {key: sample for key, sample in zip(keys, samples, strict=True) if key not in self._scores}
        found = score(list(new.values()), self._panel, Duration())
        self._scores |= {key: one.score for key, one in zip(new, found, strict=True)}
        return [
            Scored(sample, self._scores[key], Duration().expected(sample.prompt.text), self.language)
            for key, sample in zip(keys, samples, strict=True)
        ]


def given_or_shipped_texts(config: Hearing) -> list[str]:
    return read_prompts(config.texts or shipped("data", "eval", "choosing.txt"), "listen.texts")[: config.limit]


def prompts_in_turn(texts: Sequence[str], voices: Sequence[ReferenceVoice | None], clones: bool) -> list[Prompt]:
    return [
        Prompt(text, voice, (*_SEED_STREAM, number), clones=clones)
        for number, (text, voice) in enumerate(zip(texts, cycle(voices)))
    ]


def _texts_for(corpus: Corpus, config: Hearing, language: str | None) -> list[str]:
    if not config.texts and not language:
        own = corpus.training_rows[:_TEXTS_TO_TELL_THE_LANGUAGE]
        check_english([corpus.value(row, "text") for row in own], "listen.judges.language")
    if config.texts or primary_language(language or "en") == "en":
        return given_or_shipped_texts(config)
    # Half of the first source's held-out texts. `eval` leaves these out, and gives its verdict on the rest.
    rows = corpus.validation_rows[corpus.index["source"][corpus.validation_rows] == 0]
    texts = dict.fromkeys(corpus.value(row, "text") for row in np.random.default_rng(0).permutation(rows))
    usable = [text for text in texts if len(text) <= MAX_CHARACTERS]
    require(usable, "The corpus holds out no text to listen to. Give a file as listen.texts=, or set listen=false.")
    return usable[::2][: config.limit]


def _with_recordings(voice: ReferenceVoice, corpus: Corpus) -> ReferenceVoice:
    """A clone is more like its reference than the person is, so the judges compare with other clips."""
    rows = np.random.default_rng(0).permutation(own_rows(corpus, corpus.training_rows))[: 4 * _CLIPS_OF_A_SPEAKER]
    clips = [codes for codes in map(corpus.codes, rows) if not np.array_equal(codes[: len(voice.codes)], voice.codes)]
    return replace(voice, recordings=tuple(clips[:_CLIPS_OF_A_SPEAKER]))


def corpus_listener(
    config: Hearing,
    corpus: Corpus,
    can_clone: bool,
    default: DefaultVoice | None,
    goal: Goal | None = None,
    terms: Mapping[str, str | None] | None = None,
    named: Sequence[ReferenceVoice] = (),
) -> Listener:
    """In the voice that the result will be served with, or else in turn in its `named` ones, or the corpus's."""
    speakers = speaker_count(corpus)
    voices = [ReferenceVoice(default.name, default.codes)] if default else list(named[:_MOST_VOICES])
    voices = voices or corpus_voices(corpus, _MOST_VOICES, 0)
    if speakers <= 1:
        voices = [_with_recordings(voices[0], corpus)]
    language = config.judges.language or spoken_language(corpus)
    texts = _texts_for(corpus, config, language)
    # However many terms there are, each is heard.
    carriers = CHOOSING[: max(config.limit // max(len(terms or ()), 1), 1)]
    texts += [text for term in terms or () for text in in_sentences(term, carriers, language or "en")]
    # A corpus without speakers trains the default voice itself.
    clones = can_clone and bool(default or speakers)
    # Terms are wanted in the voice that the model has, as well as in that of whoever recorded them.
    prompts = prompts_in_turn(texts, [*voices, None] if terms and clones and not default else voices, clones)
    return Listener(config, prompts, language or "en", goal or Goal(), str(corpus.folder), terms=terms or {})


@cache
def _strangers() -> list[tuple[str, np.ndarray]]:
    """The longest clips of the demo's two voices, a woman's and a man's. They are codes of the built-in codec."""
    rows = parquet.read_table(shipped("data", "demo", "pretrain.parquet")).sort_by([("encoded_len", "descending")])
    speakers = np.array(rows["speaker"].to_pylist())
    chosen = np.concatenate([np.flatnonzero(speakers == one)[:_CLIPS_OF_EACH_STRANGER] for one in np.unique(speakers)])
    return [
        (row["speaker"], fsq.unfold(np.array([row[layer] for layer in LAYERS])))
        for row in rows.take(chosen).to_pylist()
    ]


def _distinct(voices: Iterable[ReferenceVoice | None]) -> list[ReferenceVoice]:
    return list(dict.fromkeys(filter(None, voices)))[:_MOST_VOICES]


def other_speakers(panel: Panel, voices: Iterable[ReferenceVoice | None]) -> float | None:
    """The mean similarity of strangers to the references."""
    references = _distinct(voices) if panel.compares_voices else []
    if not references:
        return None
    codec = load_codec(BUILTIN_ID)
    cosines: list[float] = []
    for name, codes in _strangers():
        # The demo trains on these two, and one of them is the default voice of the built-in model.
        others = [voice for voice in references if Path(voice.name).stem != name]
        cosines += panel.similarities(codec.decode(codes), others)
    return float(np.mean(cosines))


def _own_marks(panel: Panel, voices: Sequence[ReferenceVoice | None], corpus: Corpus) -> dict[str, Any]:
    """The similarity and the pace of the speakers' held-out clips, through the codec."""
    by_name = {voice.name: voice for voice in _distinct(voices)}
    only = next(iter(by_name.values())) if by_name and speaker_count(corpus) <= 1 else None
    held_out = own_rows(corpus, corpus.validation_rows)
    rows = [row for row in held_out if only or corpus.value(row, "speaker") in by_name]
    cosines, letters, seconds = [], 0, 0.0
    for row in rows[:_CLIPS_OF_A_SPEAKER]:
        audio = panel.codec.decode(corpus.codes(row))
        letters += spoken_letters(corpus.value(row, "text"), panel.language)
        # A long reading pauses between its sentences, and the texts that are listened to are too short for that.
        seconds += levels.spoken_seconds(audio)
        if panel.compares_voices:
            cosines += panel.similarities(audio, [only or by_name[corpus.value(row, "speaker")]])
    return {
        "own_recordings": float(np.mean(cosines)) if cosines else None,
        "own_rate": letters / seconds if seconds else None,
    }
