"""Audio files in, as mono at 22,050 Hz."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soxr

from gepard_train.audio.decoding import HEADERLESS, LOWEST_RATE, BadAudio, opened
from gepard_train.fsq import SAMPLE_RATE

__all__ = ["EXTENSIONS", "BadAudio", "Recording", "mono", "opened", "read_recording", "to_recording"]

# The files of a folder that are taken for recordings. A name without an ending is tried with each, in this order.
EXTENSIONS = (
    *(".wav", ".flac", ".mp3", ".ogg", ".opus", ".oga", ".aiff", ".aif", ".sph", ".m4a", ".mp4", ".aac", ".webm"),
    *(".m4b", ".mka", ".wma", ".amr", ".caf", ".au", ".aifc", ".w64", ".rf64", ".wv", ".ape", ".ac3", ".mp2", ".spx"),
    *(".mov", ".mkv", ".avi", ".m4v", ".3gp", ".wmv", ".flv", ".mpg", ".mpeg", ".mts", ".m2ts", ".ogv", ".weba"),
    *HEADERLESS,
)
# A lossy decoder overshoots a clipped peak by less than this. Louder samples are floats that were never clipped at 1.
_MOST_OVERSHOOT = 1.4


@dataclass(frozen=True)
class Recording:
    samples: np.ndarray  # Mono, at 22,050 Hz, and within full scale.
    original_rate: int
    clipped_share: float


def mono(channels: np.ndarray) -> np.ndarray:
    """The mean of the channels that carry sound, unless they are in opposite phase and cancel."""
    if channels.shape[1] == 1:
        return channels[:, 0]
    energy = np.einsum("sc,sc->c", channels, channels)
    live = energy >= 0.01 * energy.max()
    mean = channels.mean(1) if live.all() else channels[:, live].mean(1)
    # Two unrelated channels keep half their mean energy, and three a third.
    return mean if (mean**2).sum() * live.sum() >= 0.4 * energy[live].mean() else channels[:, energy.argmax()]


def to_recording(channels: np.ndarray, rate: int) -> Recording:
    if not len(channels):
        raise BadAudio("empty file", "it holds no samples; export it again")
    if not np.isfinite(channels).all() or rate < LOWEST_RATE:
        raise BadAudio("unreadable", f"its samples are not numbers, or its rate is under {LOWEST_RATE} Hz")
    if (peak := float(max(channels.max(), -channels.min()))) > _MOST_OVERSHOOT:
        channels = channels / peak
    clipped = max(np.count_nonzero(np.abs(channel) >= 0.99) for channel in channels.T) / len(channels)
    samples = np.ascontiguousarray(mono(channels))
    if rate != SAMPLE_RATE:
        samples = soxr.resample(samples, rate, SAMPLE_RATE)
    if peak > 1:
        samples = samples / max(float(np.abs(samples).max(initial=0)), 1)
    return Recording(samples, rate, clipped)


def read_recording(
    audio: Path | bytes,
    start: float = 0.0,
    end: float | None = None,
    max_seconds: float | None = None,
    channel: int | None = None,
) -> Recording:
    """Gives up as soon as it has read more than `max_seconds`, however long the file is. Channels count from 0."""
    with opened(audio, start) as (rate, blocks):
        wanted = None if end is None else round((end - start) * rate)
        parts, count = [], 0
        for block in blocks:
            if channel is not None and block.shape[1] > 1:
                if channel >= block.shape[1]:
                    raise BadAudio(
                        "malformed row", f"the recording has only {block.shape[1]} channels; correct the row"
                    )
                block = block[:, channel : channel + 1]
            parts.append(block if wanted is None else block[: wanted - count])
            count += len(parts[-1])
            if max_seconds is not None and count > max_seconds * rate:
                raise BadAudio("too long", f"over {max_seconds:g} s; cut it, or give it a .txt of its own name")
            if count == wanted:
                break
    if wanted is not None and count < wanted - rate // 2:
        raise BadAudio("cut off", f"the recording ends before {end:g} s; correct the segment's times")
    return to_recording(np.concatenate(parts) if parts else np.zeros((0, 1), np.float32), rate)
