"""The command that `verify` prints, and proof that the engine comparison can fail."""

import io
import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest
import soundfile
from editing import ABSENT, set_key, tensors_of
from helpers import ROOT, cli, wait_for
from test_omni import python  # noqa: F401

import gepard_train
from gepard_train import GepardError
from gepard_train.audio.codecs import NANOCODEC_ID
from gepard_train.export import agreement, omni
from gepard_train.export.contents import find_contents

pytestmark = pytest.mark.acceptance
ON_CPU = {"devices": "cpu", "async_scheduling": False, "compilation_config": {"custom_ops": ["none"]}}
ON_CPU |= {"block_size": 32, "kv_cache_memory_bytes": 64 << 20, "gpu_memory_utilization": 0.1}


@pytest.fixture
def export(pretrained):
    return Path(shutil.copytree(pretrained / "final", "my export"))


def test_the_printed_command_serves_our_frames(export, python, capsys):  # noqa: F811
    set_key(export / "gepard_config.json", "codec.codec_id", NANOCODEC_ID)
    set_key(export / "config.json", "max_position_embeddings", 512)
    cli("verify", checkpoint=export)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    stage = json.dumps({"0": ON_CPU | {"worker_extension_cls": "omni_probe.Extension"}})
    command = f"{capsys.readouterr().out.splitlines()[-1]} --port {port} --stage-overrides {shlex.quote(stage)}"
    shutil.copy(ROOT / "gepard_train/export/omni_probe.py", ".")
    environment = {"PATH": f"{Path(python).parent}:{os.environ['PATH']}", "VLLM_GEPARD_GREEDY": "1"}
    environment |= {"PYTHONPATH": os.getcwd(), "GEPARD_PROBE_FOLDER": os.getcwd(), "HF_HUB_OFFLINE": "1"}
    with open("log", "w") as log:
        server = subprocess.Popen(
            command, shell=True, env=os.environ | environment, stdout=log, stderr=log, start_new_session=True
        )
    try:
        with open("log") as server.stderr:  # What `wait_for` shows if it ends early.
            wait_for(lambda: "Application startup complete" in Path("log").read_text(), server, 600)
        body = json.dumps({"input": "one two three.", "voice": "default", "response_format": "wav"}).encode()
        url = f"http://127.0.0.1:{port}/v1/audio/speech"
        with urllib.request.urlopen(urllib.request.Request(url, body, {"Content-Type": "application/json"})) as reply:
            samples, _ = soundfile.read(io.BytesIO(reply.read()))
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
    ours = gepard_train.load(export, "cpu").generate("one two three.", temperature=0).codes
    # The stand-in codec's samples are the codes, which a WAV file clips at 1.
    assert (samples > 0.5).tolist() == (ours > 0).flatten().tolist()
    assert "dtype=torch.float32" in Path("log").read_text() and "vllm_on_cpu refused" not in Path("log").read_text()


def test_checkpoints_that_omni_loads_and_gets_wrong_are_caught_in_the_engine_too(export, python):  # noqa: F811
    def spoken():
        return omni.speak(python, find_contents(str(export), with_weights=True), agreement.TEXTS, 48, "float32")

    model = gepard_train.load(export, "cpu").model
    set_key(export / "config.json", "partial_rotary_factor", ABSENT)
    with pytest.raises(GepardError, match="otherwise than gepard-train"):
        agreement.count_equal(model, agreement.TEXTS, spoken()["spoken"], 48)
    with tensors_of(export) as tensors:
        del tensors["model.layers.1.self_attn.k_proj.weight"]
    assert spoken()["unloaded"] == ["model.model.layers.1.self_attn.qkv_proj.weight"]
