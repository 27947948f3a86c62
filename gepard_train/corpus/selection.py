"""What is done to clips that could be encoded: their quality, a user's filter, and listening for wrong transcripts."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from gepard_train import console, files, fsq
from gepard_train.audio.codecs import Codec, load_codec
from gepard_train.corpus.config import CorpusConfig, TranscriptCheck
from gepard_train.corpus.screening import Outcome
from gepard_train.corpus.spoken import DETECTING, checking_recogniser, detected_language, heard_languages
from gepard_train.corpus.store import Encoded
from gepard_train.corpus.workers import Step, Tick, Workers
from gepard_train.errors import GepardError, require
from gepard_train.text.languages import are_plainly_english
from gepard_train.text.terms import Terms, read_terms
from gepard_train.user_functions import UserFunction

if TYPE_CHECKING:
    from gepard_train.audio.recogniser import Recogniser

FORMAT_VERSION = 1
WRONG_TRANSCRIPT, LOW_QUALITY = "wrong transcript", "low quality"
_BATCH = 8
_BETWEEN_SAVES = 512
CHECKING = Step("checking transcripts", "clips", uses_gpu=True)
# A shift is sought in so many rows. In fewer, lengths can agree by chance.
_FEWEST_FOR_A_SHIFT, _MOST_FOR_A_SHIFT = 20, 2_000


@dataclass(frozen=True)
class ClipInfo:
    """What a user's filter is given."""

    id: str
    text: str
    speaker: str | None
    seconds: float
    audio: Path | None  # The recording that it comes from, if that is a file.
    speech_db: float | None  # Levels in dBFS. None for a clip that came as codes.
    noise_db: float | None


def filtered(outcomes: Iterable[Outcome], keeps: UserFunction) -> Iterator[Outcome]:
    for clip, encoded in outcomes:
        if encoded:
            seconds = encoded.tokens.shape[1] / fsq.FRAME_RATE
            audio = clip.audio if isinstance(clip.audio, Path) else None
            if not keeps(
                ClipInfo(clip.id, clip.text, clip.speaker, seconds, audio, encoded.speech_db, encoded.noise_db)
            ):
                yield clip.rejected("filtered out", f"{keeps.label} did not keep it"), None
                continue
        yield clip, encoded


def good_enough(outcomes: Iterable[Outcome], least: float, set_aside: Callable[[Encoded], None]) -> Iterator[Outcome]:
    for clip, encoded in outcomes:
        if encoded and encoded.dnsmos is None:
            raise GepardError(
                f"min_quality= rates audio, and {clip.file} has codes with no score in a column dnsmos. Make the "
                "corpus from the recordings, or leave the key out."
            )
        if encoded and (score := encoded.dnsmos or 0.0) < least:
            set_aside(encoded)
            clip, encoded = (
                clip.rejected(LOW_QUALITY, f"DNSMOS rates it {score:.3f}, under min_quality={least:g}"),
                None,
            )
        yield clip, encoded


def unless_shifted(outcomes: Iterable[Outcome]) -> Iterator[Outcome]:
    """Stops if the texts' lengths follow those of neighbouring recordings, and not those of their own."""
    rest = iter(outcomes)
    head = held(islice(rest, _MOST_FOR_A_SHIFT))
    pairs = np.array([(len(clip.text), encoded.tokens.shape[1]) for clip, encoded in head if encoded], float)
    if len(pairs) >= _FEWEST_FOR_A_SHIFT and pairs.std(0).all():
        fits = {shift: np.corrcoef(pairs[:, 0], np.roll(pairs[:, 1], -shift))[0, 1] for shift in range(-3, 4)}
        shift = max(fits, key=fits.__getitem__)
        if fits[shift] > max(0.7, fits[0] + 0.4):
            raise GepardError(
                f"The texts in {head[0][0].file} seem shifted: by its length, each belongs to the recording "
                f"{abs(shift)} {'below' if shift > 0 else 'above'} it. Correct that or, if they are right, add "
                "check=true to have them heard."
            )
    yield from chain(head, rest)


def held(outcomes: Iterable[Outcome]) -> list[Outcome]:
    """In memory, at about 1 MB an hour. Audio that came as bytes is no longer needed."""
    return [(clip if isinstance(clip.audio, Path) else replace(clip, audio=None), codes) for clip, codes in outcomes]


class Hearing:
    """A recogniser that hears codes, which are what the model will train on. It is loaded when first needed."""

    def __init__(self, codec_id: str, recogniser: str, language: str | None) -> None:
        self._codec_id, self.recogniser, self.language = codec_id, recogniser, language

    @cached_property
    def _models(self) -> tuple[Codec, "Recogniser"]:
        from gepard_train.audio.recogniser import Recogniser
        from gepard_train.devices import choose_device

        device = choose_device()
        return load_codec(self._codec_id, str(device)), Recogniser(self.recogniser, None, device)

    def languages(self, clips: Sequence[np.ndarray], tick: Tick) -> list[str]:
        codec, recogniser = self._models
        found = heard_languages(recogniser, clips, lambda tokens: [codec.decode(fsq.unfold(tokens))])
        tick(1)
        return found

    def texts(self, clips: Sequence[np.ndarray], tick: Tick) -> list[str]:
        """Each clip is its tokens."""
        codec, recogniser = self._models
        recogniser.listen_for(self.language)
        heard: list[str] = []
        for start in range(0, len(clips), _BATCH):
            audio = [codec.decode(fsq.unfold(tokens)) for tokens in clips[start : start + _BATCH]]
            heard += recogniser.transcribe(audio, _BATCH)
            tick(len(audio))
        return heard


class TranscriptChecker:
    """What it heard is kept for the next build."""

    def __init__(self, config: TranscriptCheck, codec_id: str, corpus: Path) -> None:
        self._config, self._codec_id, self._corpus = config, codec_id, corpus
        self._terms = read_terms(config.terms, "check.terms") if config.terms else {}
        self._path = files.beside(corpus, "heard.json")
        self._heard: dict[str, str] = {}
        if self._path.is_file():
            self._heard = files.read_stamped(self._path, FORMAT_VERSION)["heard"]

    def hearing(
        self, config: CorpusConfig, source: str, spoken: str | None, sample: list[Outcome], workers: Workers
    ) -> Hearing:
        """The recogniser for a source's language. If that is not known yet, its first clips tell."""
        clips = [encoded.tokens for _, encoded in sample if encoded]
        if not spoken and are_plainly_english([clip.text for clip, encoded in sample if encoded]):
            spoken = "en"
        hearing = Hearing(self._codec_id, checking_recogniser(config, spoken), spoken)
        if not spoken and clips:
            identity = [_key(hearing, tokens) for tokens in clips]
            hear = partial(workers.in_order, DETECTING, hearing.languages, [clips])
            hearing.language = detected_language(self._corpus, source, identity, lambda: hear()[0])
        if hearing.recogniser != checking_recogniser(config, hearing.language):
            hearing = Hearing(self._codec_id, self._config.recogniser, hearing.language)
        if hearing.recogniser != self._config.recogniser:
            console.say(f"{self._config.recogniser} knows only English, so {hearing.recogniser} checks {source}.")
        return hearing

    def heard(self, rows: list[Outcome], hearing: Hearing) -> Iterator[Outcome]:
        """The rows, each with what was heard in it, in this process."""
        keys = [_key(hearing, encoded.tokens) if encoded else None for _, encoded in rows]
        clips = {key: encoded.tokens for key, (_, encoded) in zip(keys, rows, strict=True) if key and encoded}
        unheard = [key for key in clips if key not in self._heard]
        groups = [unheard[start : start + _BETWEEN_SAVES] for start in range(0, len(unheard), _BETWEEN_SAVES)]
        jobs = [[clips[key] for key in group] for group in groups]
        for place, texts in Workers().results(CHECKING._replace(total=len(unheard)), hearing.texts, jobs):
            self._heard |= zip(groups[place], texts, strict=True)
            files.write_json(self._path, {"format_version": FORMAT_VERSION, "heard": self._heard})
        for key, (clip, encoded) in zip(keys, rows, strict=True):
            yield replace(clip, heard=self._heard[key] if key else None), encoded

    def judged(self, outcomes: Iterable[Outcome], recogniser: str, language: str | None) -> Iterator[Outcome]:
        """One source's clips, which have been heard. It stops at their end if most of them say something else."""
        terms = Terms(self._terms, language or "en")
        first_wrong = None
        heard = wrong = 0
        for clip, encoded in outcomes:
            if encoded and clip.heard is not None:
                heard += 1
                disagreement = terms.disagreement(clip.text, clip.heard)
                detail = f"reads '{clip.text[:80]}', and '{clip.heard[:80].lower()}' was heard"
                clip = replace(clip, disagreement=disagreement)
                # Someone who has listened outranks the recogniser. Where another one wrote the text, either may err.
                if disagreement > self._config.max_disagreement and not clip.is_transcribed and not clip.is_proofread:
                    wrong += 1
                    first_wrong = first_wrong or f"{clip.file}{f', line {clip.line}' if clip.line else ''} {detail}"
                    clip, encoded = clip.rejected(WRONG_TRANSCRIPT, f"it {detail}; correct the text"), None
            yield clip, encoded
        require(
            wrong <= heard / 2,
            f"Most transcripts ({wrong:,} of {heard:,}) are not what {recogniser} hears. {first_wrong}. Give each text "
            "its own recording. If the texts are right, give check.language=, check.terms= or another "
            "check.recogniser=, or add check.enabled=false (in a recipe, put corpus. before these).",
        )


def _key(hearing: Hearing, tokens: np.ndarray) -> str:
    listener = repr((hearing.recogniser, hearing.language)).encode()
    return hashlib.sha256(listener + tokens.astype("<u2").tobytes()).hexdigest()[:24]
