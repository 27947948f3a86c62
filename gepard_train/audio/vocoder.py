"""A source-filter vocoder: speech to envelope, pitch and voicing every 256 samples, and back.

These parameters are what the built-in codec quantises, so every constant here is part of its format.
"""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft

from gepard_train.fsq import FRAME_SAMPLES, SAMPLE_RATE, frame_count

HOP = 256
STEPS_PER_FRAME = FRAME_SAMPLES // HOP
BANDS = 40
# A step's parameters: log power in each band, then these two.
LOG_PITCH, PERIODICITY = BANDS, BANDS + 1
PARAMETERS = BANDS + 2
POWER_FLOOR = 1e-8

_FFT = 1024
_HERTZ = fft.rfftfreq(_FFT, 1 / SAMPLE_RATE)
_PITCHES = np.geomspace(60.0, 480.0, 109)  # A third of a semitone apart.


def _hann(length: int) -> np.ndarray:
    return (np.sin(np.pi * (np.arange(length) + 0.5) / length) ** 2).astype(np.float32)


def _power(audio: np.ndarray, window: int, size: int) -> np.ndarray:
    """[steps, size / 2 + 1], scaled so that white noise of variance v reads v."""
    taper = _hann(window)
    spectra = fft.rfft(sliding_window_view(np.pad(audio, (window - HOP) // 2), window)[::HOP] * taper, size)
    return (spectra.real**2 + spectra.imag**2) / (taper**2).sum()


@cache
def _band_shapes() -> np.ndarray:
    """[BANDS, bins] triangles on the mel scale. They sum to one at every bin, so they also interpolate."""
    mel = np.log1p(_HERTZ / 700)
    centres = np.linspace(np.log1p(60 / 700), np.log1p(10_000 / 700), BANDS)
    return np.stack([np.interp(mel, centres, peak) for peak in np.eye(BANDS)]).astype(np.float32)


@cache
def _lag_cosines() -> tuple[slice, np.ndarray]:
    """Power spectrum times these is the autocorrelation at each pitch's period, less the window's own decay."""
    hertz = fft.rfftfreq(2 * _FFT, 1 / SAMPLE_RATE)
    bins = slice(*np.searchsorted(hertz, [55.0, 1500.0]))
    cosines = np.cos(2 * np.pi * hertz[:, None] / _PITCHES)
    window = np.abs(fft.rfft(_hann(_FFT), 2 * _FFT)) ** 2
    window[0] /= 2
    return bins, (cosines[bins] / (window @ cosines / window.sum())).astype(np.float32)


def _smoothest_path(scores: np.ndarray) -> np.ndarray:
    """Viterbi over [steps, pitches], where a jump costs in proportion to its size."""
    grid = np.arange(len(_PITCHES))
    jumps = (0.02 * np.abs(grid[:, None] - grid)).astype(np.float32)
    best, origins = scores[0], np.zeros(scores.shape, np.uint8)
    for step in range(1, len(scores)):
        options = best - jumps
        origins[step] = options.argmax(1)
        best = options[grid, origins[step]] + scores[step]
    path = np.full(len(scores), best.argmax())
    for step in range(len(scores) - 1, 0, -1):
        path[step - 1] = origins[step, path[step]]
    return path


def track_pitch(audio: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each step, the pitch in hertz and how periodic the sound is, from 0 to 1."""
    bins, cosines = _lag_cosines()
    power = _power(audio, _FFT, 2 * _FFT)[:, bins]
    energy = power.sum(1, keepdims=True)
    # The constant keeps the hum in pauses from passing as voice.
    correlation = np.clip(power @ cosines / (energy + 2e-4 * energy.max() + 1e-6), 0, 1)
    # Twice the period correlates as well as the period, so higher pitches get a head start.
    preference = (1 + 0.06 * np.log2(_PITCHES / _PITCHES[-1])).astype(np.float32)
    path = _smoothest_path(correlation**2 * preference)
    return _PITCHES[path], correlation[np.arange(len(path)), path]


def _without_harmonics(power: np.ndarray, pitch: np.ndarray) -> np.ndarray:
    """Average each spectrum over one harmonic spacing, by a product in the lag domain."""
    lags = np.arange(power.shape[1], dtype=np.float32) / SAMPLE_RATE
    return fft.idct(fft.dct(power.astype(np.float64), 1) * np.sinc(pitch[:, None].astype(np.float32) * lags), 1)


def analyse(audio: np.ndarray) -> np.ndarray:
    """Mono audio at 22,050 Hz to [4 * frames, PARAMETERS]."""
    audio = np.pad(audio.astype(np.float32), (0, frame_count(len(audio)) * FRAME_SAMPLES - len(audio)))
    pitch, periodicity = track_pitch(audio)
    power = _without_harmonics(_power(audio, 640, _FFT), np.where(periodicity > 0.45, pitch, 100.0))
    shapes = _band_shapes()
    bands = np.maximum(power @ (shapes / shapes.sum(1, keepdims=True)).T, 0)
    return np.column_stack([np.log(bands + POWER_FLOOR), np.log(pitch), periodicity]).astype(np.float32)


def _pulse_train(pitch: np.ndarray, cycles: np.ndarray) -> np.ndarray:
    """Every harmonic below Nyquist at equal strength, with unit power."""
    half_phase = np.pi * (cycles % 1) + 1e-9
    harmonics = np.floor(SAMPLE_RATE / 2 / pitch)
    total = np.sin((2 * harmonics + 1) * half_phase) / (2 * np.sin(half_phase)) - 0.5
    return (total * np.sqrt(2 / harmonics)).astype(np.float32)


def _minimum_phase(log_power: np.ndarray) -> np.ndarray:
    cepstrum = fft.irfft(log_power / 2)
    cepstrum[:, 1 : _FFT // 2] *= 2
    cepstrum[:, _FFT // 2 + 1 :] = 0
    return np.exp(fft.rfft(cepstrum))


def _log_pitch(parameters: np.ndarray) -> np.ndarray:
    return np.clip(parameters[:, LOG_PITCH], *np.log(_PITCHES[[0, -1]]))


def _noise(rng: np.random.RandomState, count: int) -> np.ndarray:
    return (rng.random_sample(count) - 0.5).astype(np.float32) * np.float32(12**0.5)


def _filtered(parameters: np.ndarray, pulse_train: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """The sources are one hop longer than the steps, and the result rings on for four."""
    steps = len(parameters)
    pulses, hiss = (
        fft.rfft(sliding_window_view(source, 2 * HOP)[::HOP] * _hann(2 * HOP), _FFT) for source in (pulse_train, noise)
    )
    voicing = np.clip((parameters[:, PERIODICITY, None] - 0.25) / 0.35, 0, 1)
    harmonic_share = (voicing / (1 + (_HERTZ / (1_000 + 4_500 * voicing)) ** 4)).astype(np.float32)
    source = pulses * np.sqrt(harmonic_share) + hiss * np.sqrt(1 - harmonic_share)
    pieces = fft.irfft(source * _minimum_phase(parameters[:, :BANDS] @ _band_shapes())).reshape(steps, -1, HOP)
    audio = np.zeros((steps + pieces.shape[1], HOP), np.float32)
    for delay in range(pieces.shape[1]):
        audio[delay : delay + steps] += pieces[:, delay]
    return audio.ravel()


def synthesise(parameters: np.ndarray) -> np.ndarray:
    """[steps, PARAMETERS] to 256 * steps samples. The same parameters always give the same audio."""
    steps = len(parameters)
    # Each step's pitch is reached within that step, so that no sample depends on a much later one.
    pitch = np.exp(np.interp(np.arange((steps + 1) * HOP), (np.arange(steps) + 2) * HOP, _log_pitch(parameters)))
    pulses = _pulse_train(pitch, np.cumsum(pitch / SAMPLE_RATE))
    audio = _filtered(parameters, pulses, _noise(np.random.RandomState(0), len(pitch)))
    return np.clip(audio[HOP // 2 : HOP // 2 + steps * HOP], -1, 1)


class Stream:
    """`synthesise`, a few steps at a time. It carries the phase, the noise and the ringing, and lags half a hop."""

    def __init__(self) -> None:
        self._rng, self._cycles = np.random.RandomState(0), 0.0
        self._last_pitch: np.ndarray | None = None
        self._sources = np.zeros((2, 0), np.float32)
        self._ringing = np.zeros(_FFT, np.float32)

    def push(self, parameters: np.ndarray) -> np.ndarray:
        log_pitch, end = _log_pitch(parameters), len(parameters) * HOP
        before, start = (log_pitch[[0, 0]], HOP // 2) if self._last_pitch is None else (self._last_pitch, 0)
        knots = np.concatenate([before, log_pitch])
        pitch = np.exp(np.interp(np.arange((len(knots) - 1) * HOP), np.arange(len(knots)) * HOP, knots))
        cycles = self._cycles + np.cumsum(pitch / SAMPLE_RATE)
        sources = np.hstack([self._sources, [_pulse_train(pitch, cycles), _noise(self._rng, len(pitch))]])
        audio = _filtered(parameters, sources[0], sources[1])
        audio[:_FFT] += self._ringing
        self._last_pitch, self._cycles = log_pitch[-1:], cycles[-1]
        self._sources, self._ringing = sources[:, -HOP:], audio[end:]
        return np.clip(audio[start:end], -1, 1)

    def finish(self) -> np.ndarray:
        return np.clip(self._ringing[: HOP // 2], -1, 1)
