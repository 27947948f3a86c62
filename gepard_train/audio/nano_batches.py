"""NanoCodec's encoder on many clips in one pass, with the codes that each gives alone.

Its convolutions pad a clip by repeating the clip's own first and last values. In NeMo's batches a shorter clip is
followed by zeros instead, which changes its last four frames. Here clips lie end to end in one row, with a margin
between them, and before every convolution each margin is filled from the clip that it belongs to.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gepard_train import fsq
from gepard_train.devices import to_device

# 95 s of audio, whose activations take about 1.5 GB.
_MOST_FRAMES = 2_048
# A row's length is a multiple of this, since cuDNN makes a plan for every shape that it meets.
_FRAME_STEP = 128
# A GPU may sum a longer row in another order, which rounds otherwise. A clip with a latent so near the boundary of two
# codes is encoded again, alone. `make gpu-check` shows whether a card stays within this.
NEAR = 1e-5


def can_batch(model: Any) -> bool:
    """For any other encoder, NeMo's own is used."""
    encoder = model.audio_encoder
    modes = {conv.padding_mode for conv in encoder.modules() if isinstance(conv, nn.Conv1d)}
    is_plain = type(encoder).__name__ == "HiFiGANEncoder" and model.semantic_codec is None
    return is_plain and modes == {"replicate"} and type(model.vector_quantizer).__name__.endswith("ScalarQuantizer")


class BatchEncoder:
    @torch.no_grad()
    def __init__(self, model: Any, device: torch.device) -> None:
        self._model, self._encoder, self._device = model, model.audio_encoder, device
        # With their weight norm applied once, and not at every call.
        self._kernels = {conv: conv.weight.detach() for conv in self._encoder.modules() if isinstance(conv, nn.Conv1d)}
        self._margin = self._frames_of_padding()

    def _stages(self) -> Iterator[tuple[Any, Any, Any]]:
        encoder = self._encoder
        return zip(encoder.res_layers, encoder.activations, encoder.down_sample_conv_layers, strict=True)

    def _frames_of_padding(self) -> int:
        """The most that any one convolution reads beyond a clip's end."""
        per_frame = fsq.FRAME_SAMPLES
        frames = [self._encoder.pre_conv.conv.padding[0] / per_frame, self._encoder.post_conv.conv.padding[0]]
        for residual, _, downsampler in self._stages():
            convs = [downsampler.conv, *(conv for conv in residual.modules() if isinstance(conv, nn.Conv1d))]
            frames += [int(conv.padding[0]) / per_frame for conv in convs]
            per_frame //= downsampler.conv.stride[0]
        return int(np.ceil(max(frames)))

    def _convolve(self, layer: Any, x: Tensor, origins: Tensor) -> Tensor:
        conv = layer.conv
        padded = x.index_select(2, origins)
        return layer.activation(
            F.conv1d(padded, self._kernels[conv], conv.bias, conv.stride, conv.padding, conv.dilation)
        )

    def _branch(self, branch: Any, x: Tensor, origins: Tensor) -> Tensor:
        for block in branch.res_blocks:
            inner = self._convolve(block.input_conv, block.input_activation(x), origins)
            x = x + self._convolve(block.skip_conv, block.skip_activation(inner), origins)
        return x

    def latents(self, clips: Sequence[np.ndarray]) -> tuple[Tensor, list[slice]]:
        """[1, 32, frames] for the row, and where each clip lies in it."""
        lengths = np.array([fsq.frame_count(len(clip)) for clip in clips])
        widths = lengths + 2 * self._margin
        starts = np.cumsum(widths) - widths + self._margin
        widths[-1] += -widths.sum() % _FRAME_STEP
        row = np.zeros(widths.sum() * fsq.FRAME_SAMPLES, np.float32)
        for clip, start in zip(clips, starts * fsq.FRAME_SAMPLES, strict=True):
            row[start : start + len(clip)] = clip
        # For each frame of the row, where its clip starts and ends.
        first, end = to_device(np.repeat([starts, starts + lengths], widths, 1), self._device)[:, :, None]

        def origins_in(x: Tensor) -> Tensor:
            """For each position, the nearest one within its clip."""
            places = torch.arange(x.shape[2], device=self._device).view(len(first), -1)
            return places.clamp(first * places.shape[1], end * places.shape[1] - 1).flatten()

        x = to_device(row, self._device)[None, None]
        x = self._convolve(self._encoder.pre_conv, x, origins_in(x))
        for residual, activation, downsampler in self._stages():
            origins = origins_in(x)
            branches = [self._branch(branch, x, origins) for branch in residual.res_blocks]
            x = sum(branches[1:], branches[0]) / len(branches)
            x = self._convolve(downsampler, activation(x), origins)
        x = self._convolve(self._encoder.post_conv, self._encoder.post_activation(x), origins_in(x))
        return x, [slice(start, start + length) for start, length in zip(starts, lengths, strict=True)]

    def _rows(self, clips: Sequence[np.ndarray]) -> Iterator[list[np.ndarray]]:
        row: list[np.ndarray] = []
        frames = 0
        for clip in clips:
            width = fsq.frame_count(len(clip)) + 2 * self._margin
            if row and frames + width > _MOST_FRAMES:
                yield row
                row, frames = [], 0
            row.append(clip)
            frames += width
        if row:
            yield row

    def tokens(self, clips: Sequence[np.ndarray]) -> Iterator[np.ndarray | None]:
        """Each clip's [8, T], or None if rounding could have changed one of them."""
        for row in self._rows(clips):
            latents, places = self.latents(row)
            bounds = torch.cat([latents - NEAR, latents + NEAR])
            lengths = torch.full((2,), bounds.shape[2], device=self._device)
            low, high = self._model.quantize(encoded=bounds, encoded_len=lengths).cpu().numpy()
            yield from (low[:, place] if np.array_equal(low[:, place], high[:, place]) else None for place in places)
