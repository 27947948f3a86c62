"""Which texts are held out. It depends on the text alone, so a repeated sentence is never on both sides."""

import hashlib
import re
import unicodedata

_USUAL_SHARE, _MOST_ROWS, _FEWEST_ROWS = 0.05, 2_000, 20
# `eval` needs 8 texts for a verdict, and which are held out is a matter of chance.
_ENOUGH_ROWS, _LARGEST_SHARE = 14, 0.15


def text_key(text: str) -> str:
    """The same for texts that differ only in case, spacing or punctuation. Empty if there is nothing to say."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", text).casefold())


def default_share(rows: int | None) -> float:
    """It falls as a corpus grows, which only ever moves texts from validation to training."""
    if rows is not None and rows < _FEWEST_ROWS:
        return 0.0
    share = min(max(_USUAL_SHARE, _ENOUGH_ROWS / (rows or 1_000_000)), _LARGEST_SHARE)
    while share * (rows or 1_000_000) > _MOST_ROWS:
        share /= 2
    return share


def is_held_out(text: str, share: float) -> bool:
    return int.from_bytes(hashlib.blake2b(text_key(text).encode(), digest_size=8).digest()) < share * 2**64
