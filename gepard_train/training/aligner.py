"""Which text token each frame says, by a small hidden Markov model that is fitted to the corpus before training.

Each token is one state, with a Gaussian over a frame's code values. All states share one covariance. That suits
phonemes and letters, which sound much alike wherever they stand, and does not suit a vocabulary of whole words.
"""

from collections.abc import Sequence

import numpy as np

from gepard_train import fsq

_ROUNDS = 10
# In nats. A short phoneme or a silent letter may take no frame, but the path should not hurry over text for free.
_SKIP_COST = 4.0


def _features(codes: np.ndarray) -> np.ndarray:
    """Taking away the clip's mean takes away much of the speaker and the microphone."""
    values = fsq.values(codes)
    return values - values.mean(0)


def best_path(scores: np.ndarray) -> np.ndarray | None:
    """Viterbi over log-likelihoods [frames, tokens], from the first token to the last. None if there is no such path.

    From one frame to the next, the path stays on its token, or moves on by one or two.
    """
    frames, tokens = scores.shape
    if tokens > 2 * frames - 1:
        return None
    totals = np.full((frames, tokens + 2), -np.inf)  # Two columns on the left stand for "before the first token".
    totals[0, 2] = scores[0, 0]
    for frame in range(1, frames):
        before = totals[frame - 1]
        totals[frame, 2:] = scores[frame] + np.maximum(np.maximum(before[2:], before[1:-1]), before[:-2] - _SKIP_COST)
    path = [tokens - 1]
    for frame in range(frames - 2, -1, -1):
        skipped, moved, stayed = totals[frame, path[-1] : path[-1] + 3].tolist()
        options = [stayed, moved, skipped - _SKIP_COST]
        path.append(path[-1] - options.index(max(options)))
    return np.array(path[::-1])


class Aligner:
    def __init__(self, texts: Sequence[Sequence[int]], clips: Sequence[np.ndarray], vocabulary: int) -> None:
        """Viterbi training, from an even spread of each text over its clip. A text includes its two markers.

        The markers become the states for the silence at either end.
        """
        ids = [np.array(text) for text in texts]
        features = np.concatenate([_features(codes) for codes in clips])
        paths = [np.arange(len(codes)) * len(text) // len(codes) for text, codes in zip(ids, clips, strict=True)]
        for _ in range(_ROUNDS):
            labels = np.concatenate([text[path] for text, path in zip(ids, paths, strict=True)])
            sums = np.zeros((vocabulary, fsq.CHANNELS))
            np.add.at(sums, labels, features)
            # The extra count draws a rare token's mean towards zero, the mean of all speech.
            means = sums / (np.bincount(labels, minlength=vocabulary)[:, None] + 1)
            residuals = features - means[labels]
            covariance = residuals.T @ residuals / len(residuals) + 1e-3 * np.eye(fsq.CHANNELS)
            self._weights = np.linalg.solve(covariance, means.T).T
            self._biases = -0.5 * (self._weights * means).sum(1)
            found = [self.align(text, codes) for text, codes in zip(texts, clips, strict=True)]
            paths = [old if new is None else new for old, new in zip(paths, found, strict=True)]

    def align(self, text: Sequence[int], codes: np.ndarray) -> np.ndarray | None:
        """For each frame, its token's place in `text`. None if the clip is too short for the text."""
        ids = np.array(text)
        return best_path(_features(codes) @ self._weights[ids].T + self._biases[ids])
