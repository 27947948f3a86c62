"""From one utterance's frames to samples at the client's rate: decoded, stretched, trimmed, joined and resampled."""

import numpy as np
import soxr

from gepard_train.audio.codecs import CodecStream
from gepard_train.audio.tempo import Tempo
from gepard_train.fsq import SAMPLE_RATE
from gepard_train.serving.audible import first_audible
from gepard_train.synthesis import joins

# A longer silence is the model's doing, and its listener should hear that.
_LONGEST_TRIM = 2 * SAMPLE_RATE
_FADE_IN = joins.RISE[::2]  # 5 ms, which are kept before the first sound.
_NOTHING = np.zeros(0, np.float32)


class Renderer:
    def __init__(self, codec: CodecStream, rate: int, trims: bool, follows_another: bool, speed: float = 1.0) -> None:
        self._tempo = None if speed == 1 else Tempo(speed)
        self.codec = codec
        self._needs_lead_in = follows_another
        self._silence = _NOTHING if trims else None
        self._last_sample = 0.0
        self._resampler = None if rate == SAMPLE_RATE else soxr.ResampleStream(SAMPLE_RATE, rate, 1)

    def _trimmed(self, samples: np.ndarray, is_end: bool) -> np.ndarray:
        if self._silence is None:
            return samples
        samples = np.concatenate([self._silence, samples])
        onset = first_audible(samples)
        if onset is None and not is_end and len(samples) < _LONGEST_TRIM:
            self._silence = samples
            return _NOTHING
        self._silence = None
        if onset is not None and onset > len(_FADE_IN):
            samples = samples[onset - len(_FADE_IN) :]
            samples[: len(_FADE_IN)] *= _FADE_IN
        return samples

    def render(self, frames: list[np.ndarray], is_end: bool, more_may_follow: bool) -> np.ndarray:
        parts = ([self.codec.push(np.stack(frames))] if frames else []) + ([self.codec.finish()] if is_end else [])
        decoded = np.concatenate(parts)
        decoded = self._tempo.push(decoded, is_end) if self._tempo else decoded
        if len(decoded):
            self._last_sample = decoded[-1]
        samples = self._trimmed(decoded, is_end)
        if self._needs_lead_in and len(samples):
            samples, self._needs_lead_in = np.concatenate([joins.lead_in(samples[0]), samples]), False
        if is_end and more_may_follow:
            samples = np.concatenate([samples, joins.lead_out(self._last_sample)])
        return self._resampler.resample_chunk(samples, last=is_end) if self._resampler else samples
