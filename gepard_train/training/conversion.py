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
# A class has a covariance of its own to estimate, from about 45 seconds of speech.
_FRAMES_FOR_A_CLASS, _MOST_CLASSES = 1_000, 24
_EM_ROUNDS = 25
# Without it, a class narrows to one level of a channel.
_VARIANCE_FLOOR = 0.03
# Every frame belongs a little to every class, so that no class is left without frames.
_LEAST_ODDS = 1e-6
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


class _LinearMap:
    """Gives one set of frames the mean and covariance of another. Frames may be weighted."""

    def __init__(
        self,
        source: np.ndarray,
        target: np.ndarray,
        source_weights: np.ndarray | None = None,
        target_weights: np.ndarray | None = None,
    ) -> None:
        self._source_mean = np.average(source, 0, source_weights)
        self._target_mean = np.average(target, 0, target_weights)
        have = np.cov(source.T, aweights=source_weights) + _RIDGE
        wanted = np.cov(target.T, aweights=target_weights) + _RIDGE
        # Of the linear maps that turn covariance A into B, A^-1/2 (A^1/2 B A^1/2)^1/2 A^-1/2 moves frames the least.
        root = _power(have, 0.5)
        inverse_root = _power(have, -0.5)
        self._matrix = inverse_root @ _power(root @ wanted @ root, 0.5) @ inverse_root

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return ((values - self._source_mean) @ self._matrix + self._target_mean).astype(np.float32)


class _SoundClasses:
    """A mixture of diagonal Gaussians over a speaker's frames. Each class is a few like sounds."""

    def __init__(self, frames: np.ndarray, count: int) -> None:
        self._means = np.random.default_rng(0).choice(frames, count, replace=False)
        self._variances = np.tile(frames.var(0) + _VARIANCE_FLOOR, (count, 1))
        self._sizes = np.ones(count)
        for _ in range(_EM_ROUNDS):
            shares = self.shares(frames)
            self._sizes = shares.sum(0)
            self._means = shares.T @ frames / self._sizes[:, None]
            self._variances = shares.T @ frames**2 / self._sizes[:, None] - self._means**2 + _VARIANCE_FLOOR

    def shares(self, values: np.ndarray) -> np.ndarray:
        """How much each frame belongs to each class: [frames, classes]."""
        precisions = 1 / self._variances
        distances = values**2 @ precisions.T - 2 * values @ (self._means * precisions).T
        distances += (self._means**2 * precisions + np.log(self._variances)).sum(1)
        scores = np.log(self._sizes) - distances / 2
        odds = np.exp(scores - scores.max(1, keepdims=True)) + _LEAST_ODDS
        return odds / odds.sum(1, keepdims=True)


class Converter:
    def __init__(self, source: Sequence[np.ndarray], target: Sequence[np.ndarray]) -> None:
        """Both are clips of codes: the speech that will be converted, and the speaker's. The texts need not match."""
        frames = np.concatenate([_values(codes) for codes in source])
        self._frames = np.concatenate([_values(codes) for codes in target])
        self._keys = np.concatenate([_with_context(_values(codes)) for codes in target])
        self._key_norms = np.square(self._keys).sum(1)
        self._overall_map = _LinearMap(frames, self._frames)

        # One map moves every sound alike, but two people differ in one way on a vowel and in another on a hiss.
        count = np.clip(min(len(frames), len(self._frames)) // _FRAMES_FOR_A_CLASS, 1, _MOST_CLASSES)
        self._classes = _SoundClasses(self._frames, count)
        moved = self._overall_map(frames)
        weights = zip(self._classes.shares(moved).T, self._classes.shares(self._frames).T, strict=True)
        self._class_maps = [_LinearMap(moved, self._frames, *pair) for pair in weights]

    def _mapped(self, values: np.ndarray) -> np.ndarray:
        # The classes are the speaker's, so a frame's class can be told only after the overall map.
        moved = self._overall_map(values)
        by_class = np.stack([class_map(moved) for class_map in self._class_maps], axis=1)
        return np.einsum("fc,fcd->fd", self._classes.shares(moved), by_class).astype(np.float32)

    def convert(self, codes: np.ndarray, pull: float) -> np.ndarray:
        """Gives each sound the speaker's mean and covariance, and then pulls it towards their nearest frames."""
        values = self._mapped(_values(codes))
        # The squared distance, less the part that is the same for every key.
        distances = self._key_norms - 2 * _with_context(values) @ self._keys.T
        count = min(_NEIGHBOURS, len(self._keys))
        nearest = self._frames[np.argpartition(distances, count - 1, axis=1)[:, :count]].mean(1)
        pulled = (1 - pull) * values + pull * nearest
        return np.clip(np.rint((pulled + 1) / 2 * _TOP_LEVELS), 0, _TOP_LEVELS).astype(np.uint8)
