"""Stage 1: sampling."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np
from torch import Tensor

from gepard_train.devices import halve_frozen_matrices, uses_bf16
from gepard_train.model.sources import Source
from gepard_train.preference.config import DpoConfig, SampleConfig
from gepard_train.preference.shards import shard_devices, spread
from gepard_train.preference.workspace import Rollout, Workspace
from gepard_train.synthesis.api import load
from gepard_train.synthesis.config import Sampling
from gepard_train.synthesis.decoding import DecodeLoop, Request


def group_requests(group: int, prompt: list[int], prefix: Tensor, cap: int, settings: SampleConfig) -> list[Request]:
    """The guided ones first. They share their prompt and prefix, and so one prefill."""
    single = Sampling(temperature=settings.temperature, cfg_frames=settings.cfg_frames)
    guided, count = (
        single.model_copy(update={"cfg_scale": settings.cfg_scale}),
        settings.guided_share * settings.rollouts,
    )
    return [
        Request(
            prompt,
            prefix,
            guided if n < round(count) else single,
            cap,
            np.random.default_rng([settings.seed, group, n]),
        )
        for n in range(settings.rollouts)
    ]


def _sample_chunks(
    config: DpoConfig, source: Source, chunks: list[int], device: str, advance: Callable[[int], Any]
) -> None:
    """One stream through all chunks, so that the batch stays full while a chunk's last rollouts run to their caps."""
    workspace, voice = Workspace(config.out), load(source.folder, device)
    if bf16 := uses_bf16(voice.model.device, config.trainer.precision):
        halve_frozen_matrices(voice.model.decoder.requires_grad_(False))
    prefix = cache(lambda number: voice.prefix(None if number is None else workspace.voices[number]))
    unwritten: dict[int, dict[Request, int]] = {}

    def requests() -> Iterator[Request]:
        for chunk in chunks:
            own: dict[Request, int] = {}
            for number in workspace.groups_in(chunk):
                group = workspace.groups[number]
                cap = config.sample.cap(workspace.duration.expected(group.text))
                made = group_requests(number, voice.prompt(group.text), prefix(group.voice), cap, config.sample)
                own |= dict.fromkeys(made, number)
            unwritten[chunk] = own
            yield from own

    for _ in DecodeLoop(voice.model, config.batch_size, bf16).run(requests()):
        advance(1)
        for chunk in [chunk for chunk, own in unwritten.items() if all(request.is_finished for request in own)]:
            done = unwritten.pop(chunk).items()
            workspace.write_rollouts(
                chunk, [Rollout(group, r.sampling.is_guided, r.stopped, r.codes) for r, group in done]
            )


def sample(config: DpoConfig, source: Source, workspace: Workspace) -> None:
    if chunks := workspace.missing("rollouts"):
        spread("sampling", partial(_sample_chunks, config, source), chunks, shard_devices(config), workspace)
