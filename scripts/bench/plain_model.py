"""Gepard as published: the stock backbone on padded batches, with a table and a head for each channel."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import Qwen3_5TextModel

from gepard_train import fsq
from gepard_train.corpus.examples import Example
from gepard_train.model.compressor import Compressor
from gepard_train.model.config import read_config

_IGNORED = -100
STOP_WEIGHT, STOP_POSITIVE_WEIGHT = 2.0, 25.0


class PlainGepard(nn.Module):
    audio_embed_scale: Tensor

    def __init__(self, checkpoint: Path, dtype: torch.dtype) -> None:
        super().__init__()
        self.config = config = read_config(checkpoint)
        width, table_width = config.width, config.audio_embed_dim
        self.audio_embeddings = nn.ModuleList(nn.Embedding(levels, table_width) for levels in fsq.LEVELS)
        first, second = nn.Linear(fsq.CHANNELS * table_width, width), nn.Linear(width, width)
        self.audio_embed_proj = nn.Sequential(first, nn.GELU(), second, nn.LayerNorm(width, elementwise_affine=False))
        self.register_buffer("audio_embed_scale", torch.ones(1))
        self.codebook_heads = nn.ModuleList(nn.Linear(width, levels) for levels in fsq.LEVELS)
        self.stop_head = nn.Linear(width, 1)
        # Ours, and no slower than a plain one. It is a small part of the work.
        self.ref_compressor = Compressor(width, config.compressor)
        self.null_prefix = nn.Parameter(torch.zeros(config.slots, width))
        stored = load_file(checkpoint / "model.safetensors")
        self.load_state_dict({name: tensor for name, tensor in stored.items() if not name.startswith("model.")})
        for part in (self.audio_embeddings, self.audio_embed_proj, self.codebook_heads, self.stop_head):
            part.to(dtype)
        self.model = Qwen3_5TextModel.from_pretrained(checkpoint, dtype=dtype, attn_implementation="sdpa")

    def frames(self, codes: Tensor) -> Tensor:
        tables = [table(codes[..., channel]) for channel, table in enumerate(self.audio_embeddings)]
        return (self.audio_embed_proj(torch.cat(tables, -1)) * self.audio_embed_scale).to(self.model.dtype)

    def prefixes(self, references: Sequence[np.ndarray | None]) -> Tensor:
        device = self.null_prefix.device
        given = [torch.from_numpy(fsq.values(codes)) for codes in references if codes is not None]
        queries = iter(torch.zeros(0))
        if given:
            lengths = torch.tensor([len(values) for values in given], device=device)
            compressed = self.ref_compressor(pad_sequence(given, batch_first=True).to(device), lengths)
            queries = iter(compressed * self.ref_compressor.output_scale)
        return torch.stack([self.null_prefix if codes is None else next(queries) for codes in references]).to(
            self.model.dtype
        )

    def loss(self, examples: Sequence[Example], frames: int, clips: int) -> tuple[Tensor, int]:
        """These examples' share of a step with that many frames and clips, and the positions that it took."""
        device = self.null_prefix.device
        prompts = [torch.tensor(example.row.prompt) for example in examples]
        text = pad_sequence(prompts, True, -1, padding_side="left").to(device)
        codes = pad_sequence([torch.from_numpy(example.targets).long() for example in examples], True, _IGNORED).to(
            device
        )
        prefixes, is_frame = self.prefixes([example.reference for example in examples]), codes[..., 0] >= 0
        inputs = torch.cat([prefixes, self.model.embed_tokens(text.clamp(min=0)), self.frames(codes.clamp(min=0))], 1)
        mask = torch.cat([text.new_ones(prefixes.shape[:2]), text >= 0, is_frame], 1)
        hidden = self.model(
            inputs_embeds=inputs, attention_mask=mask, position_ids=mask.cumsum(1) - 1, use_cache=False
        ).last_hidden_state[:, -codes.shape[1] - 1 :]
        predicting, total = hidden[:, :-1].flatten(0, 1), torch.zeros((), device=device)
        for channel, head in enumerate(self.codebook_heads):
            total = total + F.cross_entropy(head(predicting).float(), codes[..., channel].flatten(), reduction="sum")
        places, lengths = torch.arange(hidden.shape[1], device=device), is_frame.sum(1, keepdim=True)
        stop = F.binary_cross_entropy_with_logits(
            self.stop_head(hidden)[..., 0].float(),
            (places == lengths).float(),
            (places <= lengths).float(),
            reduction="sum",
            pos_weight=torch.tensor(STOP_POSITIVE_WEIGHT, device=device),
        )
        return total / frames + STOP_WEIGHT * stop / (frames + clips), mask.numel()
