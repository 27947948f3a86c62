"""Stage 1: sampling."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from gepard_train.devices import announce, compute_dtype
from gepard_train.model.loading import load_to_speak
from gepard_train.model.sources import Source, find_checkpoint
from gepard_train.preference.config import DpoConfig
from gepard_train.preference.shards import shard_devices, spread
from gepard_train.preference.workspace import Workspace
from gepard_train.settings import Precision
from gepard_train.synthesis.api import Synthesiser
from gepard_train.synthesis.samples import generate


def load(checkpoint: Path, device: str, precision: Precision) -> Synthesiser:
    """In the precision that training will use."""
    place = torch.device(device)
    dtype = compute_dtype(place, precision)
    announce("The model", place, dtype)
    return Synthesiser(load_to_speak(find_checkpoint(checkpoint), place, dtype), dtype=dtype)


def _sample_chunks(
    config: DpoConfig, source: Source, chunks: list[int], device: str, advance: Callable[[int], Any]
) -> None:
    """One stream through all chunks, so that the batch stays full while a chunk's last rollouts run to their caps."""
    workspace = Workspace(config.out)
    model = load(source.folder, device, config.trainer.precision)
    prompts = (prompt for chunk in chunks for _, prompt in workspace.prompts_in(chunk))
    stream = generate(model, prompts, config.batch_size)
    for chunk in chunks:
        samples = []
        for _ in workspace.prompts_in(chunk):
            samples.append(next(stream))
            advance(1)
        workspace.write_samples(chunk, samples)


def sample(config: DpoConfig, source: Source, workspace: Workspace) -> None:
    if chunks := workspace.missing("rollouts"):
        spread("sampling", partial(_sample_chunks, config, source), chunks, shard_devices(config), workspace)
