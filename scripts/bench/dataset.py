"""Encoding recordings with NanoCodec: what one process of `dataset` does, beside a plain loop over NeMo's `encode`."""

import importlib
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import soundfile
import soxr
import torch
from omegaconf import OmegaConf

from bench.workload import LONGEST_SECONDS, MEDIAN_SECONDS, SIGMA
from gepard_train import fsq
from gepard_train.audio import nano_batches
from gepard_train.audio.nanocodec import in_full_precision
from gepard_train.corpus.config import AudioConfig
from gepard_train.corpus.encoding import Encoding, Tasks, release_models
from gepard_train.corpus.readers.clip import Clip
from gepard_train.corpus.store import Encoded

_ARCHITECTURE = Path(__file__).resolve().parents[2] / "tests/golden/nanocodec-architecture.yaml"
_RATE = 24_000  # As in the published corpus, so that both sides resample.
_LATENT_SPREAD = 0.7


def _recordings(folder: Path, count: int, scale: float) -> list[Path]:
    """Gliding tones with some noise, of the published corpus's lengths times `scale`."""
    rng = np.random.default_rng(0)
    paths = []
    for number, seconds in enumerate(np.minimum(rng.lognormal(np.log(MEDIAN_SECONDS), SIGMA, count), LONGEST_SECONDS)):
        times = np.arange(round(scale * seconds * _RATE)) / _RATE
        phase = 2 * np.pi * np.cumsum(rng.uniform(100, 220) * (1 + 0.2 * np.sin(5 * times))) / _RATE
        samples = sum(0.15 / k * np.sin(k * phase) for k in range(1, 6)) + rng.normal(0, 0.01, len(times))
        paths.append(folder / f"recording-{number}.flac")
        soundfile.write(paths[-1], samples, _RATE)
    return paths


def _samples(path: Path) -> np.ndarray:
    return soxr.resample(*soundfile.read(path, dtype="float32"), fsq.SAMPLE_RATE)


def _inputs(samples: np.ndarray, device: torch.device) -> dict[str, torch.Tensor]:
    return {"audio": torch.from_numpy(samples)[None].to(device), "audio_len": torch.tensor([len(samples)]).to(device)}


@torch.no_grad()
def _random_codec(samples: np.ndarray) -> Any:
    """As initialised, its encoder gives one constant token, and any comparison would pass."""
    torch.manual_seed(0)
    models = importlib.import_module("nemo.collections.tts.models")
    model = models.AudioCodecModel(cfg=OmegaConf.load(_ARCHITECTURE)).cpu().eval()
    for name, parameter in model.audio_encoder.named_parameters():
        if name.endswith("bias"):
            parameter.zero_()
    latents, _ = model.encode_audio(**_inputs(samples[: fsq.SAMPLE_RATE], torch.device("cpu")))
    model.audio_encoder.post_conv.conv.parametrizations.weight.original0.mul_(_LATENT_SPREAD / latents.std())
    return model


@torch.inference_mode()
def _latent_error(model: Any, clips: list[np.ndarray], device: torch.device) -> float:
    """How far a batch moves any latent. The codes are the same for certain while this is under `nano_batches.NEAR`."""
    with in_full_precision():
        together, places = nano_batches.BatchEncoder(model, device).latents(clips)
        alone = [model.encode_audio(**_inputs(clip, device))[0] for clip in clips]
    return max((together[..., place] - one).abs().max().item() for place, one in zip(places, alone, strict=True))


def _timed(encode: Callable[[], list[np.ndarray]]) -> tuple[list[np.ndarray], float]:
    started = time.perf_counter()
    return encode(), time.perf_counter() - started


def contest(folder: Path, device: torch.device, repeats: int) -> dict[str, Any]:
    """Both sides read the same files, and compute in fp32. The first turn warms up, and is not counted."""
    paths = _recordings(folder, *((4, 0.15) if device.type == "cpu" else (256, 1.0)))
    model = _random_codec(_samples(paths[0]))
    model.save_to(str(folder / "encoder.nemo"))
    model.to(device)
    encoding = Encoding(str(folder / "encoder.nemo"), AudioConfig(max_silence=None))

    def ours() -> list[np.ndarray]:
        tasks = map(Tasks(encoding).of, (Clip("", None, audio=path) for path in paths))
        return [one.tokens for one in encoding.results(tasks, str(device)) if isinstance(one, Encoded)]

    @torch.inference_mode()
    def plain() -> list[np.ndarray]:
        with in_full_precision():
            return [model.encode(**_inputs(_samples(path), device))[0][0].cpu().numpy() for path in paths]

    turns = [(_timed(ours), _timed(plain)) for _ in range(repeats + 1)][1:]
    release_models()
    (found, _), (expected, _) = turns[0]
    seconds = sum(tokens.shape[1] for tokens in expected) / fsq.FRAME_RATE
    return {
        "ratio": median(theirs / own for (_, own), (_, theirs) in turns),
        "times_real_time": median(seconds / own for (_, own), _ in turns),
        "plain_times_real_time": median(seconds / theirs for _, (_, theirs) in turns),
        "clips": len(paths),
        "differing": sum(not np.array_equal(*pair) for pair in zip(found, expected, strict=True)),
        "latent_error": _latent_error(model, list(map(_samples, paths[:6])), device),
    }
