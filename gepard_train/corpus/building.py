"""From sources to a corpus."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from gepard_train import console, files
from gepard_train.audio import codecs
from gepard_train.corpus import store, voices
from gepard_train.corpus.clip_list import ClipLister
from gepard_train.corpus.cluster import connected
from gepard_train.corpus.config import CorpusConfig, ReaderConfig, SourceConfig
from gepard_train.corpus.edits import Edits, read_edits, storable
from gepard_train.corpus.encoding import Encoding
from gepard_train.corpus.finished import Shards
from gepard_train.corpus.machine import Machine
from gepard_train.corpus.readers import archives, manifests, remote
from gepard_train.corpus.readers.clip import Clip, Reading
from gepard_train.corpus.readers.detect import read_source
from gepard_train.corpus.report import Report, flaws
from gepard_train.corpus.screening import Outcome
from gepard_train.corpus.selection import TranscriptChecker, filtered, good_enough, unless_shifted
from gepard_train.corpus.spoken import given_language, is_english
from gepard_train.corpus.store import Corpus, CorpusWriter, Entry
from gepard_train.corpus.transcribing import clips_folder, with_heard_clips, with_long_clips_to_align
from gepard_train.corpus.workers import Workers
from gepard_train.errors import GepardError, require, some
from gepard_train.text.languages import are_plainly_english, look_english
from gepard_train.text.normalising import Reader

MAX_ROWS = 100_000_000
_ROWS_SHOWN = 3
# A source's language is told from so many of its first rows.
_SAMPLED = 2_000
# A larger source is hardly one person's, and comparing its voices would take hours.
_MOST_COMPARED_UNASKED = 20_000
_UNREACHABLE = ("missing audio", "unreadable", "empty file", "no transcript")
# Losing more of a corpus than this looks like a disk that is not mounted, and not like tidying up.
_MOST_LOST_SHARE, _FEW_CLIPS = 0.2, 5


class NothingKept(GepardError):
    def __init__(self, message: str, report: Report) -> None:
        super().__init__(message)
        self.report = report


@dataclass
class _Source:
    name: str
    config: SourceConfig
    reading: Reading
    compares_voices: bool
    spoken: str | None  # The language of its speech, once that is known. Unlike the tag, it goes into no prompt.

    def description(self) -> dict[str, Any]:
        settings = {"share": self.config.share, "language": self.config.language, "spoken": self.spoken}
        settings |= {"normalise": self.config.normalise} if self.config.normalise else {}
        return {"name": self.name, "layout": self.reading.layout, "place": _place(self.config)} | settings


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
        if remote.is_url(path):
            place = remote.path_in(path)
            is_manifest = place.suffix.lower() in (*manifests.SUFFIXES, *archives.ENDINGS)
        else:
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


def _codec_of(readings: dict[str, Reading], name: str | None) -> str:
    stamps = {source: one.codec_id for source, one in readings.items() if one.codec_id}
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


def _source(config: CorpusConfig, name: str, own: SourceConfig, found: Reading, out: Path, workers: Workers) -> _Source:
    """Prints its first rows, so that columns which were misunderstood show before the encoding."""
    reading, spoken = with_heard_clips(config, name, given_language(config, own), found, out, workers)
    rest = iter(reading.clips)
    head = list(islice(rest, 10 * _ROWS_SHOWN))
    if usable := [clip for clip in head if not clip.problem][:_ROWS_SHOWN]:
        console.say("\n".join([f"Read {name} as {reading.layout}. Its first rows:", *map(_shown, usable)]))
    texts = [clip.text for clip in head]
    is_foreign = not look_english(texts) or (spoken and not is_english(spoken))
    if own.normalise is True and not own.language and is_foreign:
        console.say(f"{name} does not look English, so its numbers stay as written. Name its language with normalise=.")
        own = own.model_copy(update={"normalise": False})
    is_small = (reading.count or MAX_ROWS) <= _MOST_COMPARED_UNASKED
    is_unlabelled = is_small and any(clip.speaker is None and isinstance(clip.audio, Path) for clip in head)
    is_cut = bool(found.unaligned or found.untranscribed) or any(clip.is_cut for clip in head)
    is_asked = (config.check.enabled and is_small) or bool(config.keep_voice or config.keep_speaker)
    compares_voices = is_cut or is_unlabelled or is_asked
    if not spoken and not found.unaligned and not found.untranscribed and are_plainly_english(texts):
        spoken = "en"
    return _Source(name, own, replace(reading, clips=chain(head, rest)), compares_voices, spoken)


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
    rows: Iterable[tuple[_Source, Outcome]], share: float, has_prefixes: bool, report: Report, lister: ClipLister
) -> Iterator[Entry | None]:
    """None stands for a row that was rejected."""
    spellings: dict[str, str] = {}
    for source, (clip, encoded) in rows:
        if encoded is None:
            report.reject(clip)
            lister.add(source.name, clip)
            yield None
            continue
        # Speaker 0 of one source is not speaker 0 of another.
        prefix = f"{source.name}/" if has_prefixes else ""
        if clip.speaker:
            clip = replace(clip, speaker=spellings.setdefault(prefix + voices.name_key(clip.speaker), clip.speaker))
        lister.add(source.name, clip, report.kept, encoded.tokens.shape[1])
        held_out = store.is_held_out(clip.text, share)
        report.keep(clip, encoded, held_out)
        speaker = clip.speaker and storable(prefix + clip.speaker)
        side = "validation" if held_out else "train"
        yield Entry(
            storable(clip.id), clip.text, speaker, source.name, source.config.language, side, encoded, clip.disagreement
        )


def _write(
    config: CorpusConfig,
    sources: list[_Source],
    engine: Machine | Shards,
    workers: Workers,
    edits: Edits,
    codec_id: str,
    out: Path,
    rows: int | None,
    expected: int,
) -> Report:
    share = store.default_share(rows) if config.validation_share is None else config.validation_share
    checker = TranscriptChecker(config.check, codec_id, out) if config.check.enabled else None

    report = Report()
    speakers = voices.Speakers(report.notes, workers)

    def outcomes(source: _Source) -> Iterable[Outcome]:
        report.notes += source.reading.notes
        is_heard = bool(checker or source.compares_voices)
        found: Iterable[Outcome] = engine.outcomes(source.name, source.config, source.reading, edits, is_heard)
        if not checker:
            found = unless_shifted(found)
        if config.min_quality is not None:
            found = good_enough(found, config.min_quality, engine.set_aside)
        if config.filter:
            found = filtered(found, config.filter)
        if checker:
            rest = iter(found)
            sample = list(islice(rest, _SAMPLED))
            hearing = checker.hearing(config, source.name, source.spoken, sample, workers)
            source.spoken = hearing.language
            found = engine.heard(chain(sample, rest), checker, hearing)
            found = checker.judged(found, hearing.recogniser, hearing.language)
        if source.compares_voices:
            found = speakers.told_apart(found, config.keep_voice, source.name)
        return found

    def all_outcomes() -> Iterator[tuple[_Source, Outcome]]:
        found = ((source, outcome) for source in sources for outcome in outcomes(source))
        if not config.keep_speaker:
            yield from found
        elif pairs := list(found):
            owners, every = zip(*pairs, strict=True)
            yield from zip(owners, speakers.of_one_person(list(every), config.keep_speaker), strict=True)

    has_prefixes = len(sources) > 1 and not config.same_speakers and not config.keep_speaker
    lister = ClipLister(out)
    with files.atomic_folder(out) as folder:
        writer = CorpusWriter(folder, codec_id, [source.description() for source in sources])
        with console.progress("dataset", rows, "clips") as bar:
            for entry in _entries(all_outcomes(), share, has_prefixes, report, lister):
                bar.update()
                if entry:
                    writer.add(entry)
        report.unused = {path: why for source in sources for path, why in source.reading.unused.items()}
        report.notes += [*report.unused_notes(), *edits.notes(config.edits)]
        if not report.kept:
            require(
                report.rejected, f"{some(s.config.path for s in sources)} has no rows. Check that it is the right one."
            )
            path = out / ("rejected.json" if (out / store.CORPUS_FILE).exists() else store.REPORT_FILE)
            files.write_json(path, report.as_json(0))
            raise NothingKept(f"Every row was rejected: {report.rejections()}. {path} lists them all.", report)
        _check_little_is_lost(report, expected, out)
        if repaired := engine.screening.repaired:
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
        report.notes += [f"Warning: {flaw}" for flaw in flaws(report.as_json(0))]
        writer.sources = [source.description() for source in sources]  # The check may have told their languages.
        writer.finish()
        files.write_json(folder / store.REPORT_FILE, report.as_json(engine.newly_encoded))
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
    config.check_offline()
    if config.keep_voice:
        voices.check_available()
    edits = Edits(read_edits(config.edits) if config.edits else [], len(named) > 1)
    with files.exclusive(out), ExitStack() as stack:
        previous = _previous_corpus(out, named, overwrite)
        readings = {name: read_source(source, clips_folder(out) / ".unpacked" / name) for name, source in named.items()}
        codec_id = _codec_of(readings, config.codec)
        if previous and not overwrite:
            require(
                previous.codec_id == codec_id,
                f"{out} holds a corpus made with {previous.codec_id}. Choose another out=, or add overwrite=true.",
            )
        workers = stack.enter_context(connected(config.ray, out, config.workers)) if config.ray else Workers()
        longest = config.audio.max_seconds
        readings = {name: with_long_clips_to_align(one, longest, workers) for name, one in readings.items()}
        if any(reading.unaligned or reading.untranscribed for reading in readings.values()):
            codecs.check_available(codec_id)
        sources = [_source(config, name, named[name], reading, out, workers) for name, reading in readings.items()]
        del readings  # So that a long list of rows is freed as it is written.
        is_same = previous and {one["place"] for one in previous.sources} <= set(map(_place, named.values()))
        is_whole = not any(source.limit or source.split or source.subset for source in named.values())
        expected = len(previous) if previous and is_same and is_whole and not config.shrink else 0
        counts = [source.reading.count for source in sources]
        rows = None if None in counts else sum(filter(None, counts))
        require(
            (rows or 0) <= MAX_ROWS, f"The sources have {rows or 0:,} rows, over the limit of {MAX_ROWS:,}. Use limit=."
        )
        encoding = Encoding(codec_id, config.audio, rates=config.min_quality is not None)
        engine: Machine | Shards
        if config.ray:
            engine = Shards(encoding, out, workers, is_whole)
        else:
            engine = Machine(encoding, out, previous, config.workers, rows)
        with closing(engine):
            report = _write(config, sources, engine, workers, edits, codec_id, out, rows, expected)
            engine.tidy()
    return report
