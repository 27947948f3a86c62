"""Each method's keys. Their defaults that differ between models are in `conf/preset/`. It imports no torch."""

import math
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal, get_args

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from gepard_train import console, files, hub
from gepard_train.corpus.config import ExampleConfig
from gepard_train.errors import missing_extra, require
from gepard_train.model.recipe import LoraConfig, ModelConfig, Projection
from gepard_train.prompt import Repetition
from gepard_train.scoring.config import Duration, Judges, ListenConfig, check_prompts
from gepard_train.settings import Settings, Share, flattened
from gepard_train.synthesis.config import MAX_FRAMES
from gepard_train.training.config import Group, RunConfig, TrainerConfig
from gepard_train.user_functions import Functions

# A smaller batch is mostly noise, and more passes only memorise a small corpus.
_SMALLEST_BATCH = 4
_MOST_EPOCHS = 10
# The starts of the keys that each method has no use for. LoRA trains nothing outside the backbone's layers.
_NOT_FOR = {
    "full": ("lora.",),
    "lora": (
        *(f"trainer.rates.{group}" for group in ("text_table", "audio", "stop_head", "voice")),
        *("loss.diversity_", "loss.contrast_", "loss.regularisers_"),
    ),
}


class DatasetTrainer(TrainerConfig):
    """For a method that trains on fixed clips or pairs, and so has a loss to watch."""

    min_steps: PositiveInt | None = None
    """For a small corpus: halve the batch, down to 4, and then raise the epochs, up to 10, to take this many steps."""
    validation_size: PositiveInt = 1_024
    """At most this many held-out clips or pairs are used."""
    stop_on_divergence: bool = True
    """Stop with an error if the loss climbs far above its lowest. false rides out a spike."""

    def sized_for(self, items: int) -> "DatasetTrainer":
        if self.min_steps is None:
            return self
        size, epochs = self.batch_size, self.epochs
        while size // 2 >= _SMALLEST_BATCH and math.ceil(items / size) * epochs < self.min_steps:
            size //= 2
        epochs = max(epochs, min(math.ceil(self.min_steps / math.ceil(items / size)), _MOST_EPOCHS))
        return self.model_copy(update={"batch_size": size, "epochs": float(epochs)})


class PatientListening(ListenConfig):
    patience: int | None = Field(default=3, ge=2)
    """Stop when this many validations in a row do harm, and are not mending. null never stops early."""


class OnPolicyLora(LoraConfig):
    dropout: float = Field(default=0.0, ge=0, le=0)
    """Always 0: the rollouts must come from the very model that is updated."""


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


class SupervisedTrainer(DatasetTrainer):
    rates: Rates = Rates()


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


class SupervisedConfig(RunConfig):
    corpus: str
    """A folder made by `gepard-train dataset`."""
    trainer: SupervisedTrainer
    data: ExampleConfig = ExampleConfig()
    loss: LossConfig = LossConfig()
    listen: ListenConfig
    freeze: list[Group] = Field(default_factory=list)
    """Groups not to train, of backbone, text_table, audio, stop_head and voice."""


class PretrainConfig(SupervisedConfig):
    model: ModelConfig
    repetition: Repetition = Repetition()
    preset: str | None = None
    """The defaults that later commands take for the result. Unset: those that suit its width."""

    def fetch(self, prefix: str = "") -> None:
        super().fetch(prefix)
        if self.model.backbone:
            hub.locate(self.model.backbone, "model.backbone")


class RepetitionChange(Settings):
    enabled: bool | None = None
    """Repeat a short text in the prompt, so that the model keeps to it. Unset, like the next four: the checkpoint's."""
    target_text_tokens: PositiveInt | None = None
    """Repeat until the copies hold this many tokens."""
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


class GuidanceConfig(Settings):
    """The teachers to try. Each list's first is heard, and then the others in its place, until one does harm."""

    scales: list[Annotated[float, Field(gt=1)]] = Field(min_length=1)
    """Scales of the model's own guidance towards the text."""
    weights: list[NonNegativeFloat] = Field(min_length=1)
    """Weights of the guidance of the model that it was fine-tuned from. More gives up voice for words."""
    frames: list[Annotated[int, Field(ge=1, le=MAX_FRAMES)]] = Field(min_length=1)
    """How many first frames are guided. 4000 is all of them."""


class SecondPhase(Settings):
    enabled: bool = True
    """End by distilling guidance into the result, if listening finds that it helps. Also: distil=false."""
    steps: PositiveInt
    """Its optimiser steps."""
    batch_size: PositiveInt
    """Rollouts in one of its steps."""
    learning_rate: PositiveFloat
    """Its peak rate, and at most the first phase's."""
    prompts: str | None = None
    """A text file with a prompt on each line. Unset: the corpus's texts and, in English, those that ship."""

    def check_offline(self, prefix: str = "") -> None:
        check_prompts(self.prompts, f"{prefix}prompts")


class FinetuneLora(LoraConfig):
    rank: int = Field(default=32, ge=1, le=4_096)
    """The adapters' rank."""
    alpha: PositiveFloat = 64.0
    """An adapter's output is scaled by alpha / rank."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """Dropout on the adapters' input."""
    targets: list[Projection] = Field(default=list(get_args(Projection)), min_length=1)
    """The projections to adapt. Timbre is in the MLPs as much as in attention."""


class FinetuneConfig(SupervisedConfig):
    checkpoint: str
    """The model to start from: a folder, a Hub name, or builtin."""
    voice: str = "auto"
    """The result's default voice: a recording, none (as it was), or auto (the corpus's speaker, if it has just one)."""
    method: Literal["lora", "full"] = "lora"
    """Train adapters, or every group that is not frozen."""
    cut_over_seconds: PositiveFloat | None = 7.0
    """Longer clips also train in pieces, cut in pauses that the judges find. null trains on whole clips."""
    terms: str | None = None
    """A file of names or jargon, one on each line. The run is then chosen by how many it says as the corpus does."""
    tags: bool = True
    """Give each tag in the transcripts, such as <laugh> or [sigh], a token of its own."""
    pronunciations: str = "auto"
    """For a new language, if the model reads phonemes: auto (eSpeak NG's), letters, or a pronouncing dictionary."""
    lora: FinetuneLora = FinetuneLora()
    repetition: RepetitionChange = RepetitionChange()
    listen: PatientListening
    distil: SecondPhase
    guidance: GuidanceConfig

    def check_offline(self, prefix: str = "") -> None:
        """A key that the method cannot use is not refused, since a recipe or a config_dir may set it for either."""
        super().check_offline(prefix)
        given = flattened(self.model_dump(exclude_defaults=True))
        for key in given:
            if key.startswith(_NOT_FOR[self.method]):
                console.say_once(f"Warning: {key}={given[key]} does nothing with method={self.method}.")

    @property
    def distils(self) -> bool:
        """Only listening can tell which guidance helps, and only the decoder can learn it."""
        return self.distil.enabled and self.listen.enabled and not {"backbone", "audio", "stop_head"} <= {*self.freeze}


class OnPolicyConfig(RunConfig):
    """For a method that learns from the model's own speech, and so needs no recordings."""

    checkpoint: str
    """The model to improve: a folder, a Hub name, or builtin."""
    prompts: str | None = None
    """A file with a prompt on each line, or a corpus, whose short texts join those that ship. Unset: those alone."""
    voices: list[str] = Field(default_factory=list)
    """Reference recordings: files, a folder of them, or a corpus. Repeat the key for several."""
    lora: OnPolicyLora = OnPolicyLora()
    listen: PatientListening

    def check_offline(self, prefix: str = "") -> None:
        super().check_offline(prefix)
        check_prompts(self.prompts, "prompts")


class DistilConfig(OnPolicyConfig):
    base: str | None = None
    """The model that it was fine-tuned from, whose guidance the teacher may add, or none. Unset: it is looked for."""
    goal: Literal["words", "short-phrases"] = "words"
    """What the teacher and the step are chosen by: WER, or the failures of one- and two-word prompts."""
    guidance: GuidanceConfig

    @model_validator(mode="after")
    def _listens(self) -> "DistilConfig":
        if not self.listen.enabled:
            raise ValueError("distil finds its guidance by listening, so leave listen=false out")
        return self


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
    similarity: NonNegativeFloat = 0.45
    """Of the cosine with the reference."""
    quality: NonNegativeFloat = 0.0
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


class GrpoConfig(OnPolicyConfig):
    sample: GroupConfig = GroupConfig()
    duration: Duration = Duration()
    judges: Judges = Judges()
    reward: RewardWeights = RewardWeights()
    rewards: Functions = Field(default_factory=list)
    """Your own rewards, each as FILE.py:NAME: a function from a clip to a number, which is added to the rest."""
    kl: KlConfig = KlConfig()

    def check_offline(self, prefix: str = "") -> None:
        super().check_offline(prefix)
        if self.reward.quality and not find_spec("speechmos"):
            raise missing_extra("eval", "reward.quality needs DNSMOS, which is not installed")

    @model_validator(mode="after")
    def _weighs_only_given_rewards(self) -> "GrpoConfig":
        if unknown := set(self.reward.custom) - {function.label for function in self.rewards}:
            raise ValueError(f"reward.custom.{min(unknown)} names no function of rewards=")
        return self
