"""Any audio or video file as blocks of samples, through the FFmpeg that PyAV carries."""

import io
import re
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

import numpy as np

from gepard_train.errors import GepardError, first_line

if TYPE_CHECKING:
    from av import AudioFrame
    from av.container import InputContainer


# A WAV written to a pipe declares a size near 2 or 4 GiB, having no way to know better.
_UNKNOWN_SIZE = 0x7FFF_0000
_SLACK_BYTES = 64
_MOST_CHUNKS = 64
_LARGEST_OGG_PAGE = 27 + 255 + 255 * 255
_CHUNK_NAME = re.compile(rb"[A-Za-z][\w ]{3}")
LOWEST_RATE = 4_000
# Eight channels at 192 kHz. It bounds the memory that a second of audio takes, however well the file is compressed.
MOST_SAMPLES_A_SECOND = 1_536_000
_BLOCK = 1 << 16
# A lossy decoder needs a few frames before the first one that is right.
_PRE_ROLL_SECONDS = 0.5
# Those whose header states the true duration. An MP3's or an AAC's may be a guess from its bit rate.
_STATE_THEIR_DURATION = {"flac", "mov", "matroska", "caf", "nistsphere"}
# Files that were joined have a tag or a header at each joint, which is no damage.
_FEW_BAD_PACKETS, _MOST_BAD_SHARE = 3, 0.02
_OPTIONS = {
    # A playlist names other files and addresses, and an upload must not make the server open them.
    "protocol_whitelist": "none",
    # FFmpeg decodes a picture to probe a video, which nothing here needs.
    "max_pixels": "1",
}
# FFmpeg searches a WAV's first packets for a compressed stream in disguise, which takes four times as long as decoding
# a clip. One small packet is enough to find one.
_WAV_OPTIONS = {"max_probe_packets": "1", "max_size": str(1 << 14)}
_EXPORT_AGAIN = "export it again as WAV or FLAC"
# Telephony's files have no header, so their ending gives FFmpeg's format, and the rate where that has a choice.
HEADERLESS: dict[str, tuple[str, int | None]] = {
    **dict.fromkeys((".ulaw", ".mulaw", ".ul", ".pcmu"), ("mulaw", 8_000)),
    **dict.fromkeys((".alaw", ".al", ".pcma"), ("alaw", 8_000)),
    **dict.fromkeys((".sln", ".slin"), ("s16le", 8_000)),
    **{f".sln{rate // 1_000}": ("s16le", rate) for rate in (12_000, 16_000, 24_000, 32_000, 44_100, 48_000, 96_000)},
    **{f".{name}": (name, None) for name in ("g722", "g729", "gsm")},
}


class Part(NamedTuple):
    """A stretch of a file that is decoded by itself. Most files are one part, and WAVs that were joined are several."""

    offset: int = 0
    # Its header's length is missing or too small, and the samples run on to the end of the file.
    runs_to_the_end: bool = False
    is_cut_off: bool = False


def _read(file: BinaryIO, offset: int, count: int) -> bytes:
    file.seek(offset)
    return file.read(count)


def _samples_chunk(file: BinaryIO, offset: int, name: bytes, order: str) -> tuple[int, int] | None:
    """Where the samples of a WAV or AIFF begin, and the size that it declares for them."""
    position = offset + 12
    for _ in range(_MOST_CHUNKS):
        if len(header := _read(file, position, 8)) < 8:
            break
        (length,) = struct.unpack(f"{order}I", header[4:])
        if header[:4] == name:
            return position + 8, length
        position += 8 + length + length % 2
    return None


def _is_metadata(following: bytes, left: int) -> bool:
    """Whether what follows a WAV's samples is a chunk or a tag, as opposed to more samples."""
    is_chunk = _CHUNK_NAME.match(following) and int.from_bytes(following[4:8], "little") <= left
    return bool(is_chunk) or following.startswith((b"ID3", b"TAG", b"APETAGEX")) or left <= _SLACK_BYTES


def _wav_parts(file: BinaryIO, size: int) -> list[Part]:
    parts: list[Part] = []
    offset = 0
    while chunk := _samples_chunk(file, offset, b"data", "<"):
        start, length = chunk
        end = start + length + length % 2
        if end > size + _SLACK_BYTES:
            return [*parts, Part(offset, length >= _UNKNOWN_SIZE, is_cut_off=length < _UNKNOWN_SIZE)]
        # Some writers leave out the byte that pads an odd size.
        if not any(_is_metadata(_read(file, place, 8), size - place) for place in {end, start + length}):
            return [*parts, Part(offset, runs_to_the_end=True)]
        parts.append(Part(offset))
        offset = max(end, offset + 8 + int.from_bytes(_read(file, offset + 4, 4), "little"))
        if _read(file, offset, 4) != b"RIFF":
            break
    return parts or [Part()]


def _ogg_is_cut_off(file: BinaryIO, size: int) -> bool:
    """Whether it ends inside a page. The end-of-stream flag cannot tell, since browsers do not write it."""
    tail = _read(file, max(size - _LARGEST_OGG_PAGE, 0), _LARGEST_OGG_PAGE)
    page = tail[tail.rfind(b"OggS\0") :]
    return len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])


def _mp3_is_cut_off(file: BinaryIO, size: int) -> bool:
    """Only a Xing or Info frame, which comes first after any tag, states an MP3's size."""
    head = _read(file, 0, 10)
    tag = 10 + sum(byte << 7 * place for place, byte in enumerate(reversed(head[6:]))) if head[:3] == b"ID3" else 0
    stated = re.match(
        rb"\xff[\xe0-\xff].{11,36}?(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(.{4})", _read(file, tag, 64), re.S
    )
    return stated is not None and size - tag < 0.98 * int.from_bytes(stated[1])


def is_wav(file: BinaryIO) -> bool:
    head = _read(file, 0, 12)
    return head[:4] == b"RIFF" and head[8:] == b"WAVE"


def _headerless_format(file: BinaryIO) -> tuple[str, int | None] | None:
    found = HEADERLESS.get(Path(str(getattr(file, "name", ""))).suffix.lower())
    return None if is_wav(file) else found


def parts_of(file: BinaryIO) -> list[Part]:
    size = file.seek(0, 2)
    head = _read(file, 0, 12)
    if is_wav(file):
        return _wav_parts(file, size)
    if head[:4] == b"FORM" and (chunk := _samples_chunk(file, 0, b"SSND", ">")):
        return [Part(is_cut_off=sum(chunk) > size + _SLACK_BYTES and chunk[1] < _UNKNOWN_SIZE)]
    return [Part(is_cut_off=(_ogg_is_cut_off if head[:4] == b"OggS" else _mp3_is_cut_off)(file, size))]


class BadAudio(GepardError):
    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason, self.detail = reason, detail

    def __str__(self) -> str:
        return f"{self.reason} ({self.detail})"


def _cut_off() -> BadAudio:
    return BadAudio("cut off", "the file ends before its header says; copy or export it again")


class _Nameless:
    """FFmpeg is not told the name, so that the content decides the format."""

    def __init__(self, file: BinaryIO) -> None:
        self.read = file.read
        self.tell = file.tell
        self._file = file

    def seek(self, offset: int, whence: int = 0) -> int:
        try:
            return self._file.seek(offset, whence)
        except (OSError, ValueError, OverflowError):  # A damaged header points anywhere.
            return -1


def _open(file: BinaryIO, part: Part) -> "InputContainer":
    import av

    own = {"skip_initial_bytes": str(part.offset), "ignore_length": str(int(part.runs_to_the_end))}
    if is_wav(file):
        own |= _WAV_OPTIONS
    form, rate = _headerless_format(file) or (None, None)
    if rate:
        own["sample_rate"] = str(rate)
    file.seek(0)
    container = av.open(_Nameless(file), "r", form, options=_OPTIONS | own, metadata_errors="ignore")
    sound = container.streams.audio[0].codec_context if container.streams.audio else None
    if sound is None or not sound.channels:
        container.close()
        raise BadAudio("unreadable", f"it has no sound that can be decoded; {_EXPORT_AGAIN}")
    if sound.rate < LOWEST_RATE or sound.rate * sound.channels > MOST_SAMPLES_A_SECOND:
        detail = f"it has {sound.channels} channels at {sound.rate:,} Hz; export it as mono at 22,050 to 192,000 Hz"
        container.close()
        raise BadAudio("unreadable", detail)
    return container


def _stated_seconds(container: "InputContainer") -> float | None:
    stream = container.streams.audio[0]
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    # Otherwise it is that of the longest stream, which may be the picture.
    return container.duration / 1e6 if container.duration and len(container.streams) == 1 else None


def _frames(container: "InputContainer") -> Iterator["AudioFrame"]:
    import av

    good = bad = 0
    for packet in container.demux(container.streams.audio[0]):
        try:
            yield from packet.decode()
            good += 1
        except av.FFmpegError:
            bad += 1
    if bad > max(_FEW_BAD_PACKETS, _MOST_BAD_SHARE * good):
        raise BadAudio("unreadable", f"{bad:,} of its {good + bad:,} packets are damaged; copy it again")


class _Decoder:
    """Gives every part and every frame the rate and the channels that the file begins with."""

    def __init__(self, first: "InputContainer") -> None:
        sound = first.streams.audio[0].codec_context
        self.rate: int = sound.rate
        self._layout = sound.layout
        self.position = 0  # Of the next block's first sample.

    def _converted(self, frames: Iterator["AudioFrame"]) -> Iterator[np.ndarray]:
        import av

        def blocks(frame: "AudioFrame | None") -> list[np.ndarray]:
            done = resampler.resample(frame) if resampler else []
            return [one.to_ndarray().reshape(-1, self._layout.nb_channels) for one in done]

        resampler = None
        form = None
        for frame in frames:
            if form != (now := (frame.format.name, frame.layout.name, frame.rate)):
                yield from blocks(None)
                resampler = av.AudioResampler("flt", self._layout, self.rate, frame_size=_BLOCK)
                form = now
            frame.pts = None  # Joined files repeat their times.
            yield from blocks(frame)
        yield from blocks(None)

    def _from(self, container: "InputContainer", seconds: float) -> Iterator["AudioFrame"]:
        """Skips ahead to a frame before `seconds`."""
        stream = container.streams.audio[0]
        assert stream.time_base is not None
        origin = stream.start_time or 0
        container.seek(origin + int((seconds - _PRE_ROLL_SECONDS) / stream.time_base), stream=stream)
        frames = _frames(container)
        for frame in frames:
            if frame.pts is None or (found := (frame.pts - origin) * stream.time_base) > seconds:
                raise BadAudio("unreadable", f"the place at {seconds:g} s cannot be found in it; {_EXPORT_AGAIN}")
            self.position = round(found * self.rate)
            yield frame
            yield from frames

    def blocks(self, container: "InputContainer", start: float, may_seek: bool) -> Iterator[np.ndarray]:
        stated = _stated_seconds(container)
        seeks = may_seek and stated is not None and 2 * _PRE_ROLL_SECONDS < start < stated
        for block in self._converted(self._from(container, start) if seeks else _frames(container)):
            unwanted = max(round(start * self.rate) - self.position, 0)
            self.position += len(block)
            if unwanted < len(block):
                yield block[unwanted:]
        is_stated = not _STATE_THEIR_DURATION.isdisjoint(container.format.name.split(","))
        if is_stated and stated and self.position / self.rate < stated - 0.25:
            raise _cut_off()


@contextmanager
def _file(audio: Path | bytes) -> Iterator[BinaryIO]:
    import av

    try:
        with io.BytesIO(audio) if isinstance(audio, bytes) else audio.open("rb") as file:
            if not file.read(1):
                raise BadAudio("empty file", "it has 0 bytes; copy it again")
            yield file
    except av.FFmpegError as error:
        raise BadAudio("unreadable", f"{error.strerror or first_line(error)}; {_EXPORT_AGAIN}") from error
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise BadAudio("unreadable", f"{error.strerror}; check the path") from error


@contextmanager
def opened(audio: Path | bytes, start: float = 0.0) -> Iterator[tuple[int, Iterator[np.ndarray]]]:
    """The rate, and blocks [samples, channels] from `start` seconds on."""
    with _file(audio) as file, ExitStack() as stack:
        parts = parts_of(file)
        if parts[-1].is_cut_off:
            raise _cut_off()
        first = stack.enter_context(_open(file, parts[0]))
        decoder = _Decoder(first)

        def blocks() -> Iterator[np.ndarray]:
            yield from decoder.blocks(first, start, may_seek=len(parts) == 1)
            for part in parts[1:]:
                with _open(file, part) as container:
                    yield from decoder.blocks(container, start, may_seek=False)

        yield decoder.rate, blocks()


def seconds_of(audio: Path) -> float | None:
    """As far as the header tells, without decoding. None if it does not, or if the file cannot be read."""
    try:
        with _file(audio) as file:
            seconds = 0.0
            for part in parts_of(file):
                with _open(file, part) as container:
                    seconds += _stated_seconds(container) or (container.duration or 0) / 1e6
            return seconds or None
    except BadAudio:
        return None
