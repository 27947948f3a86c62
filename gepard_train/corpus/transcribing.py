"""Recordings that a recogniser has to hear before they give clips.

With a text, the clips get the user's own words. Without one, they get a manifest that the user can correct.
"""

import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, compress, islice, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gepard_train import files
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
from gepard_train.corpus.spoken import DETECTING, detected_language, heard_languages
from gepard_train.corpus.workers import Step, Tick, Workers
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
# Fewer are read sooner than a cluster's workers start.
_HEADERS_IN_A_JOB = 5_000
NOT_IN_THE_TEXT, NOT_IN_THE_AUDIO = "not in the text", "not in the audio"
_SILENT = ("silent", "no speech was found in it")
_CLIP_FILE = re.compile(r"wavs/([^|]*)-\d{8}\.wav")


def clips_folder(corpus: Path) -> Path:
    """It has a folder for each source that was cut or unpacked."""
    return Path(f"{corpus}-clips")


def _cell(text: str) -> str:
    return clean(text.replace("|", " "))


class _Recording(NamedTuple):
    whole: Clip
    content: str  # Its digest.

    @property
    def path(self) -> Path:
        return Path(self.whole.file)

    @property
    def name(self) -> str:
        """What the names of its clips begin with."""
        return f"{_cell(self.path.stem)[:80]}-{self.content[:6]}"


def _digests(paths: Sequence[str], tick: Tick) -> list[str]:
    found = [files.digest([Path(path)]) for path in paths]
    tick(len(paths))
    return found


def _identified(wholes: list[Clip], workers: Workers) -> dict[str, str]:
    """The digest of each recording, by its file."""
    paths = [whole.file for whole in wholes]
    jobs = [paths[start : start + _BATCH] for start in range(0, len(paths), _BATCH)]
    found = workers.in_order(Step("reading", "recordings", len(paths)), _digests, jobs)
    return dict(zip(paths, chain.from_iterable(found), strict=True))


class _Transcriber:
    """Loads no model until a recording needs it. What it hears in each is in a file as soon as it is heard."""

    def __init__(self, config: CorpusConfig, given_language: str | None, clips: Path) -> None:
        self._name, self._detects_speech = config.transcriber, config.detect_speech
        self._given_language = self.language = given_language
        self._clips = clips

    @cached_property
    def _recogniser(self) -> "Recogniser":
        from gepard_train.audio.recogniser import Recogniser
        from gepard_train.devices import choose_device

        return Recogniser(self._name, None, choose_device())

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
            for first, last, is_speech in self._detector.stretches(samples) if self._detects_speech else whole:
                if is_speech:
                    yield start + first / SAMPLE_RATE, samples[first:last]
                else:
                    dropped.append([round(start + edge / SAMPLE_RATE, 2) for edge in (first, last)])

    def languages(self, recordings: Sequence[str], tick: Tick) -> list[str]:
        def speech_of(recording: str) -> Iterator[np.ndarray]:
            with suppress(BadAudio):  # It is reported when its turn comes.
                yield from (samples for _, samples in self._speech(pauses.cut_in_pauses(Path(recording)), []))

        found = heard_languages(self._recogniser, recordings, speech_of)
        tick(1)
        return found

    def _file_for(self, *identity: object) -> Path:
        return self._clips / _HEARD_FOLDER / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:24]}.json"

    def transcript_file(self, recording: _Recording) -> Path:
        """It has the `clips`, each a file and a text, and what was `dropped`, until they are in the manifest."""
        return self._file_for(recording.content, self._name, self.language, self._detects_speech, recording.name)

    def transcribe(self, recording: _Recording, tick: Tick) -> BadAudio | None:
        clips: list[tuple[str, str]] = []
        dropped: list[list[float]] = []
        pieces = self._speech(pauses.cut_in_pauses(recording.path), dropped)
        try:
            while batch := list(islice(pieces, _BATCH)):
                self._recogniser.listen_for(self.language)
                texts = self._recogniser.transcribe([samples for _, samples in batch])
                for (start, samples), text in zip(batch, texts, strict=True):
                    clips.append((f"wavs/{recording.name}-{round(start * 1_000):08d}.wav", _cell(text)))
                    write_wav(self._clips / clips[-1][0], samples)
                tick(len(batch))
        except BadAudio as problem:
            return problem
        if not clips and not dropped:
            return BadAudio(*_SILENT)
        heard = {"format_version": FORMAT_VERSION, "clips": clips, "dropped": dropped}
        files.write_json(self.transcript_file(recording), heard)
        return None

    def _phrases_file(self, recording: _Recording) -> Path:
        return self._file_for(recording.content, self._name, self._given_language, self._detects_speech)

    def phrases(self, recording: _Recording) -> dict[str, Any]:
        """Its `language`, its `phrases`, and at last what was `dropped`. They are kept for a corrected text."""
        if (path := self._phrases_file(recording)).is_file():
            return files.read_stamped(path, FORMAT_VERSION)
        return {"format_version": FORMAT_VERSION, "language": self.language, "phrases": []}

    def hear_phrases(self, recording: _Recording, tick: Tick) -> BadAudio | None:
        heard = self.phrases(recording)
        dropped: list[list[float]] = []
        pieces = self._speech(pauses.cut_in_pauses(recording.path, pauses.PHRASE_PAUSE), dropped)
        pieces = islice(pieces, len(heard["phrases"]), None)
        try:
            while batch := list(islice(pieces, _BATCH)):
                audio = [samples for _, samples in batch]
                # In a source of several languages, each recording's is told once.
                longest = sorted(audio, key=len)[-_PHRASES_FOR_THE_LANGUAGE:]
                heard["language"] = heard["language"] or self._recogniser.detect_language(longest)
                self._recogniser.listen_for(heard["language"])
                for (start, samples), text in zip(batch, self._recogniser.transcribe(audio), strict=True):
                    heard["phrases"].append([round(start, 3), round(start + len(samples) / SAMPLE_RATE, 3), text])
                tick(len(batch))
                if len(heard["phrases"]) % _PHRASES_BETWEEN_SAVES == 0:
                    files.write_json(self._phrases_file(recording), heard)
        except BadAudio as problem:
            return problem
        files.write_json(self._phrases_file(recording), heard | {"dropped": dropped})
        return None


def _problems(
    workers: Workers, step: Step, hear: Callable[[_Recording, Tick], BadAudio | None], recordings: list[_Recording]
) -> dict[str, BadAudio]:
    """Has the recordings heard. Returns what is wrong with those that could not be, by their digests."""
    return {recordings[place].content: bad for place, bad in workers.results(step, hear, recordings) if bad}


def _append(manifest: Path, rows: dict[str, list[str]]) -> None:
    """`rows` are by their recording's name."""
    lines = read_lines(manifest) if manifest.is_file() else [_HEADER]
    # A kill after this write, and before the recordings are marked as done, leaves their rows there already.
    kept = [line for line in lines if line.strip() and not ((found := _CLIP_FILE.match(line)) and found[1] in rows)]
    files.write_text(manifest, "\n".join(chain(kept, *rows.values())) + "\n")


def _not_speech(recording: Path, start: float, end: float) -> Clip:
    detail = f"from {start:.1f} to {end:.1f} s it holds music or noise; detect_speech=false keeps it"
    return Clip(str(recording), None, f"{recording.name}@{start:g}").rejected("not speech", detail)


def _transcribe_new(
    config: CorpusConfig, transcriber: _Transcriber, recordings: list[_Recording], clips: Path, workers: Workers
) -> list[Clip]:
    """Returns what in the recordings gave no clip."""
    has_begun = (clips / CLIPS_MARK).is_file() and (clips / MANIFEST).is_file()
    done = files.read_json(clips / CLIPS_MARK) if has_begun else {}
    # From the start, so that these clips are never taken for recordings, though they may lie in the source.
    files.write_json(clips / CLIPS_MARK, done)
    has_dropped = (clips / _DROPPED_FILE).is_file()
    dropped = files.read_stamped(clips / _DROPPED_FILE, FORMAT_VERSION)["dropped"] if has_dropped else {}
    new: dict[str, _Recording] = {}
    for one in recordings:
        # A recording that lost something to the detector is cut again when the user turns that off.
        if one.content not in done or (dropped.get(one.content) and not config.detect_speech):
            new.setdefault(one.content, one)
    unheard = [one for one in new.values() if not transcriber.transcript_file(one).is_file()]
    problems = _problems(workers, Step("transcribing", "clips", uses_gpu=True), transcriber.transcribe, unheard)

    rows = {}
    for one in (one for one in new.values() if one.content not in problems):
        heard = files.read_stamped(transcriber.transcript_file(one), FORMAT_VERSION)
        rows[one.name] = [f"{file}|{text}|{_cell(one.whole.speaker or '')}" for file, text in heard["clips"]]
        dropped[one.content], done[one.content] = heard["dropped"], one.path.name
    if rows:
        _append(clips / MANIFEST, rows)
        files.write_json(clips / _DROPPED_FILE, {"format_version": FORMAT_VERSION, "dropped": dropped})
        files.write_json(clips / CLIPS_MARK, done)
    for one in new.values():
        transcriber.transcript_file(one).unlink(missing_ok=True)

    failed = []
    for one in recordings:
        if problem := problems.get(one.content):
            failed.append(Clip(str(one.path), None, one.path.name).rejected(problem.reason, problem.detail))
        else:
            failed += [_not_speech(one.path, start, end) for start, end in dropped.get(one.content, ())]
    return failed


def _transcribed(
    config: CorpusConfig, transcriber: _Transcriber, recordings: list[_Recording], clips: Path, workers: Workers
) -> list[Clip]:
    """Transcribes the recordings that `clips` has not seen, and keeps every correction to the others."""
    rows = _transcribe_new(config, transcriber, recordings, clips, workers)
    marks = {one.content[:6] for one in recordings}
    guessed = {_cell(whole.speaker or "") for whole, _ in recordings if whole.is_speaker_guessed}
    given = {whole.speaker for whole, _ in recordings if not whole.is_speaker_guessed}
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


class _Passages(NamedTuple):
    """A text, and the recordings that may hold its words. One that could not be heard comes with its problem."""

    passages: list[Passage]
    recordings: list[_Recording]


def _aligned(transcriber: _Transcriber, group: _Passages, clips: Path) -> Iterator[Clip]:
    text = None
    for one in group.recordings:
        whole, recording, content = one.whole, one.path, one.content
        heard = transcriber.phrases(one)
        if whole.problem or not (heard["phrases"] or heard["dropped"]):
            yield whole.rejected(*_SILENT)
            continue
        yield from (_not_speech(recording, start, end) for start, end in heard["dropped"])
        if heard["phrases"]:
            text = text or Text(group.passages, heard["language"] or "en")
            phrases = text.aligned([Phrase(*phrase) for phrase in heard["phrases"]])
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


def _align(transcriber: _Transcriber, clips: Path, group: _Passages, tick: Tick) -> list[Clip]:
    found = list(_aligned(transcriber, group, clips))
    tick(len(group.recordings))
    return found


def _all_aligned(
    transcriber: _Transcriber, groups: list[Unaligned], digests: dict[str, str], clips: Path, workers: Workers
) -> list[Clip]:
    recordings = {digests[one.file]: _Recording(one, digests[one.file]) for own in groups for one in own.recordings}
    unheard = [one for one in recordings.values() if "dropped" not in transcriber.phrases(one)]
    problems = _problems(workers, Step("aligning", "phrases", uses_gpu=True), transcriber.hear_phrases, unheard)

    def with_its_problem(whole: Clip) -> _Recording:
        bad = problems.get(digests[whole.file])
        return _Recording(whole.rejected(bad.reason, bad.detail) if bad else whole, digests[whole.file])

    jobs = [_Passages(group.passages, list(map(with_its_problem, group.recordings))) for group in groups]
    step = Step("cutting", "recordings", sum(len(job.recordings) for job in jobs))
    return list(chain.from_iterable(workers.in_order(step, partial(_align, transcriber, clips), jobs)))


def _may_be_too_long(clip: Clip, max_seconds: float) -> bool:
    if clip.problem or clip.is_cut or clip.start or clip.end or not isinstance(clip.audio, Path):
        return False
    # Opening every clip would be slow, and no one says under two letters a second.
    return len(clip.text.encode()) > 2 * max_seconds


def _durations(paths: Sequence[str], tick: Tick) -> list[float]:
    found = [seconds_of(Path(path)) or 0 for path in paths]
    tick(len(paths))
    return found


def _too_long(clips: list[Clip], max_seconds: float, workers: Workers) -> list[bool]:
    doubtful = [_may_be_too_long(clip, max_seconds) for clip in clips]
    paths = [str(clip.audio) for clip in compress(clips, doubtful)]
    jobs = [paths[start : start + _HEADERS_IN_A_JOB] for start in range(0, len(paths), _HEADERS_IN_A_JOB)]
    if len(jobs) > 1:
        seconds = chain.from_iterable(workers.in_order(Step("measuring", "clips", len(paths)), _durations, jobs))
    else:
        seconds = chain(_durations(paths, lambda _: None))
    return [is_doubtful and next(seconds) > max_seconds for is_doubtful in doubtful]


def with_long_clips_to_align(reading: Reading, max_seconds: float, workers: Workers) -> Reading:
    """A recording that is too long for a clip is aligned with its text."""
    if reading.layout in ("huggingface", "webdataset"):  # They are streamed.
        return reading
    every = list(reading.clips)
    rows = list(zip(every, _too_long(every, max_seconds, workers), strict=True))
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


def with_heard_clips(
    config: CorpusConfig, name: str, spoken: str | None, reading: Reading, corpus: Path, workers: Workers
) -> tuple[Reading, str | None]:
    """The reading, with the clips of the recordings that had to be heard, and its language, if `spoken` is unknown."""
    if not reading.unaligned and not reading.untranscribed:
        return reading, spoken
    clips = clips_folder(corpus) / name
    transcriber = _Transcriber(config, spoken, clips)
    digests = _identified(
        [*(one for own in reading.unaligned for one in own.recordings), *reading.untranscribed], workers
    )
    if not spoken:
        identity = (config.transcriber, list(digests.values()))
        hear = partial(workers.in_order, DETECTING, transcriber.languages, [list(digests)])
        transcriber.language = detected_language(corpus, name, identity, lambda: hear()[0])
    rows = list(reading.clips)
    notes = list(reading.notes)
    if reading.unaligned:
        aligned = _all_aligned(transcriber, reading.unaligned, digests, clips, workers)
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
        recordings = [_Recording(whole, digests[whole.file]) for whole in reading.untranscribed]
        rows += _transcribed(config, transcriber, recordings, clips, workers)
        names = some((Path(one.file).name for one in reading.untranscribed), 3)
        notes.append(
            f"{config.transcriber} wrote the transcripts of {names}. "
            f"Correct them in {clips / MANIFEST}, and give this command again."
        )
    return replace(reading, clips=rows, count=len(rows), notes=notes), transcriber.language
