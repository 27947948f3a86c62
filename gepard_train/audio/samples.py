"""Samples as bytes, with no container around them."""

import io

import numpy as np
import soundfile

from gepard_train.fsq import SAMPLE_RATE


def raw_bytes(samples: np.ndarray, subtype: str) -> bytes:
    """Little-endian, in one of libsndfile's subtypes, such as PCM_16 or ULAW."""
    buffer = io.BytesIO()
    soundfile.write(buffer, np.clip(samples, -1, 1), SAMPLE_RATE, subtype, "LITTLE", "RAW")
    return buffer.getvalue()
