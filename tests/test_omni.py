"""Our exports in the official vLLM-Omni, straight from their folders."""

import math
import os
import re
import subprocess
from pathlib import Path

import pytest
from helpers import MICRO, ROOT, cli, make_corpus, missing, tokenised_rows
from test_full_size import SHAPES, folder  # noqa: F401
from test_preference import keys  # noqa: F401

from gepard_train.export import omni
from gepard_train.export.contents import find_contents
from gepard_train.model.config import read_metadata

pytestmark = pytest.mark.full


@pytest.fixture
def python(monkeypatch):
    path = os.environ.get(omni.PYTHON_VARIABLE) or str(ROOT / ".venv-vllm/bin/python")
    if not Path(path).is_file():
        missing(f"{path} is not there; scripts/build_vllm_env.sh builds it")
    speak = omni.speak

    def speak_on_loopback(*arguments):
        result = speak(*arguments)
        assert "vllm_on_cpu refused" not in result["log"]
        return result

    monkeypatch.setattr(omni, "speak", speak_on_loopback)
    return path


def assert_omni_speaks_as_we_do(checkpoint, python, capsys):
    cli("verify", checkpoint=checkpoint, engine="vllm", python=python)
    said = capsys.readouterr().out
    print(said)
    assert "vLLM-Omni 0.30.0 loaded all" in said and "equal ours for 6 of 6 texts (" in said
    frames, stops, together = map(int, re.search(r"(\d+) frames, (\d+) stops, (\d+) requests", said).groups())
    assert frames > 18 and stops >= 3 and together >= 2


def test_a_pretrained_model_without_cloning(corpus, python, capsys):
    given = MICRO | {"trainer.steps": 80, "trainer.learning_rate": 0.01, "model.compressor.num_queries": 0}
    cli("pretrain", given, corpus=corpus, out="run")
    assert_omni_speaks_as_we_do("run/final", python, capsys)


def test_a_lora_fine_tune_with_its_voice_repetition_and_language(pretrained, python, capsys):
    corpus = make_corpus(Path("corpus"), tokenised_rows(32, speakers=1), language="nl")
    given = {"trainer.steps": 20, "trainer.learning_rate": 3e-3, "trainer.previews": 0, "trainer.batch_size": 8}
    cli("finetune", given, checkpoint=pretrained, corpus=corpus, out="run")
    assert read_metadata(Path("run/final"))["voice"]["name"] == "speaker 0"
    assert_omni_speaks_as_we_do("run/final", python, capsys)


def test_a_dpo_result(keys, python, capsys):  # noqa: F811
    cli("dpo", keys, out="run")
    assert_omni_speaks_as_we_do("run/final", python, capsys)


def test_the_full_size_loads_in_bf16_with_every_parameter_accounted_for(folder, python):  # noqa: F811
    cli("merge", checkpoint=folder / "checkpoint", out=folder / "export")
    result = omni.speak(python, find_contents(str(folder / "export"), with_weights=True), ["Yes."], 2, "bfloat16")
    served = [shape for name, shape in SHAPES.items() if not name.startswith(("ref_compressor.", "supcon_head."))]
    print(f"Omni loaded {result['parameters']:,} parameters.")
    assert result["unloaded"] == [] and result["parameters"] == sum(map(math.prod, served))
    assert len(result["spoken"][0]["codes"][0]) == 32


def test_the_environment_refuses_whatever_is_not_loopback(python):
    # The guard is given the events directly, so that no packet depends on its working.
    script = """
import socket, sys
for host in ("127.0.0.1", "192.0.2.1", "name.invalid"):
    for event in (("socket.connect", socket.socket(), (host, 80)), ("socket.getaddrinfo", host, 80, 0, 0, 0)):
        try:
            sys.audit(*event)
            print("allowed")
        except PermissionError:
            print("refused")
"""
    assert subprocess.check_output([python, "-c", script], text=True).split() == ["allowed"] * 2 + ["refused"] * 4
