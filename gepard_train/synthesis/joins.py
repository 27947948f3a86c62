"""What lies between two utterances. Their own samples stay as they are, and the waveform never jumps."""

import numpy as np

from gepard_train.fsq import SAMPLE_RATE

# The model leaves some silence of its own at both ends.
_PAUSE = np.zeros(SAMPLE_RATE // 10, np.float32)
RISE = (np.sin(np.linspace(0, np.pi / 2, SAMPLE_RATE // 100)) ** 2).astype(np.float32)


def lead_out(last_sample: float) -> np.ndarray:
    return RISE[::-1] * np.float32(last_sample)


def lead_in(first_sample: float) -> np.ndarray:
    return np.concatenate([_PAUSE, RISE * np.float32(first_sample)])
