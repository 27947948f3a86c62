"""`inspect`: a page on whether a corpus is fit to train on."""

import hashlib
import tempfile
from pathlib import Path

from pydantic import NonNegativeInt, PositiveInt

from gepard_train import console, files, hub
from gepard_train.audio.codecs import Codec, load_codec
from gepard_train.corpus.clip_list import read_clip_list
from gepard_train.corpus.config import CorpusConfig, ReaderConfig
from gepard_train.corpus.store import CORPUS_FILE, REPORT_FILE, Corpus
from gepard_train.errors import GepardError, require
from gepard_train.stages.result import Result

_PAGE_FILE = "inspect.html"


class Config(ReaderConfig):
    corpus: str
    """A corpus. With limit=, anything that `dataset` reads, a Hub dataset included."""
    out: Path | None = None
    """The page to write. Unset: inspect.html in the corpus, or in runs/."""
    limit: PositiveInt | None = None
    """Look only at the first rows. A Hub dataset is streamed, not downloaded."""
    codec: str | None = None
    """For what is not a corpus yet: as in `dataset`."""
    players: NonNegativeInt = 8
    """Clips to decode for listening."""
    check: bool = False
    """Have a recogniser rank the transcripts most likely to be wrong."""
    recogniser: str = "openai/whisper-small"
    """The Whisper or CTC model for that."""
    language: str | None = None
    """The language that it listens for. Unset: the one that the corpus records, or what it detects."""
    terms: Path | None = None
    """A file of names or jargon, one on each line, which it need not spell rightly."""
    overwrite: bool = False
    """Replace out, if it exists and is not an earlier page of this command."""


def _is_a_page(path: Path) -> bool:
    return path.is_file() and b"<title>Corpus " in path.read_bytes()


def _build_of(corpus: Corpus) -> str:
    """It covers what was left out too, which the corpus's fingerprint does not."""
    report = files.read_json(corpus.folder / REPORT_FILE) if (corpus.folder / REPORT_FILE).is_file() else {}
    shown = (corpus.fingerprint, report | {"newly_encoded": None}, read_clip_list(corpus))
    return hashlib.sha256(ascii(shown).encode()).hexdigest()[:16]


def remove_stale_pages(folder: Path) -> None:
    """After a build: the page in the corpus, and a recipe's beside it. A recipe then writes its own anew."""
    for path in (folder / _PAGE_FILE, Path(f"{folder}.html")):
        if _is_a_page(path) and _build_of(Corpus(folder)).encode() not in path.read_bytes():
            path.unlink()
            console.say(f"{path} showed the earlier corpus, and was removed. `inspect` writes it anew.")


def _codec_for_players(corpus: Corpus, config: Config, device: str) -> Codec | None:
    try:
        return load_codec(corpus.codec_id, device) if config.players or config.check else None
    except GepardError as error:
        if config.check:
            raise
        console.say(f"The page will have no audio. {error}")
        return None


def _inspect(corpus: Corpus, config: Config, out: Path) -> Result:
    from gepard_train.corpus.advice import advice
    from gepard_train.corpus.page import page
    from gepard_train.corpus.survey import survey

    found = survey(corpus, config.limit)
    if config.check:
        from gepard_train.audio.recogniser import Recogniser
        from gepard_train.corpus.spoken import language_of
        from gepard_train.corpus.transcript_check import rank_transcripts, with_check
        from gepard_train.devices import choose_device
        from gepard_train.text.terms import read_terms

        terms = read_terms(config.terms, "terms") if config.terms else {}
        spoken, device = set(map(language_of, corpus.sources)), choose_device()
        language = config.language or (spoken.pop() if len(spoken) == 1 else None)
        codec = _codec_for_players(corpus, config, str(device))
        assert codec is not None
        recogniser = Recogniser(config.recogniser, language, device)
        suspects = rank_transcripts(corpus, range(found.clips), codec, recogniser, terms, language)
        found = with_check(found, suspects)
        places = [{"file": one.file, "line": one.line} for one in found.checked]
        ranked = [vars(suspect) | place for suspect, place in zip(suspects, places, strict=True)]
        files.write_json(out.with_suffix(".transcripts.json"), {"ranked": ranked})
    else:
        codec = _codec_for_players(corpus, config, "cpu")
    place = Path(config.corpus).resolve()
    # Every recipe calls its corpus that, so the folder around it says more.
    name = f"of {place.parent.name}" if place.name == "corpus" else place.name
    files.write_text(out, page(name, corpus, found, codec, config.players, _build_of(corpus)))
    for item in advice(found):
        console.say(f"- {item}")
    summary = f"{out}: {found.clips:,} clips, {found.hours:,.2f} hours, {found.speakers:,} speakers."
    return Result(out, summary, {"clips": found.clips, "hours": found.hours, "speakers": found.speakers})


def run(config: Config) -> Result:
    folder = Path(config.corpus).expanduser()
    is_corpus = (folder / CORPUS_FILE).is_file()
    out = config.out or (folder / _PAGE_FILE if is_corpus else files.unused_path(Path("runs/inspect.html")))
    files.check_output_file(out, config.overwrite or _is_a_page(out))
    if is_corpus or not config.limit:
        require(
            folder.exists() or not hub.is_hub_name(config.corpus),
            f"corpus={config.corpus} is not a folder here. To look at a Hub dataset, add limit=1000.",
        )
        return _inspect(Corpus(config.corpus), config, out)
    from gepard_train.corpus.building import NothingKept, build_corpus

    with tempfile.TemporaryDirectory() as scratch:
        sample = Path(scratch, "corpus")
        reading = config.model_dump(include={*ReaderConfig.model_fields, "codec"} - {"language"})
        try:
            build_corpus(CorpusConfig(source=[config.corpus], **reading), sample)
        except NothingKept as error:  # Its own message points into the scratch folder.
            raise GepardError(f"Every row was rejected: {error.report.rejections()}.") from error
        return _inspect(Corpus(sample), config, out)
