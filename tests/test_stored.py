"""What earlier releases wrote still opens, resumes and gives the same numbers."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
import yaml
from helpers import cli, column, largest_difference, metrics, refusal
from toy_speech import use_toy_judges

import gepard_train
from gepard_train import migrations
from gepard_train.audio.codecs import BUILTIN_ID
from gepard_train.corpus.config import TranscriptCheck
from gepard_train.corpus.phrases import Cut, read_cuts
from gepard_train.corpus.selection import TranscriptChecker
from gepard_train.corpus.store import Corpus
from gepard_train.methods.dpo.workspace import Workspace
from gepard_train.model.sources import read_run, saved_steps
from gepard_train.pipeline.presets import preset_of
from gepard_train.pipeline.recipes import planned_stages
from gepard_train.scoring import table
from gepard_train.training.history import read_history


@pytest.fixture(autouse=True)
def _unpacked(_in_a_scratch_folder):
    for path in Path(__file__).with_name("stored").glob("*.tar.xz"):
        with tarfile.open(path) as archive:
            archive.extractall(filter="data")


def test_the_corpus_and_the_checkpoint_open():
    assert column("corpus", "text")[:2] == ["Clip 0.", "Clip 1."]
    assert len(gepard_train.load("pretrain/final").generate("Clip 1.", max_frames=3).audio) >= 1_024


@pytest.mark.parametrize(("command", "run"), [("pretrain", "pretrain"), ("finetune", "finetune"), ("dpo-train", "dpo")])
def test_a_run_resumes_to_the_same_result(command, run):
    stored = shutil.copytree(run, "stored")
    for finished in ("final", "checkpoint-2"):
        shutil.rmtree(Path(run, finished))
    cli(command, config=f"{run}/config.yaml")
    assert metrics(Path(run))[-1]["loss"] == pytest.approx(metrics(Path(stored))[-1]["loss"], rel=1e-4)
    assert largest_difference(f"{run}/final", "stored/final") < 1e-4
    assert yaml.safe_load(Path(run, "config.yaml").read_text())["out"] == run


@pytest.mark.parametrize("run", ["finetune", "dpo"])
def test_an_adapter_merges_to_the_same_weights(run):
    cli("merge", checkpoint=f"{run}/adapter", out="merged")
    assert largest_difference("merged", f"{run}/final") < 1e-6


def test_rollouts_and_scores_give_the_same_pairs():
    stored = Workspace(Path("dpo")).pairs()
    for step in Path("dpo").glob("checkpoint-*"):
        shutil.rmtree(step)
    cli("dpo-pairs", config="dpo/config.yaml")
    again = Workspace(Path("dpo")).pairs()
    assert stored and [pair.chosen_reference for pair in again] == pytest.approx(
        [p.chosen_reference for p in stored], rel=1e-4
    )


# What made `old-job`. Its rate, rank and batch were that release's defaults, which small models no longer get.
OLD_JOB = {"recipe": "voice", "source": "corpus", "checkpoint": "pretrain/final", "out": "old-job"}
OLD_TRAINER = {"trainer.steps": 4, "trainer.optimiser": "muon", "trainer.save_every": 2, "trainer.previews": 0}
OLD_TRAINER |= {"trainer.precision": "fp32"}
OLD_EVAL = {"limit": 2, "repeats": 1, "edges": "none", "sampling.max_frames": 6, "players": 0, "judges.quality": False}


def test_a_run_keeps_its_recorded_settings_and_the_adamw_that_it_really_used():
    stored = shutil.copytree("old-job/finetune", "stored")
    for finished in ("final", "checkpoint-4"):
        shutil.rmtree(Path("old-job/finetune", finished))
    keys = OLD_TRAINER | {"trainer.min_steps": 300, "checkpoint": "pretrain/final", "corpus": "old-job/corpus"}
    cli("finetune", keys, out="old-job/finetune")
    cli("finetune", keys, out="new")
    assert largest_difference("old-job/finetune", stored) < 1e-6 and largest_difference("new", stored) > 1e-4


def test_a_finished_recipe_and_its_evaluation_are_not_redone(monkeypatch, capsys):
    use_toy_judges(monkeypatch)
    keys = {f"finetune.{key}": value for key, value in OLD_TRAINER.items()} | {"report.players": 0}
    keys |= {f"eval.{key}": value for key, value in OLD_EVAL.items()}
    cli("run", OLD_JOB | keys, out=shutil.move("old-job", "moved"))
    printed = capsys.readouterr()
    assert printed.err.count("Finished earlier") == 5 and not Path("moved/earlier").exists()
    assert "moved/eval/report.html" in printed.out and "old-job" not in printed.out
    monkeypatch.setattr("gepard_train.evaluation.checks.gather", None)
    cli(
        "eval",
        OLD_EVAL,
        checkpoint="moved/finetune/final",
        baseline="pretrain/final",
        corpus="moved/corpus",
        out="moved/eval",
    )
    assert capsys.readouterr().out.splitlines()[0] in printed.out


def test_a_key_that_the_old_record_lacks_takes_effect(monkeypatch):
    use_toy_judges(monkeypatch)
    keys = {f"finetune.{key}": value for key, value in OLD_TRAINER.items()} | {
        "skip": "corpus,report,finetune,eval,samples"
    }
    cli("run", OLD_JOB | keys | {"export.strength": 0.5, "export.fallback": "null"})
    assert largest_difference("old-job/final", "old-job/earlier/final") > 0


def test_what_a_run_and_the_transcript_check_heard_opens():
    history = read_history(Path("listened"))
    rows = table.read(Path("listened/listening/step-0.parquet"))
    assert [one.step for one in history.steps] == [0, 113] and history.most_promising([113]).wer == pytest.approx(
        0.234, abs=1e-3
    )
    assert [row["text"] for row in rows] == history.texts and len(rows) == 48
    assert len(TranscriptChecker(TranscriptCheck(), BUILTIN_ID, Path("listened/corpus"))._heard) == 64


def test_a_finished_dpo_run_refuses_a_key_that_it_has_no_record_of():
    assert "chosen_weight was 0.0" in refusal("dpo-train", config="dpo/config.yaml", chosen_weight=0.5)


def test_an_adapter_on_builtin_and_an_enrolled_voice_say_what_they_said():
    said, options = json.loads(Path("builtin-speech.json").read_text()), {"temperature": 0, "max_frames": 6}
    adapted, builtin = gepard_train.load("builtin-adapter", "cpu"), gepard_train.load("builtin", "cpu")
    assert adapted.generate("Hello there.", **options).codes.tolist() == said["codes"]
    assert builtin.generate("Hello there.", "cori.voice", **options).codes.tolist() == said["enrolled"]
    assert preset_of("builtin-adapter") == "builtin"


def test_a_recipe_that_was_stopped_in_its_fine_tune_goes_on_with_the_corpus_that_it_holds():
    trainer = {"steps": 4, "batch_size": 2, "previews": 0, "precision": "fp32"}
    keys = {
        "corpus": {"codec": "builtin", "check": False, "validation_share": 0},
        "skip": "report,doctor,enrol,eval,samples",
    }
    keys |= {"finetune": {"listen": False, "lora": {"rank": 1, "alpha": 2}, "trainer": trainer}}
    gepard_train.run("voice", source="cori.parquet", checkpoint="builtin", out="stopped-job", **keys)
    assert largest_difference("stopped-job/finetune/adapter", "builtin-adapter") < 1e-4
    assert not Path("stopped-job/earlier").exists() and Path("stopped-job/final").is_dir()
    # Started afresh, it takes today's settings and not the old run's.
    gepard_train.run("voice", source="cori.parquet", checkpoint="builtin", out="stopped-job", redo="finetune", **keys)
    assert yaml.safe_load(Path("stopped-job/finetune/config.yaml").read_text())["loss"]["temperature"] == 1


def test_a_small_models_stage_counts_by_the_settings_that_it_was_sized_to():
    run = Path("stopped-job/finetune")
    stored = json.loads(Path("stopped-job/.finetune.stage.json").read_text())
    assert stored["keys"]["loss.temperature"] == 1
    assert migrations.stage_keys(stored, read_run(run))["loss.temperature"] == 0.5


def test_a_run_that_saved_no_step_starts_afresh_on_the_users_recordings():
    run = Path("stopped-job/finetune")
    assert migrations.held_corpus(run, read_run(run))
    for step in saved_steps(run):
        shutil.rmtree(step)
    assert migrations.held_corpus(run, read_run(run)) is None


def test_a_shipped_recipes_choice_gives_way_to_what_a_run_began_with():
    def share(**given):
        keys = {"source": "cori.parquet", "checkpoint": "builtin", "language": "de"} | given
        (stage,) = (stage for stage in planned_stages("new-language", keys) if stage.name == "finetune")
        return stage.config.data.textless_share

    assert share(out="new") == 0.15 != share(out="stopped-job")
    assert share(out="stopped-job", **{"finetune.data.textless_share": 0.15}) == 0.15


def test_an_adapter_with_added_tokens_and_speakers_says_what_it_said():
    model, said = gepard_train.load("added/adapter", "cpu"), json.loads(Path("added/speech.json").read_text())
    speech = model.generate("Groß <laugh> one.", voice="speaker 1", temperature=0, max_frames=6)
    assert speech.codes.tolist() == said["codes"]


def test_cuts_and_scores_of_some_rollouts_open():
    assert read_cuts(Path("added"), Corpus("added/corpus")) == {0: (Cut(4, 3, 5),)}
    (row,) = table.read(Path("added/scores.parquet"))
    assert row["place"] == 2 and table.score_of(row).pitch_range == 7.5
