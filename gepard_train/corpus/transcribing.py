"""Recordings without transcripts become clips and a manifest that the user can correct and feed back."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from gepard_train import console, files
from gepard_train.audio.pauses import cut_in_pauses
from gepard_train.audio.reading import BadAudio
from gepard_train.audio.writing import write_wav
from gepard_train.corpus.config import SourceConfig
from gepard_train.corpus.readers.clip import Clip, Reading, clean
from gepard_train.corpus.readers.detect import read_source
from gepard_train.corpus.readers.folder import Folder
from gepard_train.corpus.readers.sidecars import speakers_by_folder
from gepard_train.corpus.readers.text_files import read_lines

MANIFEST = "metadata.txt"
_HEADER = "audio_file|text|speaker_name"
_DONE_FILE = ".recordings.json"


def _cell(text: str) -> str:
    return clean(text.replace("|", " "))


def _rows(recording: Path, name: str, speaker: str, clips: Path, recogniser: Any, bar: Any) -> Iterator[str]:
    pieces = cut_in_pauses(recording)
    while batch := list(islice(pieces, 8)):
        for (start, samples), text in zip(batch, recogniser.transcribe([samples for _, samples in batch]), strict=True):
            file = f"wavs/{name}-{round(start * 1_000):08d}.wav"
            write_wav(clips / file, samples)
            yield f"{file}|{_cell(text)}|{_cell(speaker)}"
        bar.update(len(batch))


def _transcribe_new(config: SourceConfig, transcriber: str, clips: Path) -> tuple[set[str], list[Clip]]:
    """Returns the marks of today's recordings, and the recordings that gave no clip."""
    path = Path(config.path).expanduser()
    recordings = (
        [path] if path.is_file() else [p for p in Folder(path).audio if not p.resolve().is_relative_to(clips.resolve())]
    )
    speakers = speakers_by_folder(recordings, path.resolve().name if path.is_dir() else path.stem)
    done = (
        files.read_json(clips / _DONE_FILE) if (clips / _DONE_FILE).is_file() and (clips / MANIFEST).is_file() else {}
    )
    marks, failed, recogniser = set(), [], None
    with console.progress("transcribing", None, "clips") as bar:
        for recording, speaker in islice(zip(recordings, speakers, strict=True), config.limit):
            content = files.digest([recording])
            marks.add(content[:6])
            if content in done:
                continue
            if recogniser is None:
                from gepard_train.audio.recogniser import Recogniser
                from gepard_train.devices import choose_device

                recogniser = Recogniser(transcriber, config.language, choose_device())
            name = f"{_cell(recording.stem)[:80]}-{content[:6]}"
            try:
                rows = list(_rows(recording, name, speaker, clips, recogniser, bar))
                if not rows:
                    raise BadAudio("silent", "no speech was found in it")
            except BadAudio as problem:
                failed.append(Clip(str(recording), None, recording.name).rejected(problem.reason, problem.detail))
                continue
            lines = read_lines(clips / MANIFEST) if (clips / MANIFEST).is_file() else [_HEADER]
            # A kill between the two writes below leaves this recording's rows there already.
            kept = [line for line in lines if line.strip() and not line.startswith(f"wavs/{name}-")]
            files.write_text(clips / MANIFEST, "\n".join([*kept, *rows]) + "\n")
            done[content] = recording.name
            files.write_json(clips / _DONE_FILE, done)
    return marks, failed


def read_untranscribed(config: SourceConfig, transcriber: str, clips: Path) -> Reading:
    """Transcribes the recordings that `clips` has not seen, and keeps every correction to the others."""
    marks, failed = _transcribe_new(config, transcriber, clips)
    manifest = clips / MANIFEST
    reading = read_source(SourceConfig(path=str(manifest), speaker=config.speaker)) if manifest.is_file() else None
    rows = failed
    for clip in reading.clips if reading else ():
        mark = re.search(r"-([0-9a-f]{6})-\d{8}$", clip.id)
        is_stale = mark and mark[1] not in marks
        rows.append(clip.rejected("missing audio", "its recording was removed or edited") if is_stale else clip)
    note = f"{transcriber} wrote the transcripts. Correct them in {manifest}, and give this command again."
    return Reading("untranscribed", rows, len(rows), [note])
