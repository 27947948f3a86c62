"""The fourth stage: the DPO loss, as an objective for the one training loop."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from gepard_train import files, migrations
from gepard_train.corpus import store
from gepard_train.corpus.sampler import Sampler, divide
from gepard_train.devices import to_device
from gepard_train.methods.dpo.config import DpoConfig
from gepard_train.methods.dpo.workspace import Pair, Workspace
from gepard_train.methods.rollouts import PromptSet, listener_for
from gepard_train.model import lora
from gepard_train.model.default_voice import baked_voice
from gepard_train.model.gepard import Gepard
from gepard_train.model.likelihood import likelihood
from gepard_train.model.loading import load_model
from gepard_train.model.sequence import Row, pack
from gepard_train.model.sources import Source
from gepard_train.scoring.choice import Goal
from gepard_train.scoring.listening import Listener, prompts_in_turn
from gepard_train.synthesis.api import Synthesiser
from gepard_train.synthesis.reading import reader_for
from gepard_train.synthesis.samples import Prompt
from gepard_train.synthesis.voices import ReferenceVoice
from gepard_train.training.job import PROMPT_ALLOWANCE, Job, MicroBatch, pass_size
from gepard_train.training.ranks import Ranks

_MOST_HELD_OUT = 0.05
# The loss starts at log 2, and single batches swing by about that much.
_DIVERGED_AT = 2.0


def pair_weight(gap: float) -> float:
    return min(max(1 + gap / 3.5, 0.25), 4.0)


def pair_cost(pair: Pair) -> int:
    return len(pair.chosen.codes) + len(pair.rejected.codes) + 2 * PROMPT_ALLOWANCE


def margins(policy: Tensor, reference: Tensor, frames: Tensor) -> Tensor:
    """From [pairs, 2] (chosen, rejected) to [pairs]: how much more, per frame, the policy has moved to the chosen."""
    gains = (policy - reference) / frames
    return gains[:, 0] - gains[:, 1]


def dpo_losses(margin: Tensor, beta: float) -> Tensor:
    return -F.logsigmoid(beta * margin)


def chosen_losses(policy: Tensor, frames: Tensor) -> Tensor:
    """From [pairs, 2] to [pairs]. A margin alone can grow while both rollouts become less likely."""
    return -policy[:, 0] / frames[:, 0]


class PairLikelihoods:
    """Log-likelihoods under the model as it now is. The frozen one's and the policy's both come from here."""

    def __init__(self, model: Gepard, workspace: Workspace) -> None:
        self._voice, self._workspace = Synthesiser(model), workspace
        self._voice.reader = reader_for(
            model.config, migrations.rollouts_normalised(workspace.plan, model.config.original)
        )
        self.prompt = self._voice.prompt
        self._prefixes: dict[int | None, Tensor] = {}

    def _prefix(self, group: int) -> Tensor:
        voice = self._workspace.groups[group].voice
        if voice not in self._prefixes:  # DPO never trains the Q-Former.
            reference = self._workspace.voice_of(group)
            with torch.autocast(self._voice.model.device.type, enabled=False):
                self._prefixes[voice] = self._voice.prefix(reference.codes if reference else None)
        return self._prefixes[voice]

    def __call__(self, pairs: Sequence[Pair]) -> Tensor:
        """[pairs, 2]."""
        return self.at(pairs, [1.0])[0]

    def at(self, pairs: Sequence[Pair], temperatures: Sequence[float]) -> list[Tensor]:
        """[pairs, 2] for each temperature of the codes, from one pass through the model."""
        model = self._voice.model
        rollouts = [rollout for pair in pairs for rollout in (pair.chosen, pair.rejected)]
        rows = [Row(self.prompt(self._workspace.groups[r.group].text), r.codes) for r in rollouts]
        packed = pack(rows, model.config.slots, model.device)
        logits = model.decoder(packed, torch.stack([self._prefix(rollout.group) for rollout in rollouts]))
        stopped = to_device(np.array([rollout.stopped for rollout in rollouts]), model.device)
        tempered = map(logits.at_temperature, temperatures)
        return [likelihood(one, packed).trajectory(stopped).view(-1, 2) for one in tempered]


class Preference:
    watched_loss = "preference_loss"

    def __init__(self, workspace: Workspace, pairs: list[Pair], config: DpoConfig, model: Gepard, ranks: Ranks) -> None:
        self._workspace, self._config, self._ranks = workspace, config, ranks
        self._likelihoods = PairLikelihoods(model, workspace)
        self._model = model
        self.diverged_at = _DIVERGED_AT if config.trainer.stop_on_divergence else math.inf
        # At a higher temperature than their own, learning the chosen rollouts would sharpen the model each round.
        self._temperatures = [1.0, config.sample.temperature] if config.chosen_weight else [1.0]
        # Only for a curve, so that few are spared.
        share = min(store.default_share(len({self._text(pair) for pair in pairs})), _MOST_HELD_OUT)
        self._training = [pair for pair in pairs if not store.is_held_out(self._text(pair), share)]
        self._held_out = [pair for pair in pairs if store.is_held_out(self._text(pair), share)]
        self._held_out = self._held_out[: config.trainer.validation_size]
        self._sampler = Sampler(len(self._training), config.trainer.batch_size, config.trainer.seed)
        self.items = len(self._training)
        self.positions_per_step = sum(map(pair_cost, pairs)) / len(pairs) * config.trainer.batch_size
        self.steps_per_epoch, self.has_validation = self._sampler.steps_per_epoch, bool(self._held_out)

    def _text(self, pair: Pair) -> str:
        return self._workspace.groups[pair.group].text

    def _pairs(self, step: int) -> list[Pair]:
        return [self._training[number] for number in self._sampler.batch(step)]

    @property
    def held_out_texts(self) -> list[str]:
        return list(dict.fromkeys(map(self._text, self._held_out)))

    def summary(self) -> str:
        return f"{len(self._training):,} pairs; {len(self._held_out):,} validation pairs"

    def token_ids(self) -> set[int]:
        return {token for group in self._workspace.groups for token in self._likelihoods.prompt(group.text)}

    def names(self, step: int) -> list[str]:
        return [self._text(pair) for pair in self._pairs(step)]

    def prompts(self, count: int) -> list[Prompt]:
        groups = list(dict.fromkeys(pair.group for pair in self._held_out + self._training))[:count]
        workspace = self._workspace
        return [Prompt(workspace.groups[g].text, workspace.voice_of(g), (n,)) for n, g in enumerate(groups)]

    def micro_batches(self, step: int | None) -> Iterator[MicroBatch]:
        ranks, everyone = self._ranks, self._held_out if step is None else self._pairs(step)
        total_weight = sum(pair_weight(pair.gap) for pair in everyone)
        for members in divide(list(map(pair_cost, everyone)), pass_size(self._model, ranks), ranks.count)[ranks.rank]:
            # A rank with no pair for a pass still has to take part in it, at weight zero.
            pairs, counts = [everyone[member] for member in members] or everyone[:1], bool(members)
            with ranks.autocast():
                policy, *as_sampled = self._likelihoods.at(pairs, self._temperatures)
            frames = np.array([(len(pair.chosen.codes), len(pair.rejected.codes)) for pair in pairs])
            frozen = [(pair.chosen_reference, pair.rejected_reference) for pair in pairs]
            shares = [counts * pair_weight(pair.gap) / total_weight for pair in pairs]
            reference, lengths, weights = (
                to_device(np.array(v, np.float32), ranks.device) for v in (frozen, frames, shares)
            )
            margin = margins(policy, reference, lengths)
            metrics = {"margin": (weights * margin).sum(), "accuracy": (weights * (margin > 0)).sum()}
            loss = metrics["preference_loss"] = (weights * dpo_losses(margin, self._config.beta)).sum()
            if as_sampled:
                metrics["chosen_loss"] = (weights * chosen_losses(as_sampled[0], lengths)).sum()
                loss = loss + self._config.chosen_weight * metrics["chosen_loss"]
            yield MicroBatch(loss, metrics, counts * sum(map(pair_cost, pairs)), counts * int(frames.sum()))


def goal_of(config: DpoConfig) -> Goal:
    return Goal(aims=["reward", "failures"] if config.rewards else ["failures", "wer"], margin=config.listen.margin)


def _listener(config: DpoConfig, source: Source, workspace: Workspace, held_out: list[str]) -> Listener:
    """Prompts that the pairs leave out show the gain, and ordinary sentences show any harm."""
    texts = list(dict.fromkeys(group.text for group in workspace.groups))
    default = baked_voice(source)
    default_voice = ReferenceVoice(default.name, default.codes) if default else None
    prompts = PromptSet(
        texts, workspace.references, default_voice, config.judges.language or source.config.language or "en"
    )
    listener = listener_for(prompts, config.listen, goal_of(config))
    own = [] if config.listen.texts else held_out[: config.listen.limit // 2]
    heard = list(dict.fromkeys(own + listener.texts))[: config.listen.limit]
    said = prompts_in_turn(heard, prompts.voices or [default_voice], clones=bool(prompts.voices))
    return replace(listener, prompts=said, rewards=config.rewards)


def preference_job(config: DpoConfig, source: Source, ranks: Ranks) -> Job:
    workspace = Workspace(config.out)
    pairs, model = workspace.pairs(), load_model(source)
    torch.manual_seed(config.trainer.seed)
    lora.attach(model, lora.peft_config(config.lora))
    model.decoder.stop_head.requires_grad_(True)
    identity = {
        "checkpoint": f"weights with fingerprint {source.fingerprint}",
        "pairs": f"{len(pairs):,} with fingerprint {files.digest([workspace.pairs_file])}",
        "lora": config.lora.model_dump(exclude={"dropout"}),
    }
    described = config.model_dump(mode="json")
    config = config.model_copy(update={"trainer": config.trainer.sized_for(len(pairs))})
    objective = Preference(workspace, pairs, config, model, ranks)
    data = {"pairs": len(pairs), "voices": len(workspace.voices)}
    rates = config.trainer.rates.model_dump()
    job = Job("dpo", config.out, config.trainer, model, objective, described, identity, source, data, rates=rates)
    listener = _listener(config, source, workspace, objective.held_out_texts) if config.listen.enabled else None
    return job.watched_by(config, config.listen, listener)
