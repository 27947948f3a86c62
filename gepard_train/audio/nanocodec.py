"""NVIDIA's NanoCodec, run by NeMo."""

import logging
import pickle
import tarfile
import warnings
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from omegaconf import OmegaConf

from gepard_train import fsq
from gepard_train.audio.nanocodec_stream import NanoStream, can_stream, causal_kernels
from gepard_train.errors import GepardError, first_line, import_extra, require, some

# Building these parts would download other models or open training data, and inference uses none of them.
_TRAINING_ONLY = ("discriminator", "use_scl_loss", "use_slm_loss", "train_ds", "validation_ds", "test_ds", "log_config")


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


class NanoCodec:
    """One clip at a time and in fp32: padding changes a clip's last four frames, and bf16 3% of its tokens."""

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
        # cuDNN's convolutions default to TF32, which has no more precision than half floats.
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            tokens, _ = self._model.encode(audio=samples, audio_len=torch.tensor([len(audio)], device=self._device))
        return fsq.unfold(tokens[0].cpu().numpy())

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
