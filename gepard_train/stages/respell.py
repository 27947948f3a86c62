"""`respell`: mends the terms that a respelling can, with no training, and lists those that it cannot."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from gepard_train import console, files
from gepard_train.corpus.spoken import spoken_language
from gepard_train.corpus.store import Corpus
from gepard_train.errors import some
from gepard_train.model.sources import find_checkpoint
from gepard_train.scoring.config import Duration, Judges
from gepard_train.settings import Settings
from gepard_train.stages.result import Result
from gepard_train.text.sounds import Term, sound_distance
from gepard_train.text.terms import read_terms

if TYPE_CHECKING:
    from gepard_train.scoring.panel import Panel
    from gepard_train.synthesis.api import Synthesiser

LEXICON_FILE = "lexicon.txt"
REMAINING_FILE = "remaining.txt"
_NONE_REMAIN = "# Every term is said rightly.\n"
_MOST_PROPOSALS = 5
# Each spelling is said in every sentence this often, and is right if this share of them pass.
_TAKES = 2
_ENOUGH = 0.75
# A respelling that falls short of that is still where training should start, if it passes this much more often.
_CLEAR_GAIN = 0.25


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


def proposals(term: Term) -> list[str]:
    """The user's own respelling, and then what was heard in the recordings, the most typical first."""
    heard = Counter(filter(None, term.heard))
    typical = sorted(heard, key=lambda one: sum(sound_distance(one, other) for other in heard.elements()))
    spellings = dict.fromkeys(filter(None, [term.respelling, *typical[:_MOST_PROPOSALS]]))
    return [one for one in spellings if one.casefold() != term.written.casefold()]


def _share_said(model: "Synthesiser", panel: "Panel", term: Term, spelling: str) -> float:
    from gepard_train.scoring.panel import score
    from gepard_train.scoring.terms import CHOOSING, in_sentences
    from gepard_train.synthesis.samples import Prompt, generate

    written, spelt = (in_sentences(one, CHOOSING * _TAKES, panel.language) for one in (term.written, spelling))
    samples = list(generate(model, [Prompt(text, seed=(number,)) for number, text in enumerate(spelt)]))
    heard = [one.score.heard for one in score(samples, panel, Duration())]
    return sum(term.is_said(*pair, panel.language) for pair in zip(written, heard, strict=True)) / len(heard)


class _Spelling(NamedTuple):
    text: str
    share: float  # Of its sentences, those that passed.
    share_as_written: float


def _best_spelling(model: "Synthesiser", panel: "Panel", term: Term) -> _Spelling:
    shares: dict[str, float] = {}
    for spelling in [term.written, *proposals(term)]:
        shares[spelling] = _share_said(model, panel, term, spelling)
        # A recogniser's guess that only just passes may have been lucky, so the other guesses are heard too.
        if shares[spelling] >= (_ENOUGH if spelling in (term.written, term.respelling) else 1):
            break
    best = max(shares, key=shares.__getitem__)
    if shares[best] < min(shares[term.written] + _CLEAR_GAIN, _ENOUGH):
        best = term.written
    return _Spelling(best, shares[best], shares[term.written])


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
    from gepard_train.scoring.panel import Panel, score
    from gepard_train.scoring.terms import heard_terms
    from gepard_train.synthesis.api import load

    # 2. Hear how each term should sound, and try its spellings in turn.
    model = load(source.folder, config.device)
    language = config.judges.language or (corpus and spoken_language(corpus)) or source.config.language or "en"
    panel = Panel(config.judges, language, model.codec, model.model.device)
    terms = heard_terms(given, corpus, lambda clips: score(clips, panel, Duration()), language)
    found = {}
    with console.progress("trying spellings", len(terms), "terms") as bar:
        for term in terms:
            found[term.written] = _best_spelling(model, panel, term)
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
