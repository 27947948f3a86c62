"""Which files hold the transcript of which recording: beside it, or in a parallel folder."""

import json
import re
from collections import defaultdict
from pathlib import Path

from gepard_train.corpus.config import ReaderConfig
from gepard_train.corpus.readers import documents, timed
from gepard_train.corpus.readers.folder import Folder, stem_of
from gepard_train.corpus.readers.records import column_for
from gepard_train.corpus.readers.text_files import skimmed_lines
from gepard_train.errors import GepardError

# In order of preference.
PLAIN_ENDINGS = (".normalized.txt", ".txt", ".lab", ".original.txt")
_ENDINGS = (*PLAIN_ENDINGS, *timed.ENDINGS, *documents.ENDINGS)
# As in talk.en.srt and talk.pt-BR.vtt.
_LANGUAGE_TAG = re.compile(r"\.([a-z]{2,3})(-[a-z0-9]{2,4})?$")


def ending_of(path: Path) -> str | None:
    name = path.name.lower().removesuffix(".gz")
    return max((ending for ending in _ENDINGS if name.endswith(ending)), key=len) if name.endswith(_ENDINGS) else None


def language_of(transcript: Path, audio: Path) -> str | None:
    tag = _LANGUAGE_TAG.search(transcript.stem.lower())
    return tag[1] if tag and _key(transcript) != _key(audio) and tag[0] != audio.suffix.lower() else None


def _key(path: Path) -> str:
    return stem_of(path.name.lower().removesuffix(".gz").removesuffix(ending_of(path) or ""))


def _is_one_transcript(path: Path) -> bool:
    """A file of these kinds with a recording's name may be a manifest, or may hold no text at all."""
    if (ending := ending_of(path)) not in (".json", ".tsv", *timed.LISTS):
        return True
    try:
        if ending == ".tsv":
            return skimmed_lines(path, 256)[0].split() == ["start", "end", "text"]
        lines = skimmed_lines(path, documents.MAX_BYTES)
        if ending in timed.LISTS:
            return len({cue.recording for cue in timed.read_cues(lines, path) or ()}) < 2
        record = json.loads("\n".join(lines))
    except (ValueError, RecursionError, GepardError):
        return False
    if isinstance(record, list):
        is_manifest = any(
            isinstance(row, dict) and column_for("audio", row.keys() - {"id"}, ReaderConfig()) for row in record
        )
        return not is_manifest and '"annotations"' not in "".join(lines) and bool(timed.segments_in(record))
    if not isinstance(record, dict) or "audio_filepath" in record:
        return False
    return bool(timed.segments_in(record) or column_for("text", record, ReaderConfig()))


def _are_parallel(first: Path, second: Path) -> bool:
    """Such as wavs/ana and txt/ana, or a folder and its txt/: they differ in one name."""
    ours, theirs = first.parts, second.parts
    if len(ours) == len(theirs):
        return sum(one != other for one, other in zip(ours, theirs, strict=True)) == 1
    shorter, longer = sorted((ours, theirs), key=len)
    return any(longer[:place] + longer[place + 1 :] == shorter for place in range(len(longer)))


def transcripts_of(folder: Folder) -> dict[Path, list[Path]]:
    """For each recording that has any, the best first."""
    places_of = {parent: Path(folder.relative(parent)) for parent in {path.parent for path in folder.files}}
    recordings = {(places_of[audio.parent], _key(audio)) for audio in folder.audio}
    keys = {key for _, key in recordings}
    texts: dict[str, dict[Path, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for path in folder.files:
        if ending := ending_of(path):
            key = _key(path)
            key = key if key in keys or ending in PLAIN_ENDINGS else _LANGUAGE_TAG.sub("", key)
            if key not in keys and ending == ".eaf":
                linked = (_key(Path(name)) for name in timed.elan_media(path))
                key = next((one for one in linked if one in keys), key)
            if key in keys and _is_one_transcript(path):
                texts[key][places_of[path.parent]].append(path)
    # A folder that holds recordings keeps its transcripts for them: ana/1.txt never goes to ben/1.wav.
    with_audio = {parent for parent, _ in recordings}
    found = {}
    for audio in folder.audio:
        places = texts.get(_key(audio), {})
        home = places_of[audio.parent]
        own = places.get(home)
        if not own:
            parallel = [place for place in places if place not in with_audio and _are_parallel(place, home)]
            own = [path for place in parallel for path in places[place]]
            if len({ending_of(path) for path in own}) < len(own) and len(parallel) > 1:  # Either may be the one.
                continue
        if own:
            found[audio] = sorted(own, key=lambda path: _ENDINGS.index(ending_of(path) or ""))
    # Nor does one transcript go to the recordings of two folders.
    takers: dict[Path, set[Path]] = defaultdict(set)
    for audio, own in found.items():
        takers[own[0]].add(audio.parent)
    return {audio: own for audio, own in found.items() if len(takers[own[0]]) == 1}
