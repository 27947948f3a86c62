"""The user's terms: how their recordings sound to a recogniser, and the sentences in which a model says them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import TypeVar

from gepard_train.corpus.store import Corpus, text_key
from gepard_train.prompt import primary_language
from gepard_train.scoring.panel import Scored
from gepard_train.synthesis.samples import Prompt, Sample
from gepard_train.text.sounds import Term, around, holds

# Model-written. A model is chosen on the first, and gets its verdict on the second.
CHOOSING = ("I spoke to {} about it.", "We still need {} for this.", "Have you heard of {} before?", "They call it {}.")
VERDICT = (
    "The next item on the list is {}.",
    "Please tell me more about {} today.",
    "{} was mentioned twice.",
    "Is that {} on the screen?",
    "Nobody asked for {} this morning.",
)
_MOST_RECORDINGS = 10
_MOST_ROWS = 100_000
AnyPrompt = TypeVar("AnyPrompt", bound=Prompt)


def in_sentences(term: str, carriers: Sequence[str], language: str) -> list[str]:
    """In other languages it is said alone, as many times."""
    return [carrier.format(term) if primary_language(language) == "en" else term for carrier in carriers]


def heard_terms(
    given: Mapping[str, str | None], corpus: Corpus | None, hear: Callable[[list[Sample]], list[Scored]], language: str
) -> list[Term]:
    """`given` has each term with its respelling, if any. Its recordings are the corpus's clips that hold it."""
    texts = [text for (text,) in islice(corpus.columns("text"), _MOST_ROWS)] if corpus and given else []
    keys = list(map(text_key, texts))
    terms = []
    for written, respelling in given.items():
        key = text_key(written)
        rows = (row for row, text in enumerate(texts) if key in keys[row] and holds(text, written, language))
        clips = [Sample(Prompt(texts[row]), corpus.codes(row)) for row in islice(rows, _MOST_RECORDINGS) if corpus]
        heard = [around(written, one.text, one.score.heard, language)[1] for one in (hear(clips) if clips else ())]
        terms.append(Term(written, respelling, tuple(heard)))
    return terms


def with_terms(prompts: Iterable[AnyPrompt], terms: Sequence[Term], language: str) -> list[AnyPrompt]:
    def held_by(text: str) -> tuple[Term, ...]:
        key = text_key(text)
        return tuple(term for term in terms if text_key(term.written) in key and holds(text, term.written, language))

    return [replace(prompt, terms=held_by(prompt.text)) for prompt in prompts]
