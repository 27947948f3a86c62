"""The fused, packed model against a plain one, and what a checkpoint may and may not hold."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import GOLDEN, logits_of, random_codes
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch.nn import functional as F
from transformers import Qwen3_5TextModel

import gepard_train
from gepard_train import GepardError
from gepard_train.model.checkpoint import to_published, write_checkpoint
from gepard_train.model.config import trained_languages
from gepard_train.model.likelihood import likelihood
from gepard_train.model.sequence import Row, pack


@pytest.fixture(scope="module")
def model():
    return gepard_train.load(GOLDEN / "checkpoint", "cpu").model


@pytest.fixture(scope="module")
def stock():
    return Qwen3_5TextModel.from_pretrained(GOLDEN / "checkpoint", attn_implementation="eager")


def plain_log_likelihood(backbone, w, row):
    """One clip, the stock attention, and a table and a head for each channel."""
    codes = torch.from_numpy(row.codes).long()
    frames = torch.cat([w[f"audio_embeddings.{c}.weight"][codes[:, c]] for c in range(32)], -1)
    frames = F.gelu(F.linear(frames, w["audio_embed_proj.0.weight"], w["audio_embed_proj.0.bias"]))
    frames = F.linear(frames, w["audio_embed_proj.2.weight"], w["audio_embed_proj.2.bias"])
    frames = F.layer_norm(frames, frames.shape[-1:]) * w["audio_embed_scale"]
    inputs = torch.cat([w["null_prefix"], backbone.embed_tokens(torch.tensor(row.prompt)), frames])
    hidden = backbone(inputs_embeds=inputs[None]).last_hidden_state[0, -len(codes) - 1 :]
    total = 0
    for c in range(32):
        logits = F.linear(hidden[:-1], w[f"codebook_heads.{c}.weight"], w[f"codebook_heads.{c}.bias"])
        total = total - F.cross_entropy(logits, codes[:, c], reduction="sum")
    stop = F.linear(hidden[1:], w["stop_head.weight"], w["stop_head.bias"])[:, 0].sigmoid()
    return total + (1 - stop[:-1]).log().sum() + stop[-1].log()


@settings(max_examples=8)
@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 20)), min_size=1, max_size=5), st.integers(0, 999))
def test_packed_equals_plain_with_gradients(model, stock, sizes, seed):
    rng = np.random.default_rng(seed)
    rows = [Row(rng.integers(0, 480, tokens).tolist(), random_codes(rng, frames)) for tokens, frames in sizes]
    stored = {name: t.requires_grad_() for name, t in load_file(GOLDEN / "checkpoint/model.safetensors").items()}
    model.zero_grad(), stock.zero_grad()
    packed = pack(rows, 8, model.device)
    assert len(packed.order) == sum(8 + tokens + frames for tokens, frames in sizes)
    ours = likelihood(model.decoder(packed, model.voice([None] * len(rows)).prefixes), packed).trajectory(
        torch.tensor(True)
    )
    plain = torch.stack([plain_log_likelihood(stock, stored, row) for row in rows])
    torch.testing.assert_close(ours, plain, rtol=1e-5, atol=1e-3)
    (ours.sum() + plain.sum()).backward()
    expected = {name: t.grad for name, t in stored.items() if t.grad is not None and name != "audio_embed_scale"}
    expected |= {f"model.{name}": parameter.grad for name, parameter in stock.named_parameters()}
    found = to_published({name: p.grad for name, p in model.named_parameters() if p.grad is not None})
    for name, gradient in expected.items():
        assert (found[name] - gradient).abs().max() <= 1e-4 * gradient.abs().max() + 1e-5, name


def altered(tmp_path, tensors=lambda t: None, config=lambda c: None):
    folder = shutil.copytree(GOLDEN / "checkpoint", tmp_path / "checkpoint")
    stored, raw = (
        load_file(GOLDEN / "checkpoint/model.safetensors"),
        json.loads((folder / "gepard_config.json").read_text()),
    )
    tensors(stored), config(raw)
    save_file(stored, folder / "model.safetensors")
    (folder / "gepard_config.json").write_text(json.dumps(raw))
    return folder


def test_the_quirks_of_published_checkpoints_are_accepted(model, tmp_path):
    def quirks(tensors):
        tensors["aligner.weight"] = torch.zeros(3)
        for name in ("audio_embed_scale", "ref_compressor.output_scale"):
            tensors[name] = tensors[name][0]
        for name in [name for name in tensors if name.startswith("supcon_head.")]:
            del tensors[name]

    folder = altered(tmp_path, quirks, lambda c: c.update(audio_heads=dict(sorted(c["audio_heads"].items())), novel=1))
    (folder / "stray.bin").write_bytes(b"x")
    loaded = gepard_train.load(folder, "cpu").model
    assert torch.equal(logits_of(loaded), logits_of(model))
    write_checkpoint(loaded, tmp_path)
    saved = json.loads((tmp_path / "gepard_config.json").read_text())
    assert saved["novel"] == 1 and list(saved["audio_heads"]) == [f"level_audio_{n}" for n in range(32)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tensors": lambda t: t.pop("codebook_heads.17.bias")}, "lacks the tensors codebook_heads.17.bias"),
        ({"tensors": lambda t: t.pop("audio_embed_scale")}, "lacks the tensors audio_embed_scale"),
        ({"tensors": lambda t: t.update(surprise=torch.ones(1))}, "unknown tensors: surprise"),
        ({"tensors": lambda t: t.update(null_prefix=torch.ones(4, 64))}, r"null_prefix has shape \[4, 64\]"),
        ({"config": lambda c: c.pop("special_tokens")}, "special_tokens"),
        ({"config": lambda c: c["audio_heads"].update(level_audio_0=9)}, "audio_heads"),
        ({"config": lambda c: c.update(gepard_train={"format_version": 99})}, "Upgrade"),
    ],
)
def test_a_broken_checkpoint_is_refused_by_name(tmp_path, change, message):
    with pytest.raises(GepardError, match=message):
        gepard_train.load(altered(tmp_path, **change))


def test_cut_off_weights_are_refused(tmp_path):
    path = altered(tmp_path) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(GepardError, match="cut off"):
        gepard_train.load(path.parent)


def test_the_tags_of_earlier_stages_outlive_dpo(model):
    lineage = [{"stage": "sft", "data": {"languages": ["en", "nl"]}}, {"stage": "dpo", "data": {"pairs": 9}}]
    assert trained_languages("nl", lineage[1] | {"lineage": lineage}) == ["nl", "en"]
