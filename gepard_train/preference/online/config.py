"""Settings for GRPO. The defaults are for the full size, and follow what has been published for similar models."""

from pathlib import Path

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from gepard_train.model.recipe import LoraConfig
from gepard_train.scoring.config import Duration, Judges
from gepard_train.settings import Settings, Share
from gepard_train.synthesis.config import MAX_FRAMES
from gepard_train.training.config import ListenConfig, TrainerConfig
from gepard_train.user_functions import Functions


class GroupConfig(Settings):
    rollouts: int = Field(default=12, ge=2, le=256)
    """Rollouts in a group, which share a prompt and a voice."""
    temperature: PositiveFloat = 0.7
    """The sampling temperature. The log-probabilities are taken at it too."""
    null_share: Share = 0.15
    """The share of groups in the default voice, when there are voices=."""
    max_frames: int = Field(default=600, ge=1, le=MAX_FRAMES)
    """A rollout is cut off at three times its expected length, and at no more frames than this."""
    max_voices: PositiveInt = 50
    """References to draw, when voices= is a corpus."""
    batch_size: PositiveInt = 64
    """Rollouts decoded together on one device."""


class RewardWeights(Settings):
    intelligibility: NonNegativeFloat = 0.45
    """The weight of 1 - CER."""
    likelihood: NonNegativeFloat = 0.0
    """Of the recogniser's probability for the text, by the letter. It grades clips of equal CER. Needs a CTC model."""
    similarity: NonNegativeFloat = 0.45
    """Of the cosine with the reference."""
    quality: NonNegativeFloat = 0.1
    """Of DNSMOS, scaled to between 0 and 1. It needs the eval extra."""
    pace: NonNegativeFloat = 0.2
    """Of taking as long as the starting model does. Without it, slower speech wins by being easier to hear."""
    custom: dict[str, float] = Field(default_factory=dict)
    """The weight of each of rewards=, by the function's name. Unset: 1."""
    max_cer: Share = 0.3
    """A clip with a higher CER gets nothing for similarity or quality, so that noise cannot win those."""


class KlConfig(Settings):
    weight: NonNegativeFloat = 0.0
    """The weight of the KL divergence from the starting model. 0 leaves it out, and saves its forward pass."""
    cfg_scale: NonNegativeFloat = 1.0
    """Above 1, the starting model is guided towards the text, so that the KL term also distils guidance."""


class GrpoTrainer(TrainerConfig):
    steps: PositiveInt | None = 500
    """Optimiser steps, each on new rollouts. null: as many as the epochs take."""
    epochs: PositiveFloat = 1.0
    """Passes over the prompts, when steps is null."""
    batch_size: PositiveInt = 16
    """Groups in a step, over all devices."""
    learning_rate: PositiveFloat = 1e-5
    """The peak rate."""
    warmup_steps: NonNegativeInt = 10
    """Steps of linear warm-up before the cosine, and at most a fifth of the run."""


class GrpoListening(ListenConfig):
    enabled: bool = True
    """Speak and measure at step 0 and at each validation, and make the best step the result."""
    limit: PositiveInt = 144
    """At most this many texts."""


class GrpoLora(LoraConfig):
    dropout: float = Field(default=0.0, ge=0, le=0)
    """Always 0: the rollouts must come from the very policy that is updated."""


class GrpoConfig(Settings):
    checkpoint: str
    """The model to improve: a folder, a Hub name, or builtin."""
    out: Path
    """The run's folder. The same command again resumes it."""
    dry_run: bool = False
    """Time a few steps, and say what the job would take in time, memory, disk and downloads. Nothing is kept."""
    prompts: str | None = None
    """A text file with a prompt on each line. Unset: the English prompts that ship with gepard-train."""
    voices: list[str] = Field(default_factory=list)
    """Reference recordings: files, a folder of them, or a corpus. Unset: the default voice alone."""
    sample: GroupConfig = GroupConfig()
    duration: Duration = Duration()
    judges: Judges = Judges()
    reward: RewardWeights = RewardWeights()
    rewards: Functions = Field(default_factory=list)
    """Your own rewards, each as FILE.py:NAME: a function from a clip to a number, which is added to the rest."""
    kl: KlConfig = KlConfig()
    listen: GrpoListening = GrpoListening()
    callbacks: Functions = Field(default_factory=list)
    """Your own functions to call at each validation, each as FILE.py:NAME."""
    lora: GrpoLora = GrpoLora()
    trainer: GrpoTrainer

    @model_validator(mode="after")
    def _weighs_only_given_rewards(self) -> "GrpoConfig":
        if unknown := set(self.reward.custom) - {function.label for function in self.rewards}:
            raise ValueError(f"reward.custom.{min(unknown)} names no function of rewards=")
        return self
