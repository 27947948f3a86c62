"""From samples to the bytes that a client asked for, chunk by chunk."""

import io
import struct
import weakref
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
import soundfile

from gepard_train.audio.writing import raw_bytes
from gepard_train.serving.refusals import Refusal

Container = Literal["raw", "wav", "mp3", "opus", "flac"]
Encoding = Literal["pcm_s16le", "pcm_f32le", "pcm_mulaw", "pcm_alaw"]
LOWEST_RATE, HIGHEST_RATE = 8_000, 48_000
# libsndfile's subtype, WAV's format tag, and the bytes in a sample.
_ENCODINGS = {
    "pcm_s16le": ("PCM_16", 1, 2),
    "pcm_f32le": ("FLOAT", 3, 4),
    "pcm_mulaw": ("ULAW", 7, 1),
    "pcm_alaw": ("ALAW", 6, 1),
}
_MEDIA_TYPES = {"raw": "audio/pcm", "wav": "audio/wav", "mp3": "audio/mpeg", "opus": "audio/ogg", "flac": "audio/flac"}
_ONLY_RATES = {
    "mp3": (8_000, 11_025, 12_000, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000),
    "opus": (8_000, 12_000, 16_000, 24_000, 48_000),
}
_UNKNOWN_SIZE = 0xFFFF_FFFF


class Encoder(Protocol):
    def push(self, samples: np.ndarray) -> bytes: ...

    def finish(self) -> bytes: ...


@dataclass(frozen=True)
class Format:
    container: Container
    encoding: Encoding
    rate: int

    def __post_init__(self) -> None:
        rates = _ONLY_RATES.get(self.container, (self.rate,))
        if self.rate not in rates:
            listed = ", ".join(map(str, rates))
            raise Refusal(400, f"sample_rate: {self.container} has only the rates {listed}.", "sample_rate")

    @property
    def media_type(self) -> str:
        return _MEDIA_TYPES[self.container]

    def encoder(self) -> Encoder:
        return _Plain(self) if self.container in ("raw", "wav") else _Compressed(self)

    def wav_header(self, data_bytes: int | None = None) -> bytes:
        """A stream's length is not known when its header leaves. Players take the largest size to mean that."""
        _, tag, width = _ENCODINGS[self.encoding]
        riff, data = (_UNKNOWN_SIZE, _UNKNOWN_SIZE) if data_bytes is None else (data_bytes + 36, data_bytes)
        layout = struct.pack("<IHHIIHH", 16, tag, 1, self.rate, self.rate * width, width, 8 * width)
        return b"RIFF" + struct.pack("<I", riff) + b"WAVEfmt " + layout + b"data" + struct.pack("<I", data)

    def as_file(self, streamed: bytes) -> bytes:
        """A whole stream, with its length written in."""
        if self.container != "wav":
            return streamed
        data = streamed[len(self.wav_header()) :]
        return self.wav_header(len(data)) + data


class _Plain:
    def __init__(self, format_: Format) -> None:
        self._subtype = _ENCODINGS[format_.encoding][0]
        self._header = format_.wav_header() if format_.container == "wav" else b""

    def push(self, samples: np.ndarray) -> bytes:
        return self.finish() + raw_bytes(samples, self._subtype)

    def finish(self) -> bytes:
        header, self._header = self._header, b""
        return header


class _Compressed:
    def __init__(self, format_: Format) -> None:
        options: dict[str, dict[str, Any]] = {
            # At a constant bit rate, players can tell the length without the header that is written last.
            "mp3": {"format": "MP3", "bitrate_mode": "CONSTANT", "compression_level": 0.5},
            "opus": {"format": "OGG", "subtype": "OPUS"},
            "flac": {"format": "FLAC"},
        }
        self._buffer, self._sent = io.BytesIO(), 0
        self._sound = soundfile.SoundFile(self._buffer, "w", format_.rate, 1, **options[format_.container])
        # A stream that is cancelled never finishes. Left to the collector, the buffer may close before its writer.
        weakref.finalize(self, self._sound.close)
        # Many readers refuse a FLAC file whose header lacks the length.
        self._waits_for_the_end = format_.container == "flac"

    def _unsent(self) -> bytes:
        with self._buffer.getbuffer() as written:
            fresh, self._sent = bytes(written[self._sent :]), len(written)
        return fresh

    def push(self, samples: np.ndarray) -> bytes:
        self._sound.write(np.clip(samples, -1, 1))
        return b"" if self._waits_for_the_end else self._unsent()

    def finish(self) -> bytes:
        self._sound.close()
        return self._unsent()
