"""The update of the model's groups, with its schedule and its clipping."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from gepard_train.errors import require
from gepard_train.model.gepard import Gepard
from gepard_train.model.text_rows import ADDED
from gepard_train.training.config import Group
from gepard_train.training.job import Job
from gepard_train.training.ranks import Ranks, local_part, whole

# `torch.optim.Muon` always computes in bf16, which is many times slower than fp32 on CPUs that lack it.
MOMENTUM = 0.95
_NEWTON_SCHULZ, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5
_STEPS_TO_DOUBLE = 200
_LARGEST = 2.0**24
_SMALLEST = 2.0**-4


def orthogonalised(matrices: Tensor) -> Tensor:
    """[n, rows, columns], each with its singular values brought near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    a, b, c = _NEWTON_SCHULZ
    x = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


@torch.no_grad()
def muon_step(parameters: Sequence[Tensor], momenta: Sequence[Tensor], rate: float, decay: float, ranks: Ranks) -> None:
    """Every rank orthogonalises whole matrices, and applies its own rows."""
    by_shape = defaultdict(list)
    dtype = torch.bfloat16 if ranks.dtype == torch.bfloat16 else torch.float32  # Gradients would underflow in fp16.
    for parameter, momentum in zip(parameters, momenta, strict=True):
        assert parameter.grad is not None
        momentum.lerp_(parameter.grad, 1 - MOMENTUM)
        by_shape[parameter.shape].append((parameter, whole(parameter.grad.lerp(momentum, MOMENTUM))))
    for shape, members in by_shape.items():
        updates = orthogonalised(torch.stack([direction for _, direction in members]).to(dtype))
        for (parameter, _), update in zip(members, updates, strict=True):
            own, start = local_part(parameter), ranks.first_row(parameter)
            # Scaled to the size of AdamW's updates, so that one learning rate serves both.
            own.mul_(1 - rate * decay).add_(update[start : start + len(own)], alpha=-rate * 0.2 * max(shape) ** 0.5)


@dataclass
class LossScaling:
    scale: float = 2.0**12
    steady_steps: int = 0

    def attempts(self) -> Iterator[float]:
        """A step that fails at every one of them is at fault itself, and leaves the scale as it was."""
        scale = self.scale
        while scale >= _SMALLEST:
            yield scale
            scale /= 2

    def worked_at(self, scale: float) -> None:
        self.steady_steps = self.steady_steps + 1 if scale == self.scale else 0
        self.scale = scale
        if self.steady_steps == _STEPS_TO_DOUBLE:
            self.scale = min(2 * scale, _LARGEST)
            self.steady_steps = 0


_GROUPS: dict[str, Group] = {
    ADDED: "backbone",  # They train with the adapters, and as quickly.
    "decoder.backbone.embed_tokens.": "text_table",
    "decoder.backbone.": "backbone",
    "decoder.stop_head.": "stop_head",
    "decoder.": "audio",
    "voice.": "voice",
}


def group_of(name: str) -> Group:
    return next(group for prefix, group in _GROUPS.items() if name.startswith(prefix))


def freeze(model: Gepard, groups: list[Group]) -> None:
    for name, parameter in model.named_parameters():
        if group_of(name) in groups or not parameter.numel():
            parameter.requires_grad_(False)
    require(trainable(model), f"freeze={','.join(groups)} leaves nothing to train. Take a group out.")


def trainable(model: Gepard) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def schedule(step: int, total: int, warmup_steps: int) -> float:
    """The share of the peak rate at a step counted from 0."""
    warmup = min(warmup_steps, total // 5)
    if step < warmup:
        return (step + 1) / warmup
    return (1 + math.cos(math.pi * (step - warmup) / (total - warmup))) / 2


class Optimiser:
    def __init__(self, job: Job, ranks: Ranks, total_steps: int, uses_muon: bool) -> None:
        config = job.trainer
        self._rates = job.rates
        self._config, self._ranks, self._total_steps = config, ranks, total_steps
        self.parameters = trainable(job.model)
        groups: dict[tuple[Group, bool], list[nn.Parameter]] = {}
        self._by_muon = {
            name: torch.zeros_like(parameter)
            for name, parameter in self.parameters.items()
            if uses_muon and group_of(name) == "backbone" and parameter.ndim == 2
        }
        self._by_adamw = {name: parameter for name, parameter in self.parameters.items() if name not in self._by_muon}
        for name, parameter in self._by_adamw.items():
            groups.setdefault((group_of(name), parameter.ndim > 1), []).append(parameter)
        self._adamw = torch.optim.AdamW(
            [
                {"params": parameters, "group": group, "weight_decay": config.weight_decay * is_matrix}
                for (group, is_matrix), parameters in groups.items()
            ]
            # Muon may have taken every parameter, as it does of adapters, and torch wants at least one group.
            or [{"params": [], "group": "backbone"}],
            betas=(0.9, config.beta2),
            eps=config.epsilon,
            fused=True,
        )
        # Made now, so that a lack of memory shows before the first step, and so that resuming can fill them.
        for parameter in self._by_adamw.values():
            moments = {"exp_avg": torch.zeros_like(parameter), "exp_avg_sq": torch.zeros_like(parameter)}
            self._adamw.state[parameter] = {"step": torch.zeros((), device=ranks.device), **moments}

    def moments(self) -> dict[str, Tensor]:
        state, kinds = self._adamw.state, ("exp_avg", "exp_avg_sq")
        moments = {f"{kind}/{name}": state[p][kind] for name, p in self._by_adamw.items() for kind in kinds}
        return moments | {f"momentum/{name}": momentum for name, momentum in self._by_muon.items()}

    def set_updates(self, updates: int) -> None:
        for state in self._adamw.state.values():
            state["step"].fill_(updates)

    def _gradients(self) -> dict[str, Tensor]:
        return {name: local_part(p.grad) for name, p in self.parameters.items() if p.grad is not None}

    def unscale(self, loss_scale: float) -> None:
        if loss_scale != 1 and (gradients := list(self._gradients().values())):
            torch._foreach_mul_(gradients, 1 / loss_scale)

    def squared_norms(self) -> dict[str, Tensor]:
        """This rank's share of each group's squared gradient norm."""
        replicas = self._ranks.count // self._ranks.shards
        squares = {group_of(name): torch.zeros((), device=self._ranks.device) for name in self.parameters}
        for name, gradient in self._gradients().items():
            squares[group_of(name)] += torch.linalg.vector_norm(gradient).square() / replicas
        return {str(group): square for group, square in squares.items()}

    def rate(self, step: int) -> float:
        return self._config.learning_rate * schedule(step, self._total_steps, self._config.warmup_steps)

    def update(self, step: int, norm: float) -> None:
        if norm > self._config.clip_norm:
            torch._foreach_mul_(list(self._gradients().values()), self._config.clip_norm / norm)
        for group in self._adamw.param_groups:
            group["lr"] = self.rate(step) * self._rates.get(group["group"], 1.0)
        self._adamw.step()
        matrices = [self.parameters[name] for name in self._by_muon]
        rate = self.rate(step) * self._rates.get("backbone", 1.0)
        muon_step(matrices, list(self._by_muon.values()), rate, self._config.weight_decay, self._ranks)

    def forget_gradients(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None
