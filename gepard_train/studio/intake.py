"""Putting uploads and recorded takes into a voice's folder, where `dataset` reads them as it does any source."""

import filecmp
import hashlib
import shutil
from pathlib import Path

from gepard_train import files
from gepard_train.audio.reading import EXTENSIONS, BadAudio
from gepard_train.audio.writing import write_wav
from gepard_train.corpus.config import AudioConfig
from gepard_train.corpus.encoding import checked_recording
from gepard_train.corpus.readers import archives, documents, manifests, pairing, timed
from gepard_train.errors import GepardError, require
from gepard_train.files import shipped
from gepard_train.studio.workspace import Voice
from gepard_train.synthesis.texts import read_prompts

_ACCEPTED = (
    *EXTENSIONS,
    *archives.ENDINGS,
    *manifests.SUFFIXES,
    *pairing.PLAIN_ENDINGS,
    *timed.ENDINGS,
    *documents.ENDINGS,
    ".parquet",
)
_SCRIPT_FILE = "script.txt"
_FIXES = {"clipped": "It is too loud. Move back from the microphone", "silent": "It is silent. Check the microphone"}


def _refusal(upload: Path, target: Path) -> str | None:
    if upload.name.startswith(".") or not upload.name.lower().endswith(_ACCEPTED):
        return "it is not a recording, a transcript, a manifest or an archive"
    if not upload.stat().st_size:
        return "it is empty"
    if target.exists() and not filecmp.cmp(upload, target, shallow=False):
        return "another file of that name is there already; rename this one, or remove that one"
    return None


def add_uploads(voice: Voice, uploads: list[Path]) -> list[str]:
    """Returns a sentence for each file that was not taken."""
    require(not voice.is_only_a_corpus, f"{voice.folder} is a corpus alone. Create a voice to add recordings to.")
    refused = []
    for upload in uploads:
        target = voice.uploads / upload.name
        if reason := _refusal(upload, target):
            refused.append(f"{upload.name} was not added: {reason}.")
            continue
        with files.atomic_file(target) as scratch:
            # Gradio may still read its own copy, and a link takes no room.
            try:
                scratch.hardlink_to(upload)
            except OSError:
                shutil.copyfile(upload, scratch)
    return refused


def uploaded_names(voice: Voice) -> list[str]:
    return sorted(path.name for path in voice.uploads.glob("[!.]*"))


def remove_uploads(voice: Voice, names: list[str]) -> None:
    for name in set(names) & set(uploaded_names(voice)):
        voice.removal_mark.touch()
        (voice.uploads / name).unlink()


def script_of(voice: Voice) -> list[str]:
    own = voice.folder / _SCRIPT_FILE
    return read_prompts(own if own.is_file() else shipped("data", "recording_script.txt"), "script")


def set_script(voice: Voice, upload: Path) -> None:
    prompts = read_prompts(upload, "script")
    files.write_text(voice.folder / _SCRIPT_FILE, "\n".join(prompts) + "\n")


def take_of(voice: Voice, prompt: str) -> Path:
    """Named by its text, so that another script overwrites no take."""
    return voice.recorded / f"take-{hashlib.sha256(prompt.encode()).hexdigest()[:10]}.wav"


def save_take(voice: Voice, prompt: str, recording: Path) -> None:
    """Refuses now what `dataset` would reject later, while the speaker is still at the microphone."""
    require(not voice.is_only_a_corpus, f"{voice.folder} is a corpus alone. Create a voice to add recordings to.")
    try:
        # The time that it takes to press the buttons would otherwise be learnt as silence.
        samples = checked_recording(recording, 0.0, None, AudioConfig(trim_silence=True)).samples
    except BadAudio as error:
        raise GepardError(f"The take was not saved. {_FIXES.get(error.reason, error)}, and record it again.") from None
    files.write_text(take_of(voice, prompt).with_suffix(".txt"), prompt + "\n")
    write_wav(take_of(voice, prompt), samples)
