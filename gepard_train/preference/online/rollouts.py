"""A step's groups: which prompts they say in which voices, and what the judges make of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gepard_train.corpus.sampler import Sampler
from gepard_train.fsq import FRAME_RATE
from gepard_train.model import lora
from gepard_train.preference.online.config import GrpoConfig
from gepard_train.preference.online.rewards import reward_terms, starting_seconds
from gepard_train.scoring.panel import Panel
from gepard_train.scoring.scores import score
from gepard_train.synthesis.api import Synthesiser
from gepard_train.synthesis.config import Sampling
from gepard_train.synthesis.samples import Prompt, generate
from gepard_train.synthesis.voices import ReferenceVoice

_CAP_IN_EXPECTED_LENGTHS = 3


@dataclass(frozen=True)
class Material:
    prompts: list[str]
    voices: list[ReferenceVoice]
    # The recording that the default voice was made from, if it is known. Rollouts in that voice are compared with it.
    default_voice: ReferenceVoice | None
    language: str


@dataclass(frozen=True)
class Rollout:
    codes: np.ndarray
    stopped: bool
    terms: dict[str, float]


class Groups:
    """They follow from the seed and the step alone, so a resumed run, on any number of ranks, has the same ones."""

    def __init__(self, material: Material, config: GrpoConfig) -> None:
        self._material = material
        self._config = config
        # Fewer prompts than a step has groups are repeated, in other voices and with other noise.
        self._copies = -(-config.trainer.batch_size // len(material.prompts))
        count = len(material.prompts) * self._copies
        self._sampler = Sampler(count, config.trainer.batch_size, config.trainer.seed)
        self.steps_per_epoch = self._sampler.steps_per_epoch

    def at(self, step: int) -> list[Prompt]:
        """One prompt for each group."""
        material = self._material
        settings = self._config.sample
        groups = []
        for place, number in enumerate(self._sampler.batch(step)):
            text = material.prompts[number // self._copies]
            seed = (self._config.trainer.seed, step, place)
            rng = np.random.default_rng(seed)
            clones = bool(material.voices) and rng.random() >= settings.null_share
            voice = material.voices[rng.integers(len(material.voices))] if clones else material.default_voice
            cap = round(_CAP_IN_EXPECTED_LENGTHS * self._config.duration.expected(text) * FRAME_RATE)
            sampling = Sampling(temperature=settings.temperature, max_frames=min(max(cap, 1), settings.max_frames))
            groups.append(Prompt(text, voice, seed, sampling, clones=clones))
        return groups


def roll_out(policy: Synthesiser, panel: Panel, groups: Sequence[Prompt], config: GrpoConfig) -> list[list[Rollout]]:
    size = config.sample.rollouts
    # NumPy's seed (..., 0) is the seed without it, which chose the voice.
    prompts = [replace(group, seed=(*group.seed, 1 + number)) for group in groups for number in range(size)]
    samples = list(generate(policy, prompts, config.sample.batch_size))
    scored = score(samples, panel, config.duration, rate_quality=True)

    # The pace to keep is that of the starting model as it is served.
    as_served = [replace(group, sampling=Sampling(max_frames=group.sampling.max_frames)) for group in groups]
    with lora.switched_off(policy.model):
        starts = list(generate(policy, as_served, config.sample.batch_size))

    rollouts = []
    for number, one in enumerate(scored):
        seconds = starting_seconds(starts[number // size], one.expected_seconds)
        rollouts.append(Rollout(one.sample.codes, one.sample.stopped, reward_terms(one, seconds, config.reward)))
    return [rollouts[start : start + size] for start in range(0, len(rollouts), size)]
