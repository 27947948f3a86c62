"""Audio files in, as mono at 22,050 Hz."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile
import soxr

from gepard_train.errors import GepardError, first_line, import_extra
from gepard_train.fsq import SAMPLE_RATE

EXTENSIONS = (
    ".wav",
    ".flac",
    ".mp3",
    ".ogg",
    ".opus",
    ".oga",
    ".aiff",
    ".aif",
    ".sph",
    ".m4a",
    ".mp4",
    ".aac",
    ".webm",
)
LOWEST_RATE = 4_000
_BLOCK = 1 << 18


class BadAudio(GepardError):
    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason, self.detail = reason, detail

    def __str__(self) -> str:
        return f"{self.reason} ({self.detail})"


@dataclass(frozen=True)
class Recording:
    samples: np.ndarray  # Mono, at 22,050 Hz.
    original_rate: int
    clipped_share: float


def _is_cut_off(sound: soundfile.SoundFile) -> bool:
    """libsndfile reads what is there without complaint, and tells only its log."""
    log = sound.extra_info
    sizes = re.search(r"^\s*(?:data|SSND) : (\d+) \(should be (\d+)\)", log, re.MULTILINE)
    # A WAV written to a pipe declares a size near 2 or 4 GiB, having no way to know better.
    if sizes and int(sizes[2]) + 64 < int(sizes[1]) < 0x7FFF_0000:
        return True
    return sound.format == "OGG" and ("end-of-stream bit" in log.lower() or sound.frames >= 2**62)


def _libsndfile_blocks(sound: soundfile.SoundFile, start: float, has_length: bool) -> Iterator[np.ndarray]:
    if _is_cut_off(sound):
        raise BadAudio("cut off", "the file ends before its header says; copy or export it again")
    position = min(round(start * sound.samplerate), sound.frames)
    if position:
        sound.seek(position)
    while len(block := sound.read(_BLOCK, "float32", always_2d=True)):
        position += len(block)
        yield block
    if has_length and position < sound.frames - sound.samplerate // 10:
        raise BadAudio("cut off", "the file ends before its header says; copy or export it again")


@contextmanager
def _opened_by_av(file: io.BufferedIOBase, start: float) -> Iterator[tuple[int, Iterator[np.ndarray]]]:
    av = import_extra("av", "m4a")

    def blocks(container: object, rate: int) -> Iterator[np.ndarray]:
        to_planar, skip = av.AudioResampler("fltp"), round(start * rate)
        for frame in container.decode(audio=0):  # type: ignore[attr-defined]
            for converted in to_planar.resample(frame):
                block = converted.to_ndarray().T
                yield block[skip:]
                skip = max(skip - len(block), 0)

    try:
        with av.open(file, "r") as container:
            rate = container.streams.audio[0].rate
            yield rate, blocks(container, rate)
    except (av.FFmpegError, IndexError) as error:
        raise BadAudio("unreadable", f"{first_line(error)}; export it again as WAV or FLAC") from error


@contextmanager
def opened(audio: Path | bytes, start: float = 0.0) -> Iterator[tuple[int, Iterator[np.ndarray]]]:
    """The rate, and blocks [samples, channels] from `start` seconds on. The content decides the format."""
    try:
        with io.BytesIO(audio) if isinstance(audio, bytes) else audio.open("rb") as file:
            head = file.read(1 << 16)
            file.seek(0)
            if not head:
                raise BadAudio("empty file", "it has 0 bytes; copy it again")
            if head[4:8] == b"ftyp" or head[:4] == b"\x1a\x45\xdf\xa3" or head[:2] in (b"\xff\xf1", b"\xff\xf9"):
                with _opened_by_av(file, start) as stream:
                    yield stream
                return
            with soundfile.SoundFile(file) as sound:
                # Without a Xing or Info frame, an MP3's length is only an estimate.
                has_length = sound.format != "MP3" or b"Xing" in head or b"Info" in head
                yield sound.samplerate, _libsndfile_blocks(sound, start, has_length)
    except soundfile.LibsndfileError as error:
        raise BadAudio("unreadable", f"{error.error_string.rstrip('.')}; export it again as WAV or FLAC") from error
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise BadAudio("unreadable", f"{error.strerror}; check the path") from error


def mono(channels: np.ndarray) -> np.ndarray:
    """The mean of the channels that carry sound, unless they are in opposite phase and cancel."""
    energy = (channels**2).sum(0)
    live = energy >= 0.01 * energy.max()
    mean = channels.mean(1) if live.all() else channels[:, live].mean(1)
    # Two unrelated channels keep half their mean energy, and three a third.
    return mean if (mean**2).sum() * live.sum() >= 0.4 * energy[live].mean() else channels[:, energy.argmax()]


def to_recording(channels: np.ndarray, rate: int) -> Recording:
    if not len(channels):
        raise BadAudio("empty file", "it holds no samples; export it again")
    if not np.isfinite(channels).all() or rate < LOWEST_RATE:
        raise BadAudio("unreadable", f"its samples are not numbers, or its rate is under {LOWEST_RATE} Hz")
    samples = np.ascontiguousarray(mono(channels))
    clipped = float((np.abs(channels) >= 0.99).mean(0).max())
    return Recording(samples if rate == SAMPLE_RATE else soxr.resample(samples, rate, SAMPLE_RATE), rate, clipped)


def read_recording(
    audio: Path | bytes, start: float = 0.0, end: float | None = None, max_seconds: float | None = None
) -> Recording:
    """Gives up as soon as it has read more than `max_seconds`, however long the file is."""
    with opened(audio, start) as (rate, blocks):
        wanted = None if end is None else round((end - start) * rate)
        parts, count = [], 0
        for block in blocks:
            parts.append(block if wanted is None else block[: wanted - count])
            count += len(parts[-1])
            if max_seconds is not None and count > max_seconds * rate:
                raise BadAudio("too long", f"over {max_seconds:g} s; cut it, or let layout=untranscribed do so")
            if count == wanted:
                break
    if wanted is not None and count < wanted - rate // 2:
        raise BadAudio("cut off", f"the recording ends before {end:g} s; correct the segment's times")
    return to_recording(np.concatenate(parts) if parts else np.zeros((0, 1), np.float32), rate)
