"""The speaker that a run's exports take as their default voice.

A run keeps the reference and not its prefix, since a full fine-tune changes the Q-Former from step to step.
"""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gepard_train import files, fsq
from gepard_train.errors import GepardError
from gepard_train.model.config import read_metadata
from gepard_train.model.enrolled_voice import EnrolledVoice
from gepard_train.model.sources import RUN_FILE, STATE_FILE, Source

FORMAT_VERSION = 1
VOICE_FILE = "voice.json"


@dataclass(frozen=True, eq=False)
class DefaultVoice:
    name: str
    codes: np.ndarray  # [T, 32]
    # If it has one, that prefix is the voice. Only an export takes such a voice: training would change its model.
    enrolled: EnrolledVoice | None = None

    def description(self) -> dict[str, Any]:
        """What an export's metadata records. The codes would give the recording away."""
        if self.enrolled:
            return {"name": self.name, "enrolled": True, "fingerprint": self.enrolled.fingerprint}
        return {
            "name": self.name,
            "seconds": round(len(self.codes) / fsq.FRAME_RATE, 1),
            "fingerprint": hashlib.sha256(self.codes.astype(np.uint8).tobytes()).hexdigest()[:16],
        }


def record_voice(folder: Path, voice: DefaultVoice | None) -> None:
    if voice is None:
        (folder / VOICE_FILE).unlink(missing_ok=True)
        return
    frames = fsq.to_digits(voice.codes)
    files.write_json(folder / VOICE_FILE, {"format_version": FORMAT_VERSION, "name": voice.name, "frames": frames})


def voice_file(source: Source) -> Path | None:
    """An adapter has its own. A step has its run's, which a later command may change."""
    run = source.folder.resolve().parent
    is_step = (source.folder / STATE_FILE).is_file() and (run / RUN_FILE).is_file()
    path = (run if is_step else source.folder) / VOICE_FILE
    return path if path.is_file() and not source.is_merged else None


def baked_voice(source: Source) -> DefaultVoice | None:
    """The reference of its default voice, if that can be had. An export keeps none, but its run does."""
    if not source.is_merged:
        return voice_of(source)
    path = source.folder.parent / VOICE_FILE
    voice = _read(path) if path.is_file() else None
    recorded = read_metadata(source.folder).get("voice")
    is_it = voice and isinstance(recorded, dict) and recorded.get("fingerprint") == voice.description()["fingerprint"]
    return voice if is_it else None


def voice_of(source: Source) -> DefaultVoice | None:
    """What is still to be written into the null prefix of a step or an adapter."""
    path = voice_file(source)
    return _read(path) if path else None


def _read(path: Path) -> DefaultVoice:
    record = files.read_stamped(path, FORMAT_VERSION)
    try:
        return DefaultVoice(str(record["name"]), fsq.from_digits(record["frames"]))
    except (KeyError, TypeError, ValueError) as error:
        raise GepardError(f"{path} is damaged. Restore it, or merge with voice= naming a recording.") from error
