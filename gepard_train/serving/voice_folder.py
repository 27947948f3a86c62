"""What `voices=` holds: recordings to clone, enrolled voices, and fine-tunes of the checkpoint that is served."""

import unicodedata
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from gepard_train import console, files
from gepard_train.audio import levels
from gepard_train.audio.reading import EXTENSIONS
from gepard_train.errors import require, some
from gepard_train.fsq import SAMPLE_RATE
from gepard_train.model.config import GEPARD_FILE
from gepard_train.model.enrolled_voice import EnrolledVoice, is_voice_file, read_voice
from gepard_train.model.sources import BASE_FILE, FORMAT_VERSION, ROUNDS_FILE, RUN_FILE, Source, within_run
from gepard_train.synthesis.inputs import reference_samples

DEFAULT = "default"
_LEAST_SOUND_SECONDS = 0.5
_ADD_A_RUN = "Put a LoRA run there, or its adapter/ folder, or a link to either."


def checked_reference(audio: Path | bytes, name: object) -> np.ndarray:
    samples = reference_samples(audio, name)
    seconds = (levels.window_levels(samples) > levels.SILENT_DB).sum() * levels.WINDOW / SAMPLE_RATE
    require(
        seconds >= _LEAST_SOUND_SECONDS,
        f"The reference {name} has only {seconds:.1f} s of sound in its first 15. Give 3 to 15 seconds of speech.",
    )
    return samples


@dataclass(frozen=True)
class VoiceFolder:
    recordings: dict[str, np.ndarray] = field(default_factory=dict)
    adapters: dict[str, Source] = field(default_factory=dict)
    enrolled: dict[str, EnrolledVoice] = field(default_factory=dict)

    def check_engine(self, engine: str) -> None:
        require(
            engine == "torch" or not self.adapters,
            f"engine=vllm serves one set of weights, and voices= holds the fine-tunes {some(self.adapters)}. Use "
            "engine=torch, or merge each one and give it a server of its own.",
        )

    def check_suits(self, served: Source) -> None:
        require(
            served.config.slots or not self.recordings,
            f"{served.name} was trained without cloning. Take the recordings out of voices=.",
        )
        for adapter in self.adapters.values():
            base = files.read_stamped(adapter.folder / BASE_FILE, FORMAT_VERSION)
            require(
                base["fingerprint"] == served.fingerprint,
                f"{adapter.name} was trained on {base['places'][-1]}, not on {served.name}. Serve the base that the "
                "fine-tunes share, with checkpoint=.",
            )


def _holds_a_model(folder: Path) -> bool:
    return any((folder / name).is_file() for name in (GEPARD_FILE, RUN_FILE, ROUNDS_FILE, "adapter_config.json"))


def _adapter(path: Path) -> Source:
    folder = within_run(Source(str(path), path.resolve())).folder
    folder = folder.with_name("adapter") if folder.name == "final" else folder
    require((folder / BASE_FILE).is_file(), f"{path} is not an adapter that gepard-train saved. {_ADD_A_RUN}")
    return Source(str(path), folder)


def read_folder(folder: Path) -> VoiceFolder:
    require(folder.is_dir(), f"voices={folder} is not a folder. Give one that holds a recording for each voice.")
    require(not _holds_a_model(folder), f"voices={folder} is itself a model. Put it in a folder, and name that.")
    found = VoiceFolder()
    for path in sorted(path for path in folder.iterdir() if not path.name.startswith(".")):
        require(path.exists(), f"{path} is a link to something that is gone. Mend or remove it.")
        require(
            path.suffix != ".safetensors" or is_voice_file(path), f"{path} is only the weights of a model. {_ADD_A_RUN}"
        )
        is_model = _holds_a_model(path)
        if path.is_dir() and not is_model:
            require(not _holds_a_model(path / "finetune"), f"{path} is a recipe's folder. Link to its finetune/.")
            console.say(f"{path} is neither a recording nor a fine-tune, and is left out.")
        elif is_model or is_voice_file(path) or path.suffix.lower() in EXTENSIONS:
            name = path.name if is_model else path.stem
            name = unicodedata.normalize("NFC", name.encode(errors="replace").decode())  # macOS stores NFD.
            require(name != DEFAULT, f"{path}: '{DEFAULT}' is the checkpoint's own voice. Rename it.")
            is_new = name not in {*found.recordings, *found.adapters, *found.enrolled}
            require(is_new, f"{folder} has two voices named {name}. Rename or remove one.")
            if is_model:
                found.adapters[name] = _adapter(path)
            elif is_voice_file(path):
                found.enrolled[name] = read_voice(path)
            else:
                found.recordings[name] = checked_reference(path, path)
    require(
        found.recordings or found.adapters or found.enrolled,
        f"voices={folder} holds no audio files. Put a WAV, FLAC or MP3 there for each voice, or a LoRA run.",
    )
    return found
