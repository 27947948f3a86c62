"""Choosing a clip's reference: another clip of the same speaker, so that its words cannot leak through the prefix."""

import numpy as np

from gepard_train import fsq
from gepard_train.corpus.config import ExampleConfig
from gepard_train.corpus.store import NO_SPEAKER, Corpus

FEWEST_CLIPS = 3


class References:
    """Draws only from training rows, so that no validation clip is ever an input of training."""

    def __init__(self, corpus: Corpus, config: ExampleConfig) -> None:
        self._corpus = corpus
        self._shortest = max(round(config.reference_min_seconds * fsq.FRAME_RATE), 1)
        self._longest = max(round(config.reference_max_seconds * fsq.FRAME_RATE), 1)
        rows = corpus.training_rows
        # Two shelves for each speaker, the unknown one first: clips long enough to crop, then the rest.
        shelves = (corpus.index["speaker"][rows] + 1) * 2 + (corpus.index["frames"][rows] < self._shortest)
        self._rows = rows[np.argsort(shelves, kind="stable")]
        sizes = np.bincount(shelves, minlength=2 * (corpus.description["speakers"] + 1))
        self._starts = np.concatenate([[0], np.cumsum(sizes)])

    def clips_of(self, speaker: int) -> np.ndarray:
        return self._rows[self._starts[2 * speaker + 2] : self._starts[2 * speaker + 4]]

    def draw(self, speaker: int, rng: np.random.Generator, avoiding: int = -1) -> np.ndarray | None:
        """Codes [T, 32], or None where the speaker is unknown or has too few clips."""
        clips = self.clips_of(speaker)
        if speaker == NO_SPEAKER or len(clips) < FEWEST_CLIPS:
            return None
        long = clips[: self._starts[2 * speaker + 3] - self._starts[2 * speaker + 2]]
        choices = long if len(long) > 1 or (len(long) == 1 and long[0] != avoiding) else clips
        while (chosen := choices[rng.integers(len(choices))]) == avoiding:
            pass
        tokens = self._corpus.tokens(chosen)
        length = min(int(rng.integers(self._shortest, self._longest + 1)), tokens.shape[1])
        start = rng.integers(tokens.shape[1] - length + 1)
        return fsq.unfold(tokens[:, start : start + length])
