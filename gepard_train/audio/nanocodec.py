"""NVIDIA's NanoCodec, run by NeMo, and its decoder run on each new frame only."""

import logging
import pickle
import tarfile
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from omegaconf import OmegaConf
from torch import Tensor, nn
from torch.nn import functional as F

from gepard_train import fsq
from gepard_train.audio.nano_batches import BatchEncoder, can_batch
from gepard_train.devices import to_device
from gepard_train.errors import GepardError, first_line, import_extra, require, some

# Its convolutions are causal, so each needs just the end of its last input. Decoding again with enough past frames
# would give the same audio, but the decoder sees over 25 frames back, and a first chunk has two.
_MOST_TOGETHER = 32
# Building these parts would download other models or open training data, and inference uses none of them.
_TRAINING_ONLY = ("discriminator", "use_scl_loss", "use_slm_loss", "train_ds", "validation_ds", "test_ds", "log_config")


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


def _read_archive(path: Path) -> tuple[Any, dict[str, torch.Tensor]]:
    """Read here and not by `restore_from`, which ignores missing weights."""
    try:
        with tarfile.open(path) as archive:
            members = {Path(member.name).name: archive.extractfile(member) for member in archive if member.isfile()}
            config, weights = members["model_config.yaml"], members["model_weights.ckpt"]
            assert config is not None and weights is not None
            return OmegaConf.create(config.read().decode()), torch.load(weights, "cpu", weights_only=True)
    except (tarfile.TarError, KeyError, EOFError, RuntimeError, pickle.UnpicklingError) as error:
        raise GepardError(f"{path} is not a readable .nemo file ({first_line(error)}). Download it again.") from error


def in_full_precision() -> AbstractContextManager[None]:
    """cuDNN's convolutions default to TF32, which has no more precision than half floats."""
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)


class NanoCodec:
    """It encodes in fp32, since bf16 changes 3% of the tokens."""

    def __init__(self, path: Path, device: str = "cpu") -> None:
        config, weights = _read_archive(path)
        quantiser = config.get("vector_quantizer") or {}
        geometry = (config.get("sample_rate"), config.get("samples_per_frame"), quantiser.get("num_groups"))
        require(
            geometry == (fsq.SAMPLE_RATE, fsq.FRAME_SAMPLES, fsq.GROUPS)
            and tuple(quantiser.get("num_levels_per_group", ())) == fsq.GROUP_LEVELS,
            f"{path} is another codec: Gepard needs 22,050 Hz, 1,024 samples a frame and 8 groups of [8, 7, 6, 6]. "
            "Use codec=nanocodec.",
        )
        for key in _TRAINING_ONLY:
            config.pop(key, None)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            import_extra("nemo.utils", "nemo").logging.setLevel(logging.ERROR)
            self._model = import_extra("nemo.collections.tts.models", "nemo").AudioCodecModel(cfg=config)
        missing = torch.nn.Module.load_state_dict(self._model, weights, strict=False).missing_keys
        needed = [name for name in missing if name.startswith(("audio_encoder.", "audio_decoder."))]
        require(not needed, f"{path} lacks the weights {some(needed)}. Download it again.")
        self._model.float().to(device).eval()
        self._device = device

    @torch.inference_mode()
    def encode(self, audio: np.ndarray) -> np.ndarray:
        samples = torch.tensor(audio, dtype=torch.float32, device=self._device)[None]
        with in_full_precision():
            tokens, _ = self._model.encode(audio=samples, audio_len=torch.tensor([len(audio)], device=self._device))
        return fsq.unfold(tokens[0].cpu().numpy())

    @cached_property
    def batches(self) -> BatchEncoder | None:
        return BatchEncoder(self._model, torch.device(self._device)) if can_batch(self._model) else None

    @torch.inference_mode()
    def encode_together(self, clips: Sequence[np.ndarray]) -> list[np.ndarray]:
        with in_full_precision():
            found = list(self.batches.tokens(clips)) if self.batches and len(clips) > 1 else [None] * len(clips)
        return [self.encode(clip) if one is None else fsq.unfold(one) for clip, one in zip(clips, found, strict=True)]

    @torch.inference_mode()
    def decode(self, codes: np.ndarray) -> np.ndarray:
        if can_stream(self._model.audio_decoder):
            return self.stream().push(codes)
        tokens = torch.from_numpy(fsq.pack(codes).astype(np.int32)).to(self._device)[None]
        audio, _ = self._model.decode(tokens=tokens, tokens_len=torch.tensor([len(codes)], device=self._device))
        return audio[0].cpu().numpy()

    @cached_property
    def _kernels(self) -> dict[torch.nn.Module, torch.Tensor]:
        return causal_kernels(self._model.audio_decoder)

    def stream(self) -> NanoStream:
        return NanoStream(self._model.audio_decoder, self._kernels, self._device)
