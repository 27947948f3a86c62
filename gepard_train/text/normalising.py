"""From what is written to what is said."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from gepard_train.errors import require
from gepard_train.prompt import primary_language
from gepard_train.text import markup
from gepard_train.text.english import spoken_english
from gepard_train.text.numbers import engine, spoken_numbers

_TOKEN = re.compile(r"\w+|\S")
# In words and signs. It bounds the work at each word of a text.
LONGEST_ENTRY = 12
_ODD_SPACE = re.compile("[\u00a0\u2009\u202f\t]")
_GAP_BEFORE_A_MARK = re.compile(r" (?=[,.!?;:](?:\s|$))")


def tokens(written: str) -> tuple[str, ...]:
    return tuple(_TOKEN.findall(unicodedata.normalize("NFC", written).replace("’", "'")))


class Lexicon:
    """Whole words match, the longest entry first. An entry in capitals, such as US, matches only capitals."""

    def __init__(self, respellings: Mapping[str, str]) -> None:
        self._exact = {tokens(written): said for written, said in respellings.items()}
        self._in_any_case = {
            tokens(written.lower()): said for written, said in respellings.items() if not written.isupper()
        }
        self._longest = max(map(len, self._exact), default=0)

    def respell(self, text: str) -> str:
        if not self._longest:
            return text
        text = unicodedata.normalize("NFC", text)
        found = list(_TOKEN.finditer(text.replace("’", "'")))
        parts, place, copied = [], 0, 0
        while place < len(found):
            words = tuple(token[0] for token in found[place : place + self._longest])
            length = 1
            for length in range(len(words), 0, -1):
                if said := self._exact.get(words[:length]) or self._in_any_case.get(
                    tuple(map(str.lower, words[:length]))
                ):
                    parts += [text[copied : found[place].start()], said]
                    copied = found[place + length - 1].end()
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

    @classmethod
    def of(cls, normalise: bool | str, tag: str | None, respellings: Mapping[str, str] | None = None) -> "Reader":
        """`normalise` may name the language, for a model that speaks several without a tag."""
        reader = cls(bool(normalise), lexicon=Lexicon(respellings or {}))
        if isinstance(normalise, str):
            return replace(reader.in_language(normalise), keeps_language=True)
        return reader.in_language(tag)

    def in_language(self, tag: str | None) -> "Reader":
        reader = replace(self, language=primary_language(tag)) if tag and not self.keeps_language else self
        if reader.normalises:
            engine(reader.language)  # A language without rules for numbers is refused now, and not at its first number.
        return reader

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
        found = markup.split_at_breaks(text)
        return [(part, self._without_breaks(part)) if isinstance(part, str) else part for part in found]

    def spoken(self, text: str) -> str:
        said = [part[1] for part in self.parts(text) if isinstance(part, tuple)]
        return said[0] if len(said) == 1 else " ".join(" ".join(said).split())


def normalise(text: str, language: str = "en") -> str:
    """The words that will be said: "$5 by 3/14" becomes "five dollars by March fourteenth".

    English is covered in full. In other languages numbers are written out, and markup is dropped.
    """
    require(isinstance(text, str), f"normalise takes a text, and was given {type(text).__name__}.")
    return Reader.of(True, language).spoken(text)
