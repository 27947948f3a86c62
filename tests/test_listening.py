"""A run that listens to itself, and the recipe that hands over its result, in the toy language."""

import json
import shutil
from itertools import pairwise, permutations
from pathlib import Path

import numpy as np
import pytest
import soundfile
from helpers import (
    MICRO,
    WORDS,
    cli,
    largest_difference,
    metrics,
    random_codes,
    refusal,
    report,
    tokenised_row,
    weights,
    write_parquet,
)
from test_resume import steps_saved, stop_at
from toy_speech import spoken, toy_corpus, use_toy_judges

import gepard_train
from gepard_train.pipeline.recipes import planned_stages
from gepard_train.scoring import table
from gepard_train.scoring.choice import Heard
from gepard_train.scoring.listening import Listener
from gepard_train.training.history import read_history

TRAINER = {"trainer.steps": 60, "trainer.batch_size": 16, "trainer.learning_rate": 0.005, "trainer.previews": 0}
TRAINER |= {"trainer.precision": "fp32", "trainer.validate_every": 15, "repetition.enabled": False, "method": "full"}
TRAINER |= {"distil": False, "data.textless_share": 0}


@pytest.fixture
def keys(toy, monkeypatch, tmp_path):
    use_toy_judges(monkeypatch)
    Path("choosing.txt").write_text("\n".join(f"{a} {b}." for a, b in pairwise(WORDS[:8])))
    corpus = toy_corpus(tmp_path / "theirs", 200, speakers=[5], held_out=0.25)
    return TRAINER | {"checkpoint": toy / "run/final", "corpus": corpus, "listen": True, "listen.texts": "choosing.txt"}


def hearing(monkeypatch, figures):
    """Replaces the measurements with (WER, similarity) by step. The run still speaks, chooses and exports."""
    hear = Listener.hear

    def scripted(self, model, step, *rest):
        return Heard(step, *figures[step], by_text={"none": []}), hear(self, model, step, *rest)[1]

    monkeypatch.setattr(Listener, "hear", scripted)


@pytest.mark.draws
def test_a_fine_tune_hears_itself_get_closer_and_trains_as_it_would_without(keys, capsys):
    cli("finetune", keys, out="run")
    heard = {line["step"]: line for line in metrics(Path("run")) if "wer" in line}
    assert list(heard) == [0, 15, 30, 45, 60] and heard[0]["similarity"] < 0.3 < 0.9 < heard[60]["similarity"]
    assert heard[60]["speaking_rate"] > 0 and heard[60]["run_on"] == 0
    rows = table.read(Path("run/listening/step-60.parquet"))
    assert len(rows) == 7 and sum(min(row["wer"], 1) for row in rows) / 7 == pytest.approx(heard[60]["wer"])
    verdict = capsys.readouterr().out.splitlines()[-1]
    assert "better than the start: speaker similarity" in verdict and verdict in Path("run/report.html").read_text()
    cli("finetune", keys | {"listen": False}, out="deaf")
    assert largest_difference("run/checkpoint-60", "deaf/checkpoint-60") == 0


def test_the_best_step_is_kept_and_exported_also_after_resuming(keys, monkeypatch):
    hearing(monkeypatch, {0: (0.2, 0.5), 15: (0.2, 0.8), 30: (0.5, 0.9), 45: (0.1, 0.7), 60: (0.1, 0.6)})
    keys |= {"trainer.keep": 1, "method": "lora"}
    stop_at(37, "finetune", keys, out="run")
    cli("finetune", keys, out="run")
    assert [one.step for one in read_history(Path("run")).steps] == [0, 15, 30, 45, 60]
    assert json.loads(Path("run/final/training_metadata.json").read_text())["global_step"] == 15
    cli("merge", checkpoint="run/checkpoint-15", out="step")
    cli("merge", checkpoint="run/adapter", out="adapter")
    assert largest_difference("run/final", "step") == largest_difference("run/final", "adapter") == 0


def test_a_run_that_keeps_getting_worse_stops_early_and_stays_stopped(keys, monkeypatch, capsys):
    hearing(monkeypatch, {0: (0.2, 0.5), 15: (0.4, 0.8), 30: (0.5, 0.9), 45: (0.1, 0.7), 60: (0.1, 0.6)})
    for _ in range(2):
        cli("finetune", keys | {"listen.patience": 2}, out="run")
        assert steps_saved("run")[-1] == 30 and "WER went from 20.0% to 40.0%" in capsys.readouterr().out
    lower_rate = {"listen.patience": 2, "trainer.learning_rate": 1e-4}
    assert "would change nothing" in refusal("finetune", keys | lower_rate, out="run")
    cli("finetune", keys | {"listen.patience": "null"}, out="run")
    assert json.loads(Path("run/final/training_metadata.json").read_text())["global_step"] == 45


def test_several_steps_are_heard_however_fast_it_trains(keys):
    del keys["trainer.validate_every"]
    cli("finetune", keys | {"trainer.steps": 6, "listen.times": 3}, out="run")
    assert [one.step for one in read_history(Path("run")).steps] == [0, 2, 4, 6]


def test_pretraining_listens_to_words_that_its_corpus_lacks(keys):
    Path("choosing.txt").write_text("Quixotic zebras!")
    own = {key: keys[key] for key in ("corpus", "listen", "listen.texts")}
    cli("pretrain", MICRO | own | {"trainer.steps": 2, "trainer.weight_decay": 0}, out="run")
    assert [one.step for one in read_history(Path("run")).steps] == [0, 1, 2]


def test_in_another_language_the_texts_that_choose_are_left_out_of_the_verdict(keys):
    del keys["listen.texts"]
    cli("finetune", keys | {"trainer.steps": 1, "listen.judges.language": "es"}, out="run")
    sets = {"general": "none", "edges": "none", "short": "none", "judges.quality": False, "sampling.max_frames": 12}
    cli("merge", checkpoint="run", out="elsewhere")
    cli("eval", sets, checkpoint="elsewhere", corpus=keys["corpus"], baseline="none", out="eval")
    judged = {clip["text"] for clip in json.loads(Path("eval/results.json").read_text())["clips"]}
    chose = set(read_history(Path("run")).texts)
    assert judged and chose and not judged & chose


def test_a_diverging_run_fails_and_a_lower_rate_then_takes_effect(keys):
    keys |= {"listen": False, "method": "lora"}
    assert "has diverged" in refusal("finetune", keys | {"trainer.learning_rate": 0.5}, out="run")
    often = keys | {"trainer.learning_rate": 0.5, "trainer.save_every": 1, "trainer.keep": 99}
    assert "has diverged" in refusal("finetune", often, out="saved often")
    losses = {line["step"]: line["code_loss"] for line in metrics(Path("saved often"))}
    assert all(losses[step] < 1.2 * losses[1] for step in steps_saved("saved often"))
    assert not Path("run/final").exists()
    cli("finetune", keys, out="run")
    cli("finetune", keys, out="fresh")
    assert largest_difference("run", "fresh") == 0
    recorded = Path("run/config.yaml").read_text()
    assert "would change nothing" in refusal("finetune", keys | {"trainer.learning_rate": 1e-4}, out="run")
    assert Path("run/config.yaml").read_text() == recorded


def test_a_healthy_run_on_easy_and_hard_sources_is_not_stopped(keys, toy, tmp_path):
    """The toy model knows its own corpus by heart, and can never learn noise."""
    rng = np.random.default_rng(0)
    noise = [tokenised_row(f"{WORDS[n % 8]} {n}.", random_codes(rng, 8), "noise") for n in range(60)]
    sources = {"sources.easy.path": toy / "corpus", "sources.easy.limit": 60}
    sources |= {"sources.hard.path": write_parquet(tmp_path / "noise.parquet", noise), "audio.min_seconds": 0}
    cli("dataset", sources, codec="builtin", out="mixed")
    keys |= {"listen": False, "method": "lora", "corpus": "mixed", "trainer.batch_size": 4, "trainer.steps": 30}
    for seed in range(4):
        cli("finetune", keys | {"trainer.learning_rate": 1e-5, "trainer.seed": seed}, out=f"run-{seed}")
    losses = [[line["code_loss"] for line in metrics(Path(f"run-{seed}"))] for seed in range(4)]
    # The mean did rise by more than the guard allows.
    assert any(np.mean(own[:count]) > 1.15 * np.mean(own[:4]) for own in losses for count in range(5, 20))


@pytest.fixture
def recipe(keys):
    own = {f"finetune.{key}": value for key, value in keys.items() if key not in ("checkpoint", "corpus")}
    sets = {"general": "none", "edges": "none", "short": "none", "judges.quality": False, "sampling.max_frames": 24}
    own |= {f"eval.{key}": value for key, value in (sets | {"players": 0}).items()}
    own |= {"corpus.audio.min_seconds": 0, "corpus.validation_share": 0.25, "skip": "report,enrol"}
    return own | {"recipe": "voice", "source": keys["corpus"], "checkpoint": keys["checkpoint"], "out": "job"}


def test_the_recipe_hands_over_a_good_fine_tune(recipe, capsys):
    recipe |= {"skip": "report", "enrol.only_under_seconds": 20}
    cli("run", recipe)
    assert largest_difference("job/final", "job/finetune/final") == 0 and not Path("job/enrolled.voice").exists()
    assert capsys.readouterr().out.splitlines()[-1].startswith("job/final is the trained model. Better: ")
    assert Path("job/samples/1-after.wav").is_file()
    cli("run", recipe | {"eval.judges.recogniser": "another/judge"})
    assert sorted(path.name for path in Path("job/earlier").iterdir() if path.name != "final") == ["eval"]


def harmful(monkeypatch):
    """Every trained step and every teacher is heard as far worse than the start."""
    hear = Listener.hear

    def scripted(self, model, step, *rest, **named):
        return Heard(step, 0.9 if self.start or step else 0.1, 0.5, failures=float(step > 0)), hear(
            self, model, step, *rest, **named
        )[1]

    monkeypatch.setattr(Listener, "hear", scripted)


def changed_tensors(checkpoint, start):
    ours, theirs = weights(checkpoint), weights(start)
    return [name for name in theirs if not ours[name].equal(theirs[name])]


def test_with_little_speech_an_enrolled_voice_is_the_fallback_and_a_polish_hides_nothing(recipe, monkeypatch):
    harmful(monkeypatch)
    polish = {"trainer.steps": 1, "trainer.batch_size": 1, "sample.rollouts": 2, "sample.max_frames": 9}
    polish |= {"listen.texts": "choosing.txt", "trainer.previews": 0, "prompts": "prompts.txt"}
    Path("prompts.txt").write_text("one.\nyes please.")
    recipe |= {"skip": "report,eval,samples", "enrol.trainer.steps": 2, "finetune.trainer.steps": 2, "polish": True}
    result = gepard_train.run(**recipe, **{f"polish.{key}": value for key, value in polish.items()})
    assert result.figures["handed_over"] == "enrolment" and "is the starting model, untrained" in result.summary
    final = gepard_train.load("job/final", "cpu")
    assert final.prefix(None).equal(final.reference_prefix("job/enrolled.voice"))


def test_the_fallback_keeps_a_named_voice_and_never_calls_the_start_trained(recipe, monkeypatch):
    harmful(monkeypatch)
    soundfile.write("mine.wav", np.random.default_rng(0).normal(0, 0.1, 44_100), 22_050)
    recipe |= {"skip": "report,eval,samples", "enrol.trainer.steps": 2, "finetune.trainer.steps": 2}
    assert "the voice 'mine.wav' cloned" in gepard_train.run(**recipe, voice="mine.wav").summary
    result = gepard_train.run(**recipe, voice="mine.wav", **{"export.fallback": None})
    assert result.figures["handed_over"] == "base" and "is the trained model" not in result.summary
    Path("notes").mkdir()
    Path("notes/mine.txt").write_text("Mine.")
    for _ in range(2):
        assert "notes" in refusal("run", recipe | {"export.out": "notes"}, voice="mine.wav")
    assert Path("notes/mine.txt").is_file()


SMALL = {"trainer.steps": 2, "trainer.batch_size": 2, "trainer.previews": 0, "listen.texts": "choosing.txt"}
ROLLOUTS = {"prompts": "prompts.txt", "sample.rollouts": 4, "sample.temperature": 3}
EACH = {
    "finetune": SMALL | {"distil.steps": 2, "distil.batch_size": 2, "distil.prompts": "prompts.txt"},
    "distil": SMALL | {"prompts": "prompts.txt"},
    "grpo": SMALL | ROLLOUTS | {"sample.max_frames": 9},
    "dpo": SMALL
    | ROLLOUTS
    | {"sample.min_cap": 9, "sample.max_cap": 9, "reward.shortest": 0, "pairs.min_gap": 0, "sample.temperature": 6},
}


@pytest.fixture
def prompts():
    Path("prompts.txt").write_text("\n".join(f"{a} {b}." for a, b in permutations(WORDS[:5], 2)))


@pytest.mark.parametrize("command", [*EACH, "dpo rounds=1"])
def test_a_command_that_does_harm_gives_the_starting_model_back(command, keys, prompts, monkeypatch, capsys):
    harmful(monkeypatch)
    name, _, rounds = command.partition(" rounds=")
    own = EACH[name] | ({"corpus": keys["corpus"], "voice": "none"} if name == "finetune" else {})
    cli(name, own | ({"rounds": 1} if rounds else {}), checkpoint=keys["checkpoint"], out="run")
    last_line = capsys.readouterr().out.splitlines()[-1]
    assert last_line.startswith("The result is the starting model") and "WER" in last_line
    assert changed_tensors("run/final", keys["checkpoint"]) == [] and not Path("run/adapter").exists()


@pytest.mark.parametrize("name", ["voice", "vocabulary", "full-finetune", "polish", "short-phrases", "new-language"])
def test_a_recipe_that_does_harm_gives_the_starting_model_back(name, keys, prompts, monkeypatch):
    harmful(monkeypatch)
    given = {"checkpoint": keys["checkpoint"]} | ({} if name == "polish" else {"source": keys["corpus"]})
    given |= {"vocabulary": {"terms": "prompts.txt"}, "new-language": {"language": "en", "replay": None}}.get(name, {})
    sets = {"general": "choosing.txt", "edges": "none", "short": "prompts.txt", "repeats": 1, "limit": 2, "players": 0}
    by_command = EACH | {"eval": sets | {"judges.quality": False, "sampling.max_frames": 9}, "inspect": {"players": 0}}
    by_command |= {"dataset": {"audio.min_seconds": 0}, "enrol": {"only_under_seconds": 1}}
    stages = {stage.name: by_command.get(stage.kind.name, {}) for stage in planned_stages(name, given)}
    result = gepard_train.run(name, out="job", **given, **stages)
    assert result.summary.startswith("job/final is the starting model, untrained") and "WER went from" in result.summary
    assert set(changed_tensors("job/final", keys["checkpoint"])) <= {"null_prefix"}


@pytest.mark.draws
def test_a_model_that_only_the_evaluation_finds_worse_is_not_handed_over(recipe, monkeypatch, tmp_path, capsys):
    hearing(monkeypatch, {step: (0, step / 100) for step in range(0, 61, 15)})
    # Every text gets the sound of two other words, and nothing checks the transcripts.
    texts = [f"{a} {b}." for a in WORDS[:8] for b in WORDS[:8]]
    rows = [tokenised_row(text, spoken(WORDS[8:10], 5 + n % 2), "s") for n, text in enumerate(texts)]
    for number, row in enumerate(rows):
        row["nano_layer_8"][0] = number
    recipe |= {"source": write_parquet(tmp_path / "wrong.parquet", rows), "corpus.check": False}
    for _ in range(2):
        cli("run", recipe | {"eval.out": "elsewhere"})
        verdict = capsys.readouterr().out.splitlines()[-2]
        assert "is the starting model" in verdict and "Worse: " in verdict and "job/finetune/final" in verdict
    assert changed_tensors("job/final", recipe["checkpoint"]) == ["null_prefix"]
    assert "The result is the starting model" in Path("elsewhere/report.html").read_text()
    assert Path("job/samples/1-after.wav").read_bytes() == Path("job/samples/1-before.wav").read_bytes()


def test_wrong_transcripts_are_set_aside_and_listed_and_too_many_stop_the_build(keys, capsys, monkeypatch):
    texts = [[WORDS[(n + step) % 12] for step in (0, 2, 5, 7)] for n in range(12)]

    def built(name, wrong):
        rows = [tokenised_row(" ".join(words), spoken(words, 1), "s") for words in texts]
        for number in wrong:
            rows[number]["text"] = "A completely different sentence about gulls."
        cli("dataset", source=write_parquet(Path(f"{name}.parquet"), rows), codec="builtin", check=True, out=name)
        return [row["line"] for row in report(Path(name))["rejected_rows"] if row["reason"] == "wrong transcript"]

    assert built("some", [2, 7]) == [3, 8] and "line 8: it reads 'A completely" in capsys.readouterr().err
    with pytest.raises(gepard_train.GepardError, match=r"Most transcripts \(12 of 12\)"):
        built("all", range(12))
    assert not Path("all").exists()
    shutil.rmtree("some")
    monkeypatch.setattr("gepard_train.audio.recogniser.Recogniser", None)  # What was heard is remembered.
    assert built("some", [2]) == [3]
