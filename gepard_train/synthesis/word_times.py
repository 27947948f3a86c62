"""When each word of an utterance is said. The model gives no alignment, so this is an estimate from the audio."""

import re
from typing import NamedTuple

import numpy as np

from gepard_train.audio import levels
from gepard_train.text.script import Utterance

_STEP_SECONDS = 0.02
# A window this far under the loudest is silence. A shorter silence is the closure of a stop, and part of its word.
_DEPTH_DB = 35
_SHORTEST_PAUSE_SECONDS = 0.12
_VOWELS = re.compile(r"[aeiouyà-æè-ïò-öù-ü]+", re.I)


class WordTime(NamedTuple):
    word: str
    start: float
    end: float


def _length(word: str) -> float:
    """In letters. A syllable adds one, a word before a mark is drawn out, and a digit is a word of its own."""
    letters = len("".join(filter(str.isalpha, word)).encode())
    drawn_out = 2.0 * (not word[-1].isalnum())
    return 0.01 + letters + len(_VOWELS.findall(word)) + 6 * sum(map(str.isdigit, word)) + drawn_out


def _speaking(samples: np.ndarray, window: int) -> np.ndarray:
    """The numbers of the windows that are not in a pause."""
    loudness = levels.window_levels(np.pad(samples, (0, -len(samples) % window or window * (not len(samples)))), window)
    loud = np.flatnonzero(loudness >= loudness.max() - _DEPTH_DB)
    is_speech = np.zeros(len(loudness), bool)
    is_speech[loud[0] : loud[-1] + 1] = True
    for gap in np.flatnonzero(np.diff(loud) > _SHORTEST_PAUSE_SECONDS / _STEP_SECONDS):
        is_speech[loud[gap] + 1 : loud[gap + 1]] = False
    return np.flatnonzero(is_speech)


def word_times(utterance: Utterance, samples: np.ndarray, rate: int, offset: float = 0.0) -> list[WordTime]:
    """The time in which something is said is shared among the spoken words, by their lengths."""
    window = round(_STEP_SECONDS * rate)
    speaking = _speaking(samples, window)
    edges = np.cumsum([0, *map(_length, utterance.spoken.split())])

    def seconds(place: float, is_end: bool) -> float:
        windows = float(np.interp(place, np.arange(len(edges)), edges) / edges[-1] * len(speaking))
        number = min(max(int(np.ceil(windows)) - 1 if is_end else int(windows), 0), len(speaking) - 1)
        return offset + min((int(speaking[number]) + windows - number) * window, len(samples)) / rate

    starts = [(word, seconds(start, False), end) for word, start, end in utterance.words]
    return [WordTime(word, round(start, 3), round(max(start, seconds(end, True)), 3)) for word, start, end in starts]
