"""The text side of a sequence: `[SOT text EOT] x R [SOS]`."""

from collections.abc import Sequence

from pydantic import NonNegativeInt, PositiveInt

from gepard_train.settings import Settings, Share


class SpecialTokens(Settings):
    start_of_speech: NonNegativeInt
    """The id of the marker before the first frame."""
    end_of_speech: NonNegativeInt
    """Recorded for serving; the stop head does its work."""
    start_of_text: NonNegativeInt
    """The id of the marker before each copy of the text."""
    end_of_text: NonNegativeInt
    """And of the one after it."""
    tts_pad: NonNegativeInt
    """Recorded for serving; packed batches need no padding."""
    tokeniser_length: PositiveInt
    """The number of ids in use. Serving puts the speaker slots after them."""


class Repetition(Settings):
    enabled: bool = False
    """Repeat a short text in the prompt, which keeps the model from losing it."""
    target_text_tokens: PositiveInt = 16
    """Repeat until the copies hold this many tokens."""
    apply_below: PositiveInt = 13
    """Only texts with fewer tokens are repeated."""
    max_repeats: PositiveInt = 8
    """Never more copies than this."""
    mixed_keep_prob: Share = 0.25
    """The share of short rows that training leaves unrepeated."""

    def copies(self, text_tokens: int) -> int:
        if not self.enabled or not 0 < text_tokens < self.apply_below:
            return 1
        return min(-(-self.target_text_tokens // text_tokens), self.max_repeats)


def primary_language(tag: str) -> str:
    """pt, for pt-BR."""
    return tag.replace("_", "-").partition("-")[0].lower()


def tagged(text: str, language: str | None) -> str:
    return f"{language}: {text}" if language else text


def prompt_ids(text_ids: Sequence[int], special: SpecialTokens, copies: int = 1) -> list[int]:
    return [special.start_of_text, *text_ids, special.end_of_text] * copies + [special.start_of_speech]
