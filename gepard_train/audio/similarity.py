"""Speaker embeddings, for telling whether two clips have the same voice."""

import sys
from collections.abc import Callable
from types import ModuleType

import numpy as np
import soxr
import torch
from torch.nn import functional as F
from transformers import AutoFeatureExtractor, AutoModelForAudioXVector

from gepard_train import console
from gepard_train.audio import levels
from gepard_train.audio.judge_files import speaker_model_folder
from gepard_train.errors import GepardError, first_line, import_extra
from gepard_train.fsq import SAMPLE_RATE

_RATE = 16_000
# Attention's memory grows with the square of the length: WavLM takes 0.8 GiB for 30 s, and 27 for four minutes.
_LONGEST_PASS = 30 * _RATE


def _in_windows(embed: Callable[[np.ndarray], np.ndarray], audio: np.ndarray) -> np.ndarray:
    """A unit vector, so that a dot product is a cosine. A clip is heard alone: padding would change its embedding."""
    total = np.sum([embed(window) for window in np.array_split(audio, -(-len(audio) // _LONGEST_PASS) or 1)], 0)
    return total / np.linalg.norm(total)


class SpeakerEncoder:
    """An x-vector model, such as microsoft/wavlm-base-plus-sv."""

    def __init__(self, name: str, device: torch.device | str = "cpu") -> None:
        folder = speaker_model_folder(name)
        console.hide_loading_bars()
        try:
            self._extractor = AutoFeatureExtractor.from_pretrained(folder)
            self._model, loading = AutoModelForAudioXVector.from_pretrained(folder, output_loading_info=True)
            if any(name.startswith("tdnn.") for name in loading["missing_keys"]):
                raise ValueError("it has no x-vector head")
        except (OSError, ValueError) as error:
            raise GepardError(
                f"{name} is not a speaker verification model ({first_line(error)}). Use microsoft/wavlm-base-plus-sv "
                "or resemblyzer."
            ) from error
        self._model.to(device).eval()

    @torch.inference_mode()
    def embed(self, samples: np.ndarray) -> np.ndarray:
        audio = soxr.resample(samples, SAMPLE_RATE, _RATE)
        audio = np.resize(audio, max(len(audio), _RATE // 2))  # Its convolutions need a third of a second.
        return _in_windows(self._of_window, audio)

    def _of_window(self, audio: np.ndarray) -> np.ndarray:
        inputs = self._extractor(audio, sampling_rate=_RATE, return_tensors="pt").to(self._model.device)
        return F.normalize(self._model(inputs["input_values"]).embeddings[0], dim=0).cpu().numpy()


class Resemblyzer:
    """Weaker than WavLM, but its weights come in its package."""

    def __init__(self, device: torch.device | str = "cpu") -> None:
        # Its voice detector needs pkg_resources, which setuptools no longer has. Silence is trimmed here instead.
        stand_in = sys.modules.setdefault("webrtcvad", ModuleType("webrtcvad"))
        try:
            self._library = import_extra("resemblyzer", "eval")
        finally:
            if not hasattr(stand_in, "Vad"):
                del sys.modules["webrtcvad"]
        self._model = self._library.VoiceEncoder(device, verbose=False)

    @staticmethod
    def _prepared(samples: np.ndarray) -> np.ndarray:
        audio = soxr.resample(levels.trimmed(samples), SAMPLE_RATE, _RATE)
        # It reads power, not its logarithm, so loudness would count as voice. -30 dBFS is what it was trained on.
        audio *= 10 ** (-30 / 20) / max(float(np.sqrt(np.mean(audio**2))), 1e-6)
        return audio

    def embed(self, samples: np.ndarray) -> np.ndarray:
        return _in_windows(self._model.embed_utterance, self._prepared(samples))


def speaker_encoder(name: str, device: torch.device | str = "cpu") -> SpeakerEncoder | Resemblyzer:
    return Resemblyzer(device) if name == "resemblyzer" else SpeakerEncoder(name, device)
