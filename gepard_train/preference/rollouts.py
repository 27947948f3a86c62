"""Stage 1: sampling."""

from collections.abc import Callable
from functools import partial
from typing import Any

from gepard_train.devices import halve_frozen_matrices, uses_bf16
from gepard_train.model.sources import Source
from gepard_train.preference.config import DpoConfig
from gepard_train.preference.shards import shard_devices, spread
from gepard_train.preference.workspace import Workspace
from gepard_train.synthesis.api import Synthesiser, load
from gepard_train.synthesis.samples import generate


def _sample_chunks(
    config: DpoConfig, source: Source, chunks: list[int], device: str, advance: Callable[[int], Any]
) -> None:
    """One stream through all chunks, so that the batch stays full while a chunk's last rollouts run to their caps."""
    workspace = Workspace(config.out)
    model = load(source.folder, device)
    bf16 = uses_bf16(model.model.device, config.trainer.precision)
    if bf16:
        halve_frozen_matrices(model.model.decoder.requires_grad_(False))
    prompts = (prompt for chunk in chunks for _, prompt in workspace.prompts_in(chunk))
    stream = generate(Synthesiser(model.model, bf16), prompts, config.batch_size)
    for chunk in chunks:
        samples = []
        for _ in workspace.prompts_in(chunk):
            samples.append(next(stream))
            advance(1)
        workspace.write_samples(chunk, samples)


def sample(config: DpoConfig, source: Source, workspace: Workspace) -> None:
    if chunks := workspace.missing("rollouts"):
        spread("sampling", partial(_sample_chunks, config, source), chunks, shard_devices(config), workspace)
