import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
from helpers import GOLDEN, MICRO, ROOT, cli, largest_difference, logits_of, refusal, weights
from test_preference import keys  # noqa: F401
from transformers import Qwen3_5TextModel

import gepard_train
from gepard_train.export import merge
from gepard_train.export.agreement import logits_on, sampled_rows
from gepard_train.model.config import read_metadata
from gepard_train.model.loading import load_adapted
from gepard_train.model.sources import find_checkpoint, saved_steps
from gepard_train.serving.on_vllm import engine
from gepard_train.synthesis.api import speaking_dtype

STRONG = {
    "trainer.steps": 4,
    "trainer.learning_rate": 0.02,
    "trainer.previews": 0,
    "trainer.save_every": 2,
    "trainer.batch_size": 8,
}


@pytest.mark.parametrize(
    "lora",
    [
        {"rank": 8, "alpha": 8},
        {"rank": 32, "alpha": 16},
        {"rank": 2, "alpha": 5, "targets": "up_proj,down_proj,v_proj"},
    ],
)
def test_merging_reads_rank_and_alpha_from_the_adapter(corpus, pretrained, lora):
    cli(
        "finetune",
        STRONG | {f"lora.{key}": v for key, v in lora.items()},
        checkpoint=pretrained,
        corpus=corpus,
        out="run",
    )
    cli("merge", checkpoint="run/adapter", out="merged")
    adapter, base, merged = weights("run/adapter"), weights(pretrained), weights("merged")
    name = "model.layers.1.self_attn.v_proj"
    update = (
        adapter[f"{name}.lora_B.default.weight"]
        @ adapter[f"{name}.lora_A.default.weight"]
        * lora["alpha"]
        / lora["rank"]
    )
    assert update.abs().max() > 1e-3 and largest_difference("merged", "run/final") == 0
    torch.testing.assert_close(merged[f"{name}.weight"], base[f"{name}.weight"] + update)
    adapted = logits_of(load_adapted(find_checkpoint("run/checkpoint-4")))
    torch.testing.assert_close(logits_of(gepard_train.load("merged", "cpu").model), adapted, atol=1e-4, rtol=0)

    by_peft = peft.PeftModel.from_pretrained(Qwen3_5TextModel.from_pretrained(pretrained / "final"), "run/adapter")
    for key, tensor in by_peft.merge_and_unload().state_dict().items():
        torch.testing.assert_close(tensor, merged[f"model.{key}"])


def test_the_sum_is_cast_once(corpus, pretrained):
    cli("finetune", STRONG, checkpoint=pretrained, corpus=corpus, out="run")
    cli("merge", checkpoint="run/checkpoint-4", out="small", dtype="bfloat16")
    exact, small = weights("run/final"), weights("small")
    assert all(torch.equal(small[name], exact[name].bfloat16()) for name in exact)
    assert json.loads(Path("small/gepard_config.json").read_text())["model_dtype"] == "bfloat16"


def test_an_adapter_finds_its_base_and_refuses_another(corpus, pretrained):
    shutil.copytree(pretrained, "here/base")
    # At this rate the loss may jump, and such a step would not be saved.
    cli(
        "finetune",
        STRONG | {"trainer.stop_on_divergence": False},
        checkpoint="here/base",
        corpus=corpus,
        out="here/run",
    )
    Path("here").rename("there")
    cli("pretrain", MICRO | {"trainer.steps": 82}, corpus=corpus, out="there/base")
    cli("merge", checkpoint="there/run/adapter", out="after-moving-and-extending")
    assert largest_difference("after-moving-and-extending", "there/run/final") == 0
    assert "not on there/base" in refusal("merge", checkpoint="there/run/adapter", base="there/base", out="x")
    Path("there/base/final-80").rename("elsewhere")
    assert "base=" in refusal("merge", checkpoint="there/run/adapter", out="x")
    cli("merge", checkpoint="there/run/checkpoint-2", base="elsewhere", out="x")
    assert largest_difference("x", "there/run/final") > 0


def test_a_cast_that_loses_the_update_is_announced_and_other_files_stay(corpus, pretrained, capsys):
    cli("finetune", STRONG | {"trainer.learning_rate": 1e-5}, checkpoint=pretrained, corpus=corpus, out="run")
    cli("merge", checkpoint="run/adapter", out="merged")
    assert "distorts" not in capsys.readouterr().err
    Path("merged/README.md").write_text("mine")
    cli("merge", checkpoint="run/adapter", out="merged", dtype="bfloat16", overwrite=True)
    said = capsys.readouterr().err
    assert "distorts" in said and "matches" not in said and Path("merged/README.md").read_text() == "mine"


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_small_update_to_a_bf16_model_is_kept_by_default(corpus, pretrained, method, capsys):
    def types(name):
        return {tensor.dtype for tensor in weights(name).values()}

    cli("merge", checkpoint=pretrained / "final", out="base", dtype="bfloat16")
    given = STRONG | {"checkpoint": "base", "corpus": corpus, "method": method, "trainer.steps": 2}
    for name, rate, dtype in (("small", 1e-5, torch.float32), ("large", 0.02, torch.bfloat16)):
        cli("finetune", given | {"trainer.learning_rate": rate, "trainer.stop_on_divergence": False}, out=name)
        cli("merge", checkpoint=f"{name}/checkpoint-2", out=f"{name}-step")
        assert types(f"{name}/final") == types(f"{name}-step") == {dtype}
    capsys.readouterr()
    cli("merge", checkpoint="small/checkpoint-2", out="forced", dtype="bfloat16")
    said = capsys.readouterr().err
    assert "distorts" in said and "matches" not in said
    for name, dtype in (("small", torch.float32), ("large", torch.bfloat16)):  # As DPO's rounds are exported.
        cli("merge", checkpoint=f"{name}/checkpoint-2", out=f"{name}-whole", dtype="float32")
        merge.merge(
            find_checkpoint(f"{name}-whole"), Path(f"{name}-kept"), merge.Options(start=find_checkpoint("base"))
        )
        assert types(f"{name}-kept") == {dtype}
    if method == "lora":
        capsys.readouterr()
        cli("merge", checkpoint="small/final", out="halved", dtype="bfloat16")
        assert "the adapter moves its logits by" in capsys.readouterr().err
    else:  # Without its start, the update's size is not known.
        Path("base").rename("moved")
        cli("merge", checkpoint="large/checkpoint-2", out="unmeasured")
        assert types("unmeasured") == {torch.float32}


@pytest.mark.parametrize(("effect", "matches"), [(0.02, False), (0.5, True)])
def test_matching_is_judged_against_the_updates_size(effect, matches, capsys):
    record = {"dtype": "bfloat16", "logit_difference": 0.01, "update_distortion": 0.1, "adapter_effect": effect}
    merge._report({"export": record, "voice": None})
    assert ("matches" in capsys.readouterr().err) == matches


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_way_to_serve_an_export_keeps_its_type(dtype, monkeypatch, capsys):
    cli("merge", checkpoint=GOLDEN / "checkpoint", out="export", dtype=dtype)
    assert ("--dtype float32" in capsys.readouterr().out) == (dtype == "float32")
    source, given = find_checkpoint("export"), {}
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda _: (9, 0))
    assert speaking_dtype(source.config, torch.device("cuda")) == getattr(torch, dtype)

    def start(arguments, *_):
        given.update(arguments)
        return SimpleNamespace(model_config=SimpleNamespace(max_model_len=64))

    monkeypatch.setattr(engine, "_start", start)
    engine.VllmEngine(source, 1, 64, {})
    assert given["dtype"] == dtype


def test_training_never_starts_from_what_rotation_may_delete(corpus, pretrained):
    assert "gepard-train merge" in refusal("finetune", checkpoint=pretrained / "checkpoint-80", corpus=corpus)


def test_the_reported_difference_is_the_exports_own(corpus, pretrained, capsys):
    cli("finetune", STRONG, checkpoint=pretrained, corpus=corpus, out="run")
    adapted = load_adapted(find_checkpoint("run/adapter"))
    rows = sampled_rows(adapted)
    for dtype, least, most in (("float32", 0, 1e-4), ("bfloat16", 1e-3, 1)):
        cli("merge", checkpoint="run/adapter", out=dtype, dtype=dtype)
        record = read_metadata(Path(dtype))["export"]
        exported, base = (logits_on(gepard_train.load(name, "cpu").model, rows) for name in (dtype, pretrained))
        difference, effect = ((other - logits_on(adapted, rows)).abs().max().item() for other in (exported, base))
        assert (record["logit_difference"], record["adapter_effect"]) == pytest.approx((difference, effect), abs=1e-5)
        assert least <= record["logit_difference"] < most
        assert f"differ by at most {record['logit_difference']:.2g})" in capsys.readouterr().err


def test_keys_that_would_do_nothing_or_harm_are_refused(pretrained):
    assert "needs no base" in refusal("merge", checkpoint=pretrained, base=pretrained, out="x")
    assert "not the codec" in refusal("merge", checkpoint=pretrained, codec="nanocodec", out="x")
    assert not Path("x").exists()


@pytest.mark.full
def test_merged_adapters_give_the_adapted_logits_in_a_fresh_process(corpus, pretrained, keys):  # noqa: F811
    adapters = {
        "rank-8": {"lora.rank": 8, "lora.alpha": 8},
        "rank-32": {"lora.rank": 32, "lora.alpha": 16},
        "mlp": {"lora.targets": "gate_proj,up_proj,down_proj"},
    }
    for name, lora in adapters.items():
        cli("finetune", STRONG | lora, checkpoint=pretrained, corpus=corpus, out=name)
    cli("dpo", keys | {"trainer.save_every": 3}, out="dpo")
    assert not torch.equal(weights("dpo/final")["stop_head.weight"], weights(pretrained)["stop_head.weight"])
    sources = [f"{run}/adapter" for run in (*adapters, "dpo")] + [saved_steps(Path("dpo"))[0], "mlp/checkpoint-2"]
    for number, source in enumerate(sources):
        cli("merge", checkpoint=source, out=f"merged-{number}")
    script = f"""
import gepard_train, helpers, torch
models = [gepard_train.load(f"merged-{{number}}", "cpu").model for number in range({len(sources)})]
torch.save(list(map(helpers.logits_of, models)), "logits")
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": str(ROOT / "tests")}, check=True)
    base = logits_of(gepard_train.load(pretrained, "cpu").model)
    for source, merged in zip(sources, torch.load("logits", weights_only=True), strict=True):
        adapted = logits_of(load_adapted(find_checkpoint(source)))
        print(f"{source}: within {(merged - adapted).abs().max():.1e}, moved by {(base - adapted).abs().max():.1e}")
        assert (merged - adapted).abs().max() < 1e-4 < 1e-2 < (base - adapted).abs().max()


def test_an_adapter_never_replaces_its_own_base(pretrained, corpus):
    cli("merge", checkpoint=pretrained, out="merged")
    cli("finetune", {"trainer.steps": 1, "trainer.previews": 0}, checkpoint="merged", corpus=corpus, out="run")
    assert "would replace" in refusal("merge", checkpoint="run/adapter", out="merged", overwrite=True)
