"""How the built-in codec's weights were fitted. Running it again gives a similar codec, not the same codes.

    python scripts/fit_builtin_codec.py SPEECH_DIR OUT.safetensors

SPEECH_DIR holds `an4/train` and `excerpts/LJ`. The other reader of the excerpts is kept for choosing settings,
and Kathleen for the published figure, so neither is read here.
"""

import random
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import soundfile
import soxr
import torch
from safetensors.torch import save_file
from scipy.signal import fftconvolve
from torch import Tensor, nn
from torch.nn import functional as F

from gepard_train import fsq
from gepard_train.audio import vocoder
from gepard_train.audio.vocoder import BANDS, LOG_PITCH, PARAMETERS, PERIODICITY, STEPS_PER_FRAME
from gepard_train.demo import phrases
from gepard_train.demo.piper import VOICES, PiperSpeaker

FRAME = STEPS_PER_FRAME * PARAMETERS
CENTRE = torch.tensor([*np.linspace(-7.0, -14.0, BANDS), 5.1, 0.5], dtype=torch.float32)
SPREAD = torch.tensor([4.0] * BANDS + [0.25, 0.4])
LEVELS = torch.tensor(fsq.LEVELS, dtype=torch.float32)


def recordings(speech: Path) -> Iterator[tuple[np.ndarray, int, int]]:
    """Audio, its rate, and how many altered copies to take."""
    for folder, copies in (("an4/train", 2), ("excerpts/LJ", 10)):
        for path in sorted((speech / folder).rglob("*.ogg")):
            audio, rate = soundfile.read(path, dtype="float32")
            yield audio, rate, copies
    # Any English prose will do to cover the language's sounds, and Python ships some.
    prose = sorted(set(re.findall(r"[A-Z][a-z ,]{40,110}\.", " ".join(" ".join(topics.values()).split()))))
    for seed, name in enumerate(VOICES):
        speaker = PiperSpeaker(name, seed)
        for text in random.Random(seed).sample(prose, 110) + phrases.training_texts(100, seed, 0.1):
            yield speaker.say(text), speaker.sample_rate, 4


def altered(audio: np.ndarray, rate: int, rng: np.random.Generator) -> np.ndarray:
    """Another vocal tract, room and noise floor: the fit has too few speakers to generalise without."""
    audio = soxr.resample(audio, rate * np.exp(rng.uniform(-0.14, 0.18)), fsq.SAMPLE_RATE)
    if rng.random() < 0.3:
        room = rng.standard_normal(4096) * np.exp(-np.arange(4096) / rng.uniform(200, 900)) * rng.uniform(0, 0.04)
        audio = audio + fftconvolve(audio, room)[: len(audio)]
    audio = audio / np.abs(audio).max() * 10 ** rng.uniform(-1.0, 0)
    return audio + rng.standard_normal(len(audio)) * 10 ** rng.uniform(-5.5, -3.2)


class Network(nn.Module):
    def __init__(self, inputs: int, width: int, outputs: int) -> None:
        super().__init__()
        self.first, self.middle = nn.Linear(inputs, width), nn.Linear(width, width)
        self.last, self.skip = nn.Linear(width, outputs), nn.Linear(inputs, outputs)

    def forward(self, frames: Tensor) -> Tensor:
        inputs = torch.cat([frames[:, :-2], frames[:, 1:-1], frames[:, 2:]], -1)
        hidden = F.silu(self.first(inputs))
        return self.last(hidden + F.silu(self.middle(hidden))) + self.skip(inputs)


def quantised(latent: Tensor) -> Tensor:
    level = (latent.tanh() + 1) / 2 * (LEVELS - 1)
    # A speech model is often one level off, so the decoder learns to bear that.
    slips = (torch.rand_like(level) < 0.04) * torch.randn_like(level).sign()
    codes = level + (torch.minimum((level.round() + slips).clamp(min=0), LEVELS - 1) - level).detach()
    return (codes - LEVELS // 2) / (LEVELS // 2)


def recoloured(steps: Tensor) -> Tensor:
    """Another microphone: a smooth random curve on each excerpt's envelope."""
    curves = torch.cos(torch.arange(1, 6)[:, None] * torch.linspace(0, torch.pi, BANDS))
    colour = torch.randn(len(steps), 1, 5) * torch.tensor([0.7, 0.5, 0.35, 0.25, 0.2]) @ curves
    bands = (steps[..., :BANDS] + colour).clamp(min=float(np.log(vocoder.POWER_FLOOR)))
    return torch.cat([bands, steps[..., BANDS:]], -1)


def distortion(decoded: Tensor, target: Tensor) -> Tensor:
    """Errors count where they are heard: in loud steps, at spectral peaks, and in the bands that carry words."""
    error, bands = decoded - target, target[..., :BANDS]
    tilted = bands + torch.linspace(0, 4, BANDS)
    audible = 0.1 + torch.sigmoid((tilted + 10) / 1.5)
    peaks = 0.5 + torch.sigmoid(tilted - tilted.mean(-1, keepdim=True))
    weight = audible * peaks * torch.cat([torch.ones(BANDS - 10), torch.linspace(1, 0.15, 10)])
    envelope = (weight * error[..., :BANDS] ** 2).mean()
    contrast = (weight[..., 1:-1] * (error[..., 2:BANDS] - error[..., : BANDS - 2]) ** 2).mean()
    off_pitch = F.smooth_l1_loss(decoded[..., LOG_PITCH], target[..., LOG_PITCH], beta=0.03, reduction="none")
    pitch = (target[..., PERIODICITY] ** 2 * off_pitch).mean()
    return envelope + 0.5 * contrast + 3 * pitch + 2 * (error[..., PERIODICITY] ** 2).mean()


def fit(steps: Tensor, updates: int = 9000) -> dict[str, Tensor]:
    networks = nn.ModuleDict(
        {"encoder": Network(3 * FRAME, 192, fsq.CHANNELS), "decoder": Network(3 * fsq.CHANNELS, 384, FRAME)}
    )
    optimiser = torch.optim.AdamW(networks.parameters(), betas=(0.9, 0.98), weight_decay=0.02, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, updates, pct_start=0.05, cycle_momentum=False)
    span = torch.arange(20 * STEPS_PER_FRAME)
    for update in range(updates):
        batch = recoloured(steps[torch.randint(len(steps) - len(span), (32, 1)) + span])
        latent = networks["encoder"](((batch - CENTRE) / SPREAD).reshape(len(batch), -1, FRAME))
        decoded = networks["decoder"](quantised(latent)).reshape(len(batch), -1, PARAMETERS) * SPREAD + CENTRE
        loss = distortion(decoded, batch[:, 3 * STEPS_PER_FRAME : -STEPS_PER_FRAME])
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(networks.parameters(), 1.0)
        optimiser.step()
        schedule.step()
        if update % 1000 == 0:
            print(f"update {update}: distortion {loss.item():.3f}", flush=True)
    return {name: tensor.half() for name, tensor in networks.state_dict().items()} | {
        "centre": CENTRE,
        "spread": SPREAD,
    }


def training_steps(speech: Path) -> Tensor:
    rng = np.random.default_rng(0)
    clips = (altered(audio, rate, rng) for audio, rate, copies in recordings(speech) for _ in range(copies))
    return torch.from_numpy(np.concatenate([vocoder.analyse(clip) for clip in clips]))


if __name__ == "__main__":
    torch.manual_seed(0)
    save_file(fit(training_steps(Path(sys.argv[1]))), sys.argv[2])
