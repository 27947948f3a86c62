"""Settings for training. Each stage's own defaults are in `conf/`."""

from pathlib import Path
from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from gepard_train import files
from gepard_train.corpus.config import ExampleConfig
from gepard_train.errors import require
from gepard_train.model.recipe import LoraConfig, ModelConfig
from gepard_train.prompt import Repetition
from gepard_train.scoring.config import Judges
from gepard_train.settings import Precision, Seed, Settings, Share
from gepard_train.user_functions import Functions

Group = Literal["backbone", "text_table", "audio", "stop_head", "voice"]


class Rates(Settings):
    backbone: PositiveFloat = 1.0
    """The learning rate's multiplier for the transformer layers, or their adapters."""
    text_table: PositiveFloat = 0.2
    """For the text embeddings."""
    audio: PositiveFloat = 0.5
    """For the frame embedding and the 32 heads."""
    stop_head: PositiveFloat = 0.5
    """For the stop head."""
    voice: PositiveFloat = 0.1
    """For the Q-Former, the null prefix and the contrastive head."""


class TrainerConfig(Settings):
    steps: PositiveInt | None = None
    """Optimiser steps. Unset: as many as the epochs take."""
    epochs: PositiveFloat
    """Passes over the data, when steps is unset."""
    batch_size: PositiveInt
    """Clips in a step (pairs, in DPO), over all devices."""
    min_steps: PositiveInt | None = None
    """For a small corpus: halve the batch, down to 4, and then raise the epochs, up to 10, to take this many steps."""
    frame_budget: int = Field(default=8_192, ge=64)
    """Frames in one packed pass on one device. It sets the memory needed, and not the result. One device lowers it
    if memory runs out."""
    optimiser: Literal["adamw", "muon"] = "adamw"
    """muon takes the backbone's matrices, or their adapters, from AdamW. A small model then learns in fewer steps."""
    learning_rate: PositiveFloat
    """The peak rate."""
    rates: Rates = Rates()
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
    """Steps between validations. Unset: a tenth of the run, from 10 to 1,000."""
    validation_size: PositiveInt = 1_024
    """At most this many held-out clips or pairs are used."""
    previews: NonNegativeInt = 4
    """Fixed prompts to speak at each validation."""
    log_every: PositiveInt | None = None
    """Steps between lines of metrics.jsonl. Unset: every step in short runs, up to every 50th in long ones."""
    max_skipped: PositiveInt = 10
    """Stop after this many non-finite steps in a row."""
    stop_on_divergence: bool = True
    """Stop with an error if the loss climbs far above its lowest. false rides out a spike."""
    wandb: str | None = None
    """A Weights & Biases project to log to as well, as PROJECT or TEAM/PROJECT."""
    tensorboard: bool = False
    """Log to TensorBoard as well, with the previews, in the run's tensorboard/ folder."""


class LossConfig(Settings):
    temperature: PositiveFloat = 1.0
    """Divides the codes' logits in the loss. Below 1 suits rows that a model sampled at a low temperature."""
    stop_weight: NonNegativeFloat = 2.0
    """The stop loss's weight."""
    stop_positive_weight: PositiveFloat = 25.0
    """The weight of the one position in a clip where stopping is right."""
    alignment_weight: NonNegativeFloat = 0.0
    """Leads two heads of each middle layer along the text. For a small model that reads phonemes or letters."""
    diversity_weight: NonNegativeFloat = 0.3
    """Keeps the speaker slots from collapsing into one."""
    diversity_margin: PositiveFloat = 0.5
    """The spread across slots below which that loss acts."""
    diversity_ramp: NonNegativeInt = 1_500
    """Steps over which its weight rises."""
    contrast_weight: NonNegativeFloat = 0.3
    """Draws one speaker's prefixes together."""
    contrast_temperature: Share = Field(default=0.1, gt=0)
    """That loss's temperature."""
    contrast_ramp: NonNegativeInt = 500
    """Steps over which its weight rises."""
    regularisers_start: NonNegativeInt = 1_000
    """Both are off until this step."""


class ListeningJudges(Judges):
    recogniser: str = "openai/whisper-large-v3-turbo"
    """A Whisper or CTC model. With checkpoint=builtin the default is wav2vec2, which suits a CPU."""


class ListenConfig(Settings):
    enabled: bool = False
    """Speak and measure at step 0 and at each validation, and make the best step the result. Also: listen=true."""
    texts: str | None = None
    """A file with one text on each line. Unset: the English ones that ship, or half of the corpus's held-out texts."""
    limit: PositiveInt = 48
    """At most this many of them."""
    judges: ListeningJudges = ListeningJudges()
    margin: Share = 0.02
    """A step whose WER is at most this much above the start's counts as no harder to understand."""
    patience: int | None = Field(default=3, ge=2)
    """Stop when this many validations in a row are harder to understand, and not mending. null never stops early."""
    time_share: float = Field(default=0.25, gt=0, lt=1)
    """Validations are spaced so that listening takes at most this share of the time, unless you set validate_every."""
    device: str = "auto"
    """Where the judges run: cpu, cuda or cuda:N. auto is the first rank's device."""


class SupervisedConfig(Settings):
    corpus: str
    """A folder made by `gepard-train dataset`."""
    out: Path
    """The run's folder. The same command again resumes it."""
    dry_run: bool = False
    """Time a few steps, and say what the job would take in time, memory, disk and downloads. Nothing is kept."""
    trainer: TrainerConfig
    data: ExampleConfig = ExampleConfig()
    loss: LossConfig = LossConfig()
    listen: ListenConfig = ListenConfig()
    callbacks: Functions = Field(default_factory=list)
    """Your own functions to call at each validation, each as FILE.py:NAME."""
    freeze: list[Group] = Field(default_factory=list)
    """Groups not to train, of backbone, text_table, audio, stop_head and voice."""


class PretrainConfig(SupervisedConfig):
    model: ModelConfig
    repetition: Repetition = Repetition()


class RepetitionChange(Settings):
    enabled: bool = True
    """Repeat a short text in the prompt, which keeps the model from losing it."""
    target_text_tokens: PositiveInt | None = None
    """Repeat until the copies hold this many tokens. Unset, like the next three: the checkpoint's."""
    apply_below: PositiveInt | None = None
    """Only texts with fewer tokens are repeated."""
    max_repeats: PositiveInt | None = None
    """Never more copies than this."""
    mixed_keep_prob: Share | None = None
    """The share of short rows that training leaves unrepeated."""
    fit_on: Path | None = None
    """A folder written by `eval`, whose suggested thresholds replace the checkpoint's."""

    def applied_to(self, repetition: Repetition) -> Repetition:
        suggested = None
        if self.fit_on:
            short = files.read_json(self.fit_on / "results.json").get("short_phrases", {}).get("candidate")
            require(short, f"repetition.fit_on={self.fit_on} has no short phrases. Run `eval` without short=none.")
            suggested = short["suggested_repetition"]
        return repetition.model_copy(update=(suggested or {}) | self.model_dump(exclude_none=True, exclude={"fit_on"}))


class ReplayConfig(Settings):
    clips: int = Field(default=0, ge=0, le=100_000)
    """Clips of the base model's own speech to convert to the speaker's voice and train on. builtin gets some."""
    share: Share = Field(default=1.0, gt=0)
    """Their share of the rows that are trained on. The rest are the recordings themselves."""
    cfg_scale: NonNegativeFloat = 1.0
    """Guidance towards the text, all through each clip. The run learns the clearer speech, and needs no guidance."""
    pull: Share = 0.3
    """How far each frame moves to the speaker's nearest frames. At 0 it takes only their mean and covariance."""


class SearchConfig(Settings):
    rounds: PositiveInt = 3
    """Each round probes, moves the prefix once, and listens."""
    pairs: int = Field(default=256, ge=64, le=100_000)
    """Pairs of clips in a round. More measure the response with less noise."""
    frames: int = Field(default=40, ge=1, le=600)
    """Each clip is cut off here, at 21.5 frames a second."""
    spread: PositiveFloat = 0.22
    """How far a probe moves the prefix, as a share of its length."""
    damping: PositiveFloat = 0.3
    """More makes a move shorter, above all in the directions that change the voice least."""
    texts: str | None = None
    """A file with one text on each line. Unset: the English prompts that ship, or else the recordings' texts."""


class FinetuneTrainer(TrainerConfig):
    """The published settings. Those that are not given follow the model and the corpus: see `sizing.py`."""

    epochs: PositiveFloat = 3.0
    """Passes over the data, when steps is unset. For a small model, the default follows the corpus."""
    batch_size: PositiveInt = 64
    """Clips in a step, over all devices. For a small model, the default is smaller."""
    learning_rate: PositiveFloat = 2e-4
    """The peak rate. For a small model, the default is higher."""
    warmup_steps: NonNegativeInt = 150
    """Steps of linear warm-up before the cosine, and at most a fifth of the run."""


class FinetuneConfig(SupervisedConfig):
    trainer: FinetuneTrainer
    checkpoint: str
    """The model to start from: a folder, a Hub name, or builtin."""
    method: Literal["lora", "full"] = "lora"
    """Train adapters, or every group that is not frozen."""
    lora: LoraConfig = LoraConfig()
    repetition: RepetitionChange = RepetitionChange()
    replay: ReplayConfig = ReplayConfig()
