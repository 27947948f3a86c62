"""The language that is spoken in a source. It is told once, since a single clip is often too little to tell it by."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from gepard_train import console, files, hub
from gepard_train.audio.judge_files import is_named_english_only
from gepard_train.corpus.config import CorpusConfig, SourceConfig
from gepard_train.corpus.store import Corpus
from gepard_train.corpus.workers import Step
from gepard_train.fsq import SAMPLE_RATE
from gepard_train.prompt import primary_language

if TYPE_CHECKING:
    from gepard_train.audio.recogniser import Recogniser

FORMAT_VERSION = 1
# Whisper hears 30 s at a time, and takes as long for less. So clips are joined to fill these.
_WINDOWS, _WINDOW = 5, 30 * SAMPLE_RATE
# One window may differ, such as that of a preamble. More mean that the source mixes languages.
_LEAST_AGREEMENT = 0.75
DETECTING = Step("telling the language", "sources", 1, uses_gpu=True)
Origin = TypeVar("Origin")


def given_language(config: CorpusConfig, source: SourceConfig) -> str | None:
    named = source.normalise if isinstance(source.normalise, str) else None
    return config.check.language or source.language or named


def language_of(source: Mapping[str, Any]) -> str | None:
    """Of one of a corpus's sources: what it was checked in or heard as, or else its tag."""
    return source.get("spoken") or source["language"]


def spoken_language(corpus: Corpus) -> str | None:
    """The tag of its first source or, unless that is English, which is assumed anyway, what was heard in it."""
    first = corpus.sources[0]
    return first["language"] or (None if is_english(first.get("spoken")) else first.get("spoken"))


def is_english(language: str | None) -> bool:
    return primary_language(language or "") == "en"


def _knows_only_english(recogniser: str, key: str) -> bool:
    """By its small files, so that weights which will not be used are not downloaded."""
    if is_named_english_only(recogniser):
        return True
    folder = hub.locate(recogniser, key, ["config.json", "generation_config.json", "vocab.json"])

    def stored(name: str) -> dict[str, object]:
        return files.read_json(folder / name) if (folder / name).is_file() else {}

    if stored("config.json").get("model_type") == "whisper":
        return not stored("generation_config.json").get("is_multilingual")
    # A CTC model does not say, but can write only the letters that it has.
    return ascii(vocabulary := stored("vocab.json")) == repr(vocabulary)


def checking_recogniser(config: CorpusConfig, spoken: str | None) -> str:
    """One that knows only English would find fault with every clip of another language."""
    if is_english(spoken) or not _knows_only_english(config.check.recogniser, "check.recogniser"):
        return config.check.recogniser
    other = config.check.other_recogniser
    return config.check.recogniser if _knows_only_english(other, "check.other_recogniser") else other


def _sample(origins: Sequence[Origin], speech_of: Callable[[Origin], Iterable[np.ndarray]]) -> list[np.ndarray]:
    """Windows of speech from places that are spread over the source."""
    groups = np.array_split(np.arange(len(origins)), min(_WINDOWS, len(origins)))
    parts = []
    for group in groups:
        wanted = _WINDOWS * _WINDOW // len(groups)
        for samples in (samples for place in group for samples in speech_of(origins[place])):
            parts.append(samples[:wanted])
            if (wanted := wanted - len(samples)) <= 0:
                break
    length = sum(map(len, parts))
    return np.array_split(np.concatenate(parts), -(-length // _WINDOW)) if length else []


def heard_languages(
    recogniser: "Recogniser", origins: Sequence[Origin], speech_of: Callable[[Origin], Iterable[np.ndarray]]
) -> list[str]:
    """One for each window of a sample. There are none from a model that cannot tell."""
    return [found for window in _sample(origins, speech_of) if (found := recogniser.detect_language([window]))]


def detected_language(corpus: Path, source: str, identity: object, hear: Callable[[], list[str]]) -> str | None:
    """What was heard is kept beside the corpus, for as long as the recogniser and the audio have that `identity`."""
    path = files.beside(corpus, "spoken.json")
    known = files.read_stamped(path, FORMAT_VERSION)["sources"] if path.is_file() else {}
    key = hashlib.sha256(repr(identity).encode()).hexdigest()[:24]
    if known.get(source, {}).get("key") != key:
        known[source] = {"key": key, "heard": hear()}
        files.write_json(path, {"format_version": FORMAT_VERSION, "sources": known})
    if not (votes := Counter(known[source]["heard"])):
        return None
    ((language, count),) = votes.most_common(1)
    if count < _LEAST_AGREEMENT * votes.total():
        console.say(
            f"{source} seems to mix the languages {', '.join(votes)}, so the recogniser guesses as it goes. Give each "
            "language as a source of its own or, if there is only one, name it with check.language=."
        )
        return None
    console.say(f"{source} is spoken in '{language}'. If that is wrong, name its language with check.language=.")
    return language
