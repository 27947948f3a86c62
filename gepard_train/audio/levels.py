"""How loud speech is, and where it begins and ends."""

import numpy as np

from gepard_train.fsq import SAMPLE_RATE

WINDOW = SAMPLE_RATE // 50
SILENT_DB = -60.0
THRESHOLD = 0.005  # -46 dB of full scale


def window_levels(samples: np.ndarray, window: int = WINDOW) -> np.ndarray:
    """dB of full scale in each window. A constant offset does not count as sound."""
    windows = np.pad(samples, (0, -len(samples) % window), mode="edge").reshape(-1, window)
    return 10 * np.log10(windows.var(1) + 1e-10)


def is_silent(samples: np.ndarray) -> bool:
    return bool(window_levels(samples).max() < SILENT_DB)


def speech_level(samples: np.ndarray) -> float:
    """The mean power of the windows within 25 dB of the loudest, so that pauses do not lower it."""
    levels = window_levels(samples)
    return float(10 * np.log10(np.mean(10 ** (levels[levels > levels.max() - 25] / 10))))


def noise_level(samples: np.ndarray) -> float:
    return float(np.percentile(window_levels(samples), 5))


def loud_windows(samples: np.ndarray, depth_db: float) -> np.ndarray:
    levels = window_levels(samples)
    threshold = min(max(levels.max() - depth_db, noise_level(samples) + 8), levels.max() - 20)
    return np.flatnonzero(levels > threshold)


def _loud_span(samples: np.ndarray, depth_db: float) -> tuple[int, int]:
    loud = loud_windows(samples, depth_db)
    return int(loud[0]) * WINDOW, min(int(loud[-1] + 1) * WINDOW, len(samples))


def spoken_seconds(samples: np.ndarray, longest_pause_seconds: float = 0.24) -> float:
    """From the first sound to the last, with no pause counting for more than that."""
    steps = np.diff(loud_windows(samples, 30)) * WINDOW / SAMPLE_RATE
    return float(np.minimum(steps, longest_pause_seconds).sum())


def speech_span(samples: np.ndarray) -> tuple[int, int]:
    """The first sample that is plainly heard, and the one after the last. In silence, both are its end."""
    return (len(samples), len(samples)) if is_silent(samples) else _loud_span(samples, 30)


def trimmed(samples: np.ndarray, margin_seconds: float = 0.12) -> np.ndarray:
    """The margin keeps weak first and last consonants, which can lie under the threshold."""
    (start, end), margin = _loud_span(samples, 45), round(margin_seconds * SAMPLE_RATE)
    return samples[max(start - margin, 0) : end + margin]


def without_long_silence(samples: np.ndarray, longest_seconds: float) -> np.ndarray:
    """An end with more silence than that keeps a quarter of a second. Other clips stay as the user cut them."""
    start, end = _loud_span(samples, 45)
    longest, margin = longest_seconds * SAMPLE_RATE, round(min(longest_seconds, 0.25) * SAMPLE_RATE)
    return samples[start - margin if start > longest else 0 : end + margin if len(samples) - end > longest else None]


def ends_abruptly(samples: np.ndarray) -> bool:
    """Whether the last window is about as loud as the speech. A word that is allowed to end fades first."""
    return bool(window_levels(samples[-WINDOW:])[0] > speech_level(samples) - 12)


def is_narrowband(samples: np.ndarray) -> bool:
    """Whether it has next to nothing above a telephone's 4 kHz, whatever rate its file had."""
    windows = np.pad(samples, (0, -len(samples) % WINDOW)).reshape(-1, WINDOW)
    power = (np.abs(np.fft.rfft(windows * np.blackman(WINDOW))) ** 2).sum(0)
    return bool(power[np.fft.rfftfreq(WINDOW, 1 / SAMPLE_RATE) > 4_500].sum() < 1e-6 * power.sum())


def at_level(samples: np.ndarray, target_db: float) -> np.ndarray:
    """Stops short of the target sooner than clip."""
    gain = min(10 ** ((target_db - speech_level(samples)) / 20), 0.98 / float(np.abs(samples).max()))
    return samples * np.float32(gain)


def first_audible(samples: np.ndarray) -> int | None:
    loud = np.abs(samples) > THRESHOLD
    return int(loud.argmax()) if loud.any() else None
