"""What is done to clips that could be encoded: a user's filter, and listening for wrong transcripts."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from gepard_train import console, files, fsq
from gepard_train.audio.codecs import Codec, load_codec
from gepard_train.corpus.config import TranscriptCheck
from gepard_train.corpus.screening import Outcome
from gepard_train.corpus.store import Encoded
from gepard_train.errors import GepardError
from gepard_train.text.wer import character_disagreement
from gepard_train.user_functions import UserFunction

if TYPE_CHECKING:
    from gepard_train.audio.recogniser import Recogniser

FORMAT_VERSION = 1
WRONG_TRANSCRIPT = "wrong transcript"
_BATCH = 8
_CLIPS_BETWEEN_SAVES = 512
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


class TranscriptChecker:
    """It hears the codes, which are what the model will train on. What it heard is kept for the next build."""

    def __init__(self, config: TranscriptCheck, codec_id: str, corpus: Path) -> None:
        self._config = config
        self._codec_id = codec_id
        self._path = files.beside(corpus, "heard.json")
        self._heard: dict[str, str] = {}
        if self._path.is_file():
            self._heard = files.read_stamped(self._path, FORMAT_VERSION)["heard"]

    @cached_property
    def _listeners(self) -> tuple[Codec, "Recogniser"]:
        from gepard_train.audio.recogniser import Recogniser
        from gepard_train.devices import choose_device

        device = choose_device()
        return load_codec(self._codec_id, str(device)), Recogniser(self._config.recogniser, None, device)

    def _key(self, encoded: Encoded, language: str | None) -> str:
        listener = repr((self._config.recogniser, language)).encode()
        return hashlib.sha256(listener + encoded.tokens.astype("<u2").tobytes()).hexdigest()[:24]

    def _hear(self, clips: dict[str, Encoded], language: str | None) -> None:
        codec, recogniser = self._listeners
        recogniser.listen_for(language)
        keys = list(clips)
        with console.progress("checking transcripts", len(keys), "clips") as bar:
            for start in range(0, len(keys), _BATCH):
                batch = keys[start : start + _BATCH]
                audio = [codec.decode(fsq.unfold(clips[key].tokens)) for key in batch]
                self._heard |= zip(batch, recogniser.transcribe(audio, _BATCH), strict=True)
                bar.update(len(batch))
                if (start + _BATCH) % _CLIPS_BETWEEN_SAVES == 0 or start + _BATCH >= len(keys):
                    files.write_json(self._path, {"format_version": FORMAT_VERSION, "heard": self._heard})

    def checked(self, outcomes: Iterable[Outcome], tag: str | None) -> Iterator[Outcome]:
        """One source's clips, with what was heard in each. It stops if most of them say something else."""
        language = self._config.language or tag
        rows = held(outcomes)
        keys = {place: self._key(encoded, language) for place, (_, encoded) in enumerate(rows) if encoded}
        unheard = {
            key: encoded for place, key in keys.items() if key not in self._heard and (encoded := rows[place][1])
        }
        if unheard:
            self._hear(unheard, language)
        heard = {place: self._heard[key] for place, key in keys.items()}
        disagreements = {
            place: character_disagreement(rows[place][0].text, text, language or "en") for place, text in heard.items()
        }
        # Someone who has listened outranks the recogniser. Where another one wrote the text, either may be in error.
        judged = [place for place in heard if not rows[place][0].is_transcribed and not rows[place][0].is_proofread]
        wrong = {place for place in judged if disagreements[place] > self._config.max_disagreement}
        if len(wrong) > len(heard) / 2:
            first = rows[min(wrong)][0]
            raise GepardError(
                f"Most transcripts ({len(wrong):,} of {len(heard):,}) are not what {self._config.recogniser} hears. "
                f"{first.file}{f', line {first.line}' if first.line else ''} reads '{first.text[:80]}', and "
                f"'{heard[min(wrong)][:80].lower()}' was heard. Give each text its own recording. If the texts are "
                "right, give check.language= or another check.recogniser=, or add check.enabled=false (in a recipe, "
                "put corpus. before these)."
            )
        for place, (clip, encoded) in enumerate(rows):
            clip = replace(clip, heard=heard.get(place), disagreement=disagreements.get(place))
            if place in wrong:
                detail = f"it reads '{clip.text[:80]}', and '{heard[place][:80].lower()}' was heard; correct the text"
                yield clip.rejected(WRONG_TRANSCRIPT, detail), None
            else:
                yield clip, encoded
