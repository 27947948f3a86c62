"""From what is written to what is said."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache

import regex

from gepard_train.errors import require
from gepard_train.prompt import primary_language, tagged
from gepard_train.text import markup
from gepard_train.text.english import spoken_english
from gepard_train.text.languages import seems_foreign
from gepard_train.text.numbers import engine, spoken_numbers
from gepard_train.text.sentences import LONGEST

# A number such as 3.5 is one token. Unlike `re`, this library counts the vowel marks of Indic scripts as letters.
_TOKEN = regex.compile(r"\w+(?:(?<=\d)[.,]\d\w*)*|\S")
# In words and signs. It bounds the work at each word of a text.
LONGEST_ENTRY = 12
_UNDETERMINED = "und"  # The tag of ISO 639 for a language that is not known.
_ODD_SPACE = re.compile("[\u00a0\u2009\u202f\t]")
_GAP_BEFORE_A_MARK = re.compile(r" (?=[,.!?;:](?:\s|$))")


def tokens(written: str) -> list[str]:
    """Its words and signs. One that follows white space begins with a space, so that ". Net" is not ".net"."""
    text = unicodedata.normalize("NFC", written).replace("’", "'")
    return [" " * text[one.start() - 1 : one.start()].isspace() + one[0] for one in _TOKEN.finditer(text)]


class Lexicon:
    """Whole words match, the longest entry first. An entry in capitals, such as US, matches only capitals."""

    def __init__(self, respellings: Mapping[str, str]) -> None:
        self._exact = {"".join(tokens(written)).lstrip(): said for written, said in respellings.items()}
        self._in_any_case = {written.lower(): said for written, said in self._exact.items() if not written.isupper()}
        self._longest = max((len(tokens(written)) for written in self._exact), default=0)

    def respell(self, text: str) -> str:
        if not self._longest:
            return text
        text = unicodedata.normalize("NFC", text)
        words, spans = tokens(text), [one.span() for one in _TOKEN.finditer(text)]
        parts, place, copied = [], 0, 0
        while place < len(words):
            length = 1
            for length in range(min(self._longest, len(words) - place), 0, -1):
                written = "".join(words[place : place + length]).lstrip()
                if said := self._exact.get(written) or self._in_any_case.get(written.lower()):
                    start, end = spans[place][0], spans[place + length - 1][1]
                    # An entry that begins or ends in a sign can touch a word, as ".net" does in "ASP.NET".
                    gaps = [" " * text[edge : edge + 1].isalnum() for edge in (start - 1, end)]
                    parts += [text[copied:start], said.join(gaps)]
                    copied = end
                    break
            place += length
        return "".join(parts) + text[copied:]


@dataclass(frozen=True)
class Reader:
    """How a text is read aloud. <spell> and the lexicon always apply, and the rest only if it `normalises`."""

    normalises: bool = False
    language: str = "en"
    lexicon: Lexicon = field(default_factory=lambda: Lexicon({}))
    # Whether the user named the language. Clients send "en" unless told otherwise, which must not overrule that.
    keeps_language: bool = False
    # The most that the model is asked to say at once, in UTF-8 bytes.
    longest: int = LONGEST

    @classmethod
    def of(cls, normalise: bool | str, tag: str | None, respellings: Mapping[str, str] | None = None) -> "Reader":
        """`normalise` may name the language, for a model that speaks several without a tag."""
        reader = cls(bool(normalise), lexicon=Lexicon(respellings or {}))
        if isinstance(normalise, str):
            engine(primary_language(normalise))  # It refuses a language that it has no numbers for.
            return replace(reader.in_language(normalise), keeps_language=True)
        return reader.in_language(tag)

    def in_language(self, tag: str | None) -> "Reader":
        """None leaves it as it is. Without a tag, which is "", English is assumed."""
        return self if tag is None or self.keeps_language else replace(self, language=primary_language(tag or "en"))

    def for_text(self, text: str) -> "Reader":
        """English is only assumed. In a text that belies it, numbers stay as they are written."""
        is_assumed = self.normalises and self.language == "en" and not self.keeps_language
        return replace(self, language=_UNDETERMINED) if is_assumed and seems_foreign(text) else self

    def _without_breaks(self, text: str) -> str:
        # The lexicon comes before the rules, so that a user can overrule any of them.
        said = self.lexicon.respell(markup.spell_out(text, self.language))
        if self.normalises:
            said = markup.without_markup(said, self.language)
            is_english = self.language == "en"
            said = spoken_english(_ODD_SPACE.sub(" ", said)) if is_english else spoken_numbers(said, self.language)
        return text if said == text else _GAP_BEFORE_A_MARK.sub("", " ".join(said.split()))

    def parts(self, text: str) -> list[tuple[str, str] | float]:
        """Each stretch between two <break>s as written and as said, and the seconds of each pause."""
        found, reader = markup.split_at_breaks(text), self.for_text(text)
        return [(part, reader._without_breaks(part)) if isinstance(part, str) else part for part in found]

    def spoken(self, text: str) -> str:
        said = [part[1] for part in self.parts(text) if isinstance(part, tuple)]
        return said[0] if len(said) == 1 else " ".join(" ".join(said).split())


@lru_cache(maxsize=20_000)  # A small corpus meets each of its texts many times.
def training_text(transcript: str, normalise: bool | str, tag: str | None) -> str:
    """What a model is trained to say a clip from: its transcript as `speak` would hand it over, with its tag."""
    spoken = Reader.of(normalise, tag).spoken(transcript) if normalise else transcript
    return tagged(spoken if any(map(str.isalnum, spoken)) else transcript, tag)


def normalise(text: str, language: str = "en") -> str:
    """The words that will be said: "$5 by 3/14" becomes "five dollars by March fourteenth".

    English is covered in full. In other languages plain numbers are written out, and markup is dropped.
    """
    require(isinstance(text, str), f"normalise takes a text, and was given {type(text).__name__}.")
    engine(primary_language(language))  # It refuses a language that it has no numbers for.
    return Reader.of(True, language).spoken(text)
