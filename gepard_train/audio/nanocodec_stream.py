"""NanoCodec's decoder, run on each new frame only.

Its convolutions are causal, so each needs just the end of its last input. Decoding again with enough past frames
would give the same audio, but the decoder sees over 25 frames back, and a first chunk has two.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gepard_train import fsq
from gepard_train.errors import require


@torch.no_grad()
def causal_kernels(decoder: nn.Module) -> dict[nn.Module, Tensor]:
    """Each convolution's weight, with its weight norm applied once and not at every call."""
    require(
        type(decoder).__name__ == "CausalHiFiGANDecoder",
        f"This codec's decoder is a {type(decoder).__name__}, which cannot stream. Serve a model that uses NanoCodec.",
    )
    return {
        conv: conv.weight.detach() for conv in decoder.modules() if isinstance(conv, nn.Conv1d | nn.ConvTranspose1d)
    }


class NanoStream:
    def __init__(self, decoder: Any, kernels: dict[nn.Module, Tensor], device: str) -> None:
        self._decoder, self._kernels, self._device = decoder, kernels, device
        self._pasts: dict[nn.Module, Tensor] = {}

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
    def push(self, codes: np.ndarray) -> np.ndarray:
        decoder = self._decoder
        x = self._convolve(decoder.pre_conv, torch.from_numpy(fsq.values(codes).T).to(self._device)[None])
        stages = zip(decoder.activations, decoder.up_sample_conv_layers, decoder.res_layers, strict=True)
        for activation, upsampler, residual in stages:
            x = self._upsample(upsampler, activation(x))
            x = torch.stack([self._branch(branch, x) for branch in residual.res_blocks]).mean(0)
        audio = decoder.out_activation(self._convolve(decoder.post_conv, decoder.post_activation(x)))
        return audio[0, 0].cpu().numpy()

    def finish(self) -> np.ndarray:
        return np.zeros(0, np.float32)
