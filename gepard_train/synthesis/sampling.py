"""From logits to the next frames: all requests and all 32 channels at once."""

from collections.abc import Sequence

import numpy as np

from gepard_train import fsq
from gepard_train.synthesis.config import Sampling

PENALTY_WINDOW = 32


def _restricted(logits: np.ndarray, settings: Sampling, past: Sequence[np.ndarray]) -> np.ndarray:
    if settings.repetition_penalty != 1 and past:
        used = np.zeros(logits.shape, bool)
        used[np.arange(fsq.CHANNELS), np.stack(past[-PENALTY_WINDOW:])] = True
        penalty = settings.repetition_penalty
        logits = np.where(used, np.where(logits > 0, logits / penalty, logits * penalty), logits)
    if settings.top_k is not None and settings.top_k < logits.shape[-1]:
        logits = np.where(logits < np.sort(logits)[:, -settings.top_k, None], -np.inf, logits)
    return logits


def sample_frames(
    logits: np.ndarray, requests: Sequence[tuple[Sampling, Sequence[np.ndarray], np.random.Generator]]
) -> np.ndarray:
    """[rows, 32, 8] to [rows, 32]. A row's noise comes from its own generator, so its batch cannot change it."""
    scores = logits.astype(np.float64)
    for row, (settings, past, rng) in enumerate(requests):
        if settings.repetition_penalty != 1 or settings.top_k is not None:
            scores[row] = _restricted(logits[row], settings, past)
        if settings.temperature:
            scores[row] += rng.gumbel(0, settings.temperature, logits.shape[1:])
    return scores.argmax(-1).astype(np.uint8)


def sample_frame(
    logits: np.ndarray, settings: Sampling, past: Sequence[np.ndarray], rng: np.random.Generator
) -> np.ndarray:
    """[32, 8] to [32]."""
    return sample_frames(logits[None], [(settings, past, rng)])[0]
