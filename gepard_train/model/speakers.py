"""The named speakers that a checkpoint carries.

An export holds their prefixes, in its config, which do not give the recordings away. A step holds their references,
since a full fine-tune changes the Q-Former from step to step.
"""

import base64
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from gepard_train import files, fsq
from gepard_train.devices import to_device
from gepard_train.errors import GepardError
from gepard_train.model.gepard import Gepard

FORMAT_VERSION = 1
SPEAKERS_FILE = "speakers.json"


def write_references(folder: Path, references: Mapping[str, np.ndarray]) -> None:
    if references:
        frames = {name: fsq.to_digits(codes) for name, codes in references.items()}
        files.write_json(folder / SPEAKERS_FILE, {"format_version": FORMAT_VERSION, "frames": frames})


def read_references(folder: Path) -> dict[str, np.ndarray]:
    if not (path := folder / SPEAKERS_FILE).is_file():
        return {}
    try:
        return {name: fsq.from_digits(one) for name, one in files.read_stamped(path, FORMAT_VERSION)["frames"].items()}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise GepardError(f"{path} is damaged. Restore it, or remove it to go on without the speakers.") from error


@torch.no_grad()
def carry(model: Gepard, references: Mapping[str, np.ndarray]) -> None:
    prefixes = {name: model.voice([codes]).prefixes[0].numpy().astype("<f4") for name, codes in references.items()}
    encoded = {name: base64.b64encode(prefix.tobytes()).decode() for name, prefix in prefixes.items()}
    model.config = replace(model.config, speakers=model.config.speakers | encoded)


def prefix_of(model: Gepard, name: str) -> Tensor:
    config = model.config
    try:
        values = np.frombuffer(base64.b64decode(config.speaker(name)), "<f4").reshape(config.slots, config.width)
    except ValueError as error:
        raise GepardError(f"The checkpoint's speaker '{name}' is damaged. Restore its gepard_config.json.") from error
    return to_device(values.copy(), model.device)
