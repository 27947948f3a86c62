"""How a clip is delivered: its pauses, and how far its pitch moves."""

import numpy as np

from gepard_train.audio import levels, vocoder
from gepard_train.audio.pauses import PHRASE_PAUSE
from gepard_train.fsq import SAMPLE_RATE

_VOICED = 0.7
_FEWEST_VOICED_STEPS = 20
# In semitones from the median. Beyond it lie the tracker's octave errors, and creak.
_FURTHEST = 10


def pause_seconds(samples: np.ndarray) -> float:
    """Between its first sound and its last, in gaps that are longer than a consonant's closure."""
    if levels.is_silent(samples):
        return 0.0
    gaps = (np.diff(levels.loud_windows(samples, 30)) - 1) * levels.WINDOW / SAMPLE_RATE
    return float(gaps[gaps >= PHRASE_PAUSE].sum())


def pitch_range(samples: np.ndarray) -> float | None:
    """Semitones between the 10th and the 90th percentile. None if it is hardly voiced."""
    if len(samples) < _FEWEST_VOICED_STEPS * vocoder.HOP:
        return None
    hertz, periodicity = vocoder.track_pitch(samples)
    semitones = 12 * np.log2(hertz[periodicity > _VOICED])
    if len(semitones) < _FEWEST_VOICED_STEPS:
        return None
    median = np.percentile(semitones, 50, method="lower")
    low, high = np.percentile(semitones[np.abs(semitones - median) < _FURTHEST], [10, 90])
    return float(high - low)
