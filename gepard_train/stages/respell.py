"""`respell`: mends the terms that a respelling can, with no training, and lists those that it cannot."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple

from gepard_train import console, files
from gepard_train.corpus.spoken import spoken_language
from gepard_train.corpus.store import Corpus
from gepard_train.errors import some
from gepard_train.model.sources import find_checkpoint
from gepard_train.scoring.config import Judges
from gepard_train.settings import Settings
from gepard_train.stages.result import Result
from gepard_train.text.sounds import Term
from gepard_train.text.terms import read_terms

if TYPE_CHECKING:
    from gepard_train.scoring.panel import Panel
    from gepard_train.synthesis.api import Synthesiser

LEXICON_FILE = "lexicon.txt"
REMAINING_FILE = "remaining.txt"
_NONE_REMAIN = "# Every term is said rightly.\n"
# Every guess is said in a few sentences, and the nearest in more. A spelling is right if this share of those pass.
_FEW_SENTENCES, _ALL_SENTENCES = 1, 8
_FINALISTS = 3
_ENOUGH = 0.75
# A respelling that falls short of that is still where training should start, if it passes this much more often.
_CLEAR_GAIN = 0.25
# What is heard has mostly the right consonants, but its vowels can be read in several ways.
_VOWELS = ("a", "ah", "aw", "ay", "e", "ee", "i", "igh", "o", "oh", "oo", "u")
_MOST_VOWELS = 3
# Given spellings and a number of sentences, the distances of each spelling.
Hear = Callable[[Sequence[str], int], list[list[float]]]


class WordJudges(Judges):
    speaker: None = None
    """Always null: a spelling is not chosen by the voice."""


class Config(Settings):
    checkpoint: str
    """The model that says them wrongly."""
    terms: str
    """A file with one term on each line. A respelling may follow it."""
    corpus: str | None = None
    """Recordings that use the terms. They show how each should sound, and respellings are proposed from them."""
    out: Path = Path("runs/respelt")
    """The folder for lexicon.txt, remaining.txt and final/, which is the model with that lexicon."""
    judges: WordJudges = WordJudges()
    device: str = "auto"
    """cpu, cuda or cuda:N."""
    overwrite: bool = False
    """Replace an earlier result at out."""

    def check_offline(self, prefix: str = "") -> None:
        super().check_offline(prefix)
        read_terms(self.terms, f"{prefix}terms")


def is_used_up(terms: str) -> bool:
    """Whether it is a list of remaining terms, and none remains."""
    path = Path(terms).expanduser()
    return path.is_file() and path.read_bytes() == _NONE_REMAIN.encode()


def with_other_vowels(spelling: str) -> list[str]:
    places = [found.span() for found in re.finditer("[aeiou]+[wy]?", spelling)][:_MOST_VOWELS]
    return [spelling[:start] + vowel + spelling[end:] for start, end in places for vowel in _VOWELS]


def _distances(
    model: "Synthesiser", panel: "Panel", term: Term, spellings: Sequence[str], sentences: int
) -> list[list[float]]:
    from gepard_train.scoring.terms import CHOOSING, in_sentences
    from gepard_train.synthesis.samples import Prompt, generate

    carriers = (CHOOSING * sentences)[:sentences]
    prompts = [
        Prompt(text, seed=(number,))
        for spelling in spellings
        for number, text in enumerate(in_sentences(spelling, carriers, panel.language))
    ]
    clips = (panel.codec.decode(one.codes) for one in generate(model, prompts))
    texts = in_sentences(term.written, carriers, panel.language)
    return [[panel.term_distance(term, text, next(clips)) for text in texts] for _ in spellings]


class _Spelling(NamedTuple):
    text: str
    share: float  # Of its sentences, those that passed.
    share_as_written: float


def best_spelling(term: Term, hear: Hear) -> _Spelling:
    """As written or as the user respelt it, if that is right. Otherwise the guess that sounds nearest."""
    distances: dict[str, list[float]] = {}

    def share(spelling: str) -> float:
        return fmean(one <= 1 for one in distances[spelling])

    def nearest() -> str:
        return min(distances, key=lambda one: (share(one) < _ENOUGH, fmean(distances[one])))

    def try_out(spellings: Sequence[str | None]) -> None:
        new = [one for one in dict.fromkeys(spellings) if one and one not in distances]
        if len(new) > _FINALISTS:
            new = [one for _, one in sorted(zip(map(fmean, hear(new, _FEW_SENTENCES)), new, strict=True))[:_FINALISTS]]
        distances.update(zip(new, hear(new, _ALL_SENTENCES), strict=True))

    for spellings in ([term.written], [term.respelling], term.heard):
        try_out(spellings)
        if share(nearest()) >= _ENOUGH:
            break
    # A guess that passes may still be a sound off. Only recordings can tell that, and so choose among its variants.
    guesses = sorted(
        (distances.keys() & term.heard) - {term.written, term.respelling}, key=lambda one: fmean(distances[one])
    )
    try_out([variant for guess in guesses if term.examples for variant in with_other_vowels(guess)])
    helps = share(nearest()) >= min(share(term.written) + _CLEAR_GAIN, _ENOUGH)
    best = nearest() if helps else term.written
    return _Spelling(best, share(best), share(term.written))


def run(config: Config) -> Result:
    # 1. Check the files and the judges.
    given = read_terms(config.terms, "terms")
    corpus = Corpus(config.corpus) if config.corpus else None
    files.check_output_folder(
        config.out, "such respellings", config.overwrite and (config.out / LEXICON_FILE).is_file()
    )
    config.check_offline()
    config.look_up()
    source = find_checkpoint(config.checkpoint)
    source.check_outside(config.out)
    if corpus:
        corpus.check_codec(source.config.codec_id, source.name)
    from gepard_train.export.merge import Options, merge
    from gepard_train.model.default_voice import voice_of
    from gepard_train.scoring.panel import Panel
    from gepard_train.scoring.terms import heard_terms, term_recordings
    from gepard_train.synthesis.api import load

    # 2. Hear how each term should sound, and try its spellings in turn.
    model = load(source.folder, config.device)
    language = config.judges.language or (corpus and spoken_language(corpus)) or source.config.language or "en"
    panel = Panel(config.judges, language, model.codec, model.model.device)
    terms = heard_terms(given, term_recordings(given, corpus, language), panel)
    found = {}
    with console.progress("trying spellings", len(terms), "terms") as bar:
        for term in terms:
            found[term.written] = best_spelling(term, partial(_distances, model, panel, term))
            bar.update()
    lexicon = {written: best.text for written, best in found.items() if best.text != written}
    remaining = [term for term in terms if found[term.written].share < _ENOUGH]

    # 3. Write the lexicon, the model that carries it, and the terms that are left for training.
    with files.exclusive(config.out), files.atomic_folder(config.out) as folder:
        merge(source, folder / "final", Options(voice=voice_of(source), lexicon=lexicon), must_pass=False)
        files.write_text(folder / LEXICON_FILE, "".join(f"{written}\t{said}\n" for written, said in lexicon.items()))
        lines = ["\t".join(filter(None, (term.written, term.respelling))) + "\n" for term in remaining]
        files.write_text(folder / REMAINING_FILE, "".join(lines) or _NONE_REMAIN)
        files.carry_over(config.out, folder, lambda name: (folder / name).exists())
    rows = [
        {
            "term": written,
            "as written": f"{best.share_as_written:.0%}",
            "best spelling": best.text,
            "so spelt": f"{best.share:.0%}",
        }
        for written, best in found.items()
    ]
    lines = [
        console.table(rows),
        f"Respellings help {len(lexicon)} of the {len(terms)} terms, and {len(remaining)} need training. "
        f"{config.out / 'final'} carries {config.out / LEXICON_FILE}.",
    ]
    if unheard := [term.written for term in terms if not term.heard and not term.respelling]:
        lines.append(f"With no recording or respelling, only their spelling says how {some(unheard)} should sound.")
    return Result(config.out, "\n".join(lines), {"respelt": len(lexicon), "remaining_terms": len(remaining)})
