"""Recordings that a recogniser has to hear before they give clips.

With a text, the clips get the user's own words. Without one, they get a manifest that the user can correct.
"""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import islice, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from gepard_train import console, files
from gepard_train.audio import pauses
from gepard_train.audio.decoding import seconds_of
from gepard_train.audio.reading import BadAudio
from gepard_train.audio.writing import write_wav
from gepard_train.corpus.alignment import Phrase, Text
from gepard_train.corpus.config import CorpusConfig, SourceConfig
from gepard_train.corpus.readers.clip import Clip, Passage, Reading, Unaligned, clean
from gepard_train.corpus.readers.detect import read_source
from gepard_train.corpus.readers.folder import CLIPS_MARK
from gepard_train.corpus.readers.labels import SEVERAL
from gepard_train.corpus.readers.text_files import read_lines
from gepard_train.errors import some
from gepard_train.fsq import SAMPLE_RATE

if TYPE_CHECKING:
    from gepard_train.audio.recogniser import Recogniser
    from gepard_train.audio.voice_activity import VoiceDetector

FORMAT_VERSION = 1
MANIFEST = "metadata.txt"
_HEADER = "audio_file|text|speaker_name"
# By a recording's digest, the stretches of it that were not speech, in seconds.
_DROPPED_FILE = ".dropped.json"
# What was heard in the recordings that have a text, and the clips that were cut from them.
_HEARD_FOLDER, _ALIGNED_FOLDER = ".heard", ".aligned"
_BATCH, _PHRASES_BETWEEN_SAVES, _PHRASES_FOR_THE_LANGUAGE = 8, 256, 3
_LEAST_LONG_SHARE = 0.2
NOT_IN_THE_TEXT, NOT_IN_THE_AUDIO = "not in the text", "not in the audio"


def clips_folder(corpus: Path) -> Path:
    """It has a folder for each source that was cut or unpacked."""
    return Path(f"{corpus}-clips")


def _cell(text: str) -> str:
    return clean(text.replace("|", " "))


class _Transcriber:
    """Loads no model until a recording needs it."""

    def __init__(self, config: CorpusConfig, language: str | None, clips: Path) -> None:
        self._config = config
        self._language = language
        self._clips = clips

    @cached_property
    def _recogniser(self) -> "Recogniser":
        from gepard_train.audio.recogniser import Recogniser
        from gepard_train.devices import choose_device

        return Recogniser(self._config.transcriber, self._language, choose_device())

    @cached_property
    def _detector(self) -> "VoiceDetector":
        from gepard_train.audio.voice_activity import VoiceDetector

        return VoiceDetector()

    def _speech(
        self, pieces: Iterator[tuple[float, np.ndarray]], dropped: list[list[float]]
    ) -> Iterator[tuple[float, np.ndarray]]:
        """Whisper writes words for music too, such as "Thank you.", so it is given only speech."""
        for start, samples in pieces:
            whole = [(0, len(samples), True)]
            for first, last, is_speech in self._detector.stretches(samples) if self._config.detect_speech else whole:
                if is_speech:
                    yield start + first / SAMPLE_RATE, samples[first:last]
                else:
                    dropped.append([round(start + edge / SAMPLE_RATE, 2) for edge in (first, last)])

    def rows(self, recording: Path, name: str, speaker: str, dropped: list[list[float]], bar: Any) -> Iterator[str]:
        pieces = self._speech(pauses.cut_in_pauses(recording), dropped)
        while batch := list(islice(pieces, _BATCH)):
            texts = self._recogniser.transcribe([samples for _, samples in batch])
            for (start, samples), text in zip(batch, texts, strict=True):
                file = f"wavs/{name}-{round(start * 1_000):08d}.wav"
                write_wav(self._clips / file, samples)
                yield f"{file}|{_cell(text)}|{_cell(speaker)}"
            bar.update(len(batch))

    def phrases(self, recording: Path, content: str, bar: Any) -> dict[str, Any]:
        """Its `language`, its `phrases`, and what was `dropped`. They are kept for when the text is corrected."""
        listener = repr((content, self._config.transcriber, self._language, self._config.detect_speech))
        path = self._clips / _HEARD_FOLDER / f"{hashlib.sha256(listener.encode()).hexdigest()[:24]}.json"
        heard: dict[str, Any] = {"format_version": FORMAT_VERSION, "language": self._language, "phrases": []}
        if path.is_file():
            heard = files.read_stamped(path, FORMAT_VERSION)
        if "dropped" in heard:
            return heard
        dropped: list[list[float]] = []
        pieces = self._speech(pauses.cut_in_pauses(recording, pauses.PHRASE_PAUSE), dropped)
        pieces = islice(pieces, len(heard["phrases"]), None)
        while batch := list(islice(pieces, _BATCH)):
            audio = [samples for _, samples in batch]
            # A short phrase is too little to tell the language by, so it is told once.
            longest = sorted(audio, key=len)[-_PHRASES_FOR_THE_LANGUAGE:]
            heard["language"] = heard["language"] or self._recogniser.detect_language(longest)
            self._recogniser.listen_for(heard["language"])
            for (start, samples), text in zip(batch, self._recogniser.transcribe(audio), strict=True):
                heard["phrases"].append([round(start, 3), round(start + len(samples) / SAMPLE_RATE, 3), text])
            self._recogniser.listen_for(self._language)
            bar.update(len(batch))
            if len(heard["phrases"]) % _PHRASES_BETWEEN_SAVES == 0:
                files.write_json(path, heard)
        files.write_json(path, heard := heard | {"dropped": dropped})
        return heard


def _append(manifest: Path, name: str, rows: list[str]) -> None:
    lines = read_lines(manifest) if manifest.is_file() else [_HEADER]
    # A kill after this write, and before the recording is marked as done, leaves its rows there already.
    kept = [line for line in lines if line.strip() and not line.startswith(f"wavs/{name}-")]
    files.write_text(manifest, "\n".join([*kept, *rows]) + "\n")


def _not_speech(recording: Path, start: float, end: float) -> Clip:
    detail = f"from {start:.1f} to {end:.1f} s it holds music or noise; detect_speech=false keeps it"
    return Clip(str(recording), None, f"{recording.name}@{start:g}").rejected("not speech", detail)


def _transcribe_new(
    config: CorpusConfig, transcriber: _Transcriber, recordings: list[Clip], clips: Path
) -> tuple[set[str], list[Clip]]:
    """Returns the marks of today's recordings, and what in them gave no clip."""
    has_begun = (clips / CLIPS_MARK).is_file() and (clips / MANIFEST).is_file()
    done = files.read_json(clips / CLIPS_MARK) if has_begun else {}
    # From the start, so that these clips are never taken for recordings, though they may lie in the source.
    files.write_json(clips / CLIPS_MARK, done)
    has_dropped = (clips / _DROPPED_FILE).is_file()
    dropped = files.read_stamped(clips / _DROPPED_FILE, FORMAT_VERSION)["dropped"] if has_dropped else {}
    marks = set()
    failed = []
    with console.progress("transcribing", None, "clips") as bar:
        for whole in recordings:
            recording = Path(whole.file)
            content = files.digest([recording])
            marks.add(content[:6])
            # A recording that lost something to the detector is cut again when the user turns that off.
            if content not in done or (dropped.get(content) and not config.detect_speech):
                name = f"{_cell(recording.stem)[:80]}-{content[:6]}"
                dropped[content] = []
                try:
                    rows = list(transcriber.rows(recording, name, whole.speaker or "", dropped[content], bar))
                    if not rows and not dropped[content]:
                        raise BadAudio("silent", "no speech was found in it")
                except BadAudio as problem:
                    failed.append(Clip(str(recording), None, recording.name).rejected(problem.reason, problem.detail))
                    continue
                _append(clips / MANIFEST, name, rows)
                files.write_json(clips / _DROPPED_FILE, {"format_version": FORMAT_VERSION, "dropped": dropped})
                done[content] = recording.name
                files.write_json(clips / CLIPS_MARK, done)
            failed += [_not_speech(recording, start, end) for start, end in dropped.get(content, ())]
    return marks, failed


def _transcribed(config: CorpusConfig, transcriber: _Transcriber, recordings: list[Clip], clips: Path) -> list[Clip]:
    """Transcribes the recordings that `clips` has not seen, and keeps every correction to the others."""
    marks, rows = _transcribe_new(config, transcriber, recordings, clips)
    guessed = {_cell(one.speaker or "") for one in recordings if one.is_speaker_guessed}
    given = {one.speaker for one in recordings if not one.is_speaker_guessed}
    manifest = SourceConfig(path=str(clips / MANIFEST), speaker=given.pop() if len(given) == 1 else None)
    for clip in read_source(manifest).clips if (clips / MANIFEST).is_file() else ():
        mark = re.search(r"-([0-9a-f]{6})-\d{8}$", clip.id)
        is_stale = mark and mark[1] not in marks
        clip = replace(clip, is_speaker_guessed=clip.speaker in guessed, is_cut=True, is_transcribed=True)
        rows.append(clip.rejected("missing audio", "its recording was removed or edited") if is_stale else clip)
    return rows


def _with_words(clip: Clip, text: Text, span: tuple[int, int]) -> Clip:
    passage = text.passage(span[0])
    clip = replace(clip, file=passage.file, line=passage.line, text=text.written(span))
    if len(text.speakers(span)) > 1 or passage.speaker == SEVERAL:
        return clip.rejected("several speakers", "two people speak with no pause between them")
    is_named = passage.speaker and clip.is_speaker_guessed
    return replace(clip, speaker=passage.speaker, is_speaker_guessed=False) if is_named else clip


def _as_a_take(whole: Clip, text: Text, phrases: list[Phrase]) -> Clip | None:
    """A recording that is short enough for a clip, and says one stretch of the text, is used as it is."""
    spans = [one.span for one in phrases if one.span]
    if len(spans) < len(phrases) or any(first[1] != second[0] for first, second in pairwise(spans)):
        return None
    clip = _with_words(whole, text, (spans[0][0], spans[-1][1]))
    return clip if not clip.problem and (seconds_of(Path(whole.file)) or np.inf) <= pauses.LONGEST_SECONDS else None


def _cut(whole: Clip, text: Text, phrases: list[Phrase], folder: Path) -> list[Clip]:
    """Each clip gets a file in `folder`, since finding a place in a long MP3 means reading all that comes before."""
    clips = []
    unwritten: dict[Path, tuple[float, float]] = {}
    for one in phrases:
        clip = replace(whole, id=f"{whole.id}@{one.start:g}", is_cut=True)
        if one.span:
            path = folder / f"{round(one.start * 1_000):08d}-{round(one.end * 1_000):08d}.wav"
            unwritten |= {} if path.is_file() else {path: (one.start, one.end)}
            clips.append(_with_words(replace(clip, audio=path), text, one.span))
        else:
            detail = (
                f"from {one.start:.1f} to {one.end:.1f} s, '{one.heard[:200].lower()}' was heard; put that into "
                "the text, or give the recording as a source of its own, with layout=untranscribed"
            )
            clips.append(replace(clip, start=one.start, end=one.end).rejected(NOT_IN_THE_TEXT, detail))
    for path, samples in zip(unwritten, pauses.excerpts(Path(whole.file), unwritten.values()), strict=False):
        write_wav(path, samples)
    return clips


def _aligned(transcriber: _Transcriber, group: Unaligned, clips: Path, bar: Any) -> Iterator[Clip]:
    text = None
    for whole in group.recordings:
        recording = Path(whole.file)
        content = files.digest([recording])
        try:
            heard = transcriber.phrases(recording, content, bar)
            if not heard["phrases"] and not heard["dropped"]:
                raise BadAudio("silent", "no speech was found in it")
        except BadAudio as problem:
            yield whole.rejected(problem.reason, problem.detail)
            continue
        yield from (_not_speech(recording, start, end) for start, end in heard["dropped"])
        if heard["phrases"]:
            text = text or Text(group.passages, heard["language"] or "en")
            phrases = text.aligned([Phrase(*one) for one in heard["phrases"]])
            take = None if heard["dropped"] else _as_a_take(whole, text, phrases)
            folder = clips / _ALIGNED_FOLDER / f"{_cell(recording.stem)[:80]}-{content[:12]}"
            yield from [take] if take else _cut(whole, text, phrases, folder)
    for span in text.unsaid() if text else ():
        assert text
        passage, unsaid = text.passage(span[0]), text.written(span)
        detail = f"'{unsaid[:200]}' ({len(unsaid):,} characters) was not heard"
        yield Clip(passage.file, passage.line, f"{Path(passage.file).name}:{passage.line}").rejected(
            NOT_IN_THE_AUDIO, detail
        )


def _is_too_long(clip: Clip, max_seconds: float) -> bool:
    if clip.problem or clip.is_cut or clip.start or clip.end or not clip.text or not isinstance(clip.audio, Path):
        return False
    # Opening every clip would be slow, and no one says under two letters a second.
    return len(clip.text.encode()) > 2 * max_seconds and (seconds_of(clip.audio) or 0) > max_seconds


def with_long_clips_to_align(reading: Reading, max_seconds: float) -> Reading:
    """A recording that is too long for a clip is aligned with its text."""
    if reading.layout in ("huggingface", "webdataset"):  # They are streamed.
        return reading
    rows = [(clip, _is_too_long(clip, max_seconds)) for clip in reading.clips]
    # A few long rows in a list of clips are not worth a recogniser's download. They are rejected as too long.
    are_many = sum(len(clip.text) * (is_long - _LEAST_LONG_SHARE) for clip, is_long in rows) > 0
    clips, unaligned = [], list(reading.unaligned)
    for clip, is_long in rows:
        if is_long and (clip.passages or are_many):
            passages = list(clip.passages) or [Passage(clip.file, clip.line or 1, clip.text)]
            unaligned.append(Unaligned([replace(clip, file=str(clip.audio), line=None, text="")], passages))
        else:
            clips.append(clip)
    return replace(reading, clips=clips, count=len(clips), unaligned=unaligned)


def with_heard_clips(config: CorpusConfig, source: SourceConfig, reading: Reading, clips: Path) -> Reading:
    """The reading, with the clips of the recordings that had to be heard. `clips` is the folder for them."""
    if not reading.unaligned and not reading.untranscribed:
        return reading
    transcriber = _Transcriber(config, source.language or config.check.language, clips)
    rows = list(reading.clips)
    notes = list(reading.notes)
    if reading.unaligned:
        with console.progress("aligning", None, "phrases") as bar:
            aligned = [clip for group in reading.unaligned for clip in _aligned(transcriber, group, clips, bar)]
        for stale in set((clips / _ALIGNED_FOLDER).glob("*/*.wav")) - {clip.audio for clip in aligned}:
            stale.unlink()
        missed = sum(
            (clip.end or 0) - clip.start for clip in aligned if clip.problem and clip.problem[0] == NOT_IN_THE_TEXT
        )
        notes.append(
            f"Found the words of {sum(not clip.problem for clip in aligned):,} clips in your text, by what "
            f"{config.transcriber} heard. {missed:,.0f} s of speech are not in it."
        )
        rows += aligned
    if reading.untranscribed:
        rows += _transcribed(config, transcriber, reading.untranscribed, clips)
        names = some((Path(one.file).name for one in reading.untranscribed), 3)
        notes.append(
            f"{config.transcriber} wrote the transcripts of {names}. "
            f"Correct them in {clips / MANIFEST}, and give this command again."
        )
    return replace(reading, clips=rows, count=len(rows), notes=notes)
