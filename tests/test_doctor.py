"""`doctor`: the machine's report, and the faults that it finds in a model."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from editing import set_key
from helpers import ROOT, altered, cli, refusal, without_stopping
from safetensors.numpy import load_file, save_file

import gepard_train
from gepard_train import fsq
from gepard_train.audio import builtin
from gepard_train.evaluation import machine, wiring
from gepard_train.evaluation.examination import Examination
from gepard_train.model.sources import builtin_folder, find_checkpoint
from gepard_train.pipeline.recipes import planned_stages
from gepard_train.scoring.config import Judges

RECIPE = """
inputs: {checkpoint: , out: job}
stages:
  doctor: {command: doctor, checkpoint: $checkpoint, quick: true, out: $out/doctor.json}
  export: {command: merge, checkpoint: $checkpoint, out: $out/final}
"""


def copy_of_builtin(folder="a secret place/model"):
    return Path(shutil.copytree(builtin_folder(), folder))


def with_shuffled_ids():
    folder = copy_of_builtin()
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    tokenizer["model"]["vocab"] = dict(
        zip(vocabulary, np.random.default_rng(0).permutation(len(vocabulary)).tolist(), strict=True)
    )
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def with_rotary_factor(factor):
    folder = copy_of_builtin()
    for key in ("partial_rotary_factor", "rope_parameters.partial_rotary_factor"):
        set_key(folder / "config.json", key, factor)
        set_key(folder / "gepard_config.json", f"backbone_config.{key}", factor)
    return folder


def with_heads_swapped(first, second):
    def swap(tensors):
        for part in ("weight", "bias"):
            one, other = (f"codebook_heads.{head}.{part}" for head in (first, second))
            tensors[one], tensors[other] = tensors[other], tensors[one]

    return altered("builtin", f"swapped-{first}-{second}", swap)


def examined(checkpoint):
    examination = Examination(find_checkpoint(checkpoint), Judges(), None, "cpu")
    examination.files()
    return examination


def outcomes(path="runs/doctor.json"):
    return {check["name"]: check["outcome"] for check in json.loads(Path(path).read_text())["checks"]}


def test_the_machines_report_really_imports_and_gives_a_fix_for_each_fault(capsys, monkeypatch):
    def model_info(_, repo, **__):
        if repo != "someone/there":
            raise OSError("404")

    Path("numba_cuda").mkdir()
    Path("numba_cuda/__init__.py").write_text("import json\njson.NPDatetime")
    Path("codec_library.py").write_text("import numba_cuda")
    monkeypatch.syspath_prepend(Path.cwd())
    modules = {"nemo": "codec_library", "eval": "json", "serve": "not_installed.at_all"}
    monkeypatch.setattr(machine, "EXTRAS", {extra: ((module,), "something") for extra, module in modules.items()})
    monkeypatch.setattr("huggingface_hub.HfApi.model_info", model_info)
    cli("doctor", models="[someone/there,someone/gone]")
    lines = capsys.readouterr().out.splitlines()
    fixes = {line.split()[1]: lines[number + 1] for number, line in enumerate(lines) if line.startswith("  NO")}
    assert "NPDatetime" in fixes["nemo:"] and "pip uninstall numba-cuda" in fixes["nemo:"]
    assert "pip install" in fixes["serve:"] and "[serve]" in fixes["serve:"] and "eval:" not in fixes
    assert "hf auth login" in fixes["someone/gone:"] and "  ok  someone/there: reachable" in lines
    assert not Path("runs").exists()


def test_mistakes_in_the_command_write_no_report():
    Path("mine.json").write_text("{}")
    assert "Add checkpoint=" in refusal("doctor", quick=True)
    assert "not a report of `doctor`" in refusal("doctor", checkpoint="builtin", out="mine.json")
    assert "does not exist" in refusal("doctor", checkpoint="./nowhere") and not Path("runs").exists()


def test_a_stored_report_is_known_as_one_and_replaced(monkeypatch):
    shutil.copy(ROOT / "tests/stored/doctor-v1.json", "report.json")
    monkeypatch.setattr("gepard_train.pipeline.doctor._QUICK", {"files": None})
    gepard_train.doctor("builtin", quick=True, out="report.json")
    assert outcomes("report.json") == {"files": "passed"}


def test_a_recipes_check_has_the_judges_of_its_training():
    Path("mine.yaml").write_text(RECIPE + "  tune: {command: finetune, checkpoint: $checkpoint, corpus: c}")
    for checkpoint in ("builtin", "nineninesix/gepard-1.0"):
        doctor, _, tune = planned_stages("mine.yaml", {"checkpoint": checkpoint})
        assert doctor.config.judges == tune.config.listen.judges


def test_the_weights_faults_are_told_apart_without_a_judge():
    sound = examined("builtin")
    assert [one.outcome for one in (sound.tokenizer(), sound.heads(), sound.rotary())] == ["passed"] * 3
    assert "where the built-in tokenizer gives" in examined(with_shuffled_ids()).tokenizer().text
    shutil.rmtree("a secret place")
    assert "Write 1.0 for every" in examined(with_rotary_factor(0.5)).rotary().fix
    with torch.no_grad():  # As distillation leaves a model, and more so.
        for parameter in sound._voice.model.decoder.code_heads.parameters():
            parameter *= 4
    del sound.predictions
    assert sound.heads().outcome == sound.rotary().outcome == "passed" and sound.predictions.loss > wiring.GUESSING
    for first, second in ((0, 4), (2, 3), (1, 29), (26, 31)):
        voice = gepard_train.load(with_heads_swapped(first, second), "cpu")
        found = wiring.Predictions(voice, *sound.transcripts_and_codes).swapped_heads()
        assert found == {first: second, second: first}


def test_an_unforeseen_error_is_reported_without_a_private_path(monkeypatch):
    folder = copy_of_builtin()

    def load(*_):
        raise KeyError(f"no {folder.absolute()}, {folder}/x or /home/someone/secret/y, with hf_{'t' * 34}")

    monkeypatch.setattr("gepard_train.evaluation.examination.load", load)
    assert "fails the check 'files': it fails with KeyError" in refusal("doctor", checkpoint=folder)
    report = Path("runs/doctor.json").read_text()
    assert not any(private in report for private in ("secret", "someone", "hf_t", str(Path.cwd()), str(Path.home())))
    assert "in load" in report and set(outcomes().values()) == {"failed", "not checked"}


@pytest.mark.full
def test_builtin_passes_every_check():
    result = gepard_train.doctor("builtin")
    assert result.summary == "builtin works on this machine. The report is runs/doctor.json."
    assert list(outcomes().values()) == ["passed"] * 13 and [path.name for path in Path().rglob("*.*")] == [
        "doctor.json"
    ]


@pytest.mark.full
def test_a_recipe_stops_at_shuffled_ids_and_goes_on_once_they_are_restored(capsys):
    Path("mine.yaml").write_text(RECIPE)
    keys = {"recipe": "mine.yaml", "checkpoint": with_shuffled_ids()}
    assert "fails the check 'tokenizer'" in refusal("run", keys) and not Path("job/final").exists()
    # This is what tells of a tokenizer whose ids are not known.
    assert "its tokenizer is not the one" in capsys.readouterr().out
    shutil.copy(builtin_folder() / "tokenizer.json", keys["checkpoint"])
    cli("run", keys)
    assert set(outcomes("job/doctor.json").values()) == {"passed"} and Path("job/final").is_dir()


@pytest.mark.full
@pytest.mark.parametrize(
    ("broken", "check", "cause"),
    [
        (lambda: with_rotary_factor(0.25), "rotary", "Write 1.0"),
        (lambda: with_heads_swapped(0, 4), "heads", "head 0 predicts channel 4"),
        (lambda: altered("builtin", "endless", without_stopping), "speech", "Its stop head is damaged"),
    ],
    ids=["rotary", "heads", "stop"],
)
def test_a_broken_model_is_named_with_its_cause(broken, check, cause):
    Path("one.txt").write_text("Please call me.")
    said = refusal("doctor", checkpoint=broken(), quick=True, texts="one.txt")
    assert f"fails the check '{check}'" in said and cause in said and "Also failed" not in said


@pytest.mark.full
@pytest.mark.parametrize(("survives", "check"), [(False, "codec"), (True, "speech")])
def test_a_codec_with_other_weights_is_found_even_if_recordings_survive_it(survives, check, monkeypatch):
    weights = load_file(builtin.WEIGHTS)
    for name in ("encoder.last.weight", "encoder.last.bias", "encoder.skip.weight", "encoder.skip.bias"):
        weights[name] = -weights[name]
    save_file(weights, "other.safetensors")
    monkeypatch.setattr(builtin.BuiltinCodec.__init__, "__defaults__", (Path("other.safetensors"),))
    if survives:  # That encoder mirrors every code, and this decoder mirrors it back.
        decode, highest = builtin.BuiltinCodec.decode, np.array(fsq.LEVELS, np.uint8) - 1
        monkeypatch.setattr(builtin.BuiltinCodec, "decode", lambda self, codes: decode(self, highest - codes))
    said = refusal("doctor", checkpoint="builtin", quick=True)
    assert f"fails the check '{check}'" in said and "other weights" in said


@pytest.mark.full
def test_a_trial_run_that_learns_nothing_fails(monkeypatch):
    monkeypatch.setattr("gepard_train.pipeline.doctor._THOROUGH", {"files": None, "training": "files"})
    monkeypatch.setattr("gepard_train.pipeline.doctor._STEPS", 2)
    monkeypatch.setattr(Examination, "unload", lambda _: None)
    monkeypatch.setattr(torch.optim.AdamW, "step", lambda *_: None)
    assert "fails the check 'training': 2 steps" in refusal("doctor", checkpoint="builtin")
