"""Recipes: every shipped one, skipping and redoing, and users' own."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    MICRO,
    ROOT,
    WORDS,
    cli,
    largest_difference,
    metrics,
    process,
    refusal,
    tokenised_rows,
    vowel,
    write_audio,
    write_parquet,
)

from gepard_train.commands.cli import dispatch
from gepard_train.methods.config import FinetuneConfig, PretrainConfig
from gepard_train.pipeline import composing
from gepard_train.pipeline.recipes import planned_stages
from gepard_train.pipeline.records import StageRecord
from gepard_train.pipeline.registry import find_stage

REQUIRED = {
    "demo": {},
    "builtin": {},
    "pretrain": {},
    "voice": {"source": "in"},
    "polish": {"checkpoint": "builtin"},
    "full-finetune": {"source": "in"},
    "short-phrases": {"source": "in"},
    "vocabulary": {"source": "in", "terms": "terms.txt"},
    "new-language": {"source": "in", "language": "nl"},
}
TWO_STAGES = """
inputs: {source: , out: job}
stages:
  corpus: {command: dataset, source: $source, codec: builtin, out: $out/corpus}
  pretrain: {command: pretrain, corpus: $out/corpus, out: $out/pretrain}
  export: {command: merge, checkpoint: $out/pretrain/final, out: $out/final}
"""


def test_every_shipped_recipe_validates_at_full_size_and_names_what_it_needs():
    assert {path.stem for path in (ROOT / "recipes").iterdir()} == set(REQUIRED)
    for name, inputs in REQUIRED.items():
        assert "verify" in [stage.kind.name for stage in planned_stages(name, inputs)] or name == "demo"
        for left_out in inputs:
            assert f"{left_out}= is missing" in refusal(
                "run", {k: v for k, v in inputs.items() if k != left_out}, recipe=name
            )
    reference = {stage.name: stage.config for stage in planned_stages("pretrain", {})}["pretrain"]
    assert (reference.model.layers, reference.trainer.devices, reference.trainer.batch_size) == (14, 4, 512)


def test_finished_stages_are_skipped_and_a_change_redoes_only_what_depends_on_it(capsys):
    Path("mine.yaml").write_text(TWO_STAGES)
    source = write_parquet(Path("rows.parquet"), tokenised_rows(12))
    keys = {f"pretrain.{key}": value for key, value in (MICRO | {"trainer.steps": 2}).items()}
    keys |= {"recipe": "mine.yaml", "source": source}

    def redone(more=None, out="job"):
        marks = [Path(out, name) for name in ("corpus/corpus.json", "pretrain/run.json", "final/config.json")]
        before = [path.exists() and path.stat().st_mtime_ns for path in marks]
        cli("run", keys | (more or {}), out=out)
        return [path.parts[1] for path, time in zip(marks, before, strict=True) if path.stat().st_mtime_ns != time]

    assert redone() == ["corpus", "pretrain", "final"]
    printed, first = capsys.readouterr().out, Path("job/final/model.safetensors").read_bytes()
    assert redone() == [] and capsys.readouterr().out == printed
    assert redone({"pretrain.trainer.frame_budget": 999}) == [] == redone(out=shutil.copytree("job", "moved"))
    keys["pretrain.trainer.learning_rate"] = 0.01
    assert redone() == ["pretrain", "final"] and "trainer.learning_rate was 0.003" in capsys.readouterr().err
    assert Path("job/earlier/final/model.safetensors").read_bytes() == first
    write_parquet(source, tokenised_rows(14))
    assert redone() == ["corpus", "pretrain", "final"]
    assert json.loads(Path("job/earlier-2/corpus/corpus.json").read_text())["rows"] == 12


def test_a_typo_moves_nothing_and_a_replaced_recording_is_noticed():
    Path("mine.yaml").write_text(TWO_STAGES.partition("  pretrain")[0])
    for name in ("a", "b"):
        write_audio(Path(f"{name}/1.wav"), vowel(ord(name)))
        Path(f"{name}/list.csv").write_text("1.wav|Hello.\n")

    def corpus(*sources):
        dispatch(["run", "recipe=mine.yaml", "corpus.workers=1", *(f"source={source}" for source in sources)])
        return json.loads(Path("job/corpus/corpus.json").read_text())

    first = corpus("a/list.csv")
    assert (
        "does not exist" in refusal("run", recipe="mine.yaml", source="a/lsit.csv") and not Path("job/earlier").exists()
    )
    write_audio(Path("a/1.wav"), vowel(5))
    assert corpus("a/list.csv")["fingerprint"] != first["fingerprint"] and corpus("a", "b")["rows"] == 2


def test_what_a_late_stage_needs_is_checked_first():
    Path("in").mkdir()
    assert "terms=typo.txt does not" in refusal("run", recipe="vocabulary", source="in", terms="typo.txt")
    assert "Give your own with prompts=" in refusal(
        "run", recipe="short-phrases", source="in", spoken="es", prompts=None
    )
    Path("es.txt").write_text("Hola.")
    assert "only English" in refusal("run", recipe="short-phrases", source="in", spoken="es", prompts="es.txt")


def test_an_unfinished_stage_resumes_with_changed_keys(monkeypatch):
    Path("mine.yaml").write_text(TWO_STAGES)
    keys = {f"pretrain.{key}": value for key, value in (MICRO | {"trainer.steps": 2}).items()}
    keys |= {"recipe": "mine.yaml", "source": write_parquet(Path("rows.parquet"), tokenised_rows(12))}
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr("gepard_train.export.merge.finish_run", None)
        cli("run", keys)
    cli("run", keys | {"pretrain.trainer.steps": 3})
    assert Path("job/pretrain/checkpoint-2").is_dir() and not Path("job/earlier").exists()


def three_stages():
    Path("mine.yaml").write_text(TWO_STAGES)
    keys = {f"pretrain.{key}": value for key, value in (MICRO | {"trainer.steps": 2}).items()}
    return keys | {"recipe": "mine.yaml", "source": write_parquet(Path("rows.parquet"), tokenised_rows(12))}


def test_a_second_recipe_on_the_same_folder_is_refused_also_between_stages(monkeypatch):
    keys, write, said = three_stages(), StageRecord.write, []

    def then_another(self, result):
        write(self, result)
        if result and not said:
            said.append(process("run", keys).stderr)

    monkeypatch.setattr(StageRecord, "write", then_another)
    cli("run", keys)
    assert "Another process is writing to job" in said[0]


def test_a_recipe_goes_on_without_its_records():
    keys = three_stages()
    cli("run", keys)
    # As `cp -r job/* copy/` leaves it, and as a kill between a result and its record does.
    shutil.copytree("job", "copy", ignore=shutil.ignore_patterns(".*"))
    record = Path("job/.final.stage.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"printed": None}))
    for out in ("copy", "job"):
        cli("run", keys, out=out)
        assert largest_difference(f"{out}/final", f"{out}/earlier/final") == 0
        assert [path.name for path in Path(out, "earlier").iterdir()] == ["final"]


def test_a_key_means_the_same_in_a_recipe_as_in_a_command(capsys):
    def planned(recipe, *words):
        config = composing.from_arguments("run", find_stage("run").config_class, [f"recipe={recipe}", *words])
        return {stage.name: stage.config for stage in planned_stages(recipe, config.model_extra)}

    twice = ["out=a", "out=b", "source=x", "source=y", "finetune.lora.rank=2", "finetune.lora.rank=3"]
    voice = planned("voice", *twice, "checkpoint=builtin", "enrol.trainer.steps=50")
    assert (voice["finetune"].out, voice["finetune"].lora.rank, voice["corpus"].source) == (
        Path("b/finetune"),
        3,
        ["x", "y"],
    )
    assert voice["enrol"].trainer.steps == 50 and capsys.readouterr().err.count("given twice") == 2
    language = planned("new-language", "source=x", "language=nl", "replay=null", "eval.judges.recogniser=my/judge")
    assert list(language["corpus"].sources) == ["new"] and language["finetune"].listen.judges.recogniser == "my/judge"


def test_a_stage_that_is_added_can_be_placed():
    text = "extends: polish\nstages:\n  check: {command: verify, checkpoint: $checkpoint, %s}\n"
    for place, position in (("before: grpo", 1), ("after: eval", 3)):
        Path("mine.yaml").write_text(text % place)
        assert [stage.name for stage in planned_stages("mine.yaml", {"checkpoint": "builtin"})].index(
            "check"
        ) == position
    Path("mine.yaml").write_text(text % "after: nothing")
    assert "no other stage" in refusal("run", recipe="mine.yaml", checkpoint="builtin")


def test_a_users_folder_extends_our_configs_and_recipes():
    for name, text in {
        "model/small.yaml": "# @package _global_\ndefaults: [tiny, _self_]\nmodel: {layers: 6}\n",
        "model/broken.yaml": "defaults: [nowhere]\n",
        "finetune.yaml": "lora: {rank: 4, alpha: 4}\n",
        "recipes/voice.yaml": "extends: voice\ninputs: {out: ours}\nstages: {report: null, finetune: {lora.alpha: 8}}",
        "recipes/loop.yaml": "extends: back.yaml\n",
        "recipes/back.yaml": "extends: loop.yaml\n",
    }.items():
        Path("my conf", name).parent.mkdir(parents=True, exist_ok=True)
        Path("my conf", name).write_text(text)
    config = composing.from_arguments("pretrain", PretrainConfig, ["config_dir=my conf", "model=small", "corpus=c"])
    assert (config.model.layers, config.model.width, config.trainer.batch_size) == (6, 128, 24)
    stages = {stage.name: stage.config for stage in planned_stages("voice", {"source": "in"}, Path("my conf"))}
    assert "report" not in stages and stages["export"].out == Path("ours/final")
    assert (stages["finetune"].lora.rank, stages["finetune"].lora.alpha, stages["finetune"].trainer.min_steps) == (
        4,
        8,
        300,
    )
    assert "broken.yaml cannot be composed" in refusal("pretrain", config_dir="my conf", model="broken", corpus="c")
    assert "extends itself" in refusal("run", config_dir="my conf", recipe="loop")
    assert "is not a folder" in refusal("finetune", config_dir="nowhere", corpus="c")


@pytest.mark.parametrize("clips", [1, 7, 60, 400, 1_100, 6_400, 6_401, 10**7])
def test_batch_size_and_length_follow_the_data(clips):
    trainer = composing.build("finetune", FinetuneConfig, [("corpus", "c")]).trainer.sized_for(clips)
    steps = -(-clips // trainer.batch_size) * trainer.epochs
    assert steps >= 300 or (trainer.batch_size, trainer.epochs) == (4, 10)
    assert (trainer.batch_size, trainer.epochs) == (64, 3) if clips > 6_400 else steps < 700


def test_thresholds_are_refitted_from_an_evaluation(pretrained, corpus):
    Path("eval").mkdir()
    suggested = {"suggested_repetition": {"apply_below": 5, "target_text_tokens": 8}}
    Path("eval/results.json").write_text(json.dumps({"short_phrases": {"candidate": suggested}}))
    keys = {"repetition.fit_on": "eval", "repetition.target_text_tokens": 9, "trainer.steps": 1, "trainer.previews": 0}
    cli("finetune", keys | {"repetition.enabled": True}, checkpoint=pretrained, corpus=corpus, out="run")
    stored = json.loads(Path("run/final/gepard_config.json").read_text())["text_repetition"]
    assert (stored["enabled"], stored["apply_below"], stored["target_text_tokens"]) == (True, 5, 9)


@pytest.mark.full
@pytest.mark.parametrize("recipe", sorted(set(REQUIRED) - {"demo", "builtin"}))
def test_a_recipe_runs_from_end_to_end_at_the_tiny_size(recipe, pretrained, corpus):
    rng = np.random.default_rng(0)
    for number in range(24):
        write_audio(Path(f"in/{number}.wav"), vowel(number, 0.5 + number / 40))
        Path(f"in/{number}.txt").write_text(" ".join(rng.choice(WORDS, 3)))
    Path("terms.txt").write_text("Monday\n")
    Path("prompts.txt").write_text("yes.\nno.\nhold.\n")
    keys = REQUIRED[recipe] | {"out": "job"} | ({} if recipe == "pretrain" else {"skip": "doctor"})
    keys |= {
        "pretrain": {"source": "in", "model": "tiny", "codec": "builtin", "devices": 1},
        "new-language": {"checkpoint": pretrained / "final", "speech.clips": 8},
        "short-phrases": {"checkpoint": pretrained / "final", "prompts": "prompts.txt"},
    }.get(recipe, {"checkpoint": pretrained / "final"})
    judges = {"judges.recogniser": "openai/whisper-tiny", "judges.speaker": "resemblyzer"}
    # This model says no words, so a pair can come only from the gates of length and from the voice.
    gates = {
        "pairs.max_wer": 99,
        "pairs.min_gap": 0,
        "reward.nothing_heard": 0,
        "sample.min_cap": 8,
        "sample.max_cap": 8,
    }
    small = {"sample.rollouts": 4, "sample.voices_per_text": 2, "validation.repeats": 1, "reward.shortest": 0}
    group = {"sample.rollouts": 2, "sample.max_frames": 8, "trainer.batch_size": 1, "listen.limit": 1}
    for stage in planned_stages(recipe, REQUIRED[recipe]):
        own = {"trainer.steps": 2, "trainer.previews": 0} if hasattr(stage.config, "callbacks") else {}
        if stage.name == "eval":
            own = judges | {"limit": 1, "repeats": 1, "edges": "none", "sampling.max_frames": 12, "players": 1}
            own["judges.quality"] = recipe == "voice"
        # The recordings are vowels, and do not say their texts.
        own |= {"workers": 1, "validation_share": 0.3, "check": False} if stage.name == "corpus" else {}
        own |= {"distil.steps": 2, "distil.batch_size": 2, "listen.limit": 1} if stage.kind.name == "finetune" else {}
        own |= {"trainer.steps": 2, "listen.limit": 1} if stage.name == "enrol" else {}
        own |= {"trainer.batch_size": 2, "listen.limit": 2, "guidance.frames": 4} if stage.name == "distil" else {}
        own |= judges | gates | small if stage.name == "dpo" else {}
        own |= judges | group if stage.name == "grpo" else {}
        own |= {"listen.judges.speaker": "resemblyzer"} if hasattr(stage.config, "listen") else {}
        own |= {"listen.judges.recogniser": "openai/whisper-tiny"} if hasattr(stage.config, "listen") else {}
        keys |= {f"{stage.name}.{key}": value for key, value in own.items()}
    cli("run", keys, recipe=recipe)
    results = json.loads(Path("job/eval/results.json").read_text())
    final = Path("job/pretrain/final" if recipe == "pretrain" else "job/final")
    metadata, checks = (
        json.loads((final / "training_metadata.json").read_text()),
        {one["check"] for one in results["comparisons"]},
    )
    assert "general text" in checks and ("held-out text" in checks) == (recipe != "polish")
    assert ("terms" in checks) == (recipe == "vocabulary")
    assert recipe != "voice" or (
        metadata["voice"] and "against cloning" in checks and Path("job/corpus.html").is_file()
    )
    assert recipe != "short-phrases" or len(metrics(Path("job/dpo/round-1"))) == 2
    assert recipe != "new-language" or Path("job/own-speech.parquet").is_file()
