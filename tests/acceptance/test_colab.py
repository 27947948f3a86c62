"""The notebook's installation, on top of the packages of Colab's GPU image of August 2026. It downloads about 4 GB."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import ROOT, missing, succeed

pytestmark = pytest.mark.acceptance
# Colab's torch is built for CUDA 12.8, and this one of the same release for whichever PyPI has.
KEPT = {"torch": "2.11.0", "numpy": "2.1.3", "numba": "0.61.2", "numba-cuda": "0.22.2"}
COLAB = KEPT | {"transformers": "5.15.0", "protobuf": "5.29.6"}
CHECKOUT = ("pyproject.toml", "constraints.txt", "README.md", "LICENSE", "gepard_train", "conf", "data", "recipes")


def python_3_13():
    for python in filter(None, (os.environ.get("GEPARD_COLAB_PYTHON"), shutil.which("python3.13"))):
        if subprocess.run([python, "--version"], capture_output=True).stdout.startswith(b"Python 3.13"):
            return python
    return missing("Python 3.13 is neither on the path nor named by GEPARD_COLAB_PYTHON")


def test_the_notebook_installs_beside_colabs_packages_and_nemo_imports(monkeypatch):
    monkeypatch.setenv("PIP_COMPILE", "0")
    monkeypatch.delenv("PYTHONPATH", raising=False)
    succeed(python_3_13(), "-m", "venv", "colab")
    python = Path("colab/bin/python").absolute()
    succeed(python, "-m", "pip", "install", "--quiet", *(f"{name}=={version}" for name, version in COLAB.items()))
    Path("gepard-train").mkdir()
    for name in CHECKOUT:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, Path("gepard-train", name))

    cells = json.loads((ROOT / "notebooks/colab.ipynb").read_text())["cells"]
    settings, installation, *_ = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    done = subprocess.run([python, "-c", f"{settings}\n{installation}"], capture_output=True, text=True)
    assert done.stderr.startswith("Installed."), done.stderr

    installed = {
        one["name"]: one["version"] for one in json.loads(succeed(python, "-m", "pip", "list", "--format=json"))
    }
    assert {name: installed[name] for name in KEPT} == KEPT
    said = succeed(python, "-m", "gepard_train", "doctor", "models=[]")
    assert "  ok  nemo:" in said and "  ok  eval:" in said, said
