"""The published contract: outputs of the model's own trainer on a tiny random checkpoint."""

import json

import numpy as np
import pytest
import torch
from helpers import GOLDEN
from safetensors.torch import load_file

import gepard_train
from gepard_train import fsq
from gepard_train.methods.supervised import contrastive_loss, diversity_losses
from gepard_train.model.checkpoint import write_checkpoint
from gepard_train.model.likelihood import likelihood
from gepard_train.model.sequence import Row, pack

EXPECTED = json.loads((GOLDEN / "cases.json").read_text(encoding="utf-8"))
TENSORS = load_file(GOLDEN / "cases.safetensors")
CASES = EXPECTED["cases"]
GROUPS = [[case] for case in CASES] + [CASES, CASES[::-1]]
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])


@pytest.fixture(scope="module")
def voice():
    return gepard_train.load(GOLDEN / "checkpoint", "cpu")


def tensor(case, name):
    return TENSORS[f"{case['name']}.{name}"]


def reference(case):
    return None if case["uses_null_prefix"] else tensor(case, "reference_codes").numpy()


@each_case
def test_prompt_ids(voice, case):
    assert voice.prompt(case["text"]) == case["prompt_ids"]


@each_case
def test_codes_unfold_and_pack(case):
    assert np.array_equal(fsq.unfold(tensor(case, "packed_codes").numpy()), tensor(case, "codes"))
    assert np.array_equal(fsq.pack(tensor(case, "codes").numpy()), tensor(case, "packed_codes"))


@pytest.mark.parametrize("cases", GROUPS, ids=lambda cases: "+".join(case["name"] for case in cases))
@torch.no_grad()
def test_logits_and_losses_alone_and_packed(voice, cases):
    model = voice.model
    prefixes = model.voice([reference(case) for case in cases]).prefixes
    packed = pack([Row(case["prompt_ids"], tensor(case, "codes").numpy()) for case in cases], 8, model.device)
    logits = model.decoder(packed, prefixes)
    terms = likelihood(logits, packed)
    sizes = [frames + 1 for frames in packed.frame_counts]
    for row, case in enumerate(cases):
        frames = packed.frame_counts[row]
        close = {"atol": 1e-4, "rtol": 0}
        torch.testing.assert_close(logits.codes.split(sizes)[row][:-1], tensor(case, "code_logits"), **close)
        torch.testing.assert_close(logits.stop.split(sizes)[row], tensor(case, "stop_logits"), **close)
        stop_bce = terms.stop_cross_entropy(25.0)[row] / (frames + 1)
        measured = {
            "loss": -terms.codes[row].sum() / frames + 2 * stop_bce,
            "stop_bce": stop_bce,
            "logp_codes": terms.codes[row].sum(),
            "logp_stop": terms.continues[row] + terms.stops[row],
            "logp_stop_if_capped": terms.continues[row],
        }
        for name, value in measured.items():
            assert value.item() == pytest.approx(case[name], rel=1e-4), name


@pytest.mark.parametrize("cases", GROUPS, ids=lambda cases: "+".join(case["name"] for case in cases))
@torch.no_grad()
def test_queries_and_prefixes_alone_and_together(voice, cases):
    voices = voice.model.voice([tensor(case, "reference_codes").numpy() for case in cases])
    for name, found in (("queries", voices.queries), ("prefix", voices.prefixes)):
        torch.testing.assert_close(found, torch.stack([tensor(case, name) for case in cases]), atol=1e-4, rtol=0)


@torch.no_grad()
def test_speaker_regularisers(voice):
    expected = EXPECTED["speaker_losses"]
    voices = voice.model.voice([tensor(case, "reference_codes").numpy() for case in CASES])
    contrast = contrastive_loss(voices.projections, torch.tensor(expected["speakers"]), 0.1)
    assert contrast.item() == pytest.approx(expected["supcon"], rel=1e-4)
    diversity = diversity_losses(voices.queries, expected["diversity_gamma"]).mean()
    assert diversity.item() == pytest.approx(expected["diversity"], rel=1e-4)


@each_case
@pytest.mark.parametrize("kind", ["greedy", "greedy_guided"])
def test_greedy_frames(voice, case, kind):
    scale = EXPECTED["guidance"]["scale"] if kind == "greedy_guided" else 1.0
    speech = voice.generate(case["text"], reference(case), 0, scale, EXPECTED["guidance"]["frames"], 24)
    assert torch.equal(speech.codes, tensor(case, kind).long())
    assert speech.stopped == (case[f"{kind}_frames"] < 24)


def test_loading_and_saving_returns_the_same_tensors(voice, tmp_path):
    write_checkpoint(voice.model, tmp_path)
    before, after = load_file(GOLDEN / "checkpoint/model.safetensors"), load_file(tmp_path / "model.safetensors")
    assert before.keys() == after.keys()
    assert all(torch.equal(before[name], after[name]) and before[name].dtype == after[name].dtype for name in before)
    assert gepard_train.load(tmp_path).model.config.repetition == voice.model.config.repetition
