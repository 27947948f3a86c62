"""Stage 1: sampling."""

from collections.abc import Iterator
from functools import cache, partial

import numpy as np

from gepard_train import console
from gepard_train.audio.codecs import load_codec
from gepard_train.errors import require
from gepard_train.model.sources import Source
from gepard_train.preference.config import DpoConfig
from gepard_train.preference.planning import plan_groups, read_prompts, read_voices
from gepard_train.preference.workspace import Rollout, Workspace
from gepard_train.settings import differences
from gepard_train.synthesis.api import Synthesiser, load
from gepard_train.synthesis.config import Sampling
from gepard_train.synthesis.decoding import Request


def prepare(config: DpoConfig, source: Source) -> Workspace:
    """Plans the groups, or checks that the plan in `out` is the one that these settings give."""
    workspace = Workspace(config.out)
    prompts = read_prompts(config.prompts)
    voices = read_voices(config.voices, source, config.sample, cache(partial(load_codec, source.config.codec_id)))
    groups = plan_groups(prompts, len(voices), config.sample)
    settings = config.model_dump(include={"sample", "duration"})
    if not workspace.exists:
        workspace.create(source, settings, groups, voices)
        if source.config.slots and not voices:
            console.say("No voices= were given, so DPO will improve the default voice alone.")
        return workspace
    changes = differences(workspace.plan["settings"], settings)
    # The shipped prompts may grow between releases, and a run that began on them must still resume.
    same_prompts = config.prompts is None or groups == workspace.groups
    same_voices = len(voices) == len(workspace.voices) and all(map(np.array_equal, voices, workspace.voices))
    if not changes and not (same_prompts and same_voices):
        changes = ["the prompts or the voices differ"]
    require(
        not changes,
        f"{config.out} holds rollouts of other settings: {'; '.join(changes)}. Restore them, or choose another out=.",
    )
    return workspace


def _requests(voice: Synthesiser, workspace: Workspace, group: int, config: DpoConfig) -> Iterator[Request]:
    settings, text = config.sample, workspace.groups[group].text
    prompt, prefix = voice.prompt(text), voice.prefix(workspace.reference(group))
    for number in range(settings.rollouts):
        scale = settings.cfg_scale if number < round(settings.guided_share * settings.rollouts) else 1.0
        sampling = Sampling(temperature=settings.temperature, cfg_scale=scale, cfg_frames=settings.cfg_frames)
        rng = np.random.default_rng([settings.seed, group, number])
        yield Request(prompt, prefix, sampling, settings.cap(config.duration.expected(text)), rng)


def sample(config: DpoConfig, source: Source, workspace: Workspace) -> None:
    chunks = workspace.missing("rollouts")
    if not chunks:
        return
    voice = load(source.folder, config.device)
    total = len(workspace.groups) * config.sample.rollouts
    left = sum(len(workspace.groups_in(chunk)) for chunk in chunks) * config.sample.rollouts
    with console.progress("sampling", total, "rollouts", total - left) as bar:
        for chunk in chunks:
            requests = {
                r: group for group in workspace.groups_in(chunk) for r in _requests(voice, workspace, group, config)
            }
            for _ in voice.decode_loop(config.batch_size).run(requests):
                bar.update()
            rollouts = [Rollout(group, r.sampling.is_guided, r.stopped, r.codes) for r, group in requests.items()]
            workspace.write_rollouts(chunk, rollouts)
