"""How far the server's word times are from a forced alignment, and whether normalising takes linear time."""

import base64
import json
import re
import time

import numpy as np
import pytest
import torch
from helpers import ROOT
from servers import RAW, floats, generation, serving
from transformers import AutoModelForCTC, AutoProcessor

from gepard_train import hub, normalise

pytestmark = pytest.mark.acceptance
FRAME_SECONDS = 0.02


def forced_frames(scores, labels, blank):
    """CTC's Viterbi path. For each label, the first and the last frame that it is given."""
    states = np.full(2 * len(labels) + 1, blank)
    states[1::2] = labels
    may_skip = np.r_[False, False, states[2:] != states[:-2]]
    best, steps = np.r_[0.0, np.full(len(states) - 1, -np.inf)], []
    for frame in scores:
        ways = np.stack([best, np.r_[-np.inf, best[:-1]], np.where(may_skip, np.r_[0, 0, best[:-2]], -np.inf)])
        steps.append(ways.argmax(0))
        best = ways.max(0) + frame[states]
    path = [len(states) - 1 - int(best[-2] > best[-1])]
    for step in steps[:0:-1]:
        path.append(path[-1] - step[path[-1]])
    return [np.flatnonzero(np.array(path[::-1]) == 2 * place + 1)[[0, -1]] for place in range(len(labels))]


def test_word_times_are_near_a_forced_alignment():
    folder = hub.locate("facebook/wav2vec2-base-960h", "aligner")
    model, processor = AutoModelForCTC.from_pretrained(folder).eval(), AutoProcessor.from_pretrained(folder)
    lines = (ROOT / "data/eval/general.txt").read_text(encoding="utf-8").splitlines()
    texts = [line for line in lines if re.fullmatch(r"[A-Za-z][A-Za-z ,.?!'-]+", line)][::4]
    errors = []
    with serving("builtin") as server:
        for seed, text in enumerate(texts):
            asked = generation(text, seed=seed, add_timestamps=True, output_format=RAW | {"sample_rate": 16_000})
            events = [
                json.loads(line[6:]) for line in server.http.post("/tts/sse", json=asked).text.splitlines() if line
            ]
            audio = floats(b"".join(base64.b64decode(event.get("data", "")) for event in events))
            timed = [event["word_timestamps"] for event in events if event["type"] == "timestamps"]
            words, starts, ends = ([value for one in timed for value in one[key]] for key in ("words", "start", "end"))
            assert words == text.split()
            spelt = [re.sub("[^A-Z']", "", word.upper()) for word in words]
            with torch.no_grad():
                scores = model(**processor(audio, sampling_rate=16_000, return_tensors="pt")).logits[0].log_softmax(-1)
            labels = processor.tokenizer.convert_tokens_to_ids(list("|".join(spelt)))
            frames, place = forced_frames(scores.numpy(), labels, processor.tokenizer.pad_token_id), 0
            for word, start, end in zip(spelt, starts, ends, strict=True):
                aligned = FRAME_SECONDS * np.array([frames[place][0], frames[place + len(word) - 1][1] + 1])
                errors.append(np.abs(aligned - (start, end)))
                place += len(word) + 1
    median, worst_tenth = np.percentile(errors, [50, 90], axis=0)
    print(
        f"\n{len(errors)} words in {len(texts)} texts; starts and ends: median {median}, 90th percentile {worst_tenth}"
    )
    assert median.max() <= 0.15


@pytest.mark.parametrize(
    "unit",
    [
        *"1aA*_[$ \n.|😊",
        "1,",
        "1.",
        "1-",
        "1 ",
        "1/",
        "a.",
        "a@",
        "A1",
        "<a ",
        "<spell>",
        "😊\u200d",
        "Pay $1,249.99 by 3/14. ",
    ],
)
def test_normalising_takes_linear_time(unit):
    seconds = []
    for size in (5_000, 40_000):
        began = time.process_time()
        normalise(unit * (size // len(unit)))
        seconds.append(time.process_time() - began)
    print(f"{unit!r}: {1e6 * seconds[1] / 40_000:.0f} microseconds a character")
    assert seconds[1] < 16 * seconds[0] + 0.05  # Quadratic time would be 64 times as long.
