"""Each row's fate: its tokens, or the reason that it is rejected."""

import hashlib
import re
from dataclasses import replace

import ftfy

from gepard_train import fsq
from gepard_train.audio.reading import BadAudio
from gepard_train.corpus.config import AudioConfig
from gepard_train.corpus.encoding import duration_problem
from gepard_train.corpus.readers.clip import Clip, clean
from gepard_train.corpus.store import Encoded, text_key

MAX_TEXT_CHARACTERS = 4_000
# What a conversion leaves for characters that it cannot write: U+FFFD, a surrogate, or question marks within words.
_LOST_CHARACTERS = re.compile(r"[\ufffd\ud800-\udfff]|(?<!\S)\?{2,}[.,!]? \?{2,}|[a-z]\?[a-z].*[a-z]\?[a-z]")
Outcome = tuple[Clip, Encoded | None]


def text_problem(text: str) -> tuple[str, str] | None:
    if not text:
        return "empty text", "write its transcript, or remove the row"
    if len(text) > MAX_TEXT_CHARACTERS:
        return "text too long", f"{len(text):,} characters, over {MAX_TEXT_CHARACTERS:,}; cut the clip into sentences"
    if not text_key(text):
        return "no words", f"the transcript is '{text[:40]}'; write what is said, or remove the row"
    if _LOST_CHARACTERS.search(text):
        return "garbled text", "it holds characters that were lost in an earlier conversion; type them again"
    return None


class Screening:
    """It sees the rows of every source in order, before and after the work on their audio."""

    def __init__(self, config: AudioConfig) -> None:
        self._config = config
        self._kept: set[int] = set()
        self.repaired: list[Clip] = []

    def before(self, clip: Clip) -> Clip:
        """With its problem, if that can be told without its audio."""
        # UTF-8 that some program read as another encoding, and saved again.
        if not clip.text.isascii() and (text := clean(ftfy.fix_encoding(clip.text))) != clip.text:
            clip = replace(clip, text=text)
            self.repaired.append(replace(clip, audio=None, tokens=None))
        problem = clip.problem or text_problem(clip.text)
        if not problem and clip.tokens is not None:
            problem = duration_problem(clip.tokens.shape[1] / fsq.FRAME_RATE, self._config)
        return clip.rejected(*problem) if problem else clip

    def after(self, clip: Clip, result: Encoded | BadAudio | None) -> Outcome:
        """`result` is what became of its audio, if it has any."""
        if clip.problem:
            return clip, None
        if isinstance(result, BadAudio):
            return clip.rejected(result.reason, result.detail), None
        if clip.tokens is not None:
            result = Encoded(clip.tokens, dnsmos=clip.dnsmos)
        assert result is not None
        content = result.audio_key.encode() if result.audio_key else result.tokens.tobytes()
        identity = int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())
        if identity in self._kept:
            return clip.rejected("duplicate", "an earlier row has the same audio"), None
        self._kept.add(identity)
        return clip, result
