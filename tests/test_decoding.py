"""Files as recorders, browsers and editors really write them."""

import io
import struct
import subprocess
import sys
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile
from helpers import vowel, write_audio
from hypothesis import given
from hypothesis import strategies as st

from gepard_train import GepardError
from gepard_train.audio.reading import BadAudio, read_recording
from gepard_train.synthesis.inputs import reference_samples

# Quiet and then loud, so that a variable bit rate varies, and no two seconds are alike.
SOUND = np.concatenate([np.zeros(11_025, np.float32), *(vowel(n, 0.5) for n in range(7))])


def encoded(kind, codec, samples=SOUND, rate=44_100, picture_seconds=0, **options):
    with av.open(buffer := io.BytesIO(), "w", kind, options=options) as container:
        stream = container.add_stream(codec, rate=rate, layout="mono")
        if codec == "libmp3lame":
            stream.codec_context.qscale, stream.codec_context.global_quality = True, 2 * 118
        if picture_seconds:
            video = container.add_stream("mpeg4", rate=5, width=32, height=32)
            for _ in range(5 * picture_seconds):
                container.mux(video.encode(av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8))))
            container.mux(video.encode(None))
        frame = av.AudioFrame.from_ndarray(samples[None], format="fltp", layout="mono")
        frame.sample_rate, frame.pts = 22_050, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return buffer.getvalue()


def wav(samples=SOUND, rate=22_050, subtype="PCM_16"):
    soundfile.write(buffer := io.BytesIO(), samples, rate, subtype, format="WAV")
    return buffer.getvalue()


def with_data_size(size):
    content = bytearray(wav())
    struct.pack_into("<I", content, 4, 36 + size)
    struct.pack_into("<I", content, 40, size)
    return bytes(content)


def as_a_browser_records(ogg):
    """Without the flag on its last page that ends the stream."""
    page = bytearray(ogg[(start := ogg.rindex(b"OggS")) :])
    page[5] &= ~4
    page[22:26] = bytes(4)
    checksum = 0
    for byte in page:
        checksum ^= byte << 24
        for _ in range(8):
            checksum = (checksum << 1 ^ (0x04C11DB7 if checksum >> 31 else 0)) & 0xFFFFFFFF
    struct.pack_into("<I", page, 22, checksum)
    return ogg[:start] + bytes(page)


def halves(write):
    return write(SOUND[:44_100]) + write(SOUND[44_100:])


FILES = {
    "a VBR MP3 with no Xing frame": lambda: encoded("mp3", "libmp3lame", write_xing="0"),
    "a WAV whose size is 0": lambda: with_data_size(0),
    "a WAV whose recorder died": lambda: with_data_size(20_000),
    "a WAV with tags after it": lambda: wav() + b"LIST" + struct.pack("<I", 40_000) + b"\x7f" * 40_000,
    "Opus from a browser": lambda: as_a_browser_records(encoded("ogg", "libopus", rate=48_000)),
    "WebM from a browser": lambda: encoded("webm", "libopus", rate=48_000, live="1"),
    "joined MP3s": lambda: halves(lambda half: encoded("mp3", "libmp3lame", half)),
    "joined Oggs": lambda: halves(lambda half: encoded("ogg", "libopus", half, 48_000)),
    "joined WAVs": lambda: wav(SOUND[:44_100], subtype="PCM_24") + wav(np.stack([SOUND[44_100:]] * 2, 1)),
    "a MOV": lambda: encoded("mov", "aac", picture_seconds=4),
    "an MKV with a longer picture": lambda: encoded("matroska", "aac", picture_seconds=6),
    "an audiobook": lambda: encoded("ipod", "aac"),
    "Apple's lossless": lambda: encoded("caf", "alac"),
    "floats over full scale": lambda: wav(SOUND * 8, subtype="FLOAT"),
    "floats with the range of integers": lambda: wav(SOUND * 32_768, subtype="FLOAT"),
}


def likeness(first, second):
    """The best correlation over the delays that an encoder may add."""
    return np.correlate(first, second, "valid").max() / np.linalg.norm(second) / np.linalg.norm(first[: len(second)])


@pytest.mark.parametrize("name", FILES)
def test_it_decodes_whole(name, capfd):
    recording = read_recording(FILES[name]())
    assert len(recording.samples) / 22_050 == pytest.approx(4, abs=0.15)
    assert likeness(recording.samples[78_000:86_000], SOUND[79_000:83_000]) > 0.9
    assert np.abs(recording.samples).max() <= 1 and recording.clipped_share < 0.01 and not capfd.readouterr().err


@pytest.mark.parametrize("name", FILES)
def test_a_segment_is_that_part_of_the_whole(name):
    content = FILES[name]()
    whole, part = read_recording(content).samples, read_recording(content, 2.6, 3.4).samples
    start = round(2.6 * 22_050)
    assert len(part) == pytest.approx(0.8 * 22_050, abs=2)
    # The tag at a joint counts as a packet when seeking, and not when decoding.
    slack = 1_200 if name == "joined MP3s" else 30
    assert likeness(whole[start - slack : start + len(part) + slack], part) > 0.95


@pytest.mark.parametrize(
    ("kind", "codec"), [("ogg", "libopus"), ("webm", "libopus"), ("mp3", "libmp3lame"), ("caf", "alac")]
)
def test_a_truncated_file_is_still_reported(kind, codec):
    content = encoded(kind, codec, rate=48_000)
    with pytest.raises(BadAudio):
        read_recording(content[: len(content) * 2 // 3])


def test_floats_that_were_clipped_above_full_scale_still_count_as_clipped():
    assert read_recording(wav(np.clip(SOUND * 40, -3, 3), subtype="FLOAT")).clipped_share > 0.01


def test_a_small_file_cannot_decode_to_a_gigabyte():
    path = write_audio(Path("wide.flac"), np.zeros((655_350, 8), np.int16), 655_350)
    with pytest.raises(GepardError, match="8 channels at 655,350 Hz"):
        reference_samples(path.read_bytes(), "an upload")


def test_a_playlist_opens_no_other_file():
    write_audio(Path("private.wav"), SOUND)
    with pytest.raises(BadAudio):
        read_recording(b"ffconcat version 1.0\nfile private.wav\n")


def test_a_damaged_mp3_prints_nothing():
    content = bytearray(encoded("mp3", "libmp3lame"))
    content[5_000:5_200] = bytes(range(200))
    Path("a.mp3").write_bytes(content)
    script = "import pathlib; from gepard_train.audio.reading import *; read_recording(pathlib.Path('a.mp3'))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).stderr == b""


SMALL = [
    wav(SOUND[20_000:22_000]),
    *(
        encoded(*form, SOUND[20_000:26_000], 48_000)
        for form in (("ogg", "libopus"), ("mp3", "libmp3lame"), ("ipod", "aac"), ("flac", "flac"))
    ),
]


@given(st.sampled_from(SMALL), st.integers(0, 200), st.binary(max_size=8), st.integers(1, 9_000))
def test_no_damage_gives_another_error(content, place, damage, length):
    try:
        samples = read_recording((content[:place] + damage + content[place + len(damage) :])[:length]).samples
    except BadAudio as problem:
        assert problem.reason in ("unreadable", "cut off", "empty file")
    else:
        assert np.isfinite(samples).all()
