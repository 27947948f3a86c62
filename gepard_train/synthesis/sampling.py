"""From one row's logits to its next frame, on the host. vLLM's sampler uses it; our own loop has `next_frames.py`."""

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
    """[32, 8] to [32]."""
    scores = _restricted(logits, settings, past).astype(np.float64)
    if settings.temperature:
        scores += rng.gumbel(0, settings.temperature, logits.shape)
    return scores.argmax(-1).astype(np.uint8)
