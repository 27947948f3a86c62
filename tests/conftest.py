import os
from pathlib import Path

import pytest
from hypothesis import settings

from gepard_train import console

console.quieten_libraries()
os.environ.update(WANDB_MODE="offline", DO_NOT_TRACK="1", GLOO_SOCKET_IFNAME="lo")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

from helpers import MICRO, WORDS, cli, make_corpus, tokenised_rows  # noqa: E402
from toy_speech import toy_corpus  # noqa: E402


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _without_pages(request, monkeypatch):
    """Drawing a run's charts takes longer than most tests' training."""
    if not any(request.node.get_closest_marker(name) for name in ("full", "acceptance", "draws")):
        monkeypatch.setattr("gepard_train.training.page.write_page", lambda run: None)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return make_corpus(tmp_path_factory.mktemp("shared") / "corpus", tokenised_rows(96), validation_share=0.15)


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory, corpus):
    run = tmp_path_factory.mktemp("shared") / "pretrain"
    cli("pretrain", MICRO | {"trainer.steps": 80, "trainer.learning_rate": 0.01}, corpus=corpus, out=run)
    return run


@pytest.fixture(scope="session")
def speech():
    if not os.environ.get("GEPARD_SPEECH_DIR"):
        pytest.skip("GEPARD_SPEECH_DIR does not name a folder with kathleen/, an4/ and excerpts/")
    return Path(os.environ["GEPARD_SPEECH_DIR"])


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    """A folder with a corpus of the toy language, and a run that has really learnt it."""
    folder = tmp_path_factory.mktemp("toy")
    toy_corpus(folder / "corpus", 500)
    keys = {"trainer.steps": 400, "trainer.batch_size": 16, "trainer.learning_rate": 0.01, "data.code_jitter": 0}
    cli("pretrain", MICRO | keys | {"trainer.optimiser": "muon"}, corpus=folder / "corpus", out=folder / "run")
    (folder / "short.txt").write_text("\n".join(f"{word}." for word in WORDS[:8]))
    return folder
