"""How often an epoch should visit each training row: sources' shares, and the weighting of short texts."""

from collections.abc import Sequence

import numpy as np


def source_weights(sources: np.ndarray, shares: Sequence[float | None]) -> np.ndarray | None:
    """Sources without a share are seen once an epoch; the others are sampled up or down to theirs."""
    counts = np.bincount(sources, minlength=len(shares))
    given = np.array([share is not None for share in shares]) & (counts > 0)
    if not given.any():
        return None
    wanted = np.array([share or 0.0 for share in shares]) * given
    free = counts[~given].sum()
    epoch = free / (1 - wanted.sum()) if free else len(sources) / wanted.sum()
    return np.where(given, wanted * epoch / np.maximum(counts, 1), 1.0).astype(np.float32)[sources]


def favouring_short(is_short: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """Keeps every short row, and samples the long ones down until they are half of what the corpus was."""
    weights = np.ones(len(is_short), np.float32) if weights is None else weights
    long_total = float(weights[~is_short].sum())
    keep = min(float(weights.sum()) / 2 / long_total, 1.0) if long_total else 1.0
    return np.where(is_short, weights, weights * np.float32(keep))
