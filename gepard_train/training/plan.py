"""What a run will cost, worked out before its first step."""

import shutil
import time
from dataclasses import dataclass

import torch

from gepard_train import console
from gepard_train.devices import check_fast_enough, described
from gepard_train.errors import require
from gepard_train.fsq import FRAME_RATE
from gepard_train.model.text_rows import UsedRows
from gepard_train.training.job import Job, pass_size
from gepard_train.training.ranks import Ranks
from gepard_train.training.speed import compiles


@dataclass(frozen=True)
class Plan:
    steps: int
    validate_every: int
    log_every: int
    flops_per_position: float
    compiled: bool
    disk_bytes: int
    description: str


def _activation_bytes(job: Job, ranks: Ranks) -> float:
    """What the backward pass keeps for one full pass: norms in fp32, the rest in the compute type."""
    sizes = job.model.config.backbone
    attention, layers = sizes["num_attention_heads"] * sizes["head_dim"], sizes["num_hidden_layers"]
    in_fp32 = 5 * sizes["hidden_size"] + 3 * attention
    computed = 4 * sizes["hidden_size"] + 5 * attention + 4 * sizes["intermediate_size"]
    layer = 4 * in_fp32 + ranks.dtype.itemsize * computed
    kept = layer + 4 * layers * sizes["hidden_size"] if job.trainer.activation_checkpointing else layers * layer
    return kept * pass_size(job.model, ranks)


def _voice_bytes(job: Job, ranks: Ranks) -> float:
    """The Q-Former takes a rank's references for the whole step at once, each of up to 15 s."""
    config = job.model.config
    copies = 2 + 2 * config.compressor.num_layers if job.model.voice.trains_compressor else 4
    return job.trainer.batch_size / ranks.count * 15 * FRAME_RATE * config.width * copies * ranks.dtype.itemsize


def make_plan(job: Job, ranks: Ranks, done: int) -> Plan:
    objective = job.objective
    trainer, parameters = job.trainer, dict(job.model.named_parameters())
    steps = trainer.steps or max(round(trainer.epochs * objective.steps_per_epoch), 1)
    require(done <= steps, f"{job.out} is at step {done}, past the {steps} asked for. Raise trainer.steps.")
    total = sum(parameter.numel() for parameter in parameters.values())
    trained = sum(parameter.numel() for parameter in parameters.values() if parameter.requires_grad)
    check_fast_enough(trainer.accelerator, job.model.config.layer_parameters, "trainer.accelerator=cpu")
    # fp32 weights; for those that train, a gradient and two moments as well.
    memory = (4 * total + 12 * trained) / ranks.shards + _activation_bytes(job, ranks) + _voice_bytes(job, ranks)
    speaks = bool(trainer.previews or job.listener or job.callbacks)
    if ranks.count > 1:  # The text table gathered, its whole gradient, and the copy that speaks the previews.
        memory += 8 * job.model.decoder.backbone.embed_tokens.weight.numel() + 4 * total * speaks
    if isinstance(table := job.model.decoder.backbone.embed_tokens, UsedRows):  # The rest is saved, and never placed.
        total += table.whole.numel() - table.weight.numel()
    checkpoint = 4 * (total if job.saves_every_weight else trained) + 8 * trained
    # The kept ones, the lowest in loss, the one being written, and the one that listening chose.
    kept = trainer.keep + 3 if job.listener else min(-(-steps // trainer.save_every), trainer.keep + 2)
    disk = checkpoint * kept + total * 4
    free = shutil.disk_usage(job.out).free
    require(
        free > (disk if done == 0 else checkpoint) or done == steps,
        f"The run needs {console.size(disk)} in {job.out}, and {console.size(free)} is free. Free some, lower "
        "trainer.keep, or choose another out=.",
    )
    multiplied = [p for name, p in parameters.items() if name.startswith("decoder.") and "embed_tokens" not in name]
    flops = sum(p.numel() * (6 if p.requires_grad else 4) for p in multiplied)
    compiled = compiles(job, ranks, flops * objective.positions_per_step * steps / ranks.count)
    epochs = steps / objective.steps_per_epoch
    if objective.items < trainer.batch_size:
        console.say(
            f"Note: trainer.batch_size={trainer.batch_size:,} is more than the {objective.items:,} that there are to "
            "train on, so every step takes them all."
        )
    spacing = -(-steps // job.times_heard) if job.listener else max(steps // 10, 10)
    return Plan(
        steps=steps,
        validate_every=trainer.validate_every or min(spacing, 1_000),
        log_every=trainer.log_every or min(max(steps // 200, 1), 50),
        flops_per_position=flops,
        compiled=compiled,
        disk_bytes=disk,
        description=(
            f"Data:     {objective.summary()}\n"
            f"Steps:    {steps:,}, with a batch of {trainer.batch_size:,} ({epochs:.2f} epochs), on "
            f"{ranks.count} x {described(ranks.device, ranks.dtype)}{', compiled' * compiled}\n"
            f"Training: {trained:,} of {total:,} parameters\n"
            f"Needs:    about {console.size(memory)} of memory a device, and {console.size(disk)} of disk"
        ),
    )


def matrix_rate(device: torch.device, dtype: torch.dtype, thorough: bool = False) -> float:
    """FLOP/s of a large product on this device: the ceiling that utilisation is measured against."""
    sizes = (4_096, 8_192) if device.type == "cuda" else (512, 1_024, 2_048)
    return max(_product_rate(size, device, dtype) for size in (sizes if thorough else sizes[:1]))


def _product_rate(size: int, device: torch.device, dtype: torch.dtype) -> float:
    matrix = torch.ones(size, size, device=device, dtype=dtype)
    fastest = float("inf")
    for _ in range(6):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        fastest = min(fastest, time.perf_counter() - started)
    return 2 * size**3 / fastest
