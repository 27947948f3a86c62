"""The stages from Python, users' own functions, and what Hydra's users expect of the command line."""

import json
import pickle
import shutil
from functools import partial
from pathlib import Path

import pytest
import yaml
from helpers import MICRO, cli, largest_difference, metrics, refusal, tokenised_rows, write_parquet
from test_recipes import TWO_STAGES
from toy_speech import use_toy_judges

import gepard_train
from gepard_train import GepardError
from gepard_train.commands import multirun
from gepard_train.commands.cli import dispatch
from gepard_train.methods.dpo.workspace import Workspace
from gepard_train.pipeline.registry import find_stage
from gepard_train.scoring.choice import Goal, Heard, best
from gepard_train.user_functions import user_function

TRAINER = {"steps": 2, "previews": 0, "precision": "fp32"}
QUICK = [f"trainer.{key}={value}" for key, value in TRAINER.items()] + ["listen=false"]


def test_the_functions_chain_and_equal_the_commands(pretrained):
    seen = []

    def count_frames(validation):
        seen.append((validation.step, validation.metrics["validation_loss"]))
        return {"frames": len(validation.model.generate("yes", max_frames=1).codes)}

    rows = tokenised_rows(60)
    corpus = gepard_train.dataset(
        write_parquet(Path("rows.parquet"), rows),
        codec="builtin",
        filter=lambda clip: "yes" not in clip.text,
        validation_share=0.3,
        out=Path("corpus"),
    )
    assert corpus.figures["clips"] == sum("yes" not in row["text"] for row in rows) < 60
    tuned = gepard_train.finetune(
        corpus.out, checkpoint=pretrained, listen=False, trainer=TRAINER, callbacks=[count_frames], out="a"
    )
    assert seen == [(2, tuned.figures["validation_loss"])] and metrics(tuned.out)[-1]["count_frames/frames"] == 1
    dispatch(["finetune", "corpus=corpus", f"checkpoint={pretrained}", "out=b", *QUICK])
    assert largest_difference(gepard_train.merge(tuned.out, out="merged").out, "b") == 0


def test_mistakes_raise_our_error(corpus):
    with pytest.raises(GepardError, match=r"Did you mean 'trainer\.steps'"):
        gepard_train.pretrain(corpus, trainer={"stesp": 1})
    Path("file").touch()
    with pytest.raises(GepardError, match="Check the path"):
        gepard_train.pretrain(corpus, out="file/run", **MICRO)
    assert "has no function g" in refusal("dataset", source=corpus, filter="json:g")
    assert "gone.py cannot be loaded" in refusal("dataset", source=corpus, filter="gone.py:keep")


def test_a_reward_named_in_a_config_steers_dpo_and_an_edit_is_noticed(toy, monkeypatch):
    use_toy_judges(monkeypatch)
    Path("mine.py").write_text("def higher(clip):\n    return 50 * clip.audio[1]\n")
    Path("prompts.txt").write_text("yes no.\none two.\nthree please.\n")
    keys = {"prompts": "prompts.txt", "sample": {"temperature": 4.0, "min_cap": 20, "max_cap": 20}, "trainer": TRAINER}
    keys |= {
        "pairs": {"max_wer": 99, "min_gap": 2.5},
        "reward": {"shortest": 0, "nothing_heard": 0},
        "rewards": ["mine.py:higher"],
        "out": "dpo",
        "listen": False,
    }
    gepard_train.dpo(toy / "run/final", **keys)
    pairs = Workspace(Path("dpo")).pairs()
    assert pairs and all(pair.chosen.codes[0, 1] > pair.rejected.codes[0, 1] for pair in pairs)
    assert yaml.safe_load(Path("dpo/config.yaml").read_text())["rewards"] == ["mine.py:higher"]
    Path("mine.py").write_text("def higher(clip):\n    return -5 * clip.seconds  # Not any more.\n")
    monkeypatch.setattr("linecache.cache", {})
    with pytest.raises(GepardError, match="rewards was"):
        gepard_train.dpo(toy / "run/final", **keys)


def paced(clip, target=14):
    return -abs(len(clip.text) / clip.seconds - target)


def test_functions_are_told_apart_by_their_constants_and_need_names_of_their_own(corpus):
    def closure(target):
        return lambda clip: paced(clip, target)

    functions = [paced, partial(paced, target=1), partial(paced, target=2), closure(1), closure(2), closure(2)]
    assert len({user_function(function).identity for function in functions}) == 5
    assert pickle.loads(pickle.dumps(user_function(paced))).function is paced
    with pytest.raises(GepardError, match="Other processes cannot load"):
        pickle.dumps(user_function(functions[1]))
    with pytest.raises(GepardError, match="two functions are called <lambda>"):
        gepard_train.pretrain(corpus, callbacks=functions[3:5])


def test_rounds_are_chosen_by_a_users_reward_among_those_that_are_no_worse():
    figures = [(0.1, 0.1, 0), (0.11, 0.1, 2), (0.3, 0.1, 9), (0.05, 0.1, 1)]
    start, *rounds = (
        Heard(n, wer, failures=failures, reward=reward) for n, (failures, wer, reward) in enumerate(figures)
    )
    assert [best(rounds, start, Goal(aims=aims)).step for aims in (["reward", "failures"], ["failures", "wer"])] == [
        1,
        3,
    ]


def test_a_sweep_of_speech_can_be_given_again_with_one_more_value(pretrained):
    Path("texts.txt").write_text("yes.\nno.\n")
    shared = ["speak", "-m", f"checkpoint={pretrained}", "texts=texts.txt", "max_frames=3", "out=sweep"]
    dispatch([*shared, "temperature=0.3,0.7"])
    first = Path("sweep/temperature=0.3/0001.wav").stat().st_mtime_ns
    dispatch([*shared, "temperature=0.3,0.7,0.9"])
    assert len(list(Path("sweep").glob("*/*.wav"))) == 6
    assert Path("sweep/temperature=0.3/0001.wav").stat().st_mtime_ns == first


def test_a_users_measure_is_reported_and_must_be_a_number(toy, monkeypatch):
    use_toy_judges(monkeypatch)
    keys = {"general": "none", "edges": "none", "short": "none", "limit": 4, "players": 0, "judges": {"quality": False}}

    def samples(clip):
        return len(clip.audio) / clip.sample_rate

    found = gepard_train.evaluate(toy / "run", corpus=toy / "corpus", measures=[samples], out="eval", **keys)
    results = json.loads((found.out / "results.json").read_text())
    seconds = [clip["seconds"] for clip in results["clips"] if clip["system"] == "candidate"]
    assert results["comparisons"][-1]["candidate"] == pytest.approx(sum(seconds) / 4) and "wer" in found.figures
    with pytest.raises(GepardError, match="return a finite number"):
        gepard_train.evaluate(toy / "run", corpus=toy / "corpus", measures=[lambda clip: None], out="other", **keys)


def test_a_sweep_of_two_ranks_ends_in_one_table(pretrained, corpus, capsys):
    shared = [f"checkpoint={pretrained}", f"corpus={corpus}", "lora.targets=q_proj,v_proj", "out=sweep", *QUICK]
    dispatch(["finetune", "--multirun", "lora.rank=2,4", *shared])
    heading, *rows = capsys.readouterr().out.splitlines()[-3:]
    assert heading.split()[:3] == ["lora.rank", "step", "validation_loss"] and [row[0] for row in rows] == ["2", "4"]
    for rank in (2, 4):
        adapter = json.loads(Path(f"sweep/lora.rank={rank}/adapter/adapter_config.json").read_text())
        assert (adapter["r"], sorted(adapter["target_modules"])) == (rank, ["q_proj", "v_proj"])
    with pytest.raises(GepardError, match=r"lora\.rank=zero"):
        dispatch(["finetune", "-m", "lora.rank=8,zero", *shared])
    assert not Path("sweep/lora.rank=8").exists()


@pytest.mark.parametrize(
    ("command", "argument", "values"),
    [
        ("finetune", "lora.targets=[q_proj],[q_proj,v_proj]", ["[q_proj]", "[q_proj,v_proj]"]),
        ("finetune", "lora.targets=q_proj,v_proj", None),
        ("finetune", "lora.layers=0,1", None),
        ("dataset", "source=a,b", None),
        ("speak", r"text=Well\, yes.,No.", ["Well, yes.", "No."]),
        ("run", "finetune.lora.rank=8,16", ["8", "16"]),
        ("run", "finetune.lora.targets=q_proj,v_proj", None),
        ("run", "source=a,b", None),
        ("run", "source=[a],[b]", ["[a]", "[b]"]),
    ],
)
def test_what_is_swept(command, argument, values):
    shared, swept = multirun.split(find_stage(command), ["recipe=voice", argument])
    assert swept == ({argument.partition("=")[0]: values} if values else {}) and (argument in shared) == (not values)


def test_cfg_prints_a_config_that_runs_and_a_repeated_key_warns(pretrained, corpus, capsys):
    dispatch(["finetune", "--cfg", "job", "checkpoint=other", f"checkpoint={pretrained}", f"corpus={corpus}", *QUICK])
    printed = capsys.readouterr()
    assert "checkpoint= was given twice" in printed.err and not Path("runs").exists()
    Path("mine.yaml").write_text(printed.out)
    cli("finetune", config="mine.yaml")
    assert yaml.safe_load(Path("runs/finetune/config.yaml").read_text()) == yaml.safe_load(printed.out)


def test_a_recipe_explains_itself(capsys):
    dispatch(["run", "recipe=vocabulary", "--help"])
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "export hand-over" in lines and lines[2].startswith("Makes the model say your names")
    assert any(line.startswith("source= Recordings of sentences") and line.endswith("Required.") for line in lines)


def test_stopping_after_skipping_redoing_and_moving(capsys):
    Path("mine.yaml").write_text(TWO_STAGES)
    keys = {"source": write_parquet(Path("rows.parquet"), tokenised_rows(12)), "pretrain": MICRO | {"trainer.steps": 2}}
    assert gepard_train.run("mine.yaml", stop_after="corpus", **keys).out == Path("job")
    assert not Path("job/pretrain").exists()
    assert gepard_train.run("mine.yaml", skip="export", **keys).figures["step"] == 2 and not Path("job/final").exists()
    gepard_train.run("mine.yaml", redo="pretrain", corpus={"workers": 1}, **keys)
    assert [path.name for path in Path("job/earlier").glob("[!.]*")] == ["pretrain"] and Path("job/final").is_dir()
    capsys.readouterr()
    assert gepard_train.run("mine.yaml", out=shutil.move("job", "new place"), **keys).figures["step"] == 2
    printed = capsys.readouterr().out
    assert "new place/final" in printed and "new place/pretrain/report.html" in printed and " job/" not in printed
    assert "Did you mean 'export'" in refusal("run", recipe="mine.yaml", source="rows.parquet", skip="exprot")


def test_a_callback_speaks_in_a_bf16_run(corpus, pretrained):
    frames = []

    def speak(validation):
        frames.append(len(validation.model.generate("One.", seed=0, max_frames=3).codes))

    trainer = {"steps": 1, "precision": "bf16", "previews": 0}
    gepard_train.finetune(corpus, checkpoint=pretrained, listen=False, trainer=trainer, callbacks=[speak], out="a")
    assert frames and all(frames)
