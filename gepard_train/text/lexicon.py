"""A user's respellings of names and terms."""

import re
import unicodedata
from collections.abc import Mapping

_TOKEN = re.compile(r"\w+|\S")
# In words and signs. It bounds the work at each word of a text.
LONGEST_ENTRY = 12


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
