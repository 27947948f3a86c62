"""Settings for the four stages of DPO. They share one config, so that the same keys serve every stage."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from gepard_train.errors import require
from gepard_train.fsq import FRAME_RATE
from gepard_train.methods.config import DatasetTrainer, PatientListening
from gepard_train.model.recipe import LoraConfig
from gepard_train.prompt import primary_language
from gepard_train.scoring.config import Duration, Judges, check_prompts
from gepard_train.settings import Seed, Settings, Share
from gepard_train.synthesis.config import MAX_FRAMES, Sampling
from gepard_train.training.config import RunConfig
from gepard_train.user_functions import Functions


class SampleConfig(Settings):
    limit: PositiveInt | None = None
    """Use only this many of the prompts, drawn by the seed."""
    voices_per_text: PositiveInt = 5
    """Groups for each prompt, each with another voice."""
    rollouts: int = Field(default=8, ge=2)
    """Rollouts in a group."""
    guided_share: Share = 0.5
    """The share of a group that is guided. The rest are single-pass, as in serving."""
    null_share: Share = 0.15
    """The share of groups that use the null prefix."""
    temperature: PositiveFloat = 0.4
    """The sampling temperature."""
    cfg_scale: NonNegativeFloat = 3.0
    """The guidance of the guided rollouts."""
    cfg_frames: NonNegativeInt = 20
    """It applies to this many first frames."""
    min_cap: PositiveInt = 80
    """A rollout is cut off at four times its expected length, but at no fewer frames than this."""
    max_cap: int = Field(default=300, ge=1, le=MAX_FRAMES)
    """And at no more than this."""
    max_voices: PositiveInt = 50
    """References to draw, when voices= is a corpus."""
    seed: Seed = 0
    """Decides the groups and every rollout."""

    def cap(self, expected_seconds: float) -> int:
        return min(max(round(4 * expected_seconds * FRAME_RATE), self.min_cap), self.max_cap)

    def samplings(self, expected_seconds: float) -> list[Sampling]:
        """For each rollout of a group, the guided ones first."""
        single = Sampling(
            temperature=self.temperature, cfg_frames=self.cfg_frames, max_frames=self.cap(expected_seconds)
        )
        guided = single.model_copy(update={"cfg_scale": self.cfg_scale})
        count = round(self.guided_share * self.rollouts)
        return [guided] * count + [single] * (self.rollouts - count)


class Reward(Settings):
    overrun: NonNegativeFloat = 0.5
    """Lost for each second past the longest acceptable length."""
    too_short: NonNegativeFloat = 2.0
    """Lost by a rollout under the shortest. Without it the model learns silence."""
    nothing_heard: NonNegativeFloat = 2.0
    """Lost when the recogniser hears no word."""
    speaker: NonNegativeFloat = 0.5
    """Times (1 - the cosine with the reference)."""
    longest: PositiveFloat = 2.0
    """The longest acceptable length, in expected lengths."""
    shortest: NonNegativeFloat = 0.3
    """The shortest."""


class PairConfig(Settings):
    max_wer: NonNegativeFloat = 0.2
    """A chosen rollout has at most this WER, stopped by itself, and has an acceptable length."""
    min_gap: NonNegativeFloat = 0.5
    """Its rejected partner fails one of those, and scores at least this much lower."""
    per_group: PositiveInt = 2
    """At most this many pairs from a group."""


class Validation(Settings):
    prompts: str | None = None
    """A file of prompts to compare the rounds on. Unset: a share of prompts is held out for it."""
    hold_out: bool = True
    """false trains on that file's prompts too, for when they are the very phrases that will be served."""
    prompt_share: float = Field(default=0.1, gt=0, le=0.5)
    """That share, which comes to at most 200 prompts."""
    voice_share: float = Field(default=0.2, ge=0, le=0.5)
    """The share of speakers that no round trains on."""
    repeats: PositiveInt = 4
    """How often each of those prompts is spoken, with other seeds and voices."""


class DpoRates(Settings):
    backbone: PositiveFloat = 1.0
    """The learning rate's multiplier for the adapters."""
    stop_head: PositiveFloat = 10.0
    """For the stop head."""


class DpoTrainer(DatasetTrainer):
    rates: DpoRates = DpoRates()


class DpoConfig(RunConfig):
    checkpoint: str | None = None
    """The model to improve. After dpo-sample, the other stages know it from out."""
    prompts: str | None = None
    """A file with a prompt on each line, or a corpus, whose short texts join those that ship. Unset: those alone."""
    voices: list[str] = Field(default_factory=list)
    """Reference recordings: files, a folder of them, or a corpus. Repeat the key for several."""
    device: str = "auto"
    """Where to sample and score: cpu, cuda or cuda:N."""
    batch_size: PositiveInt = 64
    """Rollouts decoded together."""
    shards: PositiveInt | Literal["auto"] = 1
    """Processes that sample and score, spread over the visible GPUs. auto is one for each."""
    rounds: int | None = Field(default=None, ge=1, le=20)
    """Chain this many rounds, evaluate each and keep the best. Unset: one round, in out itself."""
    validation: Validation = Validation()
    sample: SampleConfig = SampleConfig()
    duration: Duration = Duration()
    fit_duration: str | None = None
    """A corpus to fit the two duration keys on, in place of their values."""
    judges: Judges = Judges()
    reward: Reward = Reward()
    rewards: Functions = Field(default_factory=list)
    """Your own rewards, each as FILE.py:NAME: a function from a clip to a number, which is added to the rest."""
    pairs: PairConfig = PairConfig()
    beta: PositiveFloat = 2.0
    """The sharpness of the preference loss."""
    chosen_weight: NonNegativeFloat = 0.0
    """Also learn the chosen rollouts themselves: the weight of their negative log-likelihood for each frame."""
    lora: LoraConfig
    trainer: DpoTrainer
    listen: PatientListening

    def check_offline(self, prefix: str = "") -> None:
        require(
            self.prompts or primary_language(self.judges.language or "en") == "en",
            f"The prompts that ship are English, and the language is '{self.judges.language}'. Give your own with "
            "prompts=.",
        )
        super().check_offline(prefix)
        check_prompts(self.prompts, "prompts")

    @model_validator(mode="after")
    def _ordered(self) -> "DpoConfig":
        if self.sample.min_cap > self.sample.max_cap:
            raise ValueError("sample.min_cap must not exceed sample.max_cap")
        return self
