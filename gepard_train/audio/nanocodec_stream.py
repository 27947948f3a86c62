"""NanoCodec's decoder, run on each new frame only.

Its convolutions are causal, so each needs just the end of its last input. Decoding again with enough past frames
would give the same audio, but the decoder sees over 25 frames back, and a first chunk has two.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gepard_train import fsq
from gepard_train.devices import to_device
from gepard_train.errors import require

_MOST_TOGETHER = 32


def can_stream(decoder: nn.Module) -> bool:
    return type(decoder).__name__ == "CausalHiFiGANDecoder"


@torch.no_grad()
def causal_kernels(decoder: nn.Module) -> dict[nn.Module, Tensor]:
    """Each convolution's weight, with its weight norm applied once and not at every call."""
    require(
        can_stream(decoder),
        f"This codec's decoder is a {type(decoder).__name__}, which cannot stream. Serve a model that uses NanoCodec.",
    )
    return {
        conv: conv.weight.detach() for conv in decoder.modules() if isinstance(conv, nn.Conv1d | nn.ConvTranspose1d)
    }


class NanoStream:
    def __init__(self, decoder: Any, kernels: dict[nn.Module, Tensor], device: str) -> None:
        self._decoder, self._kernels, self._device = decoder, kernels, device
        self._pasts: dict[nn.Module, Tensor] = {}
        self._ahead: np.ndarray | None = None
        # A chunk is hundreds of small kernels, which a GPU runs for many streams in the time of one.
        self.most_together = 1 if device == "cpu" else _MOST_TOGETHER

    def _with_past(self, conv: nn.Module, x: Tensor, length: int) -> Tensor:
        seen = torch.cat([self._pasts[conv], x], -1) if conv in self._pasts else F.pad(x, (length, 0))
        self._pasts[conv] = seen[..., seen.shape[-1] - length :].clone()
        return seen

    def _convolve(self, layer: Any, x: Tensor) -> Tensor:
        conv = layer.conv
        seen = self._with_past(conv, x, (conv.kernel_size[0] - 1) * conv.dilation[0])
        return layer.activation(F.conv1d(seen, self._kernels[conv], conv.bias, 1, 0, conv.dilation, conv.groups))

    def _upsample(self, layer: Any, x: Tensor) -> Tensor:
        """The kernel spans two strides, so an output depends on its own input and the one before."""
        conv, (stride,) = layer.conv, layer.conv.stride
        spread = F.conv_transpose1d(
            self._with_past(conv, x, 1), self._kernels[conv], conv.bias, stride, groups=conv.groups
        )
        return layer.activation(spread[..., stride:-stride])

    def _branch(self, branch: Any, x: Tensor) -> Tensor:
        for block in branch.res_blocks:
            inner = self._convolve(block.input_conv, block.input_activation(x))
            x = x + self._convolve(block.skip_conv, block.skip_activation(inner))
        return x

    @torch.inference_mode()
    def _decode(self, chunks: Sequence[np.ndarray]) -> np.ndarray:
        """It waits for the device once. NeMo's own decoder does so for each of its masks."""
        decoder = self._decoder
        values = np.stack([fsq.values(codes).T for codes in chunks])
        x = self._convolve(decoder.pre_conv, to_device(values, torch.device(self._device)))
        stages = zip(decoder.activations, decoder.up_sample_conv_layers, decoder.res_layers, strict=True)
        for activation, upsampler, residual in stages:
            x = self._upsample(upsampler, activation(x))
            x = torch.stack([self._branch(branch, x) for branch in residual.res_blocks]).mean(0)
        audio = decoder.out_activation(self._convolve(decoder.post_conv, decoder.post_activation(x)))
        return audio[:, 0].cpu().numpy()

    def push(self, codes: np.ndarray) -> np.ndarray:
        ahead, self._ahead = self._ahead, None
        return self._decode([codes])[0] if ahead is None else ahead

    @torch.inference_mode()
    def decode_ahead(self, streams: Sequence["NanoStream"], chunks: Sequence[np.ndarray]) -> None:
        """Chunks of one length, in one batch. Each stream's next `push` must then be of its chunk."""
        batch = NanoStream(self._decoder, self._kernels, self._device)
        for conv, like in max((stream._pasts for stream in streams), key=len).items():
            silence = torch.zeros_like(like)
            batch._pasts[conv] = torch.cat([stream._pasts.get(conv, silence) for stream in streams])
        for row, (stream, audio) in enumerate(zip(streams, batch._decode(chunks), strict=True)):
            stream._ahead = audio
            stream._pasts = {conv: past[row : row + 1] for conv, past in batch._pasts.items()}

    def finish(self) -> np.ndarray:
        return np.zeros(0, np.float32)
