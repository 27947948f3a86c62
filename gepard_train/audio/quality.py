"""How clean speech sounds, by Microsoft's DNSMOS."""

import numpy as np
import soxr

from gepard_train.errors import import_extra
from gepard_train.fsq import SAMPLE_RATE

_RATE = 16_000
_WINDOW = round(9.01 * _RATE)


class Dnsmos:
    def __init__(self) -> None:
        import_extra("onnxruntime", "eval").disable_telemetry_events()
        self._run = import_extra("speechmos.dnsmos", "eval").run

    def rate(self, samples: np.ndarray) -> float:
        """The overall score, from 1 to 5, of the first 9 seconds. A shorter clip is repeated to fill them."""
        audio = np.resize(np.clip(soxr.resample(samples, SAMPLE_RATE, _RATE), -1, 1), _WINDOW)
        return float(self._run(audio, _RATE)["ovrl_mos"])
