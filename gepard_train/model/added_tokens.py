"""Giving a trained model the tokens that it lacks: tags such as <laugh>, and the phonemes of a new language.

They take spare rows of the text table, and everything that reads them is in `tokenizer.json`. So the export has the
published shapes, and stock vLLM serves it. Any text without them keeps its ids.
"""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from anyascii import anyascii
from rapidfuzz.distance import Levenshtein
from tokenizers import AddedToken, Tokenizer

from gepard_train.errors import require, some
from gepard_train.model.gepard import Gepard
from gepard_train.model.phonemes import MARKS, SLOT, Sound, checked_rules
from gepard_train.model.tokenizer import TextTokenizer
from gepard_train.prompt import tagged

# While a phoneme tokenizer's rules run, each added letter, sound and tag is one of these rare Han characters. They
# count as letters, and no normalisation changes them.
_FIRST_SPARE = 0x20000
_ANY_SPARE = r"\x{20000}-\x{2a6df}"
# A phoneme that is rarer than this in the dictionary could not be learnt, and is said as the nearest one.
_LEAST_USES = 8
# Rows to leave for tags.
_ROWS_KEPT = 8


def reads_phonemes(tokenizer: TextTokenizer) -> bool:
    return SLOT in tokenizer.description and json.loads(tokenizer.description)["model"]["type"] == "WordLevel"


def _step(pattern: str, content: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


def _nearest(phoneme: str, known: Sequence[str]) -> str:
    def distance(other: str) -> int:
        ours, theirs = (one.lstrip("ˈˌ") for one in (phoneme, other))
        return 4 * Levenshtein.distance(anyascii(ours)[:1], anyascii(theirs)[:1]) + Levenshtein.distance(phoneme, other)

    return min(known, key=distance)


class _PhonemeTokenizer:
    """The description of a tokenizer that `phonemes.py` made, opened to be added to."""

    def __init__(self, tokenizer: TextTokenizer, first_id: int) -> None:
        self._tree = json.loads(tokenizer.description)
        self._steps: list[dict[str, Any]] = self._tree["normalizer"]["normalizers"]
        self._names: list[dict[str, Any]] = self._tree["decoder"]["decoders"]
        self._ids: dict[str, int] = self._tree["model"]["vocab"]
        # The library would otherwise number the markers again, after the new tokens.
        self._ids |= {marker["content"]: marker["id"] for marker in self._tree["added_tokens"]}
        self._first_id = first_id
        self._last_spare = max(_FIRST_SPARE, *map(ord, set(tokenizer.description)))
        # For each new token in turn, the old one whose row it starts from.
        self.starts: list[int] = []

    def _spare(self) -> str:
        self._last_spare += 1
        return chr(self._last_spare)

    def _add(self, name: str, starts: Mapping[str, str]) -> str:
        """Returns its character. It gets a token after each key of `starts`, which is a space or nothing."""
        symbol = self._spare()
        self._names.insert(-1, {"type": "Replace", "pattern": {"String": symbol}, "content": name})
        for space, old in starts.items():
            self._ids[space + symbol] = self._first_id + len(self.starts)
            self.starts.append(self._ids[old])
        return symbol

    def add_tag(self, tag: str) -> None:
        self._steps.insert(0, _step(f"(?i){re.escape(tag)}", f" {self._add(tag, {' ': ','})} "))

    def _phoneme_symbols(self, uses: Counter[str], rows: int) -> dict[str, str]:
        """A phoneme that the model knows keeps its token."""
        names = [one for one in self._names if one.get("content", "").startswith("/")]
        old = {one["content"][1:]: one["pattern"]["String"] for one in names}
        symbols = dict(old)
        for phoneme, count in uses.most_common():
            if phoneme not in symbols and count >= _LEAST_USES and len(self.starts) + 2 <= rows:
                like = old[_nearest(phoneme, list(old))]
                symbols[phoneme] = self._add(f"/{phoneme}", {"": like, " ": f" {like}"})
        return {phoneme: symbols[_nearest(phoneme, list(symbols))] for phoneme in uses}

    def add_language(self, language: str, dictionary: Mapping[str, Sound], rows: int) -> None:
        """In a text that begins with its tag, its letters are swapped for spare ones, which only its own rules read."""
        marker = self._add(f"{language}:", {" ": "."})
        dictionary = {word.replace("'", ""): sound for word, sound in dictionary.items() if word.strip("'")}
        symbols = self._phoneme_symbols(Counter(phoneme for sound in dictionary.values() for phoneme in sound), rows)
        letters = {letter: self._spare() for letter in sorted(set("".join(dictionary)))}
        swapped = str.maketrans(letters)
        rules = checked_rules({word.translate(swapped): sound for word, sound in dictionary.items()}, "pronunciations")
        sounds = {sound: self._spare() for sound in rules}
        letter = f"[{''.join(letters.values())}]"

        first = [_step(rf"\A{re.escape(tagged('', language).lower())}", f"{marker} ")]
        # \G goes on from the last match, and \K keeps what came before the letter.
        first += [
            _step(rf"(?:\A{marker}|\G(?!\A))[^{re.escape(old)}]*\K{re.escape(old)}", new)
            for old, new in letters.items()
        ]
        first.append(_step(f"(?<={letter})['\u2019](?={letter})", ""))
        place = self._steps.index({"type": "Lowercase"}) + 1
        self._steps[place:place] = first

        last = [_step(new, new + SLOT) for new in letters.values()]
        last += [_step(pattern, sounds[sound]) for sound, pattern in rules.items()]
        last.append(_step(letter, ""))
        last += [_step(spare, "".join(symbols[phoneme] for phoneme in sound)) for sound, spare in sounds.items()]
        self._steps[-1:-1] = last

    def description(self) -> str:
        # The step that drops every character which the rules do not know has to let the spare ones by.
        for pattern in (step.get("pattern", {}) for step in self._steps):
            regex = pattern.get("Regex", "")
            if regex.startswith("[^") and regex.endswith(f"{MARKS}]+") and _ANY_SPARE not in regex:
                pattern["Regex"] = f"[^{_ANY_SPARE}{regex[2:]}"
        return json.dumps(self._tree, ensure_ascii=False)


def has_token(tokenizer: TextTokenizer, text: str) -> bool:
    ids = tokenizer.encode([text])[0]
    return len(ids) == 1 and tokenizer.decode(ids).strip() == text.strip()


@torch.no_grad()
def add_tokens(
    model: Gepard, tags: Sequence[str], language: str | None = None, dictionary: Mapping[str, Sound] | None = None
) -> int:
    """Returns how many. A tag starts as half a comma, and a phoneme as the nearest one that the model knows."""
    config, table = model.config, model.decoder.backbone.embed_tokens.weight
    first = config.special_tokens.tokeniser_length
    rows = len(table) - first - config.slots  # vLLM-Omni numbers the speaker slots after the tokens.
    require(
        len(tags) + bool(dictionary) <= rows,
        f"The model's text table has {rows} spare rows, which is too few for the new tokens. Take the rarest tags out "
        "of the transcripts, or add tags=false.",
    )
    if reads_phonemes(model.tokenizer):
        opened = _PhonemeTokenizer(model.tokenizer, first)
        for tag in tags:
            opened.add_tag(tag)
        if language and dictionary:
            opened.add_language(language, dictionary, rows - _ROWS_KEPT)
        description, starts = opened.description(), opened.starts
    else:
        backend = Tokenizer.from_str(model.tokenizer.description)
        # Ids between the tokenizer's last and the first spare row belong to markers that only the config names.
        backend.add_special_tokens([f"<|unused_{n}|>" for n in range(backend.get_vocab_size(), first)])
        backend.add_tokens([AddedToken(tag, lstrip=True, normalized=False) for tag in tags])
        description, starts = backend.to_str(), model.tokenizer.encode([","])[0][-1:] * len(tags)
    model.tokenizer = model.tokenizer.described_as(description)
    require(
        all(ids == [first + number] for number, ids in enumerate(model.tokenizer.encode(tags))),
        f"The checkpoint's tokenizer does not give {some(tags)} the ids after its tokeniser_length of {first}. Restore "
        "the tokenizer that it was trained with, or add tags=false.",
    )
    table[first : first + len(starts)] = table[starts]
    # The other half is noise. A short run moves a row too little for the model to tell tags from commas, or apart.
    generator = torch.Generator().manual_seed(first)
    for row in table[first : first + len(tags)]:
        row.add_(torch.randn(row.shape, generator=generator).to(row) * row.std()).div_(2**0.5)
    special = config.special_tokens.model_copy(update={"tokeniser_length": first + len(starts)})
    model.config = replace(config, special_tokens=special)
    return len(starts)
