"""Running a checkpoint in the real vLLM-Omni, which lives in an environment of its own."""

import importlib.util
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from gepard_train import files
from gepard_train.errors import GepardError, require
from gepard_train.export.contents import Contents

PYTHON_VARIABLE = "GEPARD_VLLM_PYTHON"
_TIMEOUT_MINUTES, _POSITIONS = 20, 1_024
_ENVIRONMENT = {
    "VLLM_GEPARD_GREEDY": "1",
    "VLLM_GEPARD_END_FADE_MS": "0",
    "VLLM_GEPARD_END_SILENCE_MS": "0",
    "VLLM_USE_V2_MODEL_RUNNER": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
}


def find_python(given: str | None) -> str:
    name = given or os.environ.get(PYTHON_VARIABLE)
    name = name or (sys.executable if importlib.util.find_spec("vllm_omni") else ".venv-vllm/bin/python")
    found = shutil.which(os.path.expanduser(name))
    probe = "import importlib.util as u; raise SystemExit(not u.find_spec('vllm_omni'))"
    require(
        found and not subprocess.run([found, "-c", probe], capture_output=True).returncode,
        f"engine=vllm needs vllm-omni 0.30, and {name} is not a Python that has it. Name one with python= or "
        f"{PYTHON_VARIABLE}. Without a GPU, scripts/build_vllm_env.sh builds one.",
    )
    return os.path.abspath(str(found))  # Not resolved: a link's place decides its environment.


def _run(python: str, folder: Path) -> None:
    search_path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    with (folder / "log.txt").open("wb") as log:
        child = subprocess.Popen(
            [python, "-m", "omni_probe", str(folder / "job.json")],
            env=os.environ | _ENVIRONMENT | {"PYTHONPATH": search_path},
            cwd=folder,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        child.wait(60 * _TIMEOUT_MINUTES)
    except subprocess.TimeoutExpired:
        raise GepardError(f"vLLM-Omni took over {_TIMEOUT_MINUTES} minutes. Its log is {log.name}.") from None
    finally:
        with suppress(ProcessLookupError):  # Its engine is a further process, which would keep the GPU.
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()


def speak(python: str, found: Contents, texts: Sequence[str], max_frames: int, dtype: str) -> dict[str, Any]:
    """What `omni_probe` reports, and the engine's `log`."""
    backbone, folder = found.backbone, Path(tempfile.mkdtemp(prefix="gepard-verify-"))
    position_bytes = 2 * 4 * backbone["num_hidden_layers"] * backbone["num_key_value_heads"] * backbone["head_dim"]
    positions = min(_POSITIONS, backbone.get("max_position_embeddings", _POSITIONS))
    job = {"model": str(found.folder.absolute()), "texts": list(texts), "max_frames": max_frames, "dtype": dtype}
    job |= {"positions": positions, "cache_bytes": (len(texts) + 1) * _POSITIONS * position_bytes}
    (folder / "job.json").write_text(json.dumps(job))
    shutil.copy(Path(__file__).with_name("omni_probe.py"), folder)
    _run(python, folder)
    log = (folder / "log.txt").read_text(errors="replace")
    if not (folder / "result.json").is_file():
        cause = re.search(r"\b\w+(Error|Exception): .*", log.partition("Traceback")[2])
        raise GepardError(
            f"vLLM-Omni could not run {found.source.name} ({cause[0][:300] if cause else 'it gave no reason'}). "
            f"Its log is {folder / 'log.txt'}."
        )
    result = files.read_json(folder / "result.json")
    shutil.rmtree(folder)
    return result | {"log": log}
