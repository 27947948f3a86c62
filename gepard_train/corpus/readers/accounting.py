"""Reading a folder that may mix layouts. Each of its files is used, or is named with the reason."""

import mimetypes
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

from gepard_train.corpus.config import ReaderConfig
from gepard_train.corpus.readers import documents, labels, mending, pairing, research, sidecars, timed
from gepard_train.corpus.readers.clip import Clip, Passage, Reading, Unaligned
from gepard_train.corpus.readers.folder import Folder, is_audio, is_notes
from gepard_train.corpus.readers.manifests import is_manifest, read_manifest
from gepard_train.corpus.readers.text_files import suffix_of
from gepard_train.errors import GepardError, require, some

TO_ALIGN = "text to align"
# The layouts that are known by their files' names: whether a folder has one, and its reader.
_CORPORA: dict[str, tuple[Callable[[Folder], object], Callable[[Folder, ReaderConfig], Iterator[Clip]]]] = {
    "kaldi": (research.kaldi_folders, research.read_kaldi),
    "an4": (research.an4_lists, research.read_an4),
    "librispeech": (research.librispeech_lists, research.read_librispeech),
    "vctk": (sidecars.is_vctk, sidecars.read_vctk),
}
# Of several manifests in a folder, one with such a name stands for the others.
_MAIN_MANIFESTS = ("validated", "metadata")
_TEST, _TRAIN = (re.compile(rf"(?<![a-z])({name})(?![a-z])") for name in ("test|testing|eval", "train|training"))
_HELD_OUT = "it is of the test set, which is not trained on; give it as a source of its own"
# What editors, trainers and systems leave beside recordings. Any other file that cannot be read may hold words.
_WORDLESS = (
    *(".pkf", ".pk", ".sfk", ".asd", ".reapeaks", ".rpp", ".aup", ".aup3", ".sesx", ".xmp", ".m3u", ".m3u8", ".cue"),
    *(".npy", ".npz", ".pt", ".pth", ".ckpt", ".safetensors", ".onnx", ".voice", ".db", ".md5", ".sha256"),
    *(".yaml", ".yml", ".toml", ".ini", ".cfg", ".log", ".py", ".sh", ".ipynb", ".webp"),
)


def read_rows(path: Path, folder: Folder, config: ReaderConfig, notes: list[str]) -> list[Clip]:
    rows = list(islice(read_manifest(path, folder, config), config.limit))
    return mending.from_a_renamed_folder(rows, folder, path, notes)


def _recordings_of(clips: list[Clip]) -> set[Path]:
    return {clip.audio for clip in clips if isinstance(clip.audio, Path)}


def _stem(path: Path) -> str:
    return path.name.lower().partition(".")[0]


class _Account:
    """The readers take their turns, and each is left the recordings that those before it have not taken."""

    def __init__(self, folder: Folder, config: ReaderConfig, notes: list[str]) -> None:
        self._folder = folder
        self._config = config
        self._notes = notes
        self._transcripts = pairing.transcripts_of(folder)
        self._layouts: list[str] = []
        self._clips: list[Clip] = []
        self._taken: set[Path] = set()
        self._listed: set[Path] = set()  # The recordings that a list has named.
        self._unread: dict[Path, str] = {}  # The files that may hold words, and why they cannot be read.
        self._unaligned: list[Unaligned] = []
        self._untranscribed: list[Clip] = []

    def _wants(self, layout: str) -> bool:
        return self._config.layout in ("auto", layout)

    def _add(self, layout: str, clips: list[Clip]) -> None:
        self._layouts += [layout] if clips else []
        self._clips += mending.with_own_channels(clips)
        self._taken |= _recordings_of(clips)

    def _spare(self) -> list[Path]:
        """The files other than recordings that no reader has dealt with."""
        folder = self._folder
        seen = folder.used | folder.unused.keys() | {Path(file) for file in {clip.file for clip in self._clips}}
        return [path for path in folder.files if path not in seen and not is_audio(path)]

    def _names_split(self, split: re.Pattern[str], file: str) -> bool:
        """A list's name may name its split. Of a recording only the folders do, since a clip may be called test."""
        place = self._folder.relative(Path(file)).lower()
        return bool(split.search(place.rpartition("/")[0] if is_audio(file) else place))

    def _read_corpora(self) -> None:
        for layout, (is_there, read) in _CORPORA.items():
            if self._wants(layout) and is_there(self._folder):
                self._add(layout, list(islice(read(self._folder, self._config), self._config.limit)))
        self._listed |= self._taken

    def _main_manifests(self, found: list[Path]) -> list[Path]:
        """Those nearest the top. Beside transcripts, a table is as likely to be an index of them."""
        beside = [audio for audio, own in self._transcripts.items() if own[0].parent == audio.parent]
        if self._clips or len(beside) > len(self._folder.audio) / 2:
            found = [path for path in found if _stem(path) == "metadata" and not self._clips]
        depths = {path: self._folder.relative(path).count("/") for path in found}
        top = min(depths.values(), default=0)
        siblings = defaultdict(list)
        for path in found:
            if depths[path] == top:
                siblings[path.parent].append(path)
        return [
            path
            for own in siblings.values()
            for path in [one for one in own if _stem(one) in _MAIN_MANIFESTS][:1] or own
        ]

    def _read_manifests(self) -> None:
        folder, config = self._folder, self._config
        paired = {path for own in self._transcripts.values() for path in own}
        spare = [path for path in self._spare() if path not in paired and not is_notes(path) and not _is_wordless(path)]
        found = [path for path in spare if is_manifest(path, folder, config)]
        main = self._main_manifests(found)
        folder.manifest_folders = {path.parent for path in main}
        for path in main:
            folder.used.add(path)
            self._add("manifest", rows := read_rows(path, folder, config, self._notes))
            if not rows:
                self._unread[path] = f"{path} has no rows. Export it again."
        # Any other list is read if it is about other recordings. Otherwise it is an older version, or of rejects.
        led = {path.parent for path in main if _stem(path) in _MAIN_MANIFESTS}
        for path in (path for path in found if path not in folder.used):
            try:
                rows = [] if config.limit and self._clips else read_rows(path, folder, config, self._notes)
            except GepardError as error:
                self._unread[path] = str(error)
                continue
            own = _recordings_of(rows)
            is_beside_taken = not {one.parent for one in own}.isdisjoint(one.parent for one in self._taken)
            is_known = any(one in self._taken or one in self._transcripts for one in own)
            if not own or is_known or (path.parent in led and is_beside_taken):
                folder.unused[path] = "other files give the texts of these recordings; source= can name it"
                self._listed |= own
            else:
                folder.used.add(path)
                self._add("manifest", rows)
        self._listed |= self._taken

    def _left_out(self, wholes: list[Clip]) -> set[Path]:
        """The clips that lie among others of their format and size which have texts, and so belong to the same set."""
        largest: dict[tuple[Path, str], int] = defaultdict(int)
        kinds = {(Path(one.file).parent, Path(one.file).suffix) for one in wholes}
        for audio in _recordings_of([clip for clip in self._clips if not clip.start]) if wholes else ():
            if (kind := (audio.parent, audio.suffix)) in kinds:
                largest[kind] = max(largest[kind], audio.stat().st_size)
        paths = (Path(one.file) for one in wholes)
        return {path for path in paths if path.stat().st_size <= 2 * largest.get((path.parent, path.suffix), -1)}

    def _without_copies(self, wholes: list[Clip]) -> list[Clip]:
        """A recording may be there in two formats, side by side or in parallel folders such as wav/ and flac/."""
        beside = {audio.with_suffix("") for audio in self._taken}
        formats = defaultdict(set)
        for audio in self._taken:
            formats[audio.stem].add(audio.suffix)
        listed = {audio.stem for audio in self._listed}
        rest = []
        for whole in wholes:
            audio = Path(whole.file)
            is_elsewhere = audio.stem in listed or formats[audio.stem] - {audio.suffix}
            if audio.with_suffix("") in beside or (is_elsewhere and audio not in self._transcripts):
                self._folder.unused.setdefault(
                    audio,
                    "no row that was read names it"
                    if audio in self._listed
                    else "a recording of the same name is used",
                )
            else:
                rest.append(whole)
                beside.add(audio.with_suffix(""))
        return rest

    def _passages(self) -> list[Passage]:
        """Of every document that is left."""
        passages = []
        for path in self._spare():
            if is_notes(path) or _is_wordless(path) or path in self._unread:
                continue
            try:
                require(path.stat().st_size, f"{path} is empty. Export it again.")
                if suffix_of(path) in timed.ONLY_TIMED:
                    raise GepardError(f"{path} has times, and no recording has its name. Rename it, as in talk.srt.")
                require(documents.is_document(path), f"{path} is in no form that is known. Save it as plain text.")
                passages += labels.passages_of(documents.read_document(path, self._config.encoding), path)
                self._folder.used.add(path)
            except GepardError as error:
                self._unread[path] = str(error)
        return passages

    def _place_the_rest(self, wholes: list[Clip]) -> None:
        """Recordings that no list and no transcript names are aligned with the documents, or else transcribed."""
        folder = self._folder
        left_out = self._left_out(wholes)
        listed_folders = {audio.parent for audio in self._listed}
        # Rows that found no recording may mean these ones, and then their texts must not be replaced.
        lost = sum(clip.audio is None and clip.tokens is None and clip.line is not None for clip in self._clips)
        may_be_meant = lost >= len(wholes) or lost > len(self._listed)
        rest = []
        for whole in wholes:
            audio = Path(whole.file)
            if audio in self._listed or (audio in left_out and audio.parent in listed_folders) or may_be_meant:
                folder.unused[audio] = "no row that was read names it"
            else:
                rest.append(whole)
        if "sidecar" in self._layouts:
            self._clips += sidecars.orphans(self._spare())
        passages = self._passages() if rest else []
        if passages:
            self._unaligned.append(Unaligned(rest, passages))
            return
        self._clips += [
            one.rejected("no transcript", sidecars.NO_TRANSCRIPT) for one in rest if Path(one.file) in left_out
        ]
        rest = [one for one in rest if Path(one.file) not in left_out]
        if rest and self._unread:
            # Sooner an error now than hours of transcribing, to get worse transcripts than the user has.
            problem = next(iter(self._unread.values()))
            require(
                self._clips or self._unaligned,
                f"{problem} If it holds no transcript, move it away, or add layout=untranscribed.",
            )
            detail = f"{problem} If it holds no transcript, move it away"
            self._clips += [one.rejected("no transcript", detail) for one in rest]
        else:
            self._untranscribed = rest

    def _without_the_test_set(self, wholes: list[Clip]) -> list[Clip]:
        files = {clip.file for clip in (*self._clips, *wholes)}
        if not any(self._names_split(_TRAIN, file) for file in files):
            return wholes
        held_out = {file for file in files if self._names_split(_TEST, file) and not self._names_split(_TRAIN, file)}
        rows = [clip for clip in self._clips if clip.file in held_out]
        self._clips = [clip for clip in self._clips if clip.file not in held_out]
        paths = {*map(Path, held_out), *(_recordings_of(rows) - _recordings_of(self._clips))}
        paths |= {text for audio in paths for text in self._transcripts.get(audio, ())}
        self._folder.unused |= dict.fromkeys(sorted(paths), _HELD_OUT)
        self._folder.used -= paths
        return [one for one in wholes if one.file not in held_out]

    def _read(self) -> None:
        folder, config = self._folder, self._config
        if "{text}" in (config.pattern or ""):
            self._add("names", list(sidecars.read_names(folder, config)))
            return
        self._read_corpora()
        if self._wants("manifest"):
            self._read_manifests()
        wholes = sidecars.whole_recordings(folder, [audio for audio in folder.audio if audio not in self._taken])
        wholes = self._without_copies(self._without_the_test_set(wholes))
        if config.layout == "untranscribed":
            self._untranscribed = wholes
            return
        if self._wants("sidecar"):
            # Where the listed clips have transcripts too, those that the list leaves out were left out on purpose.
            unlisted = set() if self._listed.isdisjoint(self._transcripts) else self._left_out(wholes)
            own = {audio: texts for audio, texts in self._transcripts.items() if audio not in unlisted}
            clips, self._unaligned = sidecars.read_sidecars(folder, own, wholes, config)
            self._add("sidecar", clips)
            if len(speakers := dict.fromkeys(one.speaker for one in clips if one.is_speaker_guessed)) > 1:
                self._notes.append(f"Took {some(speakers)} for speakers. If it is one person, add speaker=NAME.")
            wholes = [one for one in wholes if Path(one.file) not in own]
        if config.layout == "auto" and not (config.limit and self._clips):
            self._place_the_rest(self._without_copies(wholes))

    def reading(self) -> Reading:
        self._read()
        folder, layout = self._folder, self._config.layout
        layouts = [*self._layouts, *[TO_ALIGN] * bool(self._unaligned), *["untranscribed"] * bool(self._untranscribed)]
        require(
            layouts or layout == "auto", f"{folder.root} is not in layout={layout}. Leave layout= out to detect it."
        )
        require(
            layouts or self._clips, f"{folder.root} holds no recordings and no manifest. Name a folder of audio files."
        )
        wholes = [*self._untranscribed, *(one for group in self._unaligned for one in group.recordings)]
        used = folder.used | self._taken | {Path(file) for file in {clip.file for clip in (*self._clips, *wholes)}}
        reason = "it names no recording that needs a text" if layout == "auto" else f"layout={layout} does not read it"
        unused = {path: reason for path in folder.files if path not in used} | self._unread | folder.unused
        return Reading(
            ", ".join(dict.fromkeys(layouts)),
            labels.without_labels(self._clips),
            len(self._clips),
            unaligned=self._unaligned,
            untranscribed=self._untranscribed,
            unused={} if self._config.limit else {str(path): why for path, why in unused.items()},
        )


def _is_wordless(path: Path) -> bool:
    kind = mimetypes.guess_type(path.name)[0] or ""
    return kind.startswith("image/") or suffix_of(path) in _WORDLESS or not (path.suffix or path.stat().st_size)


def read_folder(folder: Folder, config: ReaderConfig, notes: list[str]) -> Reading:
    return _Account(folder, config, notes).reading()
