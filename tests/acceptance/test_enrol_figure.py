"""Does a minute's enrolment beat cloning the best clip of that minute? The judge compares with other recordings."""

import csv
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import soundfile
from helpers import ROOT, kathleen
from judging import Judge, spoken, verdict_texts

import gepard_train
from gepard_train.audio.reading import read_recording
from gepard_train.evaluation.cases import Case
from gepard_train.evaluation.verdict import Check, compare
from gepard_train.model.enrolled_voice import read_voice
from gepard_train.scoring.measures import SIMILARITY, WER
from gepard_train.synthesis.voices import ReferenceVoice

pytestmark = pytest.mark.acceptance


def recordings(name, speech, out):
    """Each one's file and text."""
    if name == "Kathleen":
        return [line.split("|") for line in kathleen(speech, out / "kathleen.csv", 8).read_text().splitlines()]
    if name == "WS":
        with (speech / "excerpts/metadata.csv").open(encoding="utf-8") as file:
            return [(speech / "excerpts" / path, text) for path, text, who in csv.reader(file) if who == "WS"]
    subprocess.check_call([sys.executable, ROOT / "scripts/make_quickstart_recordings.py", out / "cori"])
    return [(path, path.with_suffix(".txt").read_text().strip()) for path in sorted((out / "cori").glob("*.wav"))]


@pytest.mark.parametrize("name", ["Kathleen", "WS", "cori"])
def test_a_minute_of_speech_beats_cloning(speech, out, name):
    rows = recordings(name, speech, out)
    count = np.searchsorted(np.cumsum([soundfile.info(path).duration for path, _ in rows]), 60)
    (out / f"{name}.csv").write_text("".join(f"{path}|{text}\n" for path, text in rows[:count]), encoding="utf-8")
    started = time.perf_counter()
    result = gepard_train.enrol("builtin", source=out / f"{name}.csv", out=out / f"{name}.voice", overwrite=True)
    print(f"{result.summary}\n{(time.perf_counter() - started) / 60:.1f} minutes")

    judge, model = Judge(out, "resemblyzer"), gepard_train.load("builtin")
    enrolled = read_voice(result.out)
    held_out = [judge.codec.encode(read_recording(Path(path)).samples) for path, _ in rows[count:][-10:]]
    person = ReferenceVoice(name, np.concatenate(held_out))

    def heard(voice):
        samples = spoken(model, [Case(text, voice) for text in verdict_texts()[::4]])
        return judge([replace(one, prompt=replace(one.prompt, voice=person)) for one in samples])

    check = Check(
        name, [], heard(ReferenceVoice.of_enrolled(enrolled)), heard(ReferenceVoice(name, enrolled.reference))
    )
    similarity, wer = compare(check, SIMILARITY), compare(check, WER)
    print(similarity, similarity.interval, wer, wer.interval)
    assert similarity.candidate >= similarity.baseline + 0.03 and wer.candidate <= wer.baseline + 0.03
