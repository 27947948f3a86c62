import shutil
from pathlib import Path

import pytest
from helpers import GOLDEN, MICRO, cli, process, refusal
from hypothesis import given
from hypothesis import strategies as st

from gepard_train.pipeline import composing
from gepard_train.pipeline.registry import COMMANDS, find_stage


def config_of(command, *arguments):
    return composing.from_arguments(command, find_stage(command).config_class, arguments)


@given(st.text() | st.sampled_from(["Well, it's 5 € (or ${x})", "007", "null", "[a, b]", "a=b", "???", "true", "~x"]))
def test_text_is_taken_as_typed(text):
    assert config_of("speak", f"text={text}").text == text


def test_paths_lists_and_nulls():
    assert config_of("dataset", "source=my clips, é", "source=${b}").source == ["my clips, é", "${b}"]
    assert config_of("dataset", "source=[a, b]").source == ["a", "b"]
    assert config_of("finetune", "corpus=1", "lora.targets=q_proj,up_proj").lora.targets == ["q_proj", "up_proj"]
    assert config_of("dpo", "judges.speaker=null").judges.speaker is None


def test_the_defaults_are_the_published_recipe():
    full, tiny = config_of("pretrain", "corpus=c"), config_of("pretrain", "corpus=c", "trainer.steps=7", "model=tiny")
    assert (full.model.layers, full.trainer.batch_size, full.trainer.learning_rate) == (14, 512, 9e-4)
    assert (tiny.model.backbone, tiny.trainer.steps, tiny.trainer.clip_norm) == (None, 7, 3.0)
    assert config_of("finetune", "corpus=c").checkpoint == "nineninesix/gepard-1.0"
    assert config_of("dpo").lora.targets == ["q_proj", "v_proj"]


def test_a_config_file_gives_keys_and_typed_ones_win():
    Path("mine.yaml").write_text(
        "\ufeffsource: 2024\nlanguage: no\naudio:\n  loudness: -23\nlimit: 1\n", encoding="utf-8"
    )
    config = config_of("dataset", "limit=5", "config=mine.yaml")
    assert (config.source, config.language, config.audio.loudness, config.limit) == (["2024"], "no", -23, 5)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_key_is_explained(command):
    assert all(field.description for _, field in composing.leaves(find_stage(command).config_class))


@pytest.mark.parametrize(
    ("command", "given_keys", "message"),
    [
        ("pretrian", {}, "Did you mean 'pretrain'"),
        ("pretrain", {}, "corpus= is missing"),
        ("pretrain", {"corpus": "nowhere"}, "corpus=nowhere does not exist"),
        ("pretrain", {"corpus": "."}, "is not a corpus"),
        ("pretrain", {"trainer.stesp": 3}, "Did you mean 'trainer.steps'"),
        ("pretrain", {"steps": 3}, "Did you mean 'trainer.steps'"),
        ("pretrain", {"corpus": "c", "trainer.steps": "many"}, "trainer.steps=many"),
        ("pretrain", {"corpus": "c", "trainer.learning_rate": "nan"}, "trainer.learning_rate=nan"),
        ("pretrain", {"corpus": "c", "model": "tinny"}, "Did you mean 'tiny'"),
        ("pretrain", {"corpus": "c", "model.kv_heads": 3}, "multiple of model.kv_heads"),
        ("dataset", {}, "source= is missing"),
        ("dataset", {"source": "/no/such"}, "source=/no/such does not exist"),
        ("dataset", {"source": ".", "codec": "biultin"}, "Did you mean 'builtin'"),
        ("merge", {"checkpoint": "./gone"}, "checkpoint=./gone does not exist"),
        ("merge", {"checkpoint": "runs/typo"}, "checkpoint=runs/typo does not exist"),
        ("merge", {"checkpoint": "."}, "not a Gepard checkpoint"),
        ("dpo", {}, "checkpoint= is missing"),
        ("dpo-score", {}, "dpo-sample"),
        ("run", {"recipe": "dmeo"}, "Did you mean 'demo'"),
        ("run", {"recipe": "demo", "dpo.trainer.stesp": 1}, "Did you mean 'trainer.steps'"),
        ("run", {"recipe": "demo", "otu": "x"}, "Did you mean 'out'"),
    ],
)
def test_mistakes_are_named_and_leave_nothing(command, given_keys, message, tmp_path):
    assert message in refusal(command, given_keys)
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and path.suffix != ".lock"]


def test_a_codec_mismatch_is_one_paragraph_before_any_training(corpus):
    done = process("finetune", checkpoint=GOLDEN / "checkpoint", corpus=corpus, out="run")
    assert done.returncode == 1 and len(done.stderr.splitlines()) == 1 and not Path("run").exists()
    assert "builtin-v1" in done.stderr and "codec=nanocodec" in done.stderr


def test_other_peoples_folders_are_never_written_to(corpus, pretrained):
    Path("mine").mkdir()
    Path("mine/notes.txt").write_text("precious")
    assert "not such a run" in refusal("pretrain", MICRO, corpus=corpus, out="mine")
    assert "other files" in refusal("merge", checkpoint=pretrained, out="mine", overwrite=True)
    assert "not a corpus" in refusal("dataset", source=corpus, out="mine", overwrite=True)
    cli("merge", checkpoint=pretrained, out="merged")
    assert "overwrite=true" in refusal("merge", checkpoint=pretrained, out="merged")
    shutil.copytree(pretrained, "run")
    assert "would replace" in refusal("finetune", checkpoint="run/final", corpus=corpus, out="run")


def test_a_users_recipe_runs_with_its_inputs_as_typed(corpus):
    Path("mine.yaml").write_text(
        "inputs: {to: x, from: y}\nstages:\n  copy: {command: dataset, source: $from, out: $to/c}\n"
    )
    cli("run", {"from": corpus, "copy.limit": 5}, recipe="mine.yaml", to="a $b")
    assert Path("a $b/c/corpus.json").read_text().count('"rows": 5,') == 1
