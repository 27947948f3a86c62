"""Stock vLLM on the CPU, in the environment that scripts/build_vllm_env.sh builds."""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from helpers import GOLDEN, ROOT, cli, enrolled_voice, make_corpus, missing, tokenised_rows, vowel, write_audio
from packaging.requirements import Requirement
from safetensors.torch import load_file, save_file
from servers import eventually, floats, is_same, served_by_the_command, spoken_whole

import gepard_train
from gepard_train.serving.on_vllm.tokens import HandlePool
from gepard_train.synthesis.inputs import Speaker

ON_THE_CPU = {
    "dtype": "float32",
    "enforce_eager": True,
    "block_size": 32,
    "kv_cache_memory_bytes": 64 << 20,
    "gpu_memory_utilization": 0.1,
    "compilation_config": {"custom_ops": ["none"]},
}
# Not in that environment. They are lent from this one, which changes no version there.
LENT = ("hydra-core", "omegaconf", "antlr4-python3-runtime", "peft", "accelerate", "threadpoolctl")
LENT += ("pytest", "pluggy", "iniconfig", "pyarrow", "rapidfuzz", "emoji", "unicode-rbnf", "chardet", "ftfy")
LENT += ("text2num", "whisper-normalizer", "indic-numtowords", "more-itertools", "anyascii")


def test_a_handle_has_one_owner():
    pool = HandlePool(5)
    first, second = pool.take(2), pool.take(2)
    with pytest.raises(RuntimeError):
        pool.take(2)
    pool.release(first)
    assert sorted(pool.take(3) + second) == [0, 1, 2, 3, 4] and not pool.free


@pytest.fixture(scope="module")
def python():
    path = Path(os.environ.get("GEPARD_VLLM_PYTHON", ROOT / ".venv-vllm/bin/python"))
    if not (ROOT / path).is_file():
        missing(f"{path} is not there; scripts/build_vllm_env.sh builds it")
    return str(ROOT / path)


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """Our package, really installed, so that vLLM finds the plugin by its entry point."""
    overlay = tmp_path_factory.mktemp("overlay")
    offline = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", "install", *offline, "--target", overlay, ROOT], check=True)
    for distribution in map(importlib.metadata.distribution, LENT):
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            (overlay / top).symlink_to(distribution.locate_file(top))
    return os.environ | {"PYTHONPATH": str(overlay), "VLLM_PLUGINS": "vllm_on_cpu,gepard", "OMP_NUM_THREADS": "1"}


@pytest.mark.full
def test_the_package_fits_the_versions_there_and_matches_the_golden_outputs(python, environment):
    listing = "import importlib.metadata as m, json; print(json.dumps({d.name: d.version for d in m.distributions()}))"
    there = {
        name.lower().replace("_", "-"): version
        for name, version in json.loads(subprocess.check_output([python, "-c", listing])).items()
    }
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    for wanted in map(Requirement, project["dependencies"] + extras["serve"] + extras["vllm"]):
        version = there.get(wanted.name.lower().replace("_", "-"))
        assert version is None or version in wanted.specifier, wanted
    assert there["transformers"] != importlib.metadata.version("transformers")
    golden = [python, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--noconftest", ROOT / "tests/test_golden.py"]
    subprocess.run(golden, env=environment, check=True)


@pytest.mark.full
def test_frames_equal_ours_through_chunked_prefill_preemption_and_reused_handles(python, environment):
    checkpoint = shutil.copytree(GOLDEN / "checkpoint", Path("checkpoint").resolve())
    tensors = load_file(checkpoint / "model.safetensors")
    tensors["stop_head.bias"] -= 0.8  # So that some requests stop, and others reach their cap.
    tensors["audio_embed_scale"] = tensors["audio_embed_scale"].reshape(())  # As some published checkpoints have it.
    save_file(tensors, checkpoint / "model.safetensors")
    save_file({name: -tensor for name, tensor in tensors.items()}, checkpoint / "stray.safetensors")
    tight = ON_THE_CPU | {"max_model_len": 160, "max_num_batched_tokens": 40, "num_gpu_blocks_override": 30}
    probe = [python, ROOT / "tests/vllm_probe.py", checkpoint, json.dumps(tight), "report.json"]
    done = subprocess.run(probe, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0 and "vllm_on_cpu refused" not in done.stderr, (
        done.stdout[-4_000:] + done.stderr[-4_000:]
    )
    print(report := json.loads(Path("report.json").read_text()))
    greedy, sampled, handles = report["greedy"], report["sampled"], report["handles"]
    assert greedy["different"] == 0 and greedy["frames"] >= 10 * handles and greedy["most at once"] == 14
    assert greedy["stopped"] and greedy["capped"] and greedy["distinct"] > 200
    for seen in (report["vllm"], report["vllm while sampling"]):
        assert seen["preemptions"] and seen["partial prefills"] and seen["partial resumes"]
    assert sampled["different"] == 0 and sampled["cancelled"] and report["repeats"] == [True, False]
    assert "not numbers" in report["fault"] and report["after the fault"]["different"] == 0
    assert greedy["free handles"] == sampled["free handles"] == report["after the fault"]["free handles"] == handles


@pytest.mark.full
def test_added_tokens_give_our_frames(python, environment):
    rows = [row | {"text": f"<laugh> groß {row['text']}"} for row in tokenised_rows(8, speakers=2)]
    keys = {"trainer.steps": 2, "trainer.previews": 0, "pronunciations": "letters"}
    cli("finetune", keys, checkpoint="builtin", corpus=make_corpus(Path("corpus"), rows, language="de"), out="run")
    voice, text = gepard_train.load("run/final", "cpu"), "Groß <laugh> one."
    assert [token for token in voice.prompt(text) if token >= 186] == [187, 186]  # The language, and the tag.
    keys = {"checkpoint": "run/final", "engine": "vllm", "trim_silence": False, "vllm_args": json.dumps(ON_THE_CPU)}
    with served_by_the_command([python, "-m", "gepard_train"], environment, **keys) as server:
        answer = server.speak(text, voice="speaker 1", seed=0)
    assert is_same(floats(answer.content), spoken_whole(voice, text, Speaker("speaker 1"), seed=0))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.full
def test_the_server_clones_and_takes_an_enrolled_voice_on_vllm_as_on_torch(python, environment, pretrained):
    references = [write_audio(Path(f"voices/{number}.wav"), vowel(number, 1)) for number in range(4)]
    text, voice = "Please hold one two three. Thanks, order ready Monday!", gepard_train.load(pretrained, "cpu")
    references.append(enrolled_voice(voice, Path("voices/4.voice")))
    keys = {"checkpoint": pretrained, "engine": "vllm", "voices": "voices", "trim_silence": False, "temperature": 0.8}
    # As on a GPU, vLLM's core has a process of its own. With so few handles, requests must wait for them.
    keys |= {"vllm_args": json.dumps(ON_THE_CPU), "vllm_handles": 500}
    separate = environment | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    with (
        served_by_the_command([python, "-m", "gepard_train"], separate, **keys) as server,
        ThreadPoolExecutor() as pool,
    ):
        with server.http.stream("POST", "/v1/audio/speech", json={"input": text * 50, "voice": "0"}) as abandoned:
            next(abandoned.iter_bytes())
        answers = pool.map(lambda seed: server.speak(text, voice=str(seed), seed=seed), range(5))
        for seed, answer in enumerate(answers):
            assert is_same(
                floats(answer.content), spoken_whole(voice, text, references[seed], seed=seed, temperature=0.8)
            )
        assert "no guidance" in server.speak(text, cfg_scale=3).text and server.becomes_idle()
        children = psutil.Process(server.pid).children(recursive=True)
        assert len(children) >= 2
        psutil.Process(server.pid).kill()
    assert eventually(lambda: not any(map(is_alive, children)))
