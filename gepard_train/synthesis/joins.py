"""What lies between two utterances. Their own samples stay as they are, and the waveform never jumps."""

from collections.abc import Iterator, Sequence

import numpy as np

from gepard_train.audio.tempo import at_speed
from gepard_train.fsq import SAMPLE_RATE
from gepard_train.text.script import Line, Pause, utterances_of

# The model leaves some silence of its own at both ends.
_PAUSE = np.zeros(SAMPLE_RATE // 10, np.float32)
RISE = (np.sin(np.linspace(0, np.pi / 2, SAMPLE_RATE // 100)) ** 2).astype(np.float32)


def lead_out(last_sample: float) -> np.ndarray:
    return RISE[::-1] * np.float32(last_sample)


def lead_in(first_sample: float) -> np.ndarray:
    return np.concatenate([_PAUSE, RISE * np.float32(first_sample)])


def silence(pause: Pause, rate: int = SAMPLE_RATE) -> np.ndarray:
    return np.zeros(round(pause.seconds * rate), np.float32)


def joined(lines: Sequence[Line], clips: Iterator[np.ndarray], speed: float = 1.0) -> Iterator[np.ndarray]:
    """The audio of a script, piece by piece. It takes one of `clips` for each utterance."""
    is_first = True
    for place, line in enumerate(lines, 1):
        if isinstance(line, Pause):
            yield silence(line)
            continue
        audio = at_speed(next(clips), speed)
        if not is_first:
            yield lead_in(audio[0])
        yield audio
        if place < len(lines):
            yield lead_out(audio[-1])
        is_first = False


def seconds_between(lines: Sequence[Line]) -> float:
    """What `joined` adds to the clips."""
    stand_ins = (np.zeros(1, np.float32) for _ in lines)
    return (sum(map(len, joined(lines, stand_ins))) - len(utterances_of(lines))) / SAMPLE_RATE
