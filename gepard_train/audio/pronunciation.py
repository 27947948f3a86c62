"""How alike two sayings of a word are, by dynamic time warping over an inner layer of wav2vec2.

A transcript cannot tell that: a recogniser spells one strange name in many ways, and writes a name that it knows
however it was said. This layer holds the sounds, and little of the voice.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from anyascii import anyascii

from gepard_train.audio.recogniser import Recogniser
from gepard_train.text.english import spoken_english

MODEL = "facebook/wav2vec2-base-960h"
_LAYER = 9
_BLANK = 0
# In frames of 20 ms. CTC writes a letter in one frame, and its sound begins before that and lasts beyond it.
_BEFORE_A_LETTER, _AFTER_A_LETTER = 3, 5
_LEAST_FRAMES = 4
# A word's edges are not found exactly, so a match may begin and end this far from them.
_SLACK = 3
# Midway between the median distances of one name's recordings to each other, and to another name's. Set in fp32.
# In bf16, the distances of three names moved by under 1% of it.
_FARTHEST_MATCH = 0.46
FEWEST_EXAMPLES = 3


@dataclass(frozen=True, eq=False)
class Saying:
    features: np.ndarray  # [frames, width], of unit length, with the slack on both sides.
    letters: str

    @classmethod
    def within(cls, features: np.ndarray, start: int, end: int, letters: str) -> "Saying":
        padded = np.pad(features, ((_SLACK, _SLACK + _LEAST_FRAMES), (0, 0)), mode="edge")
        own = padded[start : max(end, start + _LEAST_FRAMES) + 2 * _SLACK]
        return cls((own / np.linalg.norm(own, axis=1, keepdims=True).clip(1e-6)).astype(np.float16), letters)


def warped_distance(costs: np.ndarray, slack: int) -> float:
    """The mean cost of the cheapest path through all rows, and all but `slack` columns at either end."""
    rows, columns = costs.shape
    totals = np.full(columns + 1, np.inf)
    totals[: slack + 1] = 0
    for row in costs:
        arrived = np.minimum(totals[:-1] + 2 * row, totals[1:] + row)
        along = np.cumsum(row)
        totals = np.append(np.inf, along + np.minimum.accumulate(arrived - along))
    return float(totals[columns - slack :].min() / (rows + columns - slack))


def distance(said: Saying, examples: Sequence[Saying]) -> float:
    """Up to 1, it is the same word. Only the nearest third count, since a word sounds otherwise in other places."""
    heard = said.features.astype(np.float32).T
    others = [one.features for one in examples if not np.array_equal(one.features, said.features)]
    found = sorted(warped_distance(1 - one[_SLACK:-_SLACK].astype(np.float32) @ heard, 2 * _SLACK) for one in others)
    return float(np.mean(found[: math.ceil(len(found) / 3)] or [0])) / _FARTHEST_MATCH


def count_alike(examples: Sequence[Saying]) -> int:
    """Each is judged by the others."""
    return sum(distance(one, examples) <= 1 for one in examples)


def can_judge(examples: Sequence[Saying]) -> bool:
    return len(examples) >= FEWEST_EXAMPLES and 2 * count_alike(examples) > len(examples)


def frames_taken(log_probabilities: np.ndarray, tokens: Sequence[int]) -> int:
    """How many frames the speech takes to say `tokens`, with which it begins. Viterbi over CTC's states."""
    states = np.array([state for token in tokens for state in (_BLANK, token)])
    # Against the likeliest token, so that paths of different lengths compare.
    scores = log_probabilities[:, states] - log_probabilities.max(1, keepdims=True)
    skips = np.where(states[2:] != states[:-2], 0, -np.inf)
    totals = np.full(len(states), -np.inf)
    totals[0] = 0
    endings = []
    for row in scores:
        best = np.maximum(totals, np.append(-np.inf, totals[:-1]))
        best[2:] = np.maximum(best[2:], totals[:-2] + skips)
        totals = best + row
        endings.append(totals[-1])
    return len(endings) - int(np.argmax(endings[::-1]))  # The last letter may be held for several frames.


class WordFinder:
    def __init__(self, recogniser: Recogniser) -> None:
        """The recogniser is `MODEL`."""
        self._recogniser = recogniser
        self._ids = recogniser.tokenizer.get_vocab()

    def _tokens(self, text: str) -> list[int]:
        return [self._ids[letter] for letter in re.findall("[A-Z]", spoken_english(anyascii(text)).upper())]

    def find(self, audio: np.ndarray, before: str, after: str) -> Saying:
        """What is said between two texts. Those are aligned, since the word's own spelling is no guide."""
        scores, features = self._recogniser.frames(audio, _LAYER)

        # Where it puts its spaces says little, so they count as blanks.
        spaceless = scores.copy()
        spaceless[:, _BLANK] = np.logaddexp(scores[:, _BLANK], scores[:, self._ids["|"]])
        opening, closing = self._tokens(before), self._tokens(after)
        start = frames_taken(spaceless, opening) if opening else 0
        end = len(scores) - (frames_taken(spaceless[::-1], closing[::-1]) if closing else 0)
        likeliest = scores.argmax(1)
        letters = start + np.flatnonzero(~np.isin(likeliest[start:end], (_BLANK, self._ids["|"])))
        if len(letters):  # Pauses around the word are left out.
            start, end = max(start, letters[0] - _BEFORE_A_LETTER), min(end, letters[-1] + _AFTER_A_LETTER)
        spelling = self._recogniser.tokenizer.decode(likeliest[start:end]).lower()
        # The clip's mean is mostly the voice and the room.
        return Saying.within(features - features.mean(0), start, end, spelling)
