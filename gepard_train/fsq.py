"""The geometry of a frame: 8 packed tokens, which unfold into 32 channels."""

import numpy as np

SAMPLE_RATE = 22_050
FRAME_SAMPLES = 1_024
FRAME_RATE = SAMPLE_RATE / FRAME_SAMPLES

GROUPS = 8
GROUP_LEVELS = (8, 7, 6, 6)
GROUP_SIZE = 2_016
LEVELS = GROUP_LEVELS * GROUPS
CHANNELS = len(LEVELS)
TOTAL_LEVELS = sum(LEVELS)
# Where each channel starts among a frame's 216 logits.
OFFSETS = tuple(sum(LEVELS[:channel]) for channel in range(CHANNELS))

_DIVISORS = np.array([1, 8, 56, 336])
_UNFOLDED = (np.arange(GROUP_SIZE)[:, None] // _DIVISORS % GROUP_LEVELS).astype(np.uint8)
_HALVES = np.array(LEVELS, np.float32) // 2


def frame_count(samples: int) -> int:
    return -(-samples // FRAME_SAMPLES)


def unfold(packed: np.ndarray) -> np.ndarray:
    """Tokens [8, T] to codes [T, 32], as uint8."""
    return np.take(_UNFOLDED, packed.T, axis=0).reshape(-1, CHANNELS)


def pack(codes: np.ndarray) -> np.ndarray:
    """Codes [T, 32] to tokens [8, T], as uint16."""
    return np.ascontiguousarray((codes.reshape(-1, GROUPS, len(GROUP_LEVELS)) @ _DIVISORS).T, np.uint16)


def values(codes: np.ndarray) -> np.ndarray:
    """What codes [..., 32] stand for, in [-1, 1]."""
    return (codes.astype(np.float32) - _HALVES) / _HALVES


def to_digits(codes: np.ndarray) -> list[str]:
    """A string of 32 digits for each frame, which is how JSON files hold codes."""
    return ["".join(map(str, frame)) for frame in codes.tolist()]


def from_digits(frames: list[str]) -> np.ndarray:
    codes = np.array([[int(digit) for digit in frame] for frame in frames])
    if not are_codes(codes):
        raise ValueError("these are not codes")
    return codes.astype(np.uint8)


def are_codes(codes: np.ndarray) -> bool:
    is_shaped = codes.ndim == 2 and codes.shape[1] == CHANNELS and len(codes) > 0 and codes.dtype.kind in "iu"
    return is_shaped and bool(((codes >= 0) & (codes < LEVELS)).all())
