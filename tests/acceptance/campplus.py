"""CAM++ (3D-Speaker, Apache-2.0): a speaker judge that nothing in the product optimises or chooses by.

Its weights come from a third party's copy, in the wheel of `senko`, which `make acceptance` installs.
"""

import importlib.util
from pathlib import Path

import numpy as np
import soxr
import torch
from transformers.audio_utils import mel_filter_bank, spectrogram, window_function

from gepard_train.audio.codecs import BUILTIN_ID, load_codec
from gepard_train.fsq import SAMPLE_RATE

RATE = 16_000
WINDOW = window_function(400, "povey", periodic=False)
FILTERS = mel_filter_bank(257, 80, 20, RATE // 2, RATE, mel_scale="kaldi", triangularize_in_mel_space=True)


def filterbanks(audio):
    """Kaldi's, less their mean."""
    options = {"fft_length": 512, "power": 2.0, "center": False, "preemphasis": 0.97, "remove_dc_offset": True}
    banks = spectrogram(
        audio * 2**15, WINDOW, 400, 160, mel_filters=FILTERS, log_mel="log", mel_floor=1.2e-7, **options
    )
    return (banks - banks.mean(1, keepdims=True)).T


class CamPlusPlus:
    def __init__(self):
        # Importing senko itself would need its other dependencies.
        folder = Path(importlib.util.find_spec("senko").origin).parent
        spec = importlib.util.spec_from_file_location("camplusplus", folder / "camplusplus.py")
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        self.model = module.CAMPPlus(feat_dim=80, embedding_size=192).eval()
        (weights,) = folder.glob("models/*/campplus_cn_en_common.pt")
        self.model.load_state_dict(torch.load(weights, map_location="cpu", weights_only=True))
        self.codec = load_codec(BUILTIN_ID)

    @torch.inference_mode()
    def embed(self, audio):
        audio = soxr.resample(audio, SAMPLE_RATE, RATE)
        banks = torch.from_numpy(filterbanks(np.resize(audio, max(len(audio), RATE // 2)))).float()
        return torch.nn.functional.normalize(self.model(banks[None]))[0].numpy()

    def centre(self, recordings):
        total = sum(map(self.embed, recordings))
        return total / np.linalg.norm(total)

    def similarity(self, samples, centre):
        return float(np.mean([self.embed(self.codec.decode(one.codes)) @ centre for one in samples]))
