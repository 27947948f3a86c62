"""The voices that a server knows. A request's voice is only ever a key in this table, never a path."""

import hashlib
import time
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from gepard_train.audio import levels
from gepard_train.audio.reading import EXTENSIONS
from gepard_train.errors import require, some, suggestion
from gepard_train.fsq import SAMPLE_RATE
from gepard_train.serving.refusals import Refusal
from gepard_train.synthesis.inputs import reference_samples

if TYPE_CHECKING:
    from torch import Tensor

    from gepard_train.synthesis.api import Synthesiser

DEFAULT = "default"
_LEAST_SOUND_SECONDS = 0.5


def checked_reference(audio: Path | bytes, name: object) -> np.ndarray:
    samples = reference_samples(audio, name)
    seconds = (levels.window_levels(samples) > levels.SILENT_DB).sum() * levels.WINDOW / SAMPLE_RATE
    require(
        seconds >= _LEAST_SOUND_SECONDS,
        f"The reference {name} has only {seconds:.1f} s of sound in its first 15. Give 3 to 15 seconds of speech.",
    )
    return samples


def read_folder(folder: Path) -> dict[str, np.ndarray]:
    require(folder.is_dir(), f"voices={folder} is not a folder. Give one that holds a recording for each voice.")
    recordings: dict[str, np.ndarray] = {}
    for path in sorted(folder.iterdir()):
        if path.suffix.lower() in EXTENSIONS and not path.name.startswith("."):
            name = unicodedata.normalize("NFC", path.stem.encode(errors="replace").decode())  # macOS stores NFD.
            require(name != DEFAULT, f"{path}: '{DEFAULT}' is the checkpoint's own voice. Rename the file.")
            require(name not in recordings, f"{folder} has two recordings named {name}. Rename or remove one.")
            recordings[name] = checked_reference(path, path)
    require(recordings, f"voices={folder} holds no audio files. Put a WAV, FLAC or MP3 there for each voice.")
    return recordings


@dataclass(frozen=True, eq=False)
class Voice:
    id: str
    name: str
    prefix: "Tensor"
    is_uploaded: bool = False
    description: str = ""
    language: str | None = None
    created_at: float = field(default_factory=time.time)


class Voices:
    def __init__(self, synthesiser: "Synthesiser", recordings: dict[str, np.ndarray], most_uploads: int) -> None:
        self._synthesiser, self._most = synthesiser, 1 + len(recordings) + most_uploads
        self._takes_uploads = most_uploads > 0
        self._known = {DEFAULT: Voice(DEFAULT, DEFAULT, synthesiser.prefix(None))}
        self._known |= {name: Voice(name, name, self._prefix(samples)) for name, samples in recordings.items()}

    def _prefix(self, samples: np.ndarray) -> "Tensor":
        return self._synthesiser.prefix(self._synthesiser.codec.encode(samples))

    def all(self) -> list[Voice]:
        return list(self._known.values())

    def find(self, name: str) -> Voice:
        if voice := self._known.get(unicodedata.normalize("NFC", name)):
            return voice
        known = list(self._known)
        hint = suggestion(name, known) or f" The voices are {some(known, 8)}."
        raise Refusal(404, f"There is no voice '{name}'.{hint} GET /voices lists them all.", "voice")

    def upload(self, audio: bytes, name: str, description: str, language: str | None) -> Voice:
        """Slow, so call it off the event loop, and one at a time. The id follows from the recording."""
        if not self._takes_uploads:
            raise Refusal(403, "This server takes no uploads (max_voices=0). Use a voice from GET /voices.")
        require(self._synthesiser.model.config.slots, "This checkpoint was trained without cloning.")
        identity = "voice_" + hashlib.sha256(audio).hexdigest()[:24]
        same = self._known.get(identity)
        if not same and len(self._known) >= self._most:
            raise Refusal(409, "The server holds as many voices as it may (max_voices). Delete one first.")
        prefix = same.prefix if same else self._prefix(checked_reference(audio, f"'{name}'"))
        voice = self._known[identity] = Voice(identity, name, prefix, True, description, language)
        return voice

    def delete(self, name: str) -> None:
        voice = self.find(name)
        if not voice.is_uploaded:
            raise Refusal(403, f"The voice '{name}' was not uploaded, so a request cannot delete it.", "voice")
        del self._known[voice.id]
