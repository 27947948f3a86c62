"""The voices that a server knows. A request's voice is only ever a key in this table, never a path."""

import hashlib
import re
import time
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from torch import Tensor

from gepard_train import files, fsq
from gepard_train.errors import GepardError, require, some, suggestion
from gepard_train.model.adapters import Adapter, load_adapter
from gepard_train.model.config import GepardConfig
from gepard_train.model.default_voice import voice_of
from gepard_train.model.enrolled_voice import EnrolledVoice, from_record, is_voice_file, read_voice
from gepard_train.serving.config import ServerConfig
from gepard_train.serving.refusals import Refusal
from gepard_train.serving.voice_folder import DEFAULT, VoiceFolder, checked_reference
from gepard_train.synthesis.api import Synthesiser
from gepard_train.synthesis.inputs import Speaker
from gepard_train.synthesis.reading import read_lexicon, reader_for
from gepard_train.text.normalising import Reader

# Version 2 adds "enrolled".
FORMAT_VERSION = 2
# What clients send unless told otherwise: one of OpenAI's voices, or the UUID of one of Cartesia's.
_STOCK_VOICE = re.compile(
    r"alloy|ash|ballad|cedar|coral|echo|fable|marin|nova|onyx|sage|shimmer|verse|[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}",
    re.I,
)


@dataclass(frozen=True, eq=False)
class Upload:
    id: str
    name: str
    description: str
    language: str | None
    created_at: float
    codes: np.ndarray  # [T, 32]
    enrolled: EnrolledVoice | None = None


class VoiceStore:
    def __init__(self, folder: Path, codec_id: str) -> None:
        self._folder, self._codec_id = folder, codec_id
        require(not folder.is_file(), f"voice_store={folder} is a file. Give a folder.")

    def check_writable(self) -> None:
        files.write_text(self._folder / ".writable", "")
        (self._folder / ".writable").unlink(missing_ok=True)

    def _read(self, path: Path) -> Upload:
        record = files.read_stamped(path, FORMAT_VERSION)
        try:
            codes = fsq.from_digits(record["frames"])
            require(
                record["codec_id"] == self._codec_id,
                f"{path} holds codes of {record['codec_id']}, and this checkpoint speaks {self._codec_id}. Give it a "
                "voice_store= of its own.",
            )
            enrolled = from_record(record["enrolled"], path) if record.get("enrolled") else None
            described = (str(record["name"]), str(record["description"]), record["language"])
            return Upload(path.stem, *described, float(record["created_at"]), codes, enrolled)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise GepardError(f"{path} is damaged. Restore it, or remove it and upload the voice again.") from error

    def __iter__(self) -> Iterator[Upload]:
        """Oldest first."""
        return iter(sorted(map(self._read, self._folder.glob("voice_*.json")), key=lambda one: one.created_at))

    def save(self, upload: Upload) -> None:
        record = {
            "format_version": FORMAT_VERSION,
            "codec_id": self._codec_id,
            **{key: getattr(upload, key) for key in ("name", "description", "language", "created_at")},
            "frames": fsq.to_digits(upload.codes),
            "enrolled": upload.enrolled and upload.enrolled.record(),
        }
        files.write_json(self._folder / f"{upload.id}.json", record)
        files.sync(self._folder)

    def delete(self, identity: str) -> None:
        (self._folder / f"{identity}.json").unlink(missing_ok=True)
        files.sync(self._folder)


@dataclass(frozen=True, eq=False)
class ServedVoice:
    id: str
    name: str
    prefix: Tensor
    # A fine-tune has its own language tag, repetition and way of reading.
    config: GepardConfig
    reader: Reader
    adapter: Adapter | None = None
    upload: Upload | None = None
    created_at: float = field(default_factory=time.time)


class VoiceRegistry:
    """Changes are slow, so make them off the event loop, and one at a time."""

    def __init__(self, synthesiser: Synthesiser, config: ServerConfig, folder: VoiceFolder) -> None:
        self._synthesiser = synthesiser
        self._most_uploads = config.max_voices
        self._aliases = config.aliases
        model, respellings = synthesiser.model, read_lexicon(config.lexicon)
        reader = reader_for(model.config, config.normalise, respellings)
        default = ServedVoice(DEFAULT, DEFAULT, synthesiser.prefix(None), model.config, reader)
        self._known = {DEFAULT: default}
        for name in sorted(model.config.speakers.keys() - {DEFAULT}):
            self._known[name] = replace(default, id=name, name=name, prefix=synthesiser.reference_prefix(Speaker(name)))
        for name, samples in folder.recordings.items():
            prefix = synthesiser.prefix(synthesiser.codec.encode(samples))
            self._known[name] = replace(default, id=name, name=name, prefix=prefix)
        for name, enrolled in folder.enrolled.items():
            self._known[name] = replace(default, id=name, name=name, prefix=synthesiser.enrolled_prefix(enrolled))
        for name, source in folder.adapters.items():
            reference = voice_of(source)
            prefix = synthesiser.prefix(reference.codes if reference else None)
            reader = reader_for(source.config, config.normalise, respellings)
            self._known[name] = ServedVoice(name, name, prefix, source.config, reader, load_adapter(source, model))
        self._store = VoiceStore(config.store_folder, model.config.codec_id)
        if config.voice_store:  # A server that names none may never get an upload, and may have a read-only disk.
            self._store.check_writable()
        for upload in self._store:
            self._check_clones()
            self._add(upload)
        for alias, name in self._aliases.items():
            require(alias not in self._known, f"aliases.{alias}= hides the voice of that name. Remove one of them.")
            require(self._named(name), f"aliases.{alias}={name} names no voice. The voices are {some(self._known, 8)}.")

    def _check_clones(self) -> None:
        require(self._synthesiser.model.config.slots, "This checkpoint was trained without cloning.")

    def _prefix(self, upload: Upload) -> Tensor:
        if upload.enrolled:
            return self._synthesiser.enrolled_prefix(upload.enrolled)
        return self._synthesiser.prefix(upload.codes)

    def _add(self, upload: Upload) -> ServedVoice:
        same = self._known.get(upload.id)
        prefix = same.prefix if same else self._prefix(upload)
        own = {"id": upload.id, "name": upload.name, "created_at": upload.created_at}
        voice = self._known[upload.id] = replace(self._known[DEFAULT], prefix=prefix, upload=upload, **own)  # type: ignore[arg-type]
        return voice

    def _keep(self, upload: Upload) -> ServedVoice:
        """The client hears of a voice only once it is on disk."""
        try:
            self._store.save(upload)
        except OSError as error:
            raise Refusal(507, f"The voice could not be stored ({error.strerror}). Check voice_store=.") from error
        return self._add(upload)

    def all(self) -> list[ServedVoice]:
        return list(self._known.values())

    def _named(self, name: str) -> list[ServedVoice]:
        name = unicodedata.normalize("NFC", name)
        voice = self._known.get(name)
        return [voice] if voice else [one for one in self.all() if unicodedata.normalize("NFC", one.name) == name]

    def find(self, name: str) -> ServedVoice:
        """By its id, an alias, or the name of an upload."""
        found = self._named(self._aliases.get(name, name))
        if len(found) > 1:
            ids = some(voice.id for voice in found)
            raise Refusal(409, f"{len(found)} voices are named '{name}'. Rename one, or use an id: {ids}.", "voice")
        if found or (_STOCK_VOICE.fullmatch(name) and name not in self._aliases):
            return found[0] if found else self._known[DEFAULT]
        known = list(self._known)
        hint = suggestion(name, known) or f" The voices are {some(known, 8)}."
        raise Refusal(404, f"There is no voice '{name}'.{hint} GET /voices lists them all.", "voice")

    def upload(self, audio: bytes, name: str, description: str, language: str | None) -> ServedVoice:
        """The id follows from the file, which is a recording or an enrolled voice."""
        if not self._most_uploads:
            raise Refusal(403, "This server takes no uploads (max_voices=0). Use a voice from GET /voices.")
        self._check_clones()
        identity = "voice_" + hashlib.sha256(audio).hexdigest()[:24]
        if (same := self._known.get(identity)) and same.upload:
            return self._keep(replace(same.upload, name=name, description=description, language=language))
        if sum(voice.upload is not None for voice in self.all()) >= self._most_uploads:
            raise Refusal(409, "The server holds as many voices as it may (max_voices). Delete one first.")
        if is_voice_file(audio):
            enrolled = read_voice(audio, "The upload")
            self._synthesiser.enrolled_prefix(enrolled)  # One that does not fit must be refused before it is stored.
            return self._keep(Upload(identity, name, description, language, time.time(), enrolled.reference, enrolled))
        codes = self._synthesiser.codec.encode(checked_reference(audio, f"'{name}'"))
        return self._keep(Upload(identity, name, description, language, time.time(), codes))

    def _uploaded(self, name: str) -> Upload:
        upload = self.find(name).upload
        if upload is None:
            raise Refusal(403, f"The voice '{name}' was not uploaded, so a request cannot change it.", "voice")
        return upload

    def describe(self, name: str, changes: dict[str, str]) -> ServedVoice:
        """Gives it another name or description. Its id stays."""
        upload = self._uploaded(name)
        description = changes.get("description", upload.description)
        return self._keep(replace(upload, name=changes.get("name", upload.name), description=description))

    def delete(self, name: str) -> None:
        upload = self._uploaded(name)
        self._store.delete(upload.id)
        del self._known[upload.id]
