"""Finding what a recogniser heard in the user's own text.

A recording is heard phrase by phrase, between its pauses. Each phrase is looked up in the text by its letters, so any
recogniser will do, and phrases may be missing, repeated or in any order. The work grows linearly with both.
"""

import re
import unicodedata
from array import array
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby, pairwise

from rapidfuzz.distance import Levenshtein

from gepard_train.audio.pauses import PREFERRED_SECONDS
from gepard_train.corpus.readers.clip import UNSPACED, Passage, joined_words
from gepard_train.text.spoken_words import latin_letters, words

_WORD = re.compile(rf"[{UNSPACED}]|[^\s{UNSPACED}]+?(?:[—–]|--|(?=[\s{UNSPACED}])|$)")
_SENTENCE_END = re.compile(r"[.!?…؟۔।։。！？]\W*$")
# What it costs, in wrong letters, to begin or end a phrase at a place. Readers pause where the text has a mark.
_AT_A_SENTENCE, _AT_A_MARK, _BETWEEN_WORDS = 0, 1, 3
# A line of this many characters may end only because it is full.
_WRAPPED_WIDTH = 40
# Phrases are looked up by runs of this many letters. Of a common run, only the places nearest the last phrase count.
_RUN, _MOST_PLACES, _MOST_CANDIDATES = 5, 16, 3
# Another sentence differs in about three letters of four.
_MOST_WRONG_SHARE = 0.35
# A misheard name stays under this score, and a few words that were added, skipped or replaced pass it.
_WORST_STRETCH = 9
# Letters that sound alike. Any two texts agree more by these, so the limits are tighter.
_SOUNDS = str.maketrans("eiouybdgcqvwzm", "aaaaaptkkkffsn", "h")
_MOST_WRONG_SOUNDS, _WORST_STRETCH_OF_SOUNDS = 0.3, 4
_SCORES = {"equal": -0.6, "replace": 1.0, "insert": 1.4, "delete": 1.4}
# A shorter phrase would be found somewhere by chance.
_TELLING_LETTERS = 15
# A recogniser drops a word as short as this at the edge of a phrase more often than a reader does.
_SLIGHT_LETTERS = 4
_LONGEST_CLIP_SECONDS, _LONGEST_PAUSE_SECONDS = 20.0, 1.0


@dataclass(frozen=True)
class Phrase:
    start: float
    end: float
    heard: str
    # The words of the text that it says, from the first to the one after the last. None if it is not in the text.
    span: tuple[int, int] | None = None


@lru_cache(maxsize=65_536)
def _letters_of_word(word: str, language: str) -> str:
    return latin_letters(part for one in word.split("-") for part in words(one, language))


def _sounds(letters: str) -> str:
    return "".join(sound for sound, _ in groupby(letters.translate(_SOUNDS)))


def _agree(written: str, heard: str, most_wrong: float, worst_stretch: float) -> bool:
    """Overall, and in every stretch."""
    score = 0.0
    for kind, start, end, heard_start, heard_end in Levenshtein.opcodes(written, heard).as_list():
        score = max(score + _SCORES[kind] * max(end - start, heard_end - heard_start), 0)
        if score > worst_stretch:
            return False
    return Levenshtein.normalized_distance(written, heard) <= most_wrong


class Text:
    """The passages as one row of words. A place is the number of the word that follows it."""

    def __init__(self, passages: list[Passage], language: str) -> None:
        self._passages = passages
        self._language = language
        self._words: list[tuple[int, int, int]] = []  # Each one's passage, and its start and end in that.
        self._offsets = [0]  # Of each place in the letters.
        spelt = []
        for number, passage in enumerate(passages):
            for start, end, letters in self._words_in(passage.text):
                self._words.append((number, start, end))
                self._offsets.append(self._offsets[-1] + len(letters))
                spelt.append(letters)
        self._letters = "".join(spelt)
        self._costs = [self._cost(place) for place in range(len(self._words) + 1)]
        self._runs: dict[str, array[int]] = defaultdict(lambda: array("I"))
        for offset in range(len(self._letters) - _RUN + 1):
            self._runs[self._letters[offset : offset + _RUN]].append(offset)
        # Sentences such as "Yes." are too short to have a run.
        stops = [self._offsets[place] for place, cost in enumerate(self._costs) if cost == _AT_A_SENTENCE]
        for start, end in pairwise(stops):
            if end - start < _RUN:
                self._runs[self._letters[start:end]].append(start)
        self._last = 0  # Where the last phrase ended.
        self._is_said = bytearray(len(self._words))

    def _words_in(self, text: str) -> list[tuple[int, int, str]]:
        """A mark that stands alone goes with the word before it, unless it opens something."""
        found: list[tuple[int, int, str]] = []
        opening = None
        for word in _WORD.finditer(text):
            if letters := _letters_of_word(word[0], self._language):
                found.append((word.start() if opening is None else opening, word.end(), letters))
                opening = None
            elif found and opening is None and unicodedata.category(word[0][0]) not in ("Ps", "Pi"):
                found[-1] = (found[-1][0], word.end(), found[-1][2])
            elif opening is None:
                opening = word.start()
        return found

    def _cost(self, place: int) -> int:
        if not 0 < place < len(self._words):
            return _AT_A_SENTENCE
        before, after = self.written((place - 1, place)), self.written((place, place + 1))
        first, second = self.passage(place - 1), self.passage(place)
        is_wrapped = (first.file, first.line + 1) == (second.file, second.line) and len(first.text) >= _WRAPPED_WIDTH
        if _SENTENCE_END.search(before) or (first is not second and not is_wrapped):
            return _AT_A_SENTENCE
        has_mark = unicodedata.category(before[-1])[0] == "P" or (is_wrapped and not after[0].islower())
        return _AT_A_MARK if has_mark else _BETWEEN_WORDS

    def passage(self, word: int) -> Passage:
        return self._passages[self._words[word][0]]

    def speakers(self, span: tuple[int, int]) -> set[str | None]:
        return {self.passage(word).speaker for word in range(*span)}

    def written(self, span: tuple[int, int]) -> str:
        """As the user spelt it."""
        text = ""
        for number, group in groupby(self._words[span[0] : span[1]], lambda word: word[0]):
            own = list(group)
            text = joined_words(text, self._passages[number].text[own[0][1] : own[-1][2]])
        return text.strip()

    def unsaid(self) -> Iterator[tuple[int, int]]:
        """The spans that are in no clip, once every recording has been aligned."""
        for (is_said, _), group in groupby(range(len(self._words)), lambda n: (self._is_said[n], self.passage(n).file)):
            if not is_said:
                own = list(group)
                yield own[0], own[-1] + 1

    def _letters_of(self, heard: str) -> str:
        return "".join(_letters_of_word(word, self._language) for word in _WORD.findall(heard))

    def _spelt(self, span: tuple[int, int]) -> str:
        return self._letters[self._offsets[span[0]] : self._offsets[span[1]]]

    def _likely_offsets(self, letters: str) -> list[int]:
        """Each run of the phrase votes for where the phrase begins."""
        votes: Counter[int] = Counter()
        for position in range(max(len(letters) - _RUN + 1, 1)):
            places = self._runs.get(letters[position : position + _RUN], ())
            first = max(bisect_left(places, self._offsets[self._last]) - _MOST_PLACES // 2, 0)
            votes.update((place - position) // _RUN * _RUN for place in places[first : first + _MOST_PLACES])
        return [offset for offset, _ in votes.most_common(_MOST_CANDIDATES)]

    def _fitted(self, letters: str, offset: int) -> tuple[int, tuple[int, int]]:
        """The best span that begins near the offset, and its cost."""

        def near(offset: int) -> range:
            reach = 12 + len(letters) // 6
            first = min(bisect_left(self._offsets, offset - reach), len(self._words))
            return range(max(first - 1, 0), min(bisect_right(self._offsets, offset + reach), len(self._words)) + 1)

        def rated(span: tuple[int, int]) -> tuple[int, tuple[int, int]]:
            return Levenshtein.distance(self._spelt(span), letters) + sum(self._costs[edge] for edge in span), span

        firsts, lasts = near(offset), near(offset + len(letters))
        last = max(min(bisect_left(self._offsets, offset + len(letters)), len(self._words)), firsts[0] + 1)
        for _ in range(2):
            _, (first, _) = min(rated((one, last)) for one in firsts if one < last)
            cost, (_, last) = min(rated((first, one)) for one in (*lasts, last) if one > first)
        return cost, (first, last)

    def _says(self, span: tuple[int, int], heard: str, is_next: bool) -> bool:
        """A sentence that comes next in the text may be full of names, so it need only sound the same."""
        written, letters = self._spelt(span), self._letters_of(heard)
        is_spelt = _agree(written, letters, _MOST_WRONG_SHARE, _WORST_STRETCH)
        may_sound = is_next and all(self._costs[edge] < _BETWEEN_WORDS for edge in span)
        if not is_spelt and not (
            may_sound and _agree(_sounds(written), _sounds(letters), _MOST_WRONG_SOUNDS, _WORST_STRETCH_OF_SOUNDS)
        ):
            return False
        # Lines of a script often differ only in a number.
        ours, theirs = ([w for w in words(one, self._language) if w.isdecimal()] for one in (self.written(span), heard))
        return len(ours) != len(theirs) or ours == theirs

    def _span_of(self, heard: str, following: int | None = None) -> tuple[int, int] | None:
        """It is expected after the last phrase or, if `following` is given, just before that place."""
        if not (letters := self._letters_of(heard)) or not self._words:
            return None

        def is_expected(span: tuple[int, int]) -> bool:
            return span[0] == self._last if following is None else span[1] == following

        expected = self._offsets[self._last] if following is None else self._offsets[following] - len(letters)
        fits = [self._fitted(letters, offset) for offset in (expected, *self._likely_offsets(letters))]
        _, span = min(fits, key=lambda fit: (fit[0], not is_expected(fit[1])))
        is_a_sentence = not any(self._costs[edge] for edge in span) and self._spelt(span) == letters
        is_telling = len(letters) >= _TELLING_LETTERS or is_expected(span) or is_a_sentence
        return span if is_telling and self._says(span, heard, is_expected(span)) else None

    def _joined(self, first: Phrase, second: Phrase) -> Phrase | None:
        """Two phrases of one sentence, or two short sentences of a paragraph with hardly a pause between them."""
        if not first.span or not second.span:
            return None
        gap = self._offsets[second.span[0]] - self._offsets[first.span[1]]
        span = (first.span[0], second.span[1])
        both = Phrase(first.start, second.end, joined_words(first.heard, second.heard), span)
        is_inside = self._costs[first.span[1]] or self._costs[second.span[0]]
        # Phrases have margins, so those with a brief pause between them touch.
        runs_on = not gap and second.start - first.end < 0.01 and both.end - both.start <= PREFERRED_SECONDS
        runs_on &= self.passage(first.span[1] - 1) is self.passage(second.span[0])
        fits = both.end - both.start <= _LONGEST_CLIP_SECONDS and second.start - first.end <= _LONGEST_PAUSE_SECONDS
        if not ((is_inside or runs_on) and fits and 0 <= gap <= _SLIGHT_LETTERS):
            return None
        return both if len(self.speakers(span)) == 1 and self._says(span, both.heard, True) else None

    def _has_sure_edges(self, phrase: Phrase, before: Phrase | None, after: Phrase | None) -> bool:
        """Between bare words, an edge must be where the neighbour's is, or its last letters must have been heard."""
        assert phrase.span
        first, last = phrase.span
        written, heard = self._spelt(phrase.span), self._letters_of(phrase.heard)
        begins = self._costs[first] < _BETWEEN_WORDS or (before and before.span and before.span[1] == first)
        ends = self._costs[last] < _BETWEEN_WORDS or (after and after.span and after.span[0] == last)
        return bool(begins or written[:_RUN] == heard[:_RUN]) and bool(ends or written[-_RUN:] == heard[-_RUN:])

    def aligned(self, phrases: list[Phrase]) -> list[Phrase]:
        """One recording's phrases with their spans. Those of one sentence are joined."""
        found = []
        for phrase in phrases:
            found.append(replace(phrase, span=self._span_of(phrase.heard)))
            self._last = span[1] if (span := found[-1].span) else self._last
        # After a jump in the text, a short phrase is placed by the one that follows it.
        for number in reversed(range(len(found) - 1)):
            if not found[number].span and (following := found[number + 1].span):
                found[number] = replace(found[number], span=self._span_of(found[number].heard, following[0]))
        clips: list[Phrase] = []
        for phrase in found:
            if clips and (both := self._joined(clips[-1], phrase)):
                clips[-1] = both
            else:
                clips.append(phrase)
        neighbours = zip(clips, [None, *clips], [*clips[1:], None], strict=False)
        clips = [
            one if one.span and self._has_sure_edges(one, *beside) else replace(one, span=None)
            for one, *beside in neighbours
        ]
        for first, last in (one.span for one in clips if one.span):
            self._is_said[first:last] = b"\1" * (last - first)
        return clips
