"""An imagined player, which is told when each part of a response came and says what its listener heard."""

import struct

import numpy as np

from gepard_train.errors import GepardError, require
from gepard_train.serving.audible import first_audible

_EXTENSIBLE = 0xFFFE
# By WAV's format tag and the bits in a sample: the type, and full scale.
_SAMPLE_TYPES = {(1, 16): ("<i2", 2**15), (1, 32): ("<i4", 2**31), (3, 32): ("<f4", 1)}
_LONGEST_HEADER = 1 << 16


class Player:
    """Times are in seconds since the request was due."""

    def __init__(self, pcm_rate: int | None, buffer_seconds: float = 0.0) -> None:
        self._rate, self._channels, (self._type, self._scale) = pcm_rate or 0, 1, _SAMPLE_TYPES[1, 16]
        self._in_header, self._unread, self._buffer_seconds = pcm_rate is None, b"", buffer_seconds
        self._dry_at = 0.0
        self.first_audio: float | None = None
        self.first_audible: float | None = None
        self.seconds = self.stalled_seconds = self.last_arrival = 0.0
        self.underruns = 0

    def _read_header(self) -> None:
        head, position = self._unread, 12
        require(
            b"RIFF".startswith(head[:4]) and len(head) < _LONGEST_HEADER,
            f"the answer is not WAV audio: it begins {head[:24]!r}. Try format=pcm",
        )
        while position + 8 <= len(head):
            name, size = struct.unpack_from("<4sI", head, position)
            position += 8
            if name == b"data":
                require(self._rate, "the WAV answer does not give its rate. Try format=pcm")
                self._in_header, self._unread = False, head[position:]
                return
            if name == b"fmt " and size >= 16 and position + size <= len(head):
                tag, self._channels, self._rate, _, _, bits = struct.unpack_from("<HHIIHH", head, position)
                tag = struct.unpack_from("<H", head, position + 24)[0] if tag == _EXTENSIBLE and size >= 26 else tag
                if (tag, bits) not in _SAMPLE_TYPES or not self._channels:
                    raise GepardError("the WAV answer is not 16-bit or 32-bit PCM. Try format=pcm")
                self._type, self._scale = _SAMPLE_TYPES[tag, bits]
            position += size + size % 2

    def feed(self, data: bytes, now: float) -> None:
        self._unread += data
        if self._in_header:
            self._read_header()
        width = np.dtype(self._type).itemsize * self._channels
        count = 0 if self._in_header else len(self._unread) // width
        if not count:
            return
        whole, self._unread = self._unread[: count * width], self._unread[count * width :]
        if self.first_audio is None:
            self.first_audio, self._dry_at = now, now + self._buffer_seconds
        elif now > self._dry_at:
            if self.first_audible is not None:  # Before that, a gap only delays the first sound.
                self.underruns, self.stalled_seconds = self.underruns + 1, self.stalled_seconds + now - self._dry_at
            self._dry_at = now
        if self.first_audible is None:
            onset = first_audible(np.frombuffer(whole, self._type) / self._scale)
            self.first_audible = None if onset is None else self._dry_at + onset // self._channels / self._rate
        self._dry_at += count / self._rate
        self.seconds, self.last_arrival = self.seconds + count / self._rate, now

    def break_off(self, now: float) -> None:
        """The rest never came. If the player had run dry by then, that is an underrun too."""
        if self.first_audible is not None and now > self._dry_at:
            self.underruns, self.stalled_seconds = self.underruns + 1, self.stalled_seconds + now - self._dry_at
