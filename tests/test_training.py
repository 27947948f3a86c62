import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch
from helpers import (
    GOLDEN,
    MICRO,
    cli,
    largest_difference,
    make_corpus,
    metrics,
    need,
    random_codes,
    refusal,
    tokenised_row,
    tokenised_rows,
    weights,
)
from safetensors.torch import save_file

import gepard_train
from gepard_train.corpus.store import Corpus
from gepard_train.fsq import FRAME_RATE
from gepard_train.methods.config import SupervisedConfig, SupervisedTrainer
from gepard_train.methods.supervised import Supervised, contrastive_loss, diversity_losses, ramp
from gepard_train.model.likelihood import likelihood
from gepard_train.model.sequence import pack
from gepard_train.synthesis.api import default_cap
from gepard_train.training.optimiser import muon_step, schedule
from gepard_train.training.ranks import Ranks

QUICK = {"trainer.steps": 6, "trainer.batch_size": 8, "trainer.previews": 0, "trainer.precision": "fp32"}


def test_a_run_learns_and_leaves_what_it_promises(pretrained):
    lines = metrics(pretrained)
    validation = [line["validation_loss"] for line in lines if "validation_loss" in line]
    assert [line["step"] for line in lines] == list(range(1, 81)) and validation[-1] < 0.6 * validation[0]
    assert {"loss", "null_share", "query_similarity", "gradient_norm/voice", "utilisation", "seconds_left"} <= set(
        lines[-1]
    )
    assert len(lines[-1]["channel_loss"]) == 32 and 0 < lines[-1]["text_table_cosine"] < lines[0]["text_table_cosine"]
    assert {"checkpoint-80", "config.yaml", "final", "report.html"} <= {path.name for path in pretrained.iterdir()}
    config = json.loads((pretrained / "final/config.json").read_text())
    assert config["partial_rotary_factor"] == config["rope_parameters"]["partial_rotary_factor"] == 1.0
    assert str(pretrained.parent.parent) not in (pretrained / "final/training_metadata.json").read_text()


def test_a_model_overfitted_on_one_clip_repeats_it_and_stops(tmp_path):
    codes = random_codes(np.random.default_rng(0), 30)
    corpus = make_corpus(tmp_path / "one", [tokenised_row("Only this.", codes)])
    cli("pretrain", {"trainer.steps": 150, "trainer.previews": 0}, model="tiny", corpus=corpus, out="run")
    speech = gepard_train.load("run/final").generate("Only this.", temperature=0)
    assert np.array_equal(speech.codes, codes) and speech.stopped


def test_a_step_in_several_passes_has_the_plain_gradient(tmp_path):
    corpus = Corpus(make_corpus(tmp_path / "corpus", tokenised_rows(12), "nanocodec"))
    trainer = SupervisedTrainer(
        epochs=1,
        batch_size=12,
        frame_budget=100,
        learning_rate=1,
        warmup_steps=0,
        clip_norm=1,
        precision="fp32",
        accelerator="cpu",
    )
    loss = {"regularisers_start": 0, "diversity_ramp": 0, "contrast_ramp": 0, "diversity_margin": 1}
    config = SupervisedConfig(corpus="", out=tmp_path, trainer=trainer, listen={}, loss=loss, data={"null_share": 0.4})
    model = gepard_train.load(GOLDEN / "checkpoint", "cpu").model
    objective, total, passes = Supervised(corpus, config, model, Ranks(trainer)), 0, 0
    for share in objective.micro_batches(0):
        share.loss.backward()
        total, passes = total + share.loss.item(), passes + 1
    ours = {name: parameter.grad.clone() for name, parameter in model.named_parameters()}
    model.zero_grad()

    examples = objective._examples.make(objective._rows(0), [[0, 0, place] for place in range(12)], training=True)
    voices, packed = model.voice([e.reference for e in examples]), pack([e.row for e in examples], 8, model.device)
    terms, frames = likelihood(model.decoder(packed, voices.prefixes), packed), len(packed.codes)
    speakers = torch.tensor([example.speaker for example in examples if example.reference is not None])
    plain = -terms.codes.sum() / frames + 2 * terms.stop_cross_entropy(25).sum() / (frames + 12)
    plain = (
        plain
        + 0.3 * diversity_losses(voices.queries, 1).mean()
        + 0.3 * contrastive_loss(voices.projections, speakers, 0.1)
    )
    plain.backward()
    assert passes > 4 and 0 < len(speakers) < 12 and total == pytest.approx(plain.item(), rel=1e-5)
    for name, parameter in model.named_parameters():
        assert (ours[name] - parameter.grad).abs().max() <= 1e-4 * parameter.grad.abs().max(), name


def test_contrast_ignores_unknown_speakers_and_survives_having_no_positives():
    projections = torch.randn(6, 8, generator=torch.Generator().manual_seed(0), requires_grad=True)
    known = contrastive_loss(projections[:4], torch.tensor([0, 0, 1, 2]), 0.1)
    assert contrastive_loss(projections, torch.tensor([0, 0, 1, 2, -1, -1]), 0.1).item() == pytest.approx(known.item())
    (none := contrastive_loss(projections, torch.arange(6), 0.1)).backward()
    assert none == 0 and not projections.grad.any()


def test_schedules():
    assert [schedule(step, 10_500, 500) for step in (249, 500, 5_500)] == pytest.approx([0.5, 1, 0.5])
    assert schedule(9, 50, 150) == 1
    assert [ramp(step, 1_000, 500) for step in (999, 1_249, 2_000)] == [0, 0.5, 1]


@pytest.mark.parametrize(
    ("keys", "changed"),
    [
        ({}, ("_proj.weight",)),
        ({"method": "full", "freeze": "backbone,text_table,voice"}, ("audio_embed", "codebook_heads", "stop_head")),
        (
            {"method": "full", "freeze": "backbone,text_table,audio,stop_head"},
            ("ref_compressor", "null_prefix", "supcon"),
        ),
    ],
)
def test_fine_tuning_changes_only_what_it_should(corpus, pretrained, keys, changed):
    cli(
        "finetune",
        QUICK | keys | {"data.null_share": 0.4, "repetition.enabled": True},
        checkpoint=pretrained,
        corpus=corpus,
        out="run",
    )
    before, after = weights(pretrained), weights("run/final")
    moved = {name for name in before if not torch.equal(before[name], after[name])}
    assert all(any(part in name for part in changed) for name in moved) and "audio_embed_scale" not in moved
    assert len(moved) >= 8 and (bool(keys) or all(name.startswith("model.layers.") for name in moved))
    assert gepard_train.load("run/final").model.config.repetition.enabled and Path("run/adapter").exists() == (not keys)


@pytest.mark.parametrize("key", ["trainer.activation_checkpointing=true", "trainer.frame_budget=64"])
def test_saving_memory_does_not_change_the_result(corpus, key):
    cli("pretrain", MICRO | QUICK, corpus=corpus, out="plain")
    cli("pretrain", MICRO | QUICK | dict([key.split("=")]), corpus=corpus, out="frugal")
    assert largest_difference("plain", "frugal") < 1e-5


def test_bf16_computes_nearly_the_same_and_keeps_fp32_weights(corpus):
    cli("pretrain", MICRO | QUICK, corpus=corpus, out="fp32")
    cli("pretrain", MICRO | QUICK | {"trainer.precision": "bf16"}, corpus=corpus, out="bf16")
    assert 0 < abs(metrics(Path("bf16"))[-1]["loss"] / metrics(Path("fp32"))[-1]["loss"] - 1) < 0.01
    assert {tensor.dtype for tensor in weights("bf16/checkpoint-6").values()} == {torch.float32}


def test_a_model_without_cloning(corpus):
    cli("pretrain", MICRO | QUICK | {"model.compressor.num_queries": 0}, corpus=corpus, out="run")
    stored, voice = weights("run"), gepard_train.load("run")
    assert stored["null_prefix"].shape == (0, 32) and not any(name.startswith("ref_") for name in stored)
    assert len(voice.generate("yes", max_frames=3, cfg_scale=2).codes) >= 1
    with pytest.raises(gepard_train.GepardError, match="without cloning"):
        voice.generate("yes", np.zeros((4, 32), int))


def test_pretraining_starts_from_a_pretrained_backbone(corpus):
    backbone = shutil.copytree(GOLDEN / "checkpoint", Path("backbone"))
    stored = {name: tensor for name, tensor in weights(GOLDEN / "checkpoint").items() if name.startswith("model.")}
    save_file(stored, backbone / "model.safetensors")
    special = json.loads((backbone / "gepard_config.json").read_text())["special_tokens"]
    sizes = {
        "layers": 2,
        "width": 64,
        "heads": 4,
        "head_dim": 64,
        "mlp_width": 128,
        "vocabulary": 512,
        "backbone": backbone,
    }
    keys = (
        QUICK
        | {f"model.{k}": v for k, v in sizes.items()}
        | {f"model.special_tokens.{k}": v for k, v in special.items()}
    )
    assert "model.layers is 3, but" in refusal("pretrain", keys | {"model.layers": 3}, corpus=corpus, out="run")
    cli("pretrain", keys, corpus=corpus, out="run", freeze="backbone,text_table")
    final = weights("run/final")
    assert all(torch.equal(final[name], tensor.bfloat16()) for name, tensor in stored.items())
    assert final["audio_embed_scale"].item() == pytest.approx(
        stored["model.embed_tokens.weight"].std().item(), rel=0.01
    )


def test_a_language_tag_travels_to_synthesis(pretrained, tmp_path):
    tagged = make_corpus(tmp_path / "tagged", tokenised_rows(8), language="ar")
    plain = make_corpus(tmp_path / "plain", [row | {"text": "ar: " + row["text"]} for row in tokenised_rows(8)])
    for corpus in (tagged, plain):
        cli("finetune", QUICK, checkpoint=pretrained, corpus=corpus, out=f"{corpus.name}-run")
    assert largest_difference("tagged-run", "plain-run") == 0
    with_tag, without = gepard_train.load("tagged-run"), gepard_train.load("plain-run")
    assert with_tag.prompt("yes") == without.prompt("ar: yes") != with_tag.prompt("yes", language="")


@pytest.mark.draws
def test_previews_the_page_and_wandb_offline(corpus, capsys):
    need("wandb")
    cli("pretrain", MICRO | QUICK | {"trainer.previews": 2, "trainer.wandb": "voices"}, corpus=corpus, out="run")
    last, page = metrics(Path("run"))[-1], Path("run/report.html").read_text()
    seconds = [soundfile.info(f"run/previews/step-6-{number}.wav").duration for number in (0, 1)]
    texts = json.loads(Path("run/previews/prompts.json").read_text())["texts"]
    stopped = [round(length * FRAME_RATE) < default_cap(text) for length, text in zip(seconds, texts, strict=True)]
    assert last["preview_seconds"] == pytest.approx(np.mean(seconds)) and last["preview_stop_rate"] == np.mean(stopped)
    assert Path("run/previews/step-6-1.wav").is_file() and "previews/step-6-1.wav" in page
    (log,) = Path("run/wandb").glob("offline-run-*/*.wandb")
    assert b"validation_loss" in log.read_bytes() and list(log.parent.glob("files/media/audio/preview/*.wav"))
    said = capsys.readouterr().err
    assert all(
        part in said
        for part in ("clips", "hours", "Steps:    6, with a batch of", "parameters", "MB of memory", "MB of disk")
    )


def test_muon_follows_torchs():
    torch.manual_seed(0)
    ours = [torch.nn.Parameter(torch.randn(shape)) for shape in ((12, 40), (40, 12), (12, 40))]
    theirs, start = [torch.nn.Parameter(p.detach().clone()) for p in ours], [p.detach().clone() for p in ours]
    oracle = torch.optim.Muon(theirs, lr=0.1, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    momenta, ranks = (
        [torch.zeros_like(p) for p in ours],
        SimpleNamespace(dtype=torch.float32, first_row=lambda tensor: 0),
    )
    for _ in range(3):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.clone()
        muon_step(ours, momenta, 0.1, 0.1, ranks)
        oracle.step()
    for one, other, first in zip(ours, theirs, start, strict=True):
        assert (one - other).norm() < 0.04 * (other - first).norm()  # torch's is in bf16.
