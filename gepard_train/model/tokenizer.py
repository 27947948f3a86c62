"""The text tokenizer: read from a checkpoint, or trained for a model that starts from nothing."""

import json
import tempfile
import unicodedata
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from gepard_train.errors import GepardError, first_line, require, some
from gepard_train.prompt import SpecialTokens, tagged

FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
)
_MARKERS = ("start_of_speech", "end_of_speech", "start_of_text", "end_of_text", "tts_pad")
# A phoneme tokenizer takes milliseconds for a text, and a small corpus meets each of its texts many times.
_REMEMBERED_TEXTS = 20_000
# Unicode's letters, numbers, currency signs and mathematical signs. Punctuation may be lost without harm.
_SPOKEN_CATEGORIES = ("Lu", "Ll", "Lt", "Lo", "N", "Sc", "Sm")
_TAG_MARKS = "<>|~"


class TextTokenizer:
    """Keeps its files as they came, so that an export serves the very tokenizer that training used."""

    def __init__(self, contents: dict[str, bytes], origin: str) -> None:
        self._contents, self._origin = contents, origin
        self._remembered: dict[str, list[int]] = {}

    @classmethod
    def read(cls, folder: Path) -> "TextTokenizer":
        contents = {name: (folder / name).read_bytes() for name in FILES if (folder / name).is_file()}
        require(
            "tokenizer.json" in contents or "vocab.json" in contents,
            f"{folder} has no tokenizer.json. Copy the tokenizer's files from the model that it was made from.",
        )
        return cls(contents, str(folder))

    def save(self, folder: Path) -> None:
        for name, content in self._contents.items():
            (folder / name).write_bytes(content)

    @cached_property
    def _backend(self) -> Any:
        from transformers import AutoTokenizer

        with tempfile.TemporaryDirectory() as folder:
            self.save(Path(folder))
            try:
                # A marker typed by a user is text to speak, not a command to the model.
                return AutoTokenizer.from_pretrained(folder, split_special_tokens=True, trust_remote_code=False)
            except Exception as error:  # The Rust side raises plain Exception.
                raise GepardError(
                    f"The tokenizer in {self._origin} cannot be read ({first_line(error)}). Restore its files."
                ) from error

    @cached_property
    def description(self) -> str:
        """`tokenizer.json`, which a tokenizer that came as a vocabulary and merges has too once it is loaded."""
        return str(self._backend.backend_tokenizer.to_str())

    def described_as(self, description: str) -> "TextTokenizer":
        return TextTokenizer(self._contents | {"tokenizer.json": description.encode()}, self._origin)

    def __len__(self) -> int:
        return len(self._backend)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        if len(self._remembered) > _REMEMBERED_TEXTS:
            self._remembered = {}
        known = self._remembered
        if new := list({text for text in texts if text not in known}):
            known.update(zip(new, self._backend(new, add_special_tokens=False)["input_ids"], strict=True))
        return [list(known[text]) for text in texts]

    def lost_signs(self, text: str, language: str | None = None) -> list[str]:
        """Those that would be said, and that leave no trace in its tokens."""
        signs = [sign for sign in dict.fromkeys(text) if unicodedata.category(sign).startswith(_SPOKEN_CATEGORIES)]
        unknown = {self._backend.unk_token_id}
        encoded = self.encode([tagged(sign, language) for sign in ("", *signs)])
        has_tokens = {
            sign: bool(set(ids) - unknown) and ids != encoded[0] for sign, ids in zip(signs, encoded[1:], strict=True)
        }
        lost = [sign for sign in signs if not has_tokens[sign] and sign not in _TAG_MARKS]
        if letter := next((sign for sign in signs if sign.isalpha() and has_tokens[sign]), None):
            # A silent letter has no token either, but it joins two others into one word, which a space does not.
            apart, *joined = self.encode([tagged(letter + sign + letter, language) for sign in (" ", *lost)])
            lost = [sign for sign, ids in zip(lost, joined, strict=True) if ids == apart or unknown & set(ids)]
        if not lost and not signs and not self.encode([text])[0]:
            lost = list(dict.fromkeys("".join(text.split())))
        return lost

    def check_readable(self, text: str, language: str | None = None) -> None:
        """Refuses a text that the model would get only in part, since it would skip the rest or babble."""
        lost = self.lost_signs(text, language)
        require(
            not lost,
            f"This checkpoint's tokenizer cannot read {some(map(repr, lost), 12)}, in {text[:80]!r}. Write that in "
            "letters that it knows, respell it with lexicon=, or use a checkpoint of that language.",
        )

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._backend.decode(list(ids)))


def train_tokenizer(texts: Iterable[str], size: int) -> tuple[TextTokenizer, SpecialTokens]:
    """Byte-level BPE with at most `size` tokens, markers included. Any text can be encoded with it."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size - len(_MARKERS), min_frequency=4, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    return with_markers(tokenizer)


def with_markers(tokenizer: Tokenizer) -> tuple[TextTokenizer, SpecialTokens]:
    markers = [f"<|{name}|>" for name in _MARKERS]
    tokenizer.add_special_tokens(markers)
    ids: dict[str, Any] = {name: tokenizer.token_to_id(marker) for name, marker in zip(_MARKERS, markers, strict=True)}
    config = {"backend": "tokenizers", "tokenizer_class": "TokenizersBackend", "extra_special_tokens": markers}
    contents = {"tokenizer.json": tokenizer.to_str().encode(), "tokenizer_config.json": json.dumps(config).encode()}
    return TextTokenizer(contents, "memory"), SpecialTokens(**ids, tokeniser_length=tokenizer.get_vocab_size())
