"""The pronouncing dictionary: how Piper's own front end, eSpeak NG, says some 28,000 words."""

import re
import string

from gepard_train import files, hub
from gepard_train.builtin.texts import CONTRACTIONS, common_words
from gepard_train.demo.piper import PiperSpeaker

# A stress mark goes with the vowel after it. Diphthongs, long vowels and affricates are one sound each.
_PHONEME = re.compile(r"[ˈˌ]?(?:[aeɔ]ɪ|[aoə]ʊ|tʃ|dʒ|[^ˈˌːʲ \u0300-\u036f])ː?")
_POSSESSIVES = 1_500


def _words() -> list[str]:
    # GPT-2 marks the start of a word with this letter. It knows inflected forms that BERT lacks.
    pieces = files.read_json(hub.download_file("openai-community/gpt2", "vocab.json"))
    more = [piece[1:] for piece in pieces if re.fullmatch("Ġ[a-z]{4,}", piece)]
    possessives = [f"{word}'s" for word in common_words()[100 : 100 + _POSSESSIVES]]
    words = [*common_words(), *more, *CONTRACTIONS, *possessives, *string.ascii_lowercase, *string.digits, *"%&+@"]
    return sorted({word.lower() for word in words})


def dictionary_lines() -> list[str]:
    speaker = PiperSpeaker("ljspeech", threads=1)
    lines = []
    for word in _words():
        # Between two other words, "the" and "a" take the weak forms that they have in a sentence.
        spoken = speaker.phonemes(f"dog {word} dog").split()[1:-1]
        lines.append(" ".join([word, *_PHONEME.findall("".join(spoken))]))
    return lines
