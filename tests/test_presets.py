"""What differs between models is in the presets, and is only numbers and the names of judges."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from helpers import cli, refusal

from gepard_train.commands.cli import dispatch
from gepard_train.model.sources import builtin_folder
from gepard_train.pipeline import composing
from gepard_train.pipeline.presets import preset_of
from gepard_train.settings import flattened

PUBLISHED = "nineninesix/gepard-1.0"
NEEDS = {"finetune": ["corpus=c"], "distil": [], "dpo": [], "grpo": [], "enrol": ["source=s"], "eval": []}
RECIPES = {"voice": ["source=s"], "polish": [], "short-phrases": ["source=s"], "full-finetune": ["source=s"]}
RECIPES |= {"vocabulary": ["source=s", "terms=t"], "new-language": ["source=s", "language=en"]}
JOBS = [[command, *keys] for command, keys in NEEDS.items()]
JOBS += [["run", f"recipe={name}", *keys] for name, keys in RECIPES.items()]


def printed(capsys, *words):
    capsys.readouterr()
    dispatch([*words, "--cfg"])
    return flattened(yaml.safe_load(capsys.readouterr().out))


@pytest.mark.parametrize("job", JOBS, ids=" ".join)
def test_builtin_and_the_published_model_differ_only_in_numbers_and_judges(job, capsys):
    small, large = (printed(capsys, *job, f"checkpoint={name}") for name in ("builtin", PUBLISHED))
    differing = {key for key in small | large if small[key] != large[key] and small[key] != "builtin"}
    judges = {key for key in differing if key.endswith(("recogniser", "judges.speaker", "transcriber"))}
    assert judges and all(type(side[key]) in (int, float) for key in differing - judges for side in (small, large))
    # A weight or a share of zero would switch a part of the method off.
    assert [key for key in differing if not small[key] or not large[key]] == []


def test_cfg_shows_what_will_run_and_a_given_key_wins(capsys, pretrained, corpus):
    keys = [f"checkpoint={pretrained}", f"corpus={corpus}", "trainer.steps=1", "trainer.previews=0", "listen=false"]
    shown = printed(capsys, "finetune", *keys)
    dispatch(["finetune", *keys])
    assert flattened(yaml.safe_load(Path("runs/finetune/config.yaml").read_text())) == shown
    assert shown["trainer.learning_rate"] == 1.6e-3
    assert printed(capsys, "finetune", *keys, "preset=gepard")["trainer.learning_rate"] == 2e-4
    given = printed(capsys, "finetune", *keys, "trainer.learning_rate=2e-4", "trainer.batch_size=16")
    assert (given["trainer.learning_rate"], given["trainer.min_steps"]) == (2e-4, None)
    assert "preset=large is not known" in refusal("finetune", checkpoint="builtin", corpus="c", preset="large")


def test_a_checkpoint_names_its_preset_and_passes_it_on(pretrained):
    cli("merge", checkpoint="builtin", out="copy")
    old = shutil.copytree(builtin_folder(), Path("old"))
    (old / "training_metadata.json").write_text(json.dumps({"schema_version": 1, "from_builtin": True}))
    names = ("builtin", "copy", "old", str(pretrained), PUBLISHED, "not-made-yet")
    assert list(map(preset_of, names)) == ["builtin", "builtin", "builtin", "tiny", "gepard", None]


def test_a_users_preset_builds_on_ours(capsys):
    Path("mine/preset").mkdir(parents=True)
    text = "# @package _global_\ndefaults: [gepard, override /judges: small, _self_]\ngrpo: {trainer: {steps: 7}}\n"
    Path("mine/preset/house.yaml").write_text(text)
    shown = printed(capsys, "grpo", "checkpoint=builtin", "config_dir=mine", "preset=house")
    assert (shown["trainer.steps"], shown["sample.rollouts"], shown["judges.speaker"]) == (7, 12, "resemblyzer")
    assert "house" in composing.choices("preset", Path("mine"))
