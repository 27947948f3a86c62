"""The files under a source's folder, and finding the one that a manifest means."""

import os
import re
import unicodedata
from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from gepard_train.audio.reading import EXTENSIONS
from gepard_train.corpus.readers.clip import Clip
from gepard_train.corpus.store import CORPUS_FILE
from gepard_train.errors import require
from gepard_train.model.config import GEPARD_FILE
from gepard_train.model.sources import RUN_FILE

MAX_FILES = 5_000_000
_USUAL_FOLDERS = ("", "wavs", "clips", "wav", "audio")
# Label Studio's address of a file. It puts eight digits before the name of one that was uploaded.
_UPLOADED = re.compile(r".*?/data/(?:upload/\d+/([0-9a-f]{8}-)?|local-files/\?d=)")
# In the folder of the clips that were cut from untranscribed recordings.
CLIPS_MARK = ".recordings.json"
# After a corpus's name. The file lies beside the corpus, and would pass for a manifest.
EDITS_ENDING = "-edits.jsonl"
# The files by which a folder is known as our own output: a corpus, its clips, a run, an evaluation or a checkpoint.
_OUTPUT_MARKS = (
    {CORPUS_FILE, "index.npy"},
    {CLIPS_MARK},
    {RUN_FILE, "config.yaml"},
    {"results.json", "report.html"},
    {GEPARD_FILE},
)


def is_audio(path: Path | str) -> bool:
    return str(path).lower().endswith(EXTENSIONS)


def is_notes(path: Path) -> bool:
    """Whether its name says that it is about the recordings, and not what is said in them."""
    name = path.name.lower().partition(".")[0]
    about = r".*(readme|licen[cs]e|copying|copyright|changelog).*|notes|report|config|speakers?(.info)?|chapters|books"
    return bool(re.fullmatch(about, name))


def stem_of(name: str) -> str:
    """Unlike `Path.stem`, it leaves the dots in `take.1` alone."""
    return name.rpartition(".")[0] if is_audio(name) else name


def _comparable(name: str) -> tuple[str, ...]:
    parts = unicodedata.normalize("NFC", stem_of(name)).casefold().split("/")
    return tuple(part for part in parts if part not in ("", ".", ".."))


def _made_by_a_recipe(names: list[str], folders: list[str]) -> set[str]:
    """Each stage leaves a record beside its result, and results that were redone are in earlier/."""
    made = {name[1:].removesuffix(".stage.json") for name in names if name.endswith(".stage.json")}
    return made | {name for name in folders if made and re.fullmatch(r"earlier(-\d+)?", name)}


class Folder:
    def __init__(self, root: Path, only: list[Path] | None = None, unpacked: Path | None = None) -> None:
        """The files under `unpacked` came out of its archives, and count as if they lay under `root`."""
        self.root = root
        self.manifest_folders: set[Path] = set()
        self.used: set[Path] = set()  # The files of text that a reader has taken.
        self.unused: dict[Path, str] = {}  # The files that a reader has passed over, with the reason.
        self._only = only
        self._unpacked = unpacked

    @cached_property
    def files(self) -> list[Path]:
        """In a fixed order, without hidden files, the litter that macOS leaves in archives, and our own output."""
        if self._only is not None:
            return self._only
        found: list[Path] = []
        visited = set()
        for parent, folders, names in os.walk(self.root, followlinks=True):
            if (real := os.path.realpath(parent)) in visited:
                folders.clear()
                continue
            visited.add(real)
            if parent != str(self.root) and any(marks.issubset(names) for marks in _OUTPUT_MARKS):
                folders.clear()
                continue
            skipped = _made_by_a_recipe(names, folders) | {"__MACOSX"}
            skipped |= {name for name in names if name.endswith(EDITS_ENDING)}
            folders[:] = sorted(name for name in folders if not name.startswith(".") and name not in skipped)
            found += [Path(parent, name) for name in sorted(names) if not name.startswith(".") and name not in skipped]
            require(len(found) <= MAX_FILES, f"{self.root} holds over {MAX_FILES:,} files. Give its parts as sources.")
        return found

    @cached_property
    def audio(self) -> list[Path]:
        return [path for path in self.files if is_audio(path)]

    @cached_property
    def _by_stem(self) -> dict[str, list[Path]]:
        index = defaultdict(list)
        for path in self.audio:
            index[_comparable(path.name)[-1]].append(path)
        return index

    def relative(self, path: Path) -> str:
        root = self._unpacked if self._unpacked and path.is_relative_to(self._unpacked) else self.root
        return Path(os.path.relpath(path, root)).as_posix()

    def _best(self, matches: list[Path], name: str) -> list[Path]:
        """Copies in other formats are one recording. A bare name means the file above the folders that repeat it."""
        matches = [path for path in matches if path.name.lower() == name.rpartition("/")[2].lower()] or matches
        best = min(matches, key=lambda path: (len(path.parts), EXTENSIONS.index(path.suffix.lower())))
        return [best] if all(path.is_relative_to(best.parent) for path in matches) else matches

    def find(self, name: str, beside: Path) -> list[Path]:
        """The audio files that `name` can mean, when it stands in a manifest in the folder `beside`."""
        name = name.strip().replace("\\", "/")
        if uploaded := _UPLOADED.match(name):
            name = unquote(name[uploaded.end() :])
            if uploaded[1] and (kept := self.find(uploaded[1] + name, beside)):
                return kept
        if not (wanted := _comparable(name)) or len(name) > 1_024 or "\0" in name:
            return []
        for folder in _USUAL_FOLDERS:
            for ending in ("",) if is_audio(name) else (*EXTENSIONS, ""):
                if os.path.isfile(path := beside / folder / (name + ending)):
                    return [path]
        # A path from another machine. One must end with the other: `ana/1.wav` is never `ben/1.wav`. And a manifest
        # never takes the recordings of its neighbour.
        own = f"{self.relative(beside)}/"
        neighbours, matches = self.manifest_folders - {beside, *beside.parents}, []
        for path in self._by_stem.get(wanted[-1], []):
            here = _comparable(self.relative(path).removeprefix(own))
            if neighbours.isdisjoint(path.parents) and (here[-len(wanted) :] == wanted or wanted[-len(here) :] == here):
                matches.append(path)
        from_elsewhere = [path for path in (beside.parent / name, Path(name)) if "/" in name and os.path.isfile(path)]
        return self._best(matches, name) if matches else from_elsewhere[:1]

    def attach_audio(self, clip: Clip, name: str, beside: Path) -> Clip:
        found = self.find(name, beside)
        if len(found) == 1:
            # Ids are stored, and a corpus may be published: of a path outside the source, keep only its end.
            place = self.relative(found[0])
            place = "/".join(found[0].parts[-2:]) if place.startswith("../") else place
            return replace(clip, audio=found[0], id=clip.id or stem_of(place))
        clip = replace(clip, id=clip.id or name)
        if found:
            options = " or ".join(self.relative(path) for path in found[:2])
            return clip.rejected("ambiguous audio", f"'{name}' may be {options}; give its folder and extension too")
        return clip.rejected("missing audio", f"no file for '{name}'; correct the path, or remove the row")
