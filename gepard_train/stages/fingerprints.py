"""Knowing an input by what it holds, so that a stored result is reused only while it is still true."""

import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from gepard_train import files
from gepard_train.corpus.config import ReaderConfig
from gepard_train.corpus.readers import documents, manifests, remote
from gepard_train.corpus.readers.folder import Folder
from gepard_train.corpus.store import CORPUS_FILE, Corpus
from gepard_train.errors import GepardError
from gepard_train.model.config import GEPARD_FILE
from gepard_train.model.default_voice import voice_file
from gepard_train.model.sources import BUILTIN, Source, locate
from gepard_train.synthesis.texts import read_items

# The last parts of the keys that may name a file or folder, and what they may hold instead.
_PATH_KEYS = {
    *("source", "path", "corpus", "checkpoint", "baseline", "base", "codec_of", "backbone", "fit_duration", "fit_on"),
    *("voice", "voices", "reference", "prompts", "texts", "general", "edges", "short", "terms", "evaluation"),
    *("pronunciations", "fallback", "compare", "lexicon", "edits", "enrolment"),
}
_NOT_PATHS = ("none", "auto", "steps", "letters")
_MOST_FILES_READ = 200


def _names_in(value: Any) -> list[str]:
    return [name for name in (value if isinstance(value, list) else [value]) if isinstance(name, str)]


def _inputs(keys: dict[str, Any]) -> Iterator[tuple[str, list[str]]]:
    for key, value in keys.items():
        names = [name for name in _names_in(value) if name.lower() not in _NOT_PATHS]
        if key.rpartition(".")[2] in _PATH_KEYS and names:
            yield key, names


def _is_remote(key: str, name: str | Path) -> bool:
    return key.rpartition(".")[2] in ("source", "path") and remote.is_url(str(name))


def named_inputs(keys: dict[str, Any]) -> Iterator[tuple[str, list[str]]]:
    """Of a flattened config, the keys that name files, folders or Hub repos."""
    for key, names in _inputs(keys):
        if local := [name for name in names if not _is_remote(key, name)]:
            yield key, local


def _audio_named_in(path: Path, key: str) -> list[Path]:
    named: list[Any] = []
    try:
        if key == "texts":
            named = [audio for item in read_items(path, key) for audio in (item.reference, item.recording)]
        elif key.rpartition(".")[2] in ("source", "path") and path.suffix.lower() in manifests.SUFFIXES:
            named = [clip.audio for clip in manifests.read_manifest(path, Folder(path.parent), ReaderConfig())]
        elif key.rpartition(".")[2] in ("source", "path") and path.suffix.lower() in documents.ENDINGS:
            named = Folder(path.parent).audio
    except GepardError:  # It needs keys to be read, or the command will say what is wrong with it.
        named = Folder(path.parent).audio
    return [audio for audio in dict.fromkeys(named) if isinstance(audio, Path)]


def _marks(paths: Sequence[Path]) -> list[str]:
    """Many recordings are known by size and date. `dataset` then finds out which of them really changed."""
    if len(paths) <= _MOST_FILES_READ:
        return [f"{path.name} {files.digest([path])}" for path in paths]
    return [f"{path.name} {path.stat().st_size} {path.stat().st_mtime_ns}" for path in paths]


def fingerprint(key: str, name: str | Path) -> str:
    if _is_remote(key, name):
        return hashlib.sha256(ascii(remote.listing(str(name)).stamps).encode()).hexdigest()[:32]
    names_a_model = key in ("checkpoint", "baseline", "base", "fallback", "compare")
    path = locate(name, key, ()) if name == BUILTIN and names_a_model else Path(name).expanduser()
    if not path.exists():
        return str(name)
    if (path / CORPUS_FILE).is_file():
        return Corpus(path).fingerprint
    model = next((folder for folder in (path / "final", path) if (folder / GEPARD_FILE).is_file()), None)
    if model:
        voice = voice_file(Source(str(model), model))
        marks = _marks([*sorted(model.glob("*.safetensors")), model / GEPARD_FILE, *filter(None, [voice])])
    elif path.is_file():
        marks = [files.digest([path]), *_marks(_audio_named_in(path, key))]
    else:
        found = Folder(path).files
        marks = [*_marks(found), *(str(file.relative_to(path)) for file in found)]
    return hashlib.sha256(ascii(marks).encode()).hexdigest()[:32]


def by_content(keys: dict[str, Any]) -> dict[str, str]:
    return {key: " ".join(fingerprint(key, name) for name in _names_in(keys[key])) for key, _ in _inputs(keys)}
