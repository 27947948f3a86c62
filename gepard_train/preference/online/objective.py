"""GRPO as an objective for the one training loop."""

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
from gepard_train.fsq import FRAME_RATE
from gepard_train.model import lora
from gepard_train.model.gepard import Gepard, Logits
from gepard_train.model.likelihood import likelihood
from gepard_train.model.sequence import Packed, Row, pack
from gepard_train.preference.online.config import GrpoConfig
from gepard_train.preference.online.loss import advantages, kl_divergences, policy_loss
from gepard_train.preference.online.rewards import group_rewards
from gepard_train.preference.online.rollouts import Groups, Material, Rollout, roll_out
from gepard_train.prompt import prompt_ids
from gepard_train.scoring.panel import Panel
from gepard_train.synthesis.api import Synthesiser
from gepard_train.synthesis.config import Sampling
from gepard_train.synthesis.samples import Prompt, prefix_for
from gepard_train.training.objective import PROMPT_ALLOWANCE, MicroBatch, pass_size
from gepard_train.training.ranks import Ranks
from gepard_train.training.whole_model import WholeModel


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

    def __init__(self, material: Material, config: GrpoConfig, model: Gepard, ranks: Ranks) -> None:
        self._material = material
        self._config = config
        self._model = model
        self._ranks = ranks
        self._groups = Groups(material, config)
        self._whole = WholeModel(model, ranks, on_every_rank=True)
        self._panel = self._load_panel()
        self.items = max(len(material.prompts), config.trainer.batch_size)  # Too few are repeated.
        self.steps_per_epoch = self._groups.steps_per_epoch
        frames = np.mean([config.duration.expected(text) for text in material.prompts[:1_000]]) * FRAME_RATE
        self.positions_per_step = float(frames + PROMPT_ALLOWANCE) * config.trainer.batch_size * config.sample.rollouts

    def _load_panel(self) -> Panel:
        config = self._config
        device = self._ranks.device
        return Panel(
            config.judges,
            self._material.language,
            load_codec(self._model.config.codec_id, str(device)),
            device,
            quality=bool(config.reward.quality),
            precision=config.trainer.precision,
            functions=config.rewards,
            likelihood=bool(config.reward.likelihood),
        )

    def summary(self) -> str:
        material = self._material
        voices = f"{len(material.voices):,} voices" if material.voices else "the default voice"
        return f"{len(material.prompts):,} prompts in {voices}; groups of {self._config.sample.rollouts} rollouts"

    def token_ids(self) -> set[int]:
        return set()  # GRPO never trains the text table.

    def names(self, step: int) -> list[str]:
        return [group.text for group in self._groups.at(step)]

    def prompts(self, count: int) -> list[Prompt]:
        return [replace(group, sampling=Sampling()) for group in self._groups.at(0)[:count]]

    def micro_batches(self, step: int | None) -> Iterator[MicroBatch]:
        assert step is not None
        ranks = self._ranks
        groups = self._groups.at(step)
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
            yield self._learn(policy, part, bool(places), frames)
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
    def _reference(self, whole: Gepard, part: Sequence[_Trajectory], packed: Packed, prefixes: Tensor) -> Logits:
        """The starting model's logits, guided as the decode loop would guide them."""
        scale = self._config.kl.cfg_scale
        with lora.switched_off(whole), self._ranks.autocast():
            logits = whole.decoder(packed, prefixes)
            if scale == 1:
                return logits
            textless = [Row(prompt_ids([], whole.config.special_tokens), one.row.codes) for one in part]
            plain = whole.decoder(pack(textless, whole.config.slots, packed.codes.device), prefixes).codes
        return logits._replace(codes=plain + scale * (logits.codes - plain))

    def _learn(self, policy: Synthesiser, part: Sequence[_Trajectory], counts: bool, step_frames: int) -> MicroBatch:
        device = self._ranks.device
        kl_weight = self._config.kl.weight
        packed = pack([one.row for one in part], self._model.config.slots, device)
        prefixes = torch.stack([one.prefix for one in part])
        reference = self._tempered(self._reference(policy.model, part, packed, prefixes)) if kl_weight else None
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
