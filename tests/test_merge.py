import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from helpers import MICRO, cli, largest_difference, logits_of, refusal, weights
from transformers import Qwen3_5TextModel

import gepard_train
from gepard_train.model.loading import load_adapted
from gepard_train.model.sources import find_checkpoint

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
    cli("finetune", STRONG, checkpoint="here/base", corpus=corpus, out="here/run")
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
    assert "distorts" in capsys.readouterr().err and Path("merged/README.md").read_text() == "mine"


def test_training_never_starts_from_what_rotation_may_delete(corpus, pretrained):
    assert "gepard-train merge" in refusal("finetune", checkpoint=pretrained / "checkpoint-80", corpus=corpus)
