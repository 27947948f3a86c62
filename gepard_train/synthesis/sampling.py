"""From a request's logits to its next frame, all 32 channels at once."""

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


def sample_frame(
    logits: np.ndarray, settings: Sampling, past: Sequence[np.ndarray], rng: np.random.Generator
) -> np.ndarray:
    """[32, 8] to [32]. The noise comes from the request's own generator, so its batch cannot change it."""
    logits = _restricted(logits, settings, past)
    if settings.temperature:
        logits = logits + settings.temperature * rng.gumbel(size=logits.shape)
    return logits.argmax(-1).astype(np.uint8)
