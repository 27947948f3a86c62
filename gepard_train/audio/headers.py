"""What a file's own bytes say about its length. FFmpeg plays a truncated file without complaint, so this must tell."""

import re
import struct
from typing import BinaryIO, NamedTuple

# A WAV written to a pipe declares a size near 2 or 4 GiB, having no way to know better.
_UNKNOWN_SIZE = 0x7FFF_0000
_SLACK_BYTES = 64
_MOST_CHUNKS = 64
_MOST_PARTS = 1_000
_LARGEST_OGG_PAGE = 27 + 255 + 255 * 255
_CHUNK_NAME = re.compile(rb"[A-Za-z][\w ]{3}")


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
    while len(parts) < _MOST_PARTS and (chunk := _samples_chunk(file, offset, b"data", "<")):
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


def parts_of(file: BinaryIO) -> list[Part]:
    size = file.seek(0, 2)
    head = _read(file, 0, 12)
    if is_wav(file):
        return _wav_parts(file, size)
    if head[:4] == b"FORM" and (chunk := _samples_chunk(file, 0, b"SSND", ">")):
        return [Part(is_cut_off=sum(chunk) > size + _SLACK_BYTES and chunk[1] < _UNKNOWN_SIZE)]
    return [Part(is_cut_off=(_ogg_is_cut_off if head[:4] == b"OggS" else _mp3_is_cut_off)(file, size))]
