"""Voice conversion on codes, with nothing to train: a model's own speech is moved towards a speaker's recordings.

It works on a frame's 32 levels as numbers, since neighbouring levels of finite scalar quantisation sound alike.
"""

from collections.abc import Sequence

import numpy as np

from gepard_train import fsq

_NEIGHBOURS = 4
# A frame is matched together with those beside it, so that a sound is found in a like context.
_CONTEXT_WEIGHT = 0.5
# Added to both covariances. The codes hardly vary in some directions, and the map would blow up rounding there.
_RIDGE = 0.02 * np.eye(fsq.CHANNELS)
_TOP_LEVELS = np.array(fsq.LEVELS, np.float32) - 1


def _values(codes: np.ndarray) -> np.ndarray:
    return codes / _TOP_LEVELS * 2 - 1


def _with_context(values: np.ndarray) -> np.ndarray:
    padded = np.pad(values, ((1, 1), (0, 0)), mode="edge")
    return np.concatenate([_CONTEXT_WEIGHT * padded[:-2], values, _CONTEXT_WEIGHT * padded[2:]], axis=1)


def _power(matrix: np.ndarray, exponent: float) -> np.ndarray:
    """Of a positive definite matrix."""
    eigenvalues, vectors = np.linalg.eigh(matrix)
    return (vectors * eigenvalues**exponent) @ vectors.T


class Converter:
    def __init__(self, source: Sequence[np.ndarray], target: Sequence[np.ndarray]) -> None:
        """Both are clips of codes: the speech that will be converted, and the speaker's. The texts need not match."""
        frames = np.concatenate([_values(codes) for codes in source])
        self._frames = np.concatenate([_values(codes) for codes in target])
        self._keys = np.concatenate([_with_context(_values(codes)) for codes in target])
        self._key_norms = np.square(self._keys).sum(1)
        self._source_mean = frames.mean(0)
        self._target_mean = self._frames.mean(0)
        # Of the linear maps that turn covariance A into B, A^-1/2 (A^1/2 B A^1/2)^1/2 A^-1/2 moves frames the least.
        covariance = np.cov(frames.T) + _RIDGE
        root = _power(covariance, 0.5)
        inverse_root = _power(covariance, -0.5)
        self._map = inverse_root @ _power(root @ (np.cov(self._frames.T) + _RIDGE) @ root, 0.5) @ inverse_root

    def convert(self, codes: np.ndarray, pull: float) -> np.ndarray:
        """Gives a clip the speaker's mean and covariance, and then pulls each frame towards their nearest frames."""
        values = ((_values(codes) - self._source_mean) @ self._map + self._target_mean).astype(np.float32)
        # The squared distance, less the part that is the same for every key.
        distances = self._key_norms - 2 * _with_context(values) @ self._keys.T
        count = min(_NEIGHBOURS, len(self._keys))
        nearest = self._frames[np.argpartition(distances, count - 1, axis=1)[:, :count]].mean(1)
        pulled = (1 - pull) * values + pull * nearest
        return np.clip(np.rint((pulled + 1) / 2 * _TOP_LEVELS), 0, _TOP_LEVELS).astype(np.uint8)
