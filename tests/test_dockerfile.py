"""No Docker engine is at hand, so the Dockerfile's own steps are taken in a scratch folder."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path
from string import Template

import pytest
from helpers import ROOT, need


def instructions(name):
    lines = (ROOT / "scripts/Dockerfile").read_text().replace("\\\n", " ").splitlines()
    return [line.partition(" ")[2] for line in lines if line.startswith(f"{name} ")]


def variables(name):
    return dict(word.split("=") for line in instructions(name) for word in shlex.split(line))


def test_it_names_extras_and_files_that_exist():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert "nemo" in (extras := set(variables("ARG")["EXTRAS"].split(",")))
    assert extras <= project["optional-dependencies"].keys()
    assert all((ROOT / source).exists() for line in instructions("COPY") for source in line.split()[:-1])


@pytest.mark.full
def test_what_it_copies_installs_and_its_entry_point_runs():
    need("hatchling")
    build = Path("build")
    build.mkdir()
    for *sources, target in map(str.split, instructions("COPY")):
        for source in sources:
            (shutil.copytree if (ROOT / source).is_dir() else shutil.copy)(ROOT / source, build / target)

    # The dependencies are borrowed from this environment, which saves minutes and gigabytes.
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "env"], check=True)
    (site,) = Path("env/lib").glob("*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    programs = Path("env/bin").resolve()
    work = Path("work").resolve()
    work.mkdir()
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    (install,) = [line for line in instructions("RUN") if line.startswith("pip ")]
    words = shlex.split(Template(install).substitute(variables("ARG")))
    borrowing = ["--no-deps", "--no-build-isolation", "--ignore-installed"]
    subprocess.run([programs / "python", "-m", *words, *borrowing], cwd=build, env=environment, check=True)
    shutil.rmtree(build)

    environment |= variables("ENV") | {"HOME": str(work), "HF_HUB_OFFLINE": "1"}
    (program,) = json.loads(instructions("ENTRYPOINT")[0])

    def run(*arguments):
        return subprocess.check_output([programs / program, *arguments], cwd=work, env=environment, text=True)

    assert "ok  studio" in run(*json.loads(instructions("CMD")[0]))
    # The recipes, the defaults and the built-in model came along.
    assert "whisper-base" in run("run", "recipe=voice", "source=.", "checkpoint=builtin", "--cfg")
    assert (site / "gepard_train/studio/studio.js").is_file()
