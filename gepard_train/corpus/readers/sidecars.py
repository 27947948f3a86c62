"""Audio with its transcript in a file of the same name: beside it, in a parallel folder, or in VCTK's tree."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from gepard_train.audio.decoding import seconds_of
from gepard_train.corpus.config import AudioConfig, ReaderConfig
from gepard_train.corpus.readers import documents, labels, pairing, timed
from gepard_train.corpus.readers.clip import Clip, Unaligned, clean
from gepard_train.corpus.readers.folder import Folder, is_notes, stem_of
from gepard_train.corpus.readers.records import with_labels
from gepard_train.corpus.readers.text_files import code_page_of, read_lines
from gepard_train.errors import GepardError
from gepard_train.prompt import primary_language

_SPLIT = re.compile(r"(train|dev|test|eval|val|valid|validation)([-_].*)?", re.IGNORECASE)
# A start and an end in samples or in 100 ns, as TIMIT and HTS write them. Nothing in the file says which.
_UNKNOWN_TIMES = re.compile(r"\d+(\.\d+)?\s+(\d{5,}|\d+\.\d{3,})\s")
# A longer text is a document, and not the transcript of one clip.
_LONGEST_CLIP_TEXT = 1_000
NO_TRANSCRIPT = "write one in a .txt of the same name"


def _speakers_by_folder(paths: list[Path], default: str) -> list[str]:
    """The first level of folders that tells the files apart, other than a level of splits such as dev-clean."""
    parents = [path.parent.parts for path in paths]
    for level in range(max(map(len, parents), default=0)):
        names = {parts[level] if level < len(parts) else default for parts in parents}
        if len(names) > 1 and not all(map(_SPLIT.fullmatch, names)):
            return [parts[level] if level < len(parts) else default for parts in parents]
    return [default] * len(paths)


def whole_recordings(folder: Folder, recordings: list[Path]) -> list[Clip]:
    """Each as one clip, without its text."""
    places = [Path(folder.relative(audio)) for audio in recordings]
    speakers = _speakers_by_folder(places, folder.root.resolve().name)
    return [
        Clip(str(audio), None, stem_of(place.as_posix()), "", speaker, audio, is_speaker_guessed=True)
        for audio, place, speaker in zip(recordings, places, speakers, strict=True)
    ]


def _is_too_long(audio: Path) -> bool:
    return (seconds_of(audio) or 0) > AudioConfig().max_seconds


class _Reader:
    def __init__(self, folder: Folder, config: ReaderConfig, transcripts: Iterable[Path]) -> None:
        self._folder = folder
        self._config = config
        self.unaligned: list[Unaligned] = []
        readable = (path for path in transcripts if pairing.ending_of(path) not in documents.ENDINGS)
        self._code_page = None if config.encoding else code_page_of(readable, folder.root)

    def _chosen(self, audio: Path, transcripts: list[Path]) -> Path:
        """A clip takes its plain transcript. A recording that is too long for a clip takes one with times."""
        with_times = [path for path in transcripts if pairing.ending_of(path) in timed.ENDINGS]
        if with_times and transcripts[0] not in with_times and _is_too_long(audio):
            transcripts = with_times
        by_language = {pairing.language_of(path, audio): path for path in reversed(transcripts)}
        if len(by_language) == 1 or pairing.language_of(transcripts[0], audio) is None:
            return transcripts[0]
        if (wanted := primary_language(self._config.language or "")) in by_language:
            return by_language[wanted]
        raise GepardError("it has subtitles in several languages; remove the translations, or add language=")

    def _read(self, whole: Clip, audio: Path, transcript: Path) -> list[Clip]:
        """Nothing, if the text has to be aligned with the recording first."""
        if transcript.stat().st_size > documents.MAX_BYTES:
            return [whole.rejected("text too long", "over 64 MB; cut the recording into clips")]
        ending = pairing.ending_of(transcript)
        if ending in documents.ENDINGS:
            lines = documents.read_document(transcript, self._config.encoding)
        else:
            lines = read_lines(transcript, self._config.encoding, self._code_page)
        cues = timed.read_cues(lines, transcript)
        if ending == ".json":
            record = json.loads("\n".join(lines))
            labelled = with_labels(whole, record, self._config)
            # One clip's labels may have the times of its words beside its text.
            is_one_turn = cues and "words" in record and len({cue.speaker for cue in cues}) == 1
            if cues is None or (is_one_turn and labelled.text and not _is_too_long(audio)):
                if labelled.problem:
                    return [labelled]
                whole, lines, cues = labelled, [labelled.text], None
        elif cues is None and ending in timed.ENDINGS:
            raise GepardError("no times were found in it; export it again")
        if cues is not None:
            return list(timed.clips_of(whole, cues, transcript)) or [whole]
        filled = [line.strip() for line in lines if line.strip()]
        if filled and all(map(_UNKNOWN_TIMES.match, filled)):
            raise GepardError("it holds times; keep only the words")
        passages = labels.passages_of(lines, transcript)
        text = clean(" ".join(passage.text for passage in passages))
        speakers = {passage.speaker for passage in passages}
        # A document may have a title or other lines that were not read out.
        has_more = (
            len(speakers) > 1 or labels.SEVERAL in speakers or (ending in documents.ENDINGS and len(passages) > 1)
        )
        if has_more:
            self.unaligned.append(Unaligned([whole], passages))
            return []
        if speaker := next(iter(speakers), None):
            whole = replace(whole, speaker=speaker, is_speaker_guessed=False)
        return [replace(whole, text=text, passages=tuple(passages))]

    def clips(self, whole: Clip, transcripts: list[Path]) -> list[Clip]:
        audio = Path(whole.file)
        transcript = transcripts[0]
        try:
            transcript = self._chosen(audio, transcripts)
            self._folder.used.add(transcript)
            self._folder.unused |= dict.fromkeys(
                set(transcripts) - {transcript}, "its recording has another transcript"
            )
            return self._read(whole, audio, transcript)
        except GepardError as error:
            return [replace(whole, file=str(transcript), line=1).rejected("malformed row", str(error))]


def orphans(paths: Iterable[Path]) -> list[Clip]:
    """The files among these that are one clip's transcript, by their look."""
    found = {}
    for path in paths:
        ending = pairing.ending_of(path)
        is_short = ending in pairing.PLAIN_ENDINGS and not is_notes(path) and path.stat().st_size < _LONGEST_CLIP_TEXT
        if ending and is_short and b"\n" not in path.read_bytes().strip(b"\0\r\n "):
            # A LibriTTS clip has two transcripts, and is one row.
            found[str(path).lower().removesuffix(ending)] = path
    detail = "no recording has this transcript's name"
    return [Clip(str(path), None, path.stem).rejected("missing audio", detail) for path in found.values()]


def read_sidecars(
    folder: Folder, transcripts: dict[Path, list[Path]], wholes: list[Clip], config: ReaderConfig
) -> tuple[list[Clip], list[Unaligned]]:
    """Of the recordings among `wholes` that have transcripts."""
    paired = [(one, transcripts[Path(one.file)]) for one in wholes if Path(one.file) in transcripts][: config.limit]
    reader = _Reader(folder, config, (own[0] for _, own in paired))
    return [clip for whole, own in paired for clip in reader.clips(whole, own)], reader.unaligned


def is_vctk(folder: Folder) -> bool:
    """`txt/SPEAKER/ID.txt`, with the audio in a tree of its own."""
    return any(path.parent.parent.name == "txt" and path.suffix == ".txt" for path in folder.files)


def read_vctk(folder: Folder, config: ReaderConfig) -> Iterator[Clip]:
    transcripts = {
        f"{p.parent.name}/{p.stem}": p for p in folder.files if p.parent.parent.name == "txt" and p.suffix == ".txt"
    }
    unused, stems = dict(transcripts), {f"{path.parent.name}/{path.stem}" for path in folder.audio}
    reader = _Reader(folder, config, transcripts.values())
    speakers = {path.parent.name for path in transcripts.values()}
    for whole in whole_recordings(folder, folder.audio):
        audio = Path(whole.file)
        if audio.parent.name not in speakers and not audio.parent.parent.name.startswith("wav"):
            continue
        whole = replace(whole, speaker=audio.parent.name, is_speaker_guessed=False)
        name = re.sub(r"_mic[12]$", "", f"{audio.parent.name}/{audio.stem}")
        unused.pop(name, None)
        if audio.stem.endswith("_mic2") and f"{name}_mic1" in stems:
            yield whole.rejected("duplicate", "the second microphone's copy")
        elif name in transcripts:
            yield from reader.clips(whole, [transcripts[name]])
        else:
            yield whole.rejected("no transcript", NO_TRANSCRIPT)
    yield from orphans(unused.values())


def _expression(pattern: str) -> re.Pattern[str]:
    """{text} takes all that it can, since it may hold the separator. The other fields take as little."""
    fields = {"text": "(?P<text>[^/]+)", "speaker": "(?P<speaker>[^/]+?)"}
    pieces = re.split(r"\{(\w*)\}", stem_of(pattern))
    body = "".join(fields.get(piece, "[^/]+?") if place % 2 else re.escape(piece) for place, piece in enumerate(pieces))
    return re.compile(f"(?:^|/){body}$")


def labelled(clip: Clip, pattern: str) -> Clip:
    if clip.problem or not isinstance(clip.audio, Path):
        return clip
    found = _expression(pattern).search(stem_of(clip.audio.absolute().as_posix()))
    if found is None:
        return clip.rejected("malformed row", f"its name does not fit pattern={pattern}; rename it, or correct that")
    labels = found.groupdict()
    text = clean(labels["text"].replace("_", " ")) if "text" in labels else clip.text
    if "speaker" in labels:
        clip = replace(clip, speaker=clean(labels["speaker"]), is_speaker_guessed=False)
    return replace(clip, text=text)


def read_names(folder: Folder, config: ReaderConfig) -> Iterator[Clip]:
    """The rows are yet to be `labelled`."""
    yield from whole_recordings(folder, folder.audio)
