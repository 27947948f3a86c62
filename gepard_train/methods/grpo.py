"""GRPO: each step samples from the model as it now is, and makes the better rollouts of each group more likely."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gepard_train.audio.codecs import load_codec
from gepard_train.corpus.sampler import divide
from gepard_train.devices import to_device
from gepard_train.methods.config import GrpoConfig

# A step makes one update from its own rollouts. The ratio to the sampling policy is then 1, and nothing needs clipping.
from gepard_train.methods.rewards import group_rewards, reward_terms, starting_seconds
from gepard_train.methods.rollouts import PromptSampler, PromptSet, kl_divergences
from gepard_train.model import lora
from gepard_train.model.gepard import Gepard, Logits
from gepard_train.model.likelihood import likelihood
from gepard_train.model.loading import load_model
from gepard_train.model.sequence import Packed, Row, pack
from gepard_train.model.sources import Source
from gepard_train.scoring.panel import Panel, score
from gepard_train.synthesis.api import Synthesiser
from gepard_train.synthesis.config import Sampling
from gepard_train.synthesis.samples import Prompt, generate, prefix_for
from gepard_train.training.job import PROMPT_ALLOWANCE, Job, MicroBatch, pass_size
from gepard_train.training.ranks import Ranks, WholeModel

_SMALLEST_SPREAD = 1e-4


def advantages(rewards: np.ndarray) -> np.ndarray:
    """[groups, rollouts], centred on each group's mean.

    They are scaled by the whole step's spread, so that the KL weight means the same whatever the rewards' scale. A
    group's own spread would blow up the noise among rollouts that are all alike.
    """
    centred = rewards - rewards.mean(1, keepdims=True)
    return centred / (centred.std() + _SMALLEST_SPREAD)


def policy_loss(log_probabilities: Tensor, advantage: Tensor, frames: Tensor) -> Tensor:
    """From [rollouts] each, summed over frames. The difference is 0, and has the ratio's gradient.

    A step makes one update from its own rollouts. The ratio to the sampling policy is then 1, and needs no clipping.
    """
    return -(advantage * (frames + log_probabilities - log_probabilities.detach())).sum()


class Rollout(NamedTuple):
    codes: np.ndarray
    stopped: bool
    terms: dict[str, float]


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


class _Trajectory(NamedTuple):
    row: Row
    prefix: Tensor
    stopped: bool
    advantage: float


class GroupRelative:
    # The loss of a policy gradient says nothing about progress. Listening stops a run that gets worse.
    watched_loss = "loss"
    diverged_at = math.inf
    has_validation = False

    def __init__(self, prompts: PromptSet, config: GrpoConfig, model: Gepard, ranks: Ranks) -> None:
        self._prompts = prompts
        self._config = config
        self._model = model
        self._ranks = ranks
        self._groups = PromptSampler(prompts, config.trainer.batch_size, config.trainer.seed, config.sample)
        self._whole = WholeModel(model, ranks, on_every_rank=True)
        self._panel = self._load_panel()
        self.items = max(len(prompts.texts), config.trainer.batch_size)  # Too few are repeated.
        self.steps_per_epoch = self._groups.draws_per_epoch
        rollouts = config.trainer.batch_size * config.sample.rollouts
        self.positions_per_step = (self._groups.mean_frames() + PROMPT_ALLOWANCE) * rollouts

    def _load_panel(self) -> Panel:
        config = self._config
        device = self._ranks.device
        is_judged = config.reward.similarity or config.rewards
        return Panel(
            config.judges if is_judged else config.judges.model_copy(update={"speaker": None}),
            self._prompts.language,
            load_codec(self._model.config.codec_id, str(device)),
            device,
            quality=bool(config.reward.quality),
            precision=config.trainer.precision,
            functions=config.rewards,
        )

    def summary(self) -> str:
        prompts = self._prompts
        voices = f"{len(prompts.voices):,} voices" if prompts.voices else "the default voice"
        return f"{len(prompts.texts):,} prompts in {voices}; groups of {self._config.sample.rollouts} rollouts"

    def token_ids(self) -> set[int]:
        return set()  # GRPO never trains the text table.

    def names(self, step: int) -> list[str]:
        return [group.text for group in self._groups.draw(step)]

    def prompts(self, count: int) -> list[Prompt]:
        return [replace(group, sampling=Sampling()) for group in self._groups.draw(0)[:count]]

    def micro_batches(self, step: int | None) -> Iterator[MicroBatch]:
        assert step is not None
        ranks = self._ranks
        groups = self._groups.draw(step)
        # 1. Each rank samples and scores its share of the groups. Then every rank gets them all.
        with self._whole.speaking() as policy:
            assert policy is not None
            shares = ranks.gathered(roll_out(policy, self._panel, groups[ranks.rank :: ranks.count], self._config))
        rollouts = [shares[number % ranks.count][number // ranks.count] for number in range(len(groups))]

        # 2. Compare each rollout with the others of its group.
        weights = self._config.reward
        rewards = np.array([group_rewards([r.terms for r in g], [r.stopped for r in g], weights) for g in rollouts])
        trajectories = []
        for group, members, own_advantages in zip(groups, rollouts, advantages(rewards), strict=True):
            prompt = policy.prompt(group.text)
            prefix = prefix_for(policy, group)
            for rollout, advantage in zip(members, own_advantages, strict=True):
                trajectories.append(_Trajectory(Row(prompt, rollout.codes), prefix, rollout.stopped, advantage))

        # 3. Make the better ones more likely.
        costs = [len(one.row.codes) + PROMPT_ALLOWANCE for one in trajectories]
        frames = sum(len(one.row.codes) for one in trajectories)
        for places in divide(costs, pass_size(self._model, ranks), ranks.count)[ranks.rank]:
            # A rank with no rollout for a pass still has to take part in it, at weight zero.
            part = [trajectories[place] for place in places] or trajectories[:1]
            yield self._loss(policy, part, bool(places), frames)
        yield MicroBatch(torch.zeros(()), self._reward_metrics(rollouts, rewards))

    def _reward_metrics(self, groups: list[list[Rollout]], rewards: np.ndarray) -> dict[str, Tensor]:
        rollouts = [rollout for group in groups for rollout in group]
        means = {f"reward/{name}": np.mean([one.terms[name] for one in rollouts]) for name in rollouts[0].terms}
        means["reward"] = rewards.mean()
        means["capped"] = np.mean([not one.stopped for one in rollouts])
        return {name: torch.tensor(float(mean) / self._ranks.count) for name, mean in means.items()}

    def _tempered(self, logits: Logits) -> Logits:
        return logits.at_temperature(self._config.sample.temperature)

    @torch.no_grad()
    def _reference(self, whole: Gepard, packed: Packed, prefixes: Tensor) -> Logits:
        with lora.switched_off(whole), self._ranks.autocast():
            return whole.decoder(packed, prefixes)

    def _loss(self, policy: Synthesiser, part: Sequence[_Trajectory], counts: bool, step_frames: int) -> MicroBatch:
        device = self._ranks.device
        kl_weight = self._config.kl.weight
        packed = pack([one.row for one in part], self._model.config.slots, device)
        prefixes = torch.stack([one.prefix for one in part])
        reference = self._tempered(self._reference(policy.model, packed, prefixes)) if kl_weight else None
        self._model.decoder.train()  # Sampling has left it in eval mode, where activation checkpointing is off.
        with self._ranks.autocast():
            logits = self._tempered(self._model.decoder(packed, prefixes))

        stopped = to_device(np.array([one.stopped for one in part]), device)
        advantage = to_device(np.array([one.advantage for one in part], np.float32), device)
        frames = to_device(np.array(packed.frame_counts, np.float32), device)
        share = counts / step_frames
        loss = policy_loss(likelihood(logits, packed).trajectory(stopped), advantage, frames) * share
        metrics = {}
        if reference is not None:
            metrics["kl"] = kl_divergences(logits, reference).sum() * share
            loss = loss + kl_weight * metrics["kl"]
        return MicroBatch(loss, metrics, counts * sum(packed.lengths), counts * sum(packed.frame_counts))


def grpo_job(config: GrpoConfig, source: Source, prompts: PromptSet, ranks: Ranks) -> Job:
    model = load_model(source)
    torch.manual_seed(config.trainer.seed)
    lora.attach(model, lora.peft_config(config.lora))
    identity = {
        "checkpoint": f"weights with fingerprint {source.fingerprint}",
        "the fingerprint of the prompts and voices": prompts.fingerprint(bool(config.prompts)),
        "lora": config.lora.model_dump(exclude={"dropout"}),
    }
    objective = GroupRelative(prompts, config, model, ranks)
    data = {"prompts": len(prompts.texts), "voices": len(prompts.voices)}
    return Job(
        "grpo", config.out, config.trainer, model, objective, config.model_dump(mode="json"), identity, source, data
    )
