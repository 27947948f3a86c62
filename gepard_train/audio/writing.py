"""Samples at 22,050 Hz out, as bytes or as a file."""

import io
from pathlib import Path

import numpy as np
import soundfile

from gepard_train import files
from gepard_train.fsq import SAMPLE_RATE


def _encoded(samples: np.ndarray, container: str, subtype: str | None = None, endian: str | None = None) -> bytes:
    buffer = io.BytesIO()
    soundfile.write(buffer, np.clip(samples, -1, 1), SAMPLE_RATE, subtype, endian, container)
    return buffer.getvalue()


def raw_bytes(samples: np.ndarray, subtype: str) -> bytes:
    """With no container. Little-endian, in one of libsndfile's subtypes, such as PCM_16 or ULAW."""
    return _encoded(samples, "RAW", subtype, "LITTLE")


def wav_bytes(samples: np.ndarray) -> bytes:
    return _encoded(samples, "WAV", "PCM_16")


def mp3_bytes(samples: np.ndarray) -> bytes:
    """For pages: every browser plays it, in a tenth of a WAV's size."""
    return _encoded(samples, "MP3")


def write_wav(path: Path, samples: np.ndarray) -> None:
    with files.atomic_file(path) as scratch:
        scratch.write_bytes(wav_bytes(samples))
