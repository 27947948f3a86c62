"""A run that listens to itself, and the recipe that hands over its result, in the toy language."""

import json
import shutil
from itertools import pairwise
from pathlib import Path

import pytest
from helpers import MICRO, WORDS, cli, largest_difference, metrics, refusal, report, tokenised_row, write_parquet
from hypothesis import given
from hypothesis import strategies as st
from test_resume import steps_saved, stop_at
from toy_speech import spoken, toy_corpus, use_toy_judges

import gepard_train
from gepard_train.scoring import table
from gepard_train.stages.hand_over import _was_chance
from gepard_train.training.history import History, StepFigures, read_history
from gepard_train.training.listening import Listener

TRAINER = {"trainer.steps": 60, "trainer.batch_size": 16, "trainer.learning_rate": 0.005, "trainer.previews": 0}
TRAINER |= {"trainer.precision": "fp32", "trainer.validate_every": 15, "repetition.enabled": False, "method": "full"}


@pytest.fixture
def keys(toy, monkeypatch, tmp_path):
    use_toy_judges(monkeypatch)
    Path("choosing.txt").write_text("\n".join(f"{a} {b}." for a, b in pairwise(WORDS[:8])))
    corpus = toy_corpus(tmp_path / "theirs", 200, speakers=[5], held_out=0.25)
    return TRAINER | {"checkpoint": toy / "run/final", "corpus": corpus, "listen": True, "listen.texts": "choosing.txt"}


def hearing(monkeypatch, figures):
    """Replaces the measurements with (WER, similarity) by step. The run still speaks, chooses and exports."""
    listen = Listener.listen

    def scripted(self, model, step):
        found = listen(self, model, step)
        self.history.steps[-1] = StepFigures(step, *figures[step])
        self.history.write(self._run)
        return found

    monkeypatch.setattr(Listener, "listen", scripted)


def history(*figures, from_nothing=False):
    return History(margin=0.02, from_nothing=from_nothing, steps=[StepFigures(n, *f) for n, f in enumerate(figures)])


def test_the_rule():
    steps = history((0.2, 0.6), (0.1, 0.7), (0.22, 0.8), (0.3, 0.9), (0.1, 0.95, None, 0.5))
    assert steps.best([1, 2, 3, 4]).step == 2 and steps.best([1, 3]).step == 1 and steps.best([]) is None
    assert history((0.2, 0.6), (0.5, 0.9), (0.4, 0.7)).best([1, 2]).step == 2
    assert history((0.2,), (0.1,), (0.15,)).best([1, 2]).step == 1
    assert history((1, 0.3), (0.7, 0.9), (0.2, 0.8), from_nothing=True).best([1, 2]).step == 2
    assert history((0.2,), (0.3,), (0.3,), (0.4,)).keeps_getting_worse(3)
    assert not history((0.2,), (0.5,), (0.4,), (0.3,)).keeps_getting_worse(3)


@given(st.lists(st.tuples(st.floats(0, 1), st.floats(0, 1)), min_size=2))
def test_rotation_never_loses_the_step_that_would_win(figures):
    kept = []
    for count in range(2, len(figures) + 1):
        kept = [history(*figures[:count]).best([*kept, count - 1]).step]
    assert kept == [history(*figures).best(range(1, len(figures))).step]


@pytest.mark.draws
def test_a_fine_tune_hears_itself_get_closer_and_trains_as_it_would_without(keys, capsys):
    cli("finetune", keys, out="run")
    heard = {line["step"]: line for line in metrics(Path("run")) if "wer" in line}
    assert list(heard) == [0, 15, 30, 45, 60] and heard[0]["similarity"] < 0.3 < 0.9 < heard[60]["similarity"]
    assert heard[60]["speaking_rate"] > 0 and heard[60]["run_on"] == 0
    rows = table.read(Path("run/listening/step-60.parquet"))
    assert len(rows) == 7 and sum(min(row["wer"], 1) for row in rows) / 7 == pytest.approx(heard[60]["wer"])
    assert "was the best" in capsys.readouterr().out and "The best step is" in Path("run/report.html").read_text()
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
        assert steps_saved("run")[-1] == 30 and "harder to understand than the start" in capsys.readouterr().out
    lower_rate = {"listen.patience": 2, "trainer.learning_rate": 1e-4}
    assert "would change nothing" in refusal("finetune", keys | lower_rate, out="run")
    cli("finetune", keys | {"listen.patience": "null"}, out="run")
    assert json.loads(Path("run/final/training_metadata.json").read_text())["global_step"] == 45


@pytest.mark.parametrize("cost", [1, 6, 15])
def test_listening_keeps_to_its_share_of_the_time(cost):
    listener = Listener.__new__(Listener)
    listener._listening = type("Listening", (), {"config": type("Config", (), {"time_share": 0.25})})
    listener.history = History(steps=[StepFigures(0, 0, seconds=cost)])
    for step in range(10, 101, 10):
        if step == 100 or listener.is_due(step, 100, 1.0):
            listener.history.steps.append(StepFigures(step, 0, seconds=cost))
    spent = cost * len(listener.history.steps)
    assert spent / (100 + spent) <= 0.25 and len(listener.history.steps) >= {1: 11, 6: 4, 15: 2}[cost]


def test_pretraining_listens_to_words_that_its_corpus_lacks(keys):
    Path("choosing.txt").write_text("Quixotic zebras!")
    own = {key: keys[key] for key in ("corpus", "listen", "listen.texts")}
    cli("pretrain", MICRO | own | {"trainer.steps": 2, "trainer.weight_decay": 0}, out="run")
    assert [one.step for one in read_history(Path("run")).steps] == [0, 2]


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


@pytest.fixture
def recipe(keys):
    own = {f"finetune.{key}": value for key, value in keys.items() if key not in ("checkpoint", "corpus")}
    sets = {"general": "none", "edges": "none", "short": "none", "judges.quality": False, "sampling.max_frames": 24}
    own |= {f"eval.{key}": value for key, value in (sets | {"players": 0}).items()}
    own |= {"corpus.audio.min_seconds": 0, "corpus.validation_share": 0.25, "skip": "report,enrol"}
    return own | {"recipe": "voice", "source": keys["corpus"], "checkpoint": keys["checkpoint"], "out": "job"}


def test_the_recipe_hands_over_a_good_fine_tune(recipe, capsys):
    recipe |= {"skip": "report", "enrol.trainer.steps": 2}
    cli("run", recipe)
    assert largest_difference("job/final", "job/finetune/final") == 0
    assert "1-before.wav" in capsys.readouterr().out.splitlines()[-1] and Path("job/samples/1-after.wav").is_file()
    cli("run", recipe | {"eval.judges.recogniser": "another/judge"})
    assert sorted(path.name for path in Path("job/earlier").iterdir() if path.name != "final") == ["eval"]


def test_the_recipe_hands_over_an_enrolled_voice_that_is_as_good_and_can_polish(recipe, monkeypatch):
    heard = {"base": (0, 0.5), "enrolment": (0, 0.9), "fine-tune": (0, 0.9)}
    figures = {way: StepFigures(0, *one) for way, one in heard.items()}
    monkeypatch.setattr("gepard_train.export.simplest.hear_the_ways", lambda *_: figures)
    polish = {"trainer.steps": 1, "trainer.batch_size": 1, "sample.rollouts": 2, "sample.max_frames": 9}
    polish |= {"reward.quality": 0, "listen.enabled": False, "trainer.previews": 0, "prompts": "choosing.txt"}
    recipe |= {"skip": "report,eval,samples", "enrol.trainer.steps": 2, "finetune.trainer.steps": 2, "polish": True}
    result = gepard_train.run(**recipe, **{f"polish.{key}": value for key, value in polish.items()})
    assert result.figures["handed_over"] == "enrolment" and Path("job/polish/final").is_dir()
    final = gepard_train.load("job/final", "cpu")
    assert final.prefix(None).equal(final.reference_prefix("job/enrolled.voice"))
    deaf = gepard_train.run(**recipe | {"finetune.listen": False, "polish": False, "out": "deaf"})
    assert deaf.figures["handed_over"] == "fine-tune" and not Path("deaf/enrolled.voice").exists()


@pytest.mark.parametrize("found_by", ["listening", "the evaluation"])
def test_the_recipe_never_hands_over_a_worse_model(recipe, found_by, monkeypatch, tmp_path, capsys):
    wer = 0.9 if found_by == "listening" else 0
    hearing(monkeypatch, {step: (wer if step else 0, step / 100) for step in range(0, 61, 15)})
    if found_by == "the evaluation":  # Every word gets the sound of the next one, and nothing checks the transcripts.
        rows = [tokenised_row(f"{a} {b}.", spoken([WORDS[8], WORDS[9]], 5 + n % 2), "s") for n, (a, b) in enumerate(
            (a, b) for a in WORDS[:8] for b in WORDS[:8])]  # fmt: skip
        for number, row in enumerate(rows):
            row["nano_layer_8"][0] = number
        recipe |= {"source": write_parquet(tmp_path / "wrong.parquet", rows), "corpus.check": False}
        recipe |= {"eval.out": "elsewhere"}
    for _ in range(2):
        cli("run", recipe)
        last_lines = "\n".join(capsys.readouterr().out.splitlines()[-3:])
        assert "was not good enough" in last_lines and str(Path("job/finetune/final")) in last_lines
    assert ("Its evaluation" in last_lines) == (found_by == "the evaluation")
    final, base = (gepard_train.load(path).model.state_dict() for path in ("job/final", recipe["checkpoint"]))
    assert [name for name in final if not final[name].equal(base[name])] == ["voice.null_prefix"]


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


@pytest.mark.parametrize(("rise", "handed_over"), [(0.04, "fine-tune"), (0.2, "base")])
def test_a_larger_evaluation_overrules_only_a_small_rise_in_listening(recipe, monkeypatch, rise, handed_over):
    hearing(monkeypatch, {step: (rise if step else 0, step / 100) for step in range(0, 61, 15)})
    for out, skip, expected in (("job", "report,enrol", handed_over), ("unevaluated", "report,enrol,eval", "base")):
        cli("run", recipe | {"skip": skip, "out": out})
        assert json.loads(Path(out, ".final.stage.json").read_text())["figures"]["handed_over"] == expected


@pytest.mark.parametrize(("on_few", "on_many", "overrules"), [(0.15, 0.11, True), (0.1, 0.15, False)])
def test_only_the_evaluations_largest_set_can_overrule_listening(on_few, on_many, overrules):
    sets = ((54, on_few), (454, on_many))
    found = {"comparisons": [{"measure": "WER", "count": n, "baseline": 0.1, "candidate": wer} for n, wer in sets]}
    start, chosen = StepFigures(0, wer=0.08), StepFigures(10, wer=0.11)
    history = History(texts=["One."] * 48, margin=0.02, steps=[start, chosen])
    assert _was_chance(chosen, history, found) == overrules
