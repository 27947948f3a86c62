"""Word errors, counted after a normalisation that keeps only what can be heard."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein

from gepard_train.prompt import primary_language
from gepard_train.text.english import spoken_english
from gepard_train.text.spoken_words import in_single_digits, standard_words, words, words_and_numbers

# Model-written. Each group sounds the same in General American.
_GROUPS = """
ad add|air heir|aisle isle i'll|allowed aloud|ate eight|bare bear|be bee|berry bury|blew blue|board bored|brake break
by buy bye|ceiling sealing|cell sell|cent scent sent|cereal serial|check cheque|chews choose|cite sight site
coarse course|days daze|dear deer|dew do due|die dye|eye i aye|fair fare|feat feet|find fined|flew flu|flour flower
for four fore|forth fourth|gait gate|grate great|groan grown|guessed guest|hair hare|hall haul|heal heel he'll|hear here
heard herd|hi high|higher hire|him hymn|hole whole|hour our|in inn|its it's|knew new|knight night|knot not|know no
knows nose|made maid|mail male|main mane|meat meet|missed mist|morning mourning|none nun|oar or ore|oh owe|one won
pail pale|pain pane|pair pear|passed past|pause paws|peace piece|peak peek|plain plane|pleas please|principal principle
queue cue|rain reign rein|right write rite|ring wring|road rode rowed|role roll|rose rows|sail sale|scene seen|sea see
seam seem|sew so|sole soul|some sum|son sun|stair stare|stake steak|steal steel|suite sweet|tail tale|tea tee
their there they're|threw through|tide tied|to too two|toe tow|vain vein|waist waste|wait weight|ware wear where
way weigh|weak week|weather whether|which witch|whine wine|who's whose|wood would|you ewe|your you're
"""
_SOUND_OF = {word: number for number, group in enumerate(re.split(r"[|\n]", _GROUPS)) for word in group.split()}
_WORD = re.compile(r"[A-Za-z]+(?:['’][A-Za-z]+)?")
# Chinese and Japanese have no spaces, so each character is marked on its own.
_WRITTEN_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\s\u3040-\u30ff\u3400-\u9fff]+")


def _sound(word: str) -> int | None:
    return _SOUND_OF.get(word.lower().replace("’", "'"))


def spelt_as_in(text: str, heard: str, language: str = "en") -> str:
    """`heard`, with each word that only sounds like one of `text` spelt as it is there."""
    if primary_language(language) != "en":
        return heard
    written = _WORD.findall(text)
    known = {word.lower() for word in written}
    spellings = {_sound(word): word for word in written if _sound(word) is not None}
    return _WORD.sub(
        lambda word: word[0] if word[0].lower() in known else spellings.get(_sound(word[0]), word[0]), heard
    )


class WordErrors(NamedTuple):
    errors: int
    words: int

    @property
    def rate(self) -> float:
        return self.errors / max(self.words, 1)


@lru_cache(maxsize=16_384)
def _as_said(text: str, language: str) -> tuple[str, ...]:
    return words_and_numbers(spoken_english(text) if language == "en" and re.search(r"\d", text) else text, language)


def _spaced(tokens: Iterable[str]) -> str:
    """text2num writes "zero five" as "05". Here those are two digits again."""
    return " ".join(["", *(" ".join(token) if token[0] == "0" else token for token in tokens), ""])


def _compared(reference: str, heard: str, language: str) -> tuple[list[str], list[str]]:
    """The words of both sides.

    A recogniser may write "472" for "four seven two", so digits are compared one by one. But it writes single digits
    only where it heard them. Where those spell an amount, as "one zero zero" spells "100 dollars", each gets a comma,
    and so counts as wrong.
    """
    language = primary_language(language)
    said, found = _as_said(reference, language), _spaced(words_and_numbers(heard, language))
    amounts = {token for token in said if token.isdecimal() and len(token) > 1 and token[0] != "0"}
    for amount in sorted(amounts, key=lambda amount: (-len(amount), amount)):
        if f" {' '.join(amount)} " not in _spaced(said):
            found = re.sub(f"(?<= ){' '.join(amount)}(?= )", ", ".join(amount) + ",", found)
    given = in_single_digits(found.split())
    # The recogniser may write "3/14" or "March 14th" for the same speech.
    forms = (words(reference, language), in_single_digits(said))
    return min(forms, key=lambda expected: Levenshtein.distance(expected, given)), given


def word_errors(reference: str, heard: str, language: str = "en") -> WordErrors:
    expected, found = _compared(reference, heard, language)
    return WordErrors(Levenshtein.distance(expected, found), len(expected))


def standard_word_errors(reference: str, heard: str, language: str = "en") -> WordErrors:
    expected = standard_words(reference, language)
    return WordErrors(Levenshtein.distance(expected, standard_words(heard, language)), len(expected))


def _written_words(text: str, tokens: list[str], language: str) -> tuple[list[str], list[int]]:
    """The words as `text` writes them, and for each of its normalised `tokens` the word that it came from."""
    written = _WRITTEN_WORD.findall(text)
    # Normalising joins some words, as in "twenty one", so each word's own tokens only roughly add up to `tokens`.
    alone = [(token, place) for place, word in enumerate(written) for token in words(word, language)] or [("", 0)]
    places = []
    for block in Levenshtein.opcodes([token for token, _ in alone], tokens):
        start, count = block.src_start, block.dest_end - block.dest_start
        places += [alone[max(start - 1, 0) if block.tag == "insert" else start + n][1] for n in range(count)]
    return written, places


def marked_words(reference: str, heard: str, language: str = "en") -> list[tuple[str, str]]:
    """The recogniser's own words, each marked as right, wrong or extra. A word of the text that it lacks is missing."""
    heard = heard.lower() if heard.isupper() else heard  # A CTC model knows only capitals.
    expected, found = _compared(reference, heard, language)
    text_words, in_text = _written_words(reference, expected, language)
    heard_words, in_heard = _written_words(heard, found, language)
    marks = ["right"] * len(heard_words)
    missing: dict[int, int] = {}  # By a word of the text, how many heard words come before it.
    for edit in Levenshtein.editops(expected, found):
        tag, in_expected, in_found = edit.tag, edit.src_pos, edit.dest_pos
        if tag == "delete":
            missing.setdefault(in_text[in_expected], in_heard[in_found - 1] + 1 if in_found else 0)
        else:
            marks[in_heard[in_found]] = "wrong" if tag == "replace" else "extra"
    marked = list(zip(heard_words, marks, strict=True))
    for word, place in reversed(missing.items()):
        marked.insert(place, (text_words[word], "missing"))
    return marked


def character_errors(reference: str, heard: str, language: str = "en") -> WordErrors:
    """Spaces do not count, so that "Sunday" and "sun day" agree."""
    expected, found = map("".join, _compared(reference, heard, language))
    return WordErrors(Levenshtein.distance(expected, found), len(expected))


def errors_by_kind(reference: str, heard: str, language: str = "en") -> tuple[WordErrors, WordErrors]:
    """The errors among words, and those among digits. A recogniser is least reliable in how it writes numbers."""
    expected, found = _compared(reference, heard, language)

    def among(digits: bool) -> WordErrors:
        wanted, given = ([word for word in side if word[0].isdecimal() == digits] for side in (expected, found))
        return WordErrors(Levenshtein.distance(wanted, given), len(wanted))

    return among(digits=False), among(digits=True)


def total_word_errors(pairs: Iterable[tuple[str, str]]) -> WordErrors:
    counts = [word_errors(reference, heard) for reference, heard in pairs]
    return WordErrors(sum(count.errors for count in counts), sum(count.words for count in counts))


def character_disagreement(reference: str, heard: str, language: str = "en") -> float:
    """From 0 to 1. By characters, so that a misspelt name counts for little and a missing half for much."""
    expected, found = map(" ".join, _compared(reference, heard, language))
    # The constant keeps one slip in a two-word clip from outranking a wrong sentence.
    return Levenshtein.distance(expected, found) / (max(len(expected), len(found)) + 5)
