"""A text as the utterances and pauses that the model is asked for, with the written words that each one says."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from rapidfuzz.distance import Levenshtein

from gepard_train.text.normalising import Reader
from gepard_train.text.sentences import SHORTEST, split_text

# A tag is no word, but what <spell> encloses is.
_TAG = re.compile(r"<(?!/?spell>)/?[A-Za-z][^<>]{0,200}>", re.I)


@dataclass(frozen=True)
class Utterance:
    spoken: str
    # Each written word, with where it starts and ends in `spoken`, counted in words. "$5" spans two.
    words: tuple[tuple[str, float, float], ...] = ()


@dataclass(frozen=True)
class Pause:
    seconds: float


Line = Utterance | Pause
# Where a text is cut besides at a <break>: into sentences, only if it is too long for the model, or nowhere.
Cuts = Literal["sentences", "long", "none"]


def _bare(word: str) -> str:
    return "".join(filter(str.isalnum, word.lower()))


def _spans(written: list[str], spoken: list[str]) -> list[tuple[str, float, float]]:
    """Words that were changed share the words that replaced them, by their length. A digit is about a word."""
    blocks = Levenshtein.opcodes(list(map(_bare, written)), list(map(_bare, spoken)))
    same = [
        (block.src_start, block.dest_start, block.src_end - block.src_start) for block in blocks if block.tag == "equal"
    ]
    spans: list[tuple[str, float, float]] = []
    said = 0
    for start, said_start, length in [*same, (len(written), len(spoken), 0)]:
        changed = written[len(spans) : start]
        sizes = [len(_bare(word)) + 4 * sum(map(str.isdigit, word)) + 0.01 for word in changed]
        edge, step = float(said), (said_start - said) / (sum(sizes) or 1)
        for word, size in zip(changed, sizes, strict=True):
            spans.append((word, edge, edge + size * step))
            edge += size * step
        spans += [(written[start + place], said_start + place, said_start + place + 1) for place in range(length)]
        said = said_start + length
    return spans


def _utterances(written: str, spoken: str, longest: int | None) -> list[Utterance]:
    """The model loses words of a text that is longer than it was trained on, which numbers can make a sentence."""
    parts = [spoken]
    if longest and len(spoken.encode()) > longest + SHORTEST:
        parts = split_text(spoken, longest=longest)
    spans = _spans(_TAG.sub(" ", written).split(), [word for part in parts for word in part.split()])
    utterances, first = [], 0
    for place, part in enumerate(parts, 1):
        count = len(part.split())
        own = [span for span in spans if span[1] < first + count or place == len(parts)]
        spans = spans[len(own) :]
        words = tuple((word, start - first, min(end - first, count)) for word, start, end in own)
        utterances.append(Utterance(part, words))
        first += count
    return utterances


def lines_of(sentences: Iterable[str], reader: Reader, cuts: Cuts = "sentences") -> list[Line]:
    lines: list[Line] = []
    for sentence in sentences:
        for part in reader.parts(sentence):
            if isinstance(part, float):
                lines.append(Pause(part))
            # A text of signs alone is left to the model, but not what is left over between tags.
            elif any(map(str.isalnum, part[1])) or (part[1] == sentence and sentence.strip()):
                spoken = " ".join(part[1].split()) if cuts == "sentences" else part[1]
                lines += _utterances(part[0], spoken, None if cuts == "none" else reader.longest)
    return lines


def utterances_of(lines: Iterable[Line]) -> list[str]:
    return [line.spoken for line in lines if isinstance(line, Utterance)]


def script(text: str, reader: Reader, cuts: Cuts = "sentences") -> list[Line]:
    sentences = split_text(text, reader.normalises, reader.longest) if cuts == "sentences" else [text]
    return lines_of(sentences, reader.for_text(text), cuts)
