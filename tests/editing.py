"""Making altered copies of a checkpoint."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

from helpers import GOLDEN
from safetensors.torch import load, save_file

ABSENT = object()


def golden_copy(name="checkpoint"):
    return Path(shutil.copytree(GOLDEN / "checkpoint", name))


def set_key(path, dotted, value):
    tree = branch = json.loads(path.read_text())
    *parents, key = dotted.split(".")
    for parent in parents:
        branch = branch[parent]
    if value is ABSENT:
        del branch[key]
    else:
        branch[key] = value
    path.write_text(json.dumps(tree))


@contextmanager
def tensors_of(folder):
    tensors = load((folder / "model.safetensors").read_bytes())
    yield tensors
    save_file(tensors, folder / "model.safetensors")
