"""Recordings without transcripts become clips and a manifest that the user can correct and feed back."""

import re
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from gepard_train import console, files
from gepard_train.audio.pauses import cut_in_pauses
from gepard_train.audio.reading import BadAudio
from gepard_train.audio.writing import write_wav
from gepard_train.corpus.config import CorpusConfig, SourceConfig
from gepard_train.corpus.readers.clip import Clip, Reading, Untranscribed, clean
from gepard_train.corpus.readers.detect import read_source
from gepard_train.corpus.readers.folder import CLIPS_MARK
from gepard_train.corpus.readers.sidecars import speakers_by_folder
from gepard_train.corpus.readers.text_files import read_lines
from gepard_train.fsq import SAMPLE_RATE

if TYPE_CHECKING:
    from gepard_train.audio.recogniser import Recogniser
    from gepard_train.audio.voice_activity import VoiceDetector

FORMAT_VERSION = 1
MANIFEST = "metadata.txt"
_HEADER = "audio_file|text|speaker_name"
# By a recording's digest, the stretches of it that were not speech, in seconds.
_DROPPED_FILE = ".dropped.json"
_BATCH = 8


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

    def _speech(self, recording: Path, dropped: list[list[float]]) -> Iterator[tuple[float, np.ndarray]]:
        """Whisper writes words for music too, such as "Thank you.", so it is given only speech."""
        for start, samples in cut_in_pauses(recording):
            whole = [(0, len(samples), True)]
            for first, last, is_speech in self._detector.stretches(samples) if self._config.detect_speech else whole:
                if is_speech:
                    yield start + first / SAMPLE_RATE, samples[first:last]
                else:
                    dropped.append([round(start + edge / SAMPLE_RATE, 2) for edge in (first, last)])

    def rows(self, recording: Path, name: str, speaker: str, dropped: list[list[float]], bar: Any) -> Iterator[str]:
        pieces = self._speech(recording, dropped)
        while batch := list(islice(pieces, _BATCH)):
            texts = self._recogniser.transcribe([samples for _, samples in batch])
            for (start, samples), text in zip(batch, texts, strict=True):
                file = f"wavs/{name}-{round(start * 1_000):08d}.wav"
                write_wav(self._clips / file, samples)
                yield f"{file}|{_cell(text)}|{_cell(speaker)}"
            bar.update(len(batch))


def _append(manifest: Path, name: str, rows: list[str]) -> None:
    lines = read_lines(manifest) if manifest.is_file() else [_HEADER]
    # A kill after this write, and before the recording is marked as done, leaves its rows there already.
    kept = [line for line in lines if line.strip() and not line.startswith(f"wavs/{name}-")]
    files.write_text(manifest, "\n".join([*kept, *rows]) + "\n")


def _not_speech(recording: Path, start: float, end: float) -> Clip:
    detail = f"from {start:.1f} to {end:.1f} s it holds music or noise; detect_speech=false keeps it"
    return Clip(str(recording), None, f"{recording.name}@{start:g}").rejected("not speech", detail)


def _transcribe_new(
    config: CorpusConfig, source: SourceConfig, recordings: list[Path], clips: Path
) -> tuple[set[str], list[Clip]]:
    """Returns the marks of today's recordings, and what in them gave no clip."""
    path = Path(source.path).expanduser()
    speakers = speakers_by_folder(recordings, path.resolve().name if path.is_dir() else path.stem)
    has_begun = (clips / CLIPS_MARK).is_file() and (clips / MANIFEST).is_file()
    done = files.read_json(clips / CLIPS_MARK) if has_begun else {}
    # From the start, so that these clips are never taken for recordings, though they may lie in the source.
    files.write_json(clips / CLIPS_MARK, done)
    has_dropped = (clips / _DROPPED_FILE).is_file()
    dropped = files.read_stamped(clips / _DROPPED_FILE, FORMAT_VERSION)["dropped"] if has_dropped else {}
    transcriber = _Transcriber(config, source.language, clips)
    marks = set()
    failed = []
    with console.progress("transcribing", None, "clips") as bar:
        for recording, speaker in islice(zip(recordings, speakers, strict=True), source.limit):
            content = files.digest([recording])
            marks.add(content[:6])
            # A recording that lost something to the detector is cut again when the user turns that off.
            if content not in done or (dropped.get(content) and not config.detect_speech):
                name = f"{_cell(recording.stem)[:80]}-{content[:6]}"
                dropped[content] = []
                try:
                    rows = list(transcriber.rows(recording, name, speaker, dropped[content], bar))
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


def read_untranscribed(config: CorpusConfig, source: SourceConfig, found: Untranscribed, clips: Path) -> Reading:
    """Transcribes the recordings that `clips` has not seen, and keeps every correction to the others."""
    marks, rows = _transcribe_new(config, source, found.recordings, clips)
    manifest = clips / MANIFEST
    reading = read_source(SourceConfig(path=str(manifest), speaker=source.speaker)) if manifest.is_file() else None
    for clip in reading.clips if isinstance(reading, Reading) else ():
        mark = re.search(r"-([0-9a-f]{6})-\d{8}$", clip.id)
        is_stale = mark and mark[1] not in marks
        rows.append(clip.rejected("missing audio", "its recording was removed or edited") if is_stale else clip)
    note = f"{config.transcriber} wrote the transcripts. Correct them in {manifest}, and give this command again."
    return Reading("untranscribed", rows, len(rows), [*found.notes, note])
