"""New speakers from two voices, made by changing the vocoder's parameters.

Speaking a text costs a hundred times as much as changing and encoding it, so each utterance is used many times.
"""

from dataclasses import dataclass

import numpy as np
from scipy.signal import lfilter

from gepard_train.audio.vocoder import BANDS, LOG_PITCH, PERIODICITY, POWER_FLOOR, STEPS_PER_FRAME

# The median pitch of each voice, in Hz.
_PITCHES = {"ljspeech": 200.0, "john": 113.0}
# The vocoder's bands are evenly spaced in log(1 + hertz / 700).
_BAND_HERTZ = 700 * np.expm1(np.linspace(np.log1p(60 / 700), np.log1p(10_000 / 700), BANDS))


def _curve(spreads: list[float], rng: np.random.Generator) -> np.ndarray:
    """A smooth random curve over the bands, with these spreads in its first cosines."""
    cosines = np.cos(np.arange(1, len(spreads) + 1)[:, None] * np.linspace(0, np.pi, BANDS))
    return rng.normal(0, spreads) @ cosines


def _resampled(values: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Rows at fractional places, by linear interpolation."""
    places = np.clip(places, 0, len(values) - 1)
    below = np.minimum(places.astype(int), len(values) - 2)
    share = (places - below)[:, None]
    return values[below] * (1 - share) + values[below + 1] * share


@dataclass(frozen=True)
class PseudoSpeaker:
    """Levels are natural logs of power. The defaults leave a voice as it is."""

    voice: str
    pitch_shift: float = 0.0  # In log hertz.
    pitch_range: float = 1.0
    formant_scale: float = 1.0
    tempo: float = 1.0
    periodicity: float = 1.0  # Below 1, the voice is breathier.
    colour: np.ndarray | float = 0.0  # The microphone's response and gain, for each band.
    noise: np.ndarray | float = -np.inf  # The noise floor, for each band.
    echo: float = 0.0  # The share of a step's power that the room returns.

    @classmethod
    def random(cls, voice: str, rng: np.random.Generator) -> "PseudoSpeaker":
        lowest, highest = (115, 270) if voice == "ljspeech" else (85, 170)
        pitch_shift = rng.uniform(np.log(lowest), np.log(highest)) - np.log(_PITCHES[voice])
        return cls(
            voice,
            pitch_shift=pitch_shift,
            pitch_range=rng.uniform(0.6, 1.2),
            # People an octave apart in pitch have formants about 17% apart.
            formant_scale=float(np.exp(0.23 * pitch_shift + rng.normal(0, 0.045))),
            tempo=rng.uniform(0.9, 1.04),
            periodicity=rng.uniform(0.88, 1.08),
            colour=rng.uniform(-2.5, 0.7) + _curve([0.8, 0.55, 0.4, 0.3, 0.25, 0.2, 0.2, 0.15], rng),
            noise=rng.uniform(-21, -14) + np.linspace(2, -2, BANDS) + _curve([1.0, 0.5, 0.3], rng),
            echo=max(rng.uniform(-0.08, 0.08), 0),
        )

    def say(self, parameters: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """An utterance of `voice`, as this speaker would have recorded it, in a whole number of frames."""
        # A random start moves the edges of the frames, so that no two uses of an utterance have the same codes.
        places = np.arange(rng.uniform(0, STEPS_PER_FRAME), len(parameters), self.tempo)
        changed = _resampled(parameters, places[: len(places) // STEPS_PER_FRAME * STEPS_PER_FRAME])

        origins = np.interp(np.log1p(_BAND_HERTZ / self.formant_scale / 700), np.log1p(_BAND_HERTZ / 700), range(BANDS))
        power = np.maximum(np.exp(_resampled(changed[:, :BANDS].T, origins).T) - POWER_FLOOR, 0) * np.exp(self.colour)
        power += self.echo * lfilter([0, 0.3], [1, -0.7], power, axis=0)
        changed[:, :BANDS] = np.log(power + np.exp(self.noise) + POWER_FLOOR)

        centre = np.log(_PITCHES[self.voice])
        pitch = centre + self.pitch_shift + self.pitch_range * (changed[:, LOG_PITCH] - centre)
        changed[:, LOG_PITCH] = np.clip(pitch, np.log(60), np.log(480))
        changed[:, PERIODICITY] = np.minimum(changed[:, PERIODICITY] * self.periodicity, 1)
        return changed.astype(np.float32)
