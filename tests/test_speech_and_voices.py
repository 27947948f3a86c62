"""What is not speech, or not the speaker, in a recording that has no transcript."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import soxr
from helpers import cli, column, need, report, write_audio
from test_alignment import tone
from test_audio import STORED

from gepard_train import GepardError
from gepard_train.audio.reading import read_recording
from gepard_train.corpus.voices import voices_of

SENTENCE = (STORED["audio"] / 32_768).astype(np.float32)


class Numbering:
    """Stands in for Whisper, which writes words for anything."""

    def __init__(self, *_):
        pass

    def detect_language(self, clips):
        return "en"

    def listen_for(self, language):
        pass

    def transcribe(self, clips):
        return [f"Of {len(clip)} samples." for clip in clips]


@pytest.fixture(autouse=True)
def _transcriber(monkeypatch):
    monkeypatch.setattr("gepard_train.audio.recogniser.Recogniser", Numbering)


def tune(seconds):
    time = np.arange(seconds * 22_050) / 22_050
    note = 262 * 2 ** (np.array([0, 4, 7, 12])[(4 * time).astype(int) % 4] / 12)
    pluck = sum(np.sin(2 * np.pi * note * k * time) / k for k in (1, 2, 3)) * np.exp(-6 * (time % 0.25))
    return 0.1 * pluck + 0.05 * np.sin(2 * np.pi * 131 * time)


def recording(parts, pause=1.5, name="in/talk.wav"):
    write_audio(Path(name), np.concatenate([np.pad(part, (0, round(pause * 22_050))) for part in parts]))


@pytest.mark.parametrize(
    ("sound", "pause"),
    [(tune(6), 2), (tune(6), 0), (np.random.default_rng(0).normal(0, 0.05, 6 * 22_050), 2)],
    ids=["music", "music with no pause", "noise"],
)
def test_music_and_noise_are_left_out_and_reported(sound, pause):
    recording([SENTENCE, sound, SENTENCE * 0.9], pause)
    for _ in range(2):
        cli("dataset", source="in", out="corpus", codec="builtin")
        seconds = [frames / 21.5 for frames in column("corpus", "encoded_len")]
        assert seconds == pytest.approx([len(SENTENCE) / 22_050] * 2, abs=0.6)
        assert report(Path("corpus"))["rejected_by_reason"] == {"not speech": 1}
    cli("dataset", source="in", out="corpus", codec="builtin", detect_speech=False)
    assert sum(column("corpus", "encoded_len")) / 21.5 > sum(seconds) + 5


def test_voices_are_numbered_by_their_time_and_odd_takes_found_none():
    rng = np.random.default_rng(0)
    truth = np.array([1, 0, 0, 1, 0, 1, 0])
    embeddings = np.eye(8)[truth] + rng.normal(0, 0.05, (7, 8))
    assert voices_of(embeddings, np.array([3, 3, 3, 3, 3, 0.5, 3])).tolist() == (truth + 1).tolist()
    assert voices_of(embeddings[1:5], np.full(4, 3)).tolist() == [1] * 4


def assert_two_voices_are_told_apart(turns, capsys):
    recording(turns)
    cli("dataset", source="in", out="corpus", codec="builtin")
    speakers = column("corpus", "speaker")
    assert len(set(speakers[::2])) == len(set(speakers[1::2])) == 1 and set(speakers) == {"in-1", "in-2"}
    cli("dataset", source="in", out="corpus", codec="builtin", speaker="ana")
    assert "'ana' seem to hold more than one voice" in capsys.readouterr().err
    cli("dataset", source="in", out="corpus", codec="builtin", speaker="ana", keep_voice=2)
    assert report(Path("corpus"))["rejected_by_reason"] == {"another voice": speakers.count("in-1")}


@pytest.mark.full
def test_a_second_voice_is_noticed_and_one_can_be_kept(capsys):
    need("librosa")
    long = np.tile(SENTENCE, 2)
    turns = [soxr.resample(long, (0.65, 1.2)[n % 2] + n / 500, 1) for n in range(6)]
    assert_two_voices_are_told_apart(turns, capsys)


@pytest.mark.full
def test_two_people_are_told_apart_and_one_is_not_split(speech, capsys):
    readers = [("LJ", "WS")[n % 2] for n in range(6)]
    turns = [read_recording(speech / f"excerpts/{who}/{who}-{n:02d}.ogg").samples for n, who in enumerate(readers, 1)]
    assert_two_voices_are_told_apart(turns, capsys)
    recording(
        [read_recording(path).samples for path in sorted((speech / "kathleen/wavs").iterdir())[:30]], name="one/a.wav"
    )
    cli("dataset", source="one", out="hers", codec="builtin")
    assert set(column("hers", "speaker")) == {"one"} and report(Path("hers"))["rejected"] == 0


def test_two_speakers_who_alternate_are_found_among_any_number_of_clips():
    truth = np.arange(2_002) % 2
    embeddings = np.eye(4)[truth] + np.random.default_rng(0).normal(0, 0.05, (2_002, 4))
    assert voices_of(embeddings, 3.0 - truth / 2).tolist() == (truth + 1).tolist()


class ByPitch:
    """Stands in for Resemblyzer. A voice is a tone of 200, 300 or 400 Hz."""

    def embed(self, samples):
        return np.eye(3)[round(np.abs(np.fft.rfft(samples)).argmax() * 22_050 / len(samples) / 100) - 2]


@pytest.fixture
def speak(monkeypatch):
    monkeypatch.setattr("gepard_train.audio.similarity.Resemblyzer", ByPitch)
    monkeypatch.setattr("gepard_train.corpus.voices.is_available", lambda: True)

    def built(rows, **keys):
        """Each row is a voice and a label. A label that ends in / is a folder. Returns the clips of each speaker."""
        lines = ["file,speaker,text"]
        for number, (voice, label) in enumerate(rows):
            path = write_audio(Path("in", label * label.endswith("/"), f"{number}.wav"), tone(voice, 2.1 + number / 99))
            if label.endswith("/"):
                path.with_suffix(".txt").write_text("Hello.")
            else:
                Path("in/metadata.csv").write_text("\n".join(lines := [*lines, f"{number}.wav,{label},Hello."]))
        cli("dataset", source="in", out="corpus", codec="builtin", **keys)
        return Counter(column("corpus", "speaker"))

    return built


@pytest.mark.parametrize(
    ("rows", "keys", "expected"),
    [
        ([(0, "Ann Li"), (0, "ann li"), (0, "ANN  LI"), (0, "AnnLi")], {}, {"Ann Li": 4}),
        ([(0, "")] * 3, {}, {"in": 3}),
        ([(0, ""), (1, ""), (2, "")], {}, {None: 3}),
        ([(1, "guest"), (0, "Ann"), (0, "ann"), (0, "Ann")], {"keep_speaker": "main"}, {"Ann": 3}),
        ([(1, "guest"), (0, "Ann"), (0, "Ann")], {"keep_speaker": "Guest"}, {"guest": 1}),
        ([(1, "")] * 2 + [(0, "")] * 5, {"keep_speaker": "main"}, {"voice": 5}),
        ([(0, "may/"), (0, "june/"), (0, "june/"), (1, "guest/")], {"keep_speaker": "main"}, {"june": 3}),
    ],
)
def test_labels_are_kept_and_one_voice_is_one_speaker(speak, rows, keys, expected):
    assert speak(rows, **keys) == expected


def test_with_no_main_speaker_the_user_has_to_choose(speak):
    with pytest.raises(GepardError, match=r"two thirds.*Ann.*Ben.*keep_speaker=NAME"):
        speak([(0, "Ann"), (1, "Ben")] * 2, keep_speaker="main")
    assert speak([(0, "Ann"), (1, "Ben")] * 2, keep_speaker="Ann") == {"Ann": 2}
