"""From sources to a corpus."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from gepard_train import console, files
from gepard_train.audio import codecs
from gepard_train.corpus import store, voices
from gepard_train.corpus.clip_list import ClipLister
from gepard_train.corpus.config import CorpusConfig, ReaderConfig, SourceConfig
from gepard_train.corpus.edits import Edits, read_edits, storable
from gepard_train.corpus.encoding import Encoder
from gepard_train.corpus.readers.clip import Clip, Reading, Untranscribed
from gepard_train.corpus.readers.detect import read_source
from gepard_train.corpus.report import Report
from gepard_train.corpus.screening import EncodedBefore, Outcome, Screening
from gepard_train.corpus.selection import TranscriptChecker, filtered
from gepard_train.corpus.store import Corpus, CorpusWriter, Entry
from gepard_train.corpus.transcribing import clips_folder, read_untranscribed
from gepard_train.errors import GepardError, require, some
from gepard_train.text.languages import look_english
from gepard_train.text.normalising import Reader

MAX_ROWS = 100_000_000
_ROWS_SHOWN = 3
_UNREACHABLE = ("missing audio", "unreadable", "empty file", "no transcript")
# Losing more of a corpus than this looks like a disk that is not mounted, and not like tidying up.
_MOST_LOST_SHARE, _FEW_CLIPS = 0.2, 5


class NothingKept(GepardError):
    def __init__(self, message: str, report: Report) -> None:
        super().__init__(message)
        self.report = report


@dataclass(frozen=True)
class _Source:
    name: str
    config: SourceConfig
    reading: Reading
    is_transcribed_by_us: bool
    is_cut_by_us: bool

    def description(self) -> dict[str, Any]:
        settings = {"share": self.config.share, "language": self.config.language}
        settings |= {"normalise": self.config.normalise} if self.config.normalise else {}
        return {"name": self.name, "layout": self.reading.layout, "place": _place(self.config)} | settings


_Outcomes = Callable[[_Source, Report], Iterable[Outcome]]


def _place(config: SourceConfig) -> str:
    """Tells sources apart without recording a path, since a corpus may be published."""
    path = Path(config.path).expanduser()
    return hashlib.sha256(os.fsencode(path.resolve()) if path.exists() else config.path.encode()).hexdigest()[:16]


def named_sources(config: CorpusConfig) -> dict[str, SourceConfig]:
    """Keys given at the top apply to every source that does not have its own."""
    shared = config.model_dump(include=set(ReaderConfig.model_fields))
    named = {name: SourceConfig(**shared | own.model_dump(exclude_unset=True)) for name, own in config.sources.items()}
    unnamed: dict[str, SourceConfig] = {}
    for path in config.source:
        place = Path(os.path.abspath(Path(path).expanduser()))
        is_manifest = place.is_file() and place.suffix != ".parquet"
        name = place.parent.name if is_manifest else place.name.removesuffix(".parquet")
        if is_manifest and name in unnamed:
            name = f"{name}-{place.stem}"
        require(
            name not in unnamed | named,
            f"Two sources would be named '{name}'. Name them yourself, with sources.NAME.path=.",
        )
        unnamed[name] = SourceConfig(path=path, **shared)
    return unnamed | named


def _previous_corpus(out: Path, sources: dict[str, SourceConfig], overwrite: bool) -> Corpus | None:
    files.restore_folder(out)
    for source in sources.values():
        inside = Path(source.path).expanduser().resolve().is_relative_to(out.resolve())
        require(not inside, f"source={source.path} lies in out={out}. Choose another out=.")
    if not (out / store.CORPUS_FILE).is_file():
        files.check_output_folder(out, "a corpus", out.is_dir() and os.listdir(out) == [store.REPORT_FILE])
        return None
    try:
        previous = Corpus(out)
    except GepardError as error:
        require(overwrite, f"{error} Add overwrite=true to replace it.")
        return None
    places = {_place(source) for source in sources.values()}
    lost = [source["name"] for source in previous.sources if source["place"] not in places]
    require(overwrite or not lost, f"{out} holds a corpus of {some(lost)}. Choose another out=, or add overwrite=true.")
    return previous


def _codec_of(readings: dict[str, Reading | Untranscribed], name: str | None) -> str:
    stamps = {source: one.codec_id for source, one in readings.items() if isinstance(one, Reading) and one.codec_id}
    codec_id = codecs.codec_id(name) if name else next(iter(stamps.values()), codecs.NANOCODEC_ID)
    for source, stamp in stamps.items():
        require(
            stamp == codec_id,
            f"Codec mismatch: {source} holds codes of {stamp}, not of {codec_id}. "
            f"Use codec={codecs.short_name(stamp)}, or start from its audio.",
        )
    return codec_id


def _shown(clip: Clip) -> str:
    span = "" if clip.end is None else f", {clip.start:g} to {clip.end:g} s"
    audio = clip.audio.name if isinstance(clip.audio, Path) else clip.id
    return f"  {audio}{span}; speaker: {clip.speaker or 'none'}; text: {clip.text[:100]}"


def _source(config: CorpusConfig, name: str, own: SourceConfig, found: Reading | Untranscribed, out: Path) -> _Source:
    """Prints its first rows, so that columns which were misunderstood show before the encoding."""
    is_untranscribed = isinstance(found, Untranscribed)
    reading = (
        read_untranscribed(config, own, found, clips_folder(out) / name) if isinstance(found, Untranscribed) else found
    )
    rest = iter(reading.clips)
    head = list(islice(rest, 10 * _ROWS_SHOWN))
    if usable := [clip for clip in head if not clip.problem][:_ROWS_SHOWN]:
        console.say("\n".join([f"Read {name} as {reading.layout}. Its first rows:", *map(_shown, usable)]))
    if own.normalise is True and not own.language and not look_english([clip.text for clip in head]):
        console.say(f"{name} does not look English, so its numbers stay as written. Name its language with normalise=.")
        own = own.model_copy(update={"normalise": False})
    is_cut = is_untranscribed or (reading.layout == "sidecar" and any(clip.end for clip in head))
    return _Source(name, own, replace(reading, clips=chain(head, rest)), is_untranscribed, is_cut)


def _check_little_is_lost(report: Report, expected: int, out: Path) -> None:
    """`expected` is how many clips the corpus at `out` has. Rows that are rejected for what they hold are not lost."""
    lost = expected - report.kept - sum(row["reason"] not in _UNREACHABLE for row in report.rejected)
    if lost >= max(_FEW_CLIPS, _MOST_LOST_SHARE * expected):
        files.write_json(out / "rejected.json", report.as_json(0))
        why = f" Rejected {report.rejections()}." if report.rejected else ""
        raise GepardError(
            f"{lost:,} of the {expected:,} clips in {out} can no longer be found, so it was left as it is.{why} Bring "
            "the recordings back or, to go on without them, add shrink=true (in a recipe, corpus.shrink=true)."
        )


def _entries(
    sources: list[_Source], outcomes: _Outcomes, share: float, same_speakers: bool, report: Report, lister: ClipLister
) -> Iterator[Entry | None]:
    """None stands for a row that was rejected."""
    for source in sources:
        report.notes += source.reading.notes
        for clip, encoded in outcomes(source, report):
            if encoded is None:
                report.reject(clip)
                lister.add(source.name, clip)
                yield None
                continue
            lister.add(source.name, clip, report.kept, encoded.tokens.shape[1])
            held_out = store.is_held_out(clip.text, share)
            report.keep(clip, encoded.tokens.shape[1], held_out)
            # Speaker 0 of one source is not speaker 0 of another.
            prefix = f"{source.name}/" if len(sources) > 1 and not same_speakers else ""
            speaker = clip.speaker and storable(prefix + clip.speaker)
            side = "validation" if held_out else "train"
            yield Entry(storable(clip.id), clip.text, speaker, source.name, source.config.language, side, encoded)


def _write(
    config: CorpusConfig,
    sources: list[_Source],
    screening: Screening,
    edits: Edits,
    codec_id: str,
    out: Path,
    rows: int | None,
    expected: int,
) -> Report:
    share = store.default_share(rows) if config.validation_share is None else config.validation_share
    checker = TranscriptChecker(config.check, codec_id, out) if config.check.enabled else None

    def outcomes(source: _Source, report: Report) -> Iterable[Outcome]:
        found: Iterable[Outcome] = screening.outcomes(edits.applied(source.name, source.reading.clips))
        if config.filter:
            found = filtered(found, config.filter)
        if source.is_cut_by_us or config.check.enabled or config.keep_voice:
            renames = source.is_cut_by_us and not source.config.speaker
            found = voices.told_apart(found, config.keep_voice, renames, report.notes)
        if checker:
            # Where one recogniser wrote the text, another that disagrees may be the one in error. That only ranks it.
            found = checker.checked(found, source.config.language, report.notes, not source.is_transcribed_by_us)
        return found

    report = Report()
    lister = ClipLister(out)
    with files.atomic_folder(out) as folder:
        writer = CorpusWriter(folder, codec_id, [source.description() for source in sources])
        with console.progress("dataset", rows, "clips") as bar:
            for entry in _entries(sources, outcomes, share, config.same_speakers, report, lister):
                bar.update()
                if entry:
                    writer.add(entry)
        report.notes += edits.notes(config.edits)
        if not report.kept:
            require(
                report.rejected, f"{some(s.config.path for s in sources)} has no rows. Check that it is the right one."
            )
            path = out / ("rejected.json" if (out / store.CORPUS_FILE).exists() else store.REPORT_FILE)
            files.write_json(path, report.as_json(0))
            raise NothingKept(f"Every row was rejected: {report.rejections()}. {path} lists them all.", report)
        _check_little_is_lost(report, expected, out)
        if repaired := screening.repaired:
            places = (f"{clip.file}, line {clip.line}" if clip.line else clip.file for clip in repaired)
            report.notes.append(
                f"Repaired {len(repaired):,} texts that an earlier program had garbled: {some(places, 10)}. The first "
                f"is now '{repaired[0].text[:100]}'."
            )
        if report.without_speaker:
            report.notes.append(
                f"{report.without_speaker:,} clips have no speaker, so they will train the default voice and not "
                "cloning. If they are one person, add speaker=NAME."
            )
        writer.finish()
        files.write_json(folder / store.REPORT_FILE, report.as_json(screening.newly_encoded))
        files.carry_over(out, folder, lambda name: store.owns(name) or name == "rejected.json")
    lister.write()
    return report


def build_corpus(config: CorpusConfig, out: Path, overwrite: bool = False) -> Report:
    """Given the same sources again, it brings the corpus up to date and encodes only what is new."""
    named = named_sources(config)
    if config.codec:
        codecs.codec_id(config.codec)
    for source in named.values():
        Reader.of(source.normalise, source.language)  # It refuses a language that it has no numbers for.
    if config.keep_voice:
        voices.check_available()
    edits = Edits(read_edits(config.edits) if config.edits else [], len(named) > 1)
    with files.exclusive(out):
        previous = _previous_corpus(out, named, overwrite)
        readings = {name: read_source(source, clips_folder(out) / ".unpacked" / name) for name, source in named.items()}
        codec_id = _codec_of(readings, config.codec)
        if previous and not overwrite:
            require(
                previous.codec_id == codec_id,
                f"{out} holds a corpus made with {previous.codec_id}. Choose another out=, or add overwrite=true.",
            )
        if any(isinstance(reading, Untranscribed) for reading in readings.values()):
            codecs.check_available(codec_id)
        sources = [_source(config, name, named[name], reading, out) for name, reading in readings.items()]
        is_same = previous and {one["place"] for one in previous.sources} <= set(map(_place, named.values()))
        may_shrink = config.shrink or any(source.limit or source.split or source.subset for source in named.values())
        expected = len(previous) if previous and is_same and not may_shrink else 0
        counts = [source.reading.count for source in sources]
        rows = None if None in counts else sum(filter(None, counts))
        require(
            (rows or 0) <= MAX_ROWS, f"The sources have {rows or 0:,} rows, over the limit of {MAX_ROWS:,}. Use limit=."
        )
        with (
            closing(EncodedBefore(out, previous)) as before,
            closing(Encoder(codec_id, config.audio, config.workers, rows)) as encoder,
        ):
            screening = Screening(codec_id, config.audio, encoder, before)
            report = _write(config, sources, screening, edits, codec_id, out, rows, expected)
            before.discard()
    return report
