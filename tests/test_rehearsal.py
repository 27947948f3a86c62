"""The README's commands as they are written, against a Hub on loopback that has the published models' names."""

import json
import re
import shutil
import subprocess
import tempfile
import time
from collections import defaultdict
from contextlib import chdir, closing, suppress
from pathlib import Path

import psutil
import pytest
import soundfile
from helpers import COMMAND, WORDS, metrics, vowel, write_audio
from local_hub import local_hub
from published_models import GEPARD, UNUSED, published_repos
from servers import served_by_the_command
from test_manual import documented_commands
from test_nanocodec import archive  # noqa: F401

from gepard_train.pipeline.recipes import planned_stages
from gepard_train.training.history import read_history

README = {words[0]: words for page, words in documented_commands() if page == "README.md"}
# What Colab's free machines have.
MOST_GIGABYTES = 12
SIZES = [
    pytest.param(True, id="narrow", marks=pytest.mark.full),
    pytest.param(False, id="full-size", marks=pytest.mark.acceptance),
]
ONE_TEACHER = {"guidance.scales": 2, "guidance.weights": 1, "guidance.frames": 4000}
ONE_STEP = {"trainer.steps": 1, "trainer.batch_size": 2, "listen.limit": 1}
# For each command of a recipe. No model, judge, rate or method is changed, and nothing is switched off.
LIMITS = {
    # Nothing can be understood through a random codec. The check still hears every clip, and rejects none.
    "dataset": {"check.max_disagreement": 1, "validation_share": 0.3},
    "inspect": {"players": 1},
    "enrol": ONE_STEP,
    "finetune": ONE_STEP | ONE_TEACHER | {"trainer.previews": 1, "distil.steps": 1, "distil.batch_size": 2},
    "distil": ONE_STEP | ONE_TEACHER | {"trainer.previews": 1, "listen.limit": 2},
    # Nor does this model say any words, so a rollout is good if it stops in time.
    "dpo": ONE_STEP
    | {"trainer.previews": 1, "sample.limit": 2, "sample.voices_per_text": 1, "sample.rollouts": 6}
    | {"sample.min_cap": 4, "sample.max_cap": 4, "validation.prompts": "one.txt", "validation.repeats": 1}
    | {"pairs.max_wer": 99, "pairs.min_gap": 0, "reward.shortest": 0},
    "eval": {"limit": 1, "repeats": 1, "players": 1},
    "before-and-after": {"limit": 1},
}


def measured(*words):
    """Runs a command. Returns its status and its output, after checking the memory of all its processes together."""
    peaks, started = defaultdict(float), time.monotonic()
    with tempfile.NamedTemporaryFile("w") as log:
        running = psutil.Popen([*COMMAND, *words], stdout=log, stderr=subprocess.STDOUT)
        while running.poll() is None:
            *_, stage = words[0], *re.findall(r"^\[\d+/\d+\] (\S+)", Path(log.name).read_text(errors="replace"), re.M)
            with suppress(psutil.Error):
                held = sum(one.memory_info().rss for one in (running, *running.children(recursive=True)))
                peaks[stage] = max(peaks[stage], held / 1e9)
            time.sleep(0.2)
        said = Path(log.name).read_text()
    listed = ", ".join(f"{stage} {peak:.1f}" for stage, peak in peaks.items())
    print(f"{said}\n{' '.join(words[:2])} took {time.monotonic() - started:.0f} s. Peak GB: {listed}")
    assert "Traceback" not in said and max(peaks.values()) < MOST_GIGABYTES
    return running.returncode, said


def checks(report):
    return {check["name"]: check["outcome"] for check in json.loads(Path(report).read_text())["checks"]}


def run_recipe(name, count, seconds, is_stopped_first):
    """Returns the keys that it took."""
    for number in range(count):
        write_audio(Path(f"my-recordings/{number}.wav"), vowel(0, seconds + number / 50))
        Path(f"my-recordings/{number}.txt").write_text(f"{WORDS[number]} please.")
    Path("one.txt").write_text("Got it.")
    stages = planned_stages(name, {"source": "my-recordings"})
    words = [word.replace("recipe=voice", f"recipe={name}") for word in README["run"]]
    words += [f"{one.name}.{key}={value}" for one in stages for key, value in LIMITS.get(one.kind.name, {}).items()]
    for stage in (one for one in stages if one.kind.name == "doctor"):
        if is_stopped_first:  # These weights are garbage, and the job must say so before it trains.
            status, said = measured(*words)
            assert status == 1 and f"skip={stage.name}" in said and checks(stage.out)["codec"] == "failed"
            assert not list(Path("runs").rglob("run.json"))
        words.append(f"skip={stage.name}")
    assert measured(*words)[0] == 0
    assert json.loads(Path(f"runs/{name}/eval/results.json").read_text())["verdict"]
    return words


@pytest.fixture(scope="module")
def repos(is_narrow, request, tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("repos")):
        written = published_repos(is_narrow, None if is_narrow else request.getfixturevalue("archive"))
    yield {name: folder / place for name, place in written.items()}
    shutil.rmtree(folder)


@pytest.fixture
def hub(repos, monkeypatch, tmp_path):
    with local_hub(repos, monkeypatch, tmp_path / "home") as server:
        yield server
    assert server.fetched >= {"model.safetensors", "pytorch_model.bin"} and not server.fetched & set(UNUSED)
    for weights in (*Path("runs").rglob("*.safetensors"), *Path("home").rglob("blobs/*")):  # Many gigabytes.
        weights.unlink()


@pytest.mark.parametrize("is_narrow", SIZES, scope="module")
def test_the_readmes_job_from_recordings_to_a_served_voice(hub, is_narrow):
    # Enrolment takes 15 s of speech, which is much for the codec in CI.
    words = run_recipe("voice", 8, 0.5 if is_narrow else 1.9, is_stopped_first=True)
    assert [heard.step for heard in read_history(Path("runs/voice/finetune")).steps] == [0, 1]
    assert Path("runs/voice/enrolled.voice").is_file() != is_narrow and Path("runs/voice/samples/1-after.wav").is_file()
    if is_narrow:  # In CI, test_manual.py and test_nanocodec.py run the rest.
        return
    assert measured(*README["speak"])[0] == 0 and soundfile.info("got-it.wav").frames >= 1_024
    with served_by_the_command(**dict(key.split("=") for key in README["serve"][1:])) as server, closing(server):
        assert server.speak("Got it.", trim_silence=False).raise_for_status().content

    # No guidance helps random weights, so the job has distilled none. A dry run does, with all its models in memory.
    keys = [word.removeprefix("finetune.") for word in words if word.startswith("finetune.")]
    assert measured("finetune", "corpus=runs/voice/corpus", "dry_run=true", *keys)[0] == 0


@pytest.mark.parametrize("is_narrow", SIZES, scope="module")
def test_short_phrases(hub):
    run_recipe("short-phrases", 8, 0.5, is_stopped_first=False)
    assert metrics(Path("runs/short-phrases/dpo/round-1"))[-1]["gradient_norm"] > 0
    assert Path("runs/short-phrases/final/model.safetensors").is_file()


@pytest.mark.parametrize("is_narrow", SIZES[1:], scope="module")
def test_doctor_finds_all_but_the_random_weights_in_order(hub):
    status, said = measured("doctor", f"checkpoint={GEPARD}")
    found = checks("runs/doctor.json")
    assert status == 1 and "The codec has other weights" in said and found["speech"] == "not checked"
    assert {found[name] for name in ("files", "tokenizer", "libraries", "recogniser", "training", "export")} == {
        "passed"
    }
