"""Settings for making a model or adding to one. Free of torch, so that they validate at once."""

from pathlib import Path
from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from gepard_train.model.config import CompressorConfig
from gepard_train.prompt import SpecialTokens
from gepard_train.settings import Settings

Projection = Literal["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


class ModelConfig(Settings):
    backbone: str | None = None
    """A pretrained Qwen3.5 text model. Unset: random weights, and a tokenizer trained on the corpus."""
    special_tokens: SpecialTokens | None = None
    """The ids of the markers in a pretrained backbone's vocabulary."""
    pronunciations: Path | None = None
    """A pronouncing dictionary: a word and its phonemes on each line. The model then reads phonemes, not letters."""
    layers: PositiveInt
    """Transformer layers."""
    width: PositiveInt
    """Hidden size."""
    heads: PositiveInt
    """Attention heads."""
    kv_heads: PositiveInt
    """Key and value heads."""
    head_dim: int = Field(gt=0, multiple_of=2)
    """The width of a head."""
    mlp_width: PositiveInt
    """The MLP's inner width."""
    vocabulary: int = Field(ge=320)
    """Rows of the text table."""
    rope_theta: PositiveFloat = 10_000.0
    """The rotary base, for a backbone that starts from nothing."""
    audio_embed_dim: PositiveInt = 32
    """The width of each channel's table."""
    compressor: CompressorConfig = CompressorConfig()
    dtype: Literal["float32", "bfloat16"] = "bfloat16"
    """What exports are saved in."""

    @model_validator(mode="after")
    def _consistent(self) -> "ModelConfig":
        if self.heads % self.kv_heads:
            raise ValueError("model.heads must be a multiple of model.kv_heads")
        if self.width % self.compressor.num_heads or self.width % 2:
            raise ValueError("model.width must be even, and a multiple of model.compressor.num_heads")
        if self.backbone and not self.special_tokens:
            raise ValueError("a pretrained model.backbone needs model.special_tokens")
        if self.backbone and self.pronunciations:
            raise ValueError("a pretrained model.backbone has its own tokenizer, so leave model.pronunciations out")
        return self


class LoraConfig(Settings):
    rank: int = Field(default=16, ge=1, le=4_096)
    """The adapters' rank."""
    alpha: PositiveFloat = 32.0
    """An adapter's output is scaled by alpha / rank."""
    dropout: float = Field(default=0.05, ge=0, lt=1)
    """Dropout on the adapters' input."""
    targets: list[Projection] = Field(default=["q_proj", "k_proj", "v_proj", "o_proj"], min_length=1)
    """The projections to adapt. The MLP's are gate_proj, up_proj and down_proj."""
    layers: list[NonNegativeInt] | None = Field(default=None, min_length=1)
    """The layers to adapt, counted from 0, such as [4,5]. Unset: all."""
