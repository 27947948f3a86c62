"""The model, in two halves: `voice` runs once before the decode loop, and `decoder` is all that runs inside it."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import Qwen3_5TextConfig, Qwen3_5TextModel
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5DecoderLayer

from gepard_train import fsq
from gepard_train.devices import to_device
from gepard_train.model import attention
from gepard_train.model.compressor import Compressor
from gepard_train.model.config import GepardConfig
from gepard_train.model.sequence import Packed
from gepard_train.model.tokenizer import TextTokenizer

WIDEST = max(fsq.LEVELS)
CONTRAST_WIDTH = 128
# In bf16 a CPU compiles a kernel for each new shape, which takes a small model a third of its step.
_CPU_ROWS = 32


class FrameEmbedding(nn.Module):
    offsets: Tensor
    scale: Tensor

    def __init__(self, table_width: int, width: int) -> None:
        super().__init__()
        self.tables = nn.Embedding(fsq.TOTAL_LEVELS, table_width)
        first, second = nn.Linear(fsq.CHANNELS * table_width, width), nn.Linear(width, width)
        for linear in (first, second):
            nn.init.normal_(linear.weight, std=linear.in_features**-0.5)
            nn.init.zeros_(linear.bias)
        self.projection = nn.Sequential(first, nn.GELU(), second, nn.LayerNorm(width, elementwise_affine=False))
        self.register_buffer("scale", torch.ones(1))
        self.register_buffer("offsets", torch.tensor(fsq.OFFSETS, device="cpu"), persistent=False)

    def forward(self, codes: Tensor) -> Tensor:
        """[frames, 32] to [frames, width]."""
        return self.projection(self.tables(codes + self.offsets).flatten(1)) * self.scale


def by_channel(logits: Tensor) -> Tensor:
    """[..., 216] to [..., 32, 8], with -inf at the levels that a channel lacks."""
    digits = logits.unflatten(-1, (fsq.GROUPS, -1)).split(list(fsq.GROUP_LEVELS), -1)
    padded = [F.pad(digit, (0, WIDEST - digit.shape[-1]), value=-torch.inf) for digit in digits]
    return torch.stack(padded, -2).flatten(-3, -2)


class Logits(NamedTuple):
    codes: Tensor  # [outputs, 216], fp32
    stop: Tensor  # [outputs], fp32

    def at_temperature(self, temperature: float) -> "Logits":
        """Only the codes are sampled, so only they have a temperature."""
        return self if temperature == 1 else self._replace(codes=self.codes / temperature)


class Voices(NamedTuple):
    prefixes: Tensor  # [rows, K, width]
    queries: Tensor  # [rows with a reference, K, width]
    projections: Tensor  # [rows with a reference, 128], for the contrastive loss


def padded_references(references: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Their values [clips, longest, 32], and their lengths."""
    lengths = np.array([len(codes) for codes in references])
    values = np.zeros((len(references), lengths.max(), fsq.CHANNELS), np.float32)
    for row, codes in zip(values, references, strict=True):
        row[: len(codes)] = fsq.values(codes)
    return values, lengths


class _LastLayer(Qwen3_5DecoderLayer):
    """No head reads the speaker slots or the text, so after its attention this layer may drop their positions."""

    def forward(self, hidden: Tensor, *, kept: Tensor | None = None, **named: Any) -> Tensor:
        hidden = hidden + self.self_attn(hidden_states=self.input_layernorm(hidden), **named)[0]
        if kept is not None:
            hidden = hidden.index_select(1, kept)
        return hidden + self.mlp(self.post_attention_layernorm(hidden))


class Decoder(nn.Module):
    def __init__(self, config: GepardConfig) -> None:
        super().__init__()
        settings: dict[str, Any] = config.backbone | {"attn_implementation": attention.IMPLEMENTATION}
        self.backbone = Qwen3_5TextModel(Qwen3_5TextConfig(**settings))
        self.backbone.layers[-1].__class__ = _LastLayer
        self.frames = FrameEmbedding(config.audio_embed_dim, config.width)
        self.code_heads = nn.Linear(config.width, fsq.TOTAL_LEVELS)
        self.stop_head = nn.Linear(config.width, 1)

    def forward(
        self,
        packed: Packed,
        prefixes: Tensor | None,
        attend: attention.Attend | None = None,
        observe: attention.Observe | None = None,
    ) -> Logits:
        rounds = packed.codes.is_cpu and attend is None and torch.is_autocast_enabled("cpu")

        def filled(rows: Tensor) -> Tensor:
            spare = -len(rows) % _CPU_ROWS * rounds
            return torch.cat([rows, rows.new_zeros(spare, *rows.shape[1:])]) if spare else rows

        parts = [self.backbone.embed_tokens(packed.text_ids), self.frames(filled(packed.codes))]
        if prefixes is not None:
            parts.insert(0, prefixes.flatten(0, 1))
        # The residual stream stays in fp32, also when sharding holds the weights in bf16.
        inputs = torch.cat([part.float() for part in parts]).index_select(0, filled(packed.order))
        filler = len(inputs) - len(packed.order)  # A sequence of its own, which nothing reads.
        # Decoding has few such positions, and a server's adapters count on all of them.
        outputs = filled(packed.outputs)
        kept = outputs if attend is None else None
        hidden = self.backbone(
            inputs_embeds=inputs[None],
            position_ids=filled(packed.positions)[None],
            use_cache=False,
            attend=attend or attention.within_sequences(packed.lengths + [filler] * (filler > 0), observe),
            kept=kept,
        ).last_hidden_state[0]
        hidden, count = hidden.index_select(0, outputs) if kept is None else hidden, len(packed.outputs)
        return Logits(
            self.code_heads(hidden).float()[:count].clone(), self.stop_head(hidden).float()[:count, 0].clone()
        )


class Voice(nn.Module):
    def __init__(self, config: GepardConfig) -> None:
        super().__init__()
        self.null_prefix = nn.Parameter(torch.randn(config.slots, config.width) * 0.02)
        self.ref_compressor = Compressor(config.width, config.compressor) if config.slots else None
        self.supcon_head: nn.Module | None = None

    @property
    def trains_compressor(self) -> bool:
        return self.ref_compressor is not None and self.ref_compressor.queries.requires_grad

    def add_contrast_head(self, hidden: int = CONTRAST_WIDTH, out: int = CONTRAST_WIDTH) -> None:
        first, second = nn.Linear(self.null_prefix.shape[1], hidden), nn.Linear(hidden, out, bias=False)
        self.supcon_head = nn.Sequential(OrderedDict(fc1=first, relu=nn.ReLU(), fc2=second))

    def forward(self, references: Sequence[np.ndarray | None]) -> Voices:
        """Each reference is codes [T, 32], or None for the null prefix."""
        null = self.null_prefix.float()
        if self.ref_compressor is None:
            return Voices(null.expand(len(references), -1, -1), null.new_zeros(0, *null.shape), null.new_zeros(0, 1))
        given = [codes for codes in references if codes is not None]
        # Sharding needs every parameter in the graph on every rank, so with no reference a blank one runs.
        values, lengths = padded_references(given or [np.zeros((1, fsq.CHANNELS), np.uint8)])
        queries = self.ref_compressor(
            to_device(values, null.device).to(self.null_prefix.dtype), to_device(lengths, null.device)
        )
        pooled = queries.mean(1)
        projections = pooled if self.supcon_head is None else self.supcon_head(pooled).float()
        choices = torch.cat([null[None], queries * self.ref_compressor.output_scale])
        has_reference = to_device(np.array([codes is not None for codes in references], bool), null.device)
        prefixes = choices.index_select(0, has_reference.cumsum(0) * has_reference)
        return Voices(prefixes, queries[: len(given)].clone(), projections[: len(given)].clone())


class Gepard(nn.Module):
    def __init__(self, config: GepardConfig, tokenizer: TextTokenizer) -> None:
        super().__init__()
        self.config, self.tokenizer = config, tokenizer
        self.decoder, self.voice = Decoder(config), Voice(config)
        # What an enrolled voice is fitted to. Only a model that was loaded, and is not being trained, has one.
        self.decoder_fingerprint: str | None = None

    @classmethod
    def without_weights(cls, config: GepardConfig, tokenizer: TextTokenizer) -> "Gepard":
        """For `load_state_dict(assign=True)`: at full size, random weights would cost 2 GB and several seconds."""
        with torch.device("meta"):
            model = cls(config, tokenizer)
        backbone = model.decoder.backbone
        backbone.rotary_emb = type(backbone.rotary_emb)(backbone.config)
        return model

    @property
    def device(self) -> torch.device:
        return self.decoder.frames.scale.device
