"""The real whisper-large-v3-turbo in its three roles, on few clips: a CPU takes about a minute for each."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import cli, write_audio

from gepard_train.audio.codecs import BUILTIN_ID, load_codec
from gepard_train.audio.reading import read_recording
from gepard_train.corpus.store import Corpus
from gepard_train.devices import CPU
from gepard_train.scoring.config import Duration, Judges
from gepard_train.scoring.panel import Panel, score
from gepard_train.synthesis.samples import Prompt, Sample
from gepard_train.text.wer import word_errors

pytestmark = pytest.mark.acceptance


@pytest.fixture
def sentences(speech):
    rows = [
        line.split("|") for line in (speech / "kathleen/metadata.csv").read_text(encoding="utf-8").splitlines()[:20]
    ]
    return [(row[1], read_recording(next((speech / "kathleen/wavs").glob(f"{row[0]}.*"))).samples) for row in rows]


def test_it_transcribes(sentences):
    text, audio = sentences[2]
    write_audio(Path("in/untranscribed.wav"), audio)
    cli("dataset", source="in", codec="builtin", workers=1, out="corpus")
    written = Corpus("corpus").value(0, "text")
    print(f"{text!r} was transcribed as {written!r}")
    assert word_errors(text, written).rate <= 0.2


def test_it_checks_a_clip_of_over_30_seconds_and_rejects_a_wrong_text(sentences):
    count = 1 + int(np.searchsorted(np.cumsum([len(audio) for _, audio in sentences]), 33 * 22_050))
    texts, clips = zip(*sentences[:count], strict=True)
    write_audio(Path("in/long.wav"), np.concatenate(clips))
    write_audio(Path("in/wrong.wav"), sentences[-1][1])
    Path("in/long.txt").write_text(" ".join(texts))
    Path("in/wrong.txt").write_text("Please hold the line, and we will be with you shortly.")
    cli("dataset", source="in", codec="builtin", workers=1, check=True, out="corpus")
    (rejected,) = json.loads(Path("corpus/report.json").read_text())["rejected_rows"]
    heard = max(json.loads(Path(".corpus.heard.json").read_text())["heard"].values(), key=len)
    errors = word_errors(" ".join(texts), heard)
    print(f"{sum(map(len, clips)) / 22_050:.0f} s through the codec: {errors}, in {heard!r}")
    assert rejected["reason"] == "wrong transcript" and "wrong" in rejected["id"]
    # Cut at 30 s, the clip lost the whole sentence that lay across the cut, which is an eighth of its words.
    assert errors.rate < 0.1


def test_it_judges(sentences):
    (text, audio), codec = sentences[2], load_codec(BUILTIN_ID)
    panel = Panel(Judges(speaker=None), "en", codec, CPU)
    (scored,) = score([Sample(Prompt(text), codec.encode(audio))], panel, Duration())
    print(f"{text!r} was heard as {scored.score.heard!r}")
    assert scored.outcome == "clean"
