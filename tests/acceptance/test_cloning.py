import json
from collections import defaultdict

import numpy as np
import pytest
from helpers import cli

import gepard_train
from gepard_train.audio import levels
from gepard_train.audio.reading import read_recording
from gepard_train.audio.similarity import Resemblyzer
from gepard_train.scoring.comparisons import paired_interval

pytestmark = pytest.mark.acceptance
TRAINER = {"trainer.optimiser": "muon", "trainer.steps": 600, "trainer.learning_rate": 5e-3, "trainer.epsilon": 1e-8}


def test_unseen_speakers_are_cloned(speech):
    levelled = {"audio.trim_silence": True, "audio.loudness": -23}
    cli("dataset", levelled, source=speech / "an4/train.jsonl", codec="builtin", out="corpus")
    cli("pretrain", TRAINER | {"data.code_jitter": 0.5}, model="tiny", corpus="corpus", out="run")
    rows, by_speaker = list(map(json.loads, (speech / "an4/test.jsonl").read_text().splitlines())), defaultdict(list)
    for row in sorted(rows, key=lambda row: -row["duration"]):
        by_speaker[row["speaker"]].append(read_recording(speech / "an4" / row["audio_filepath"]).samples)
    model, judge = gepard_train.load("run/final"), Resemblyzer()
    texts = [row["text"] for row in rows if len(row["text"].split()) > 4][::8]

    def centre(clips):
        mean = np.mean([judge.embed(clip) for clip in clips], 0)
        return mean / np.linalg.norm(mean)

    def spoken(reference):
        return np.stack([judge.embed(one.audio) for one in model.generate(texts, reference, seed=0)])

    # The longest clip is the reference, and the speaker's other recordings are what the clone is compared with.
    people = np.stack([centre(clips[1:]) for clips in by_speaker.values()])
    references = [model.codec.encode(levels.at_level(levels.trimmed(clips[0]), -23)) for clips in by_speaker.values()]
    cosines = np.stack([(spoken(reference) @ people.T).mean(0) for reference in references])
    sexes, others = np.array([name[0] for name in by_speaker]), ~np.eye(len(people), dtype=bool)
    alike = others & (sexes[:, None] == sexes)
    rivals = {
        "the other speakers": (cosines * others).sum(1) / others.sum(1),
        "the null voice": (spoken(None) @ people.T).mean(0),
        "the others of the same sex": (cosines * alike).sum(1) / alike.sum(1),
    }
    own, lows = np.diag(cosines), {}
    for name, rival in rivals.items():
        fractions = (np.column_stack([values, np.ones(len(own))]) for values in (own, rival))
        lows[name], high = paired_interval(*fractions, list(by_speaker))
        print(f"Right speaker {own.mean():.3f}, {name} {rival.mean():.3f}: {lows[name]:+.3f} to {high:+.3f}")
    assert len(people) == 10 and lows["the other speakers"] > 0 and lows["the null voice"] > 0
