"""The loop's settings. Each command's own defaults are in `conf/`."""

from pathlib import Path
from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from gepard_train.settings import Precision, Seed, Settings
from gepard_train.user_functions import Functions

Group = Literal["backbone", "text_table", "audio", "stop_head", "voice"]


class TrainerConfig(Settings):
    steps: PositiveInt | None = None
    """Optimiser steps. Unset: as many as the epochs take."""
    epochs: PositiveFloat
    """Passes over the data, when steps is unset."""
    batch_size: PositiveInt
    """Clips in a step (pairs in DPO, and groups in GRPO), over all devices."""
    frame_budget: int = Field(default=8_192, ge=64)
    """Frames in one packed pass on one device. It sets the memory needed, and not the result. One device lowers it
    if memory runs out."""
    optimiser: Literal["adamw", "muon"] = "adamw"
    """muon takes the backbone's matrices, or their adapters, from AdamW. A small model then learns in fewer steps."""
    learning_rate: PositiveFloat
    """The peak rate."""
    warmup_steps: NonNegativeInt
    """Steps of linear warm-up before the cosine, and at most a fifth of the run."""
    weight_decay: NonNegativeFloat = 0.0
    """On matrices only."""
    beta2: float = Field(default=0.999, gt=0, lt=1)
    """AdamW's decay of the squared gradient."""
    epsilon: PositiveFloat = 1e-8
    """AdamW's floor under a gradient's size."""
    clip_norm: PositiveFloat
    """The gradient's norm is cut to this."""
    seed: Seed = 0
    """Decides the first weights, the batches and the dropout."""
    accelerator: Literal["auto", "cpu", "cuda"] = "auto"
    """Where to train."""
    devices: PositiveInt | None = None
    """Ranks on this machine. Unset: every GPU, but one for LoRA on under 20 hours, and for DPO; or one CPU process."""
    shard_size: PositiveInt | None = None
    """Shard over groups of this many ranks and replicate across them. Unset: shard over all."""
    precision: Precision = "auto"
    """What to compute in; weights stay fp32. auto is bf16 where the device has it, and else fp16 on a GPU."""
    activation_checkpointing: bool = False
    """Recompute each layer in the backward pass: a third slower, in much less memory."""
    compile: Literal["auto", "true", "false"] = "auto"
    """Fuse each layer's small operations with torch.compile. auto does so on a CPU, in runs long enough to gain."""
    save_every: PositiveInt = 1_000
    """Steps between checkpoints."""
    keep: PositiveInt = 2
    """Newest checkpoints to keep, besides the best."""
    validate_every: PositiveInt | None = None
    """Steps between validations. Unset: as listen.times has it, or else a tenth of the run, from 10 to 1,000."""
    previews: NonNegativeInt = 4
    """Fixed prompts to speak at each validation."""
    log_every: PositiveInt | None = None
    """Steps between lines of metrics.jsonl. Unset: every step in short runs, up to every 50th in long ones."""
    max_skipped: PositiveInt = 10
    """Stop after this many non-finite steps in a row."""
    wandb: str | None = None
    """A Weights & Biases project to log to as well, as PROJECT or TEAM/PROJECT."""
    tensorboard: bool = False
    """Log to TensorBoard as well, with the previews, in the run's tensorboard/ folder."""


class RunConfig(Settings):
    """The keys that every training command has."""

    out: Path
    """The run's folder. The same command again resumes it."""
    dry_run: bool = False
    """Time a few steps, and say what the job would take in time, memory, disk and downloads. Nothing is kept."""
    trainer: TrainerConfig
    callbacks: Functions = Field(default_factory=list)
    """Your own functions to call at each validation, each as FILE.py:NAME."""
