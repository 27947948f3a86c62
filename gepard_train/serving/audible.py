"""Where sound begins. The server trims up to there, and the load test times it."""

import numpy as np

THRESHOLD = 0.005  # -46 dB of full scale


def first_audible(samples: np.ndarray) -> int | None:
    loud = np.abs(samples) > THRESHOLD
    return int(loud.argmax()) if loud.any() else None
