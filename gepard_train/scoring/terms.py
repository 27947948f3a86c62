"""The user's terms: how their recordings sound, and the sentences in which a model says them."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import TypeVar

from gepard_train.audio.pronunciation import FEWEST_EXAMPLES, can_judge
from gepard_train.corpus.store import Corpus, text_key
from gepard_train.prompt import primary_language
from gepard_train.scoring.panel import Panel
from gepard_train.synthesis.samples import Prompt, Sample
from gepard_train.text.sounds import Term, around, holds

# Model-written. A model is chosen on the first, and gets its verdict on the second.
CHOOSING = (
    "I spoke to {} about it.",
    "We still need {} for this.",
    "Have you heard of {} before?",
    "They call it {}.",
    "{} comes up quite often.",
    "She wrote {} on the board.",
    "What about {}?",
    "It all began with {} last year.",
)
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


def term_recordings(terms: Collection[str], corpus: Corpus | None, language: str) -> dict[str, list[Sample]]:
    """For each term, some of the corpus's clips that hold it."""
    texts = [text for (text,) in islice(corpus.columns("text"), _MOST_ROWS)] if corpus and terms else []
    keys = list(map(text_key, texts))
    found = {}
    for term in terms:
        key = text_key(term)
        rows = (row for row, text in enumerate(texts) if key in keys[row] and holds(text, term, language))
        found[term] = [
            Sample(Prompt(texts[row]), corpus.codes(row)) for row in islice(rows, _MOST_RECORDINGS) if corpus
        ]
    return found


def _heard_term(written: str, respelling: str | None, recordings: Sequence[Sample], panel: Panel) -> Term:
    texts = [one.prompt.text for one in recordings]
    clips = [panel.codec.decode(one.codes) for one in recordings]
    enough = zip(texts, clips, strict=True) if len(clips) >= FEWEST_EXAMPLES else ()
    examples = [panel.saying(written, text, clip) for text, clip in enough]
    if can_judge(examples):
        return Term(written, respelling, tuple(one.letters for one in examples), examples)
    transcripts = zip(texts, panel.transcribe(clips), strict=True)
    return Term(written, respelling, tuple(around(written, *pair, panel.language)[1] for pair in transcripts))


def heard_terms(given: Mapping[str, str | None], recordings: Mapping[str, list[Sample]], panel: Panel) -> list[Term]:
    """`given` has each term with its respelling, if any."""
    return [_heard_term(written, respelling, recordings[written], panel) for written, respelling in given.items()]


def held_terms(text: str, terms: Iterable[str], language: str) -> list[str]:
    """As whole words. The keys rule most terms out quickly."""
    key = text_key(text)
    return [term for term in terms if text_key(term) in key and holds(text, term, language)]


def mentions(text: str, terms: Iterable[str], language: str) -> bool:
    """Whether it holds any of them, or their plural or possessive, which is said in the same way."""
    return bool(held_terms(text, (term + ending for term in terms for ending in ("", "s", "'s")), language))


def with_terms(prompts: Iterable[AnyPrompt], terms: Sequence[Term], language: str) -> list[AnyPrompt]:
    named = {term.written: term for term in terms}
    return [replace(one, terms=tuple(named[term] for term in held_terms(one.text, named, language))) for one in prompts]
