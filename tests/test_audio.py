import io
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile
import soxr
from helpers import vowel, write_audio
from hypothesis import given
from hypothesis import strategies as st
from servers import is_same

from gepard_train import files, fsq
from gepard_train.audio import builtin, levels, pauses, vocoder
from gepard_train.audio.codecs import BUILTIN_ID, load_codec
from gepard_train.audio.reading import BadAudio, read_recording

CLEAN = vowel(0, 1)
STORED = dict(np.load(Path(__file__).with_name("stored") / "builtin-v1.npz"))  # A sentence in a Piper voice.


def assert_is_the_clean_clip(path, tolerance=0.1):
    samples = read_recording(path).samples
    assert abs(len(samples) - len(CLEAN)) < 3
    assert np.std(np.abs(samples[:22_000]) - np.abs(CLEAN[:22_000])) < tolerance * CLEAN.std()


@pytest.mark.parametrize(
    ("name", "rate", "subtype"),
    [("a.wav", rate, "PCM_16") for rate in (8_000, 16_000, 44_100, 48_000)]
    + [("a.wav", 22_050, subtype) for subtype in ("PCM_U8", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW")]
    + [("a.flac", 44_100, None), ("a.mp3", 44_100, None), ("a.ogg", 44_100, "VORBIS"), ("a.ogg", 48_000, "OPUS")],
)
def test_formats_and_rates(name, rate, subtype):
    path = write_audio(Path(name), vowel(0, 1, rate), rate, subtype=subtype)
    assert_is_the_clean_clip(path.rename("misnamed.wav"), 0.2 if "ogg" in name else 0.1)


@pytest.mark.parametrize("gains", [(1, 1), (0, 1), (1, -1), (0, 0, 1, 0)])
def test_channels(gains):
    assert_is_the_clean_clip(write_audio(Path("a.wav"), CLEAN[:, None] * np.array(gains)), 0.001)


def test_a_speaker_on_each_channel_keeps_both():
    sides = np.stack([np.pad(CLEAN, (0, 22_050)), np.pad(CLEAN / 2, (22_050, 0))], 1)
    assert np.allclose(read_recording(write_audio(Path("a.wav"), sides)).samples, sides.mean(1), atol=1e-4)


def test_m4a():
    with av.open("a.m4a", "w") as container:
        stream = container.add_stream("aac", rate=22_050, layout="mono")
        frame = av.AudioFrame.from_ndarray(CLEAN[None], format="fltp", layout="mono")
        frame.sample_rate, frame.pts = 22_050, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    assert np.corrcoef(read_recording(Path("a.m4a")).samples[:22_000], CLEAN[:22_000])[0, 1] > 0.95


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.mp3", "a.ogg", "a.aiff"])
def test_a_cut_off_file_is_noticed(name):
    content = write_audio(Path(name), np.concatenate([vowel(n, 1) for n in range(8)])).read_bytes()
    with pytest.raises(BadAudio):
        read_recording(content[: len(content) * 2 // 3])


def test_a_wav_written_to_a_pipe_is_not_cut_off():
    soundfile.write(buffer := io.BytesIO(), CLEAN, 22_050, format="WAV")
    content = bytearray(buffer.getvalue())
    content[4:8] = content[40:44] = b"\xff" * 4
    assert len(read_recording(bytes(content)).samples) == len(CLEAN)


def test_trimming_and_loudness():
    padded = np.pad(CLEAN, 22_050) + np.random.default_rng(0).normal(0, 1e-3, 66_150).astype(np.float32)
    assert 1.2 < len(levels.trimmed(padded)) / 22_050 < 1.3
    assert levels.speech_level(levels.at_level(padded / 20, -23)) == pytest.approx(-23, abs=0.01)
    assert np.abs(levels.at_level(padded, -5)).max() <= 0.981


@given(st.lists(st.tuples(st.integers(10, 3_000), st.integers(1, 150)), min_size=1, max_size=12))
def test_clips_cover_all_speech_and_last_at_most_30_seconds(stretches):
    level = np.concatenate([np.full(60, -70.0), *(np.repeat([-20.0, -70.0], stretch) for stretch in stretches)])
    covered = np.zeros(len(level), int)
    for start, end in pauses.find_clips(level, 50):
        covered[start:end] += 1
        assert end - start <= 1_500
    assert covered.max() == 1 and covered[level == -20].all()


def test_the_builtin_codec_never_changes():
    codec = load_codec(BUILTIN_ID)
    assert files.digest([builtin.WEIGHTS]) == str(STORED["weights"])
    assert (codec.encode(STORED["audio"] / 32_768) == STORED["codes"]).mean() > 0.99
    assert np.abs(codec.decode(STORED["codes"]) - STORED["decoded"] / 32_768).max() < 0.01


@pytest.mark.parametrize("samples", [1, 1_024, 1_025, 30_000])
def test_the_builtin_codec_has_nanocodecs_geometry(samples):
    codec = load_codec(BUILTIN_ID)
    codes = codec.encode(np.resize(CLEAN, samples))
    assert (
        fsq.are_codes(codes) and len(codes) == -(-samples // 1_024) and len(codec.decode(codes)) == 1_024 * len(codes)
    )


@pytest.mark.parametrize("speed", [0.9, 1.0, 1.3])
def test_the_builtin_codec_keeps_the_pitch_and_level_of_speech(speed):
    codec = load_codec(BUILTIN_ID)
    audio = np.pad(soxr.resample(STORED["audio"] / 32_768, speed, 1), (8_192, 0))
    decoded = codec.decode(codec.encode(audio))
    before, after = vocoder.analyse(audio), vocoder.analyse(decoded)
    voiced = before[:, vocoder.PERIODICITY] > 0.8
    assert np.median(np.abs(before - after)[voiced, vocoder.LOG_PITCH]) < 0.04
    assert abs(levels.speech_level(audio) - levels.speech_level(decoded)) < 3 and levels.is_silent(decoded[:6_000])


@given(st.lists(st.integers(1, 12), min_size=1, max_size=20))
def test_the_builtin_codec_streams_without_seams(chunks):
    codec, codes = load_codec(BUILTIN_ID), STORED["codes"][: sum(chunks)]
    stream, whole = codec.stream(), codec.decode(codes)
    parts = [stream.push(part) for part in np.split(codes, np.cumsum(chunks)) if len(part)]
    streamed = np.concatenate([*parts, stream.finish()])
    assert streamed.dtype == np.float32 and is_same(streamed, whole)
    # From the same parameters, which the network rounds a little differently in chunks, nothing differs at all.
    stream, steps = vocoder.Stream(), np.split(codec.parameters(codes), 4 * np.cumsum(chunks))
    parts = [stream.push(part) for part in steps if len(part)]
    assert np.abs(np.concatenate([*parts, stream.finish()]) - whole).max() < 1e-5
