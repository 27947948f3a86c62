"""A pronouncing dictionary, from a file or from eSpeak NG."""

import re
import shutil
import subprocess
import unicodedata
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import regex

from gepard_train.corpus.readers.text_files import read_lines
from gepard_train.errors import require
from gepard_train.model.phonemes import MARKS, Sound
from gepard_train.prompt import primary_language

_MAX_BYTES = 20_000_000
_LONGEST_WORD = 60
# More words add little to the rules, and learning them takes long.
_MOST_WORDS = 30_000
_ESPEAK = "espeak-ng"


def read_dictionary(path: Path, key: str = "model.pronunciations") -> dict[str, Sound]:
    """Lines of a word and its phonemes, as CMUdict and the Montreal Forced Aligner write them."""
    require(path.is_file(), f"{key}={path} does not exist. Give the path of a pronouncing dictionary.")
    require(path.stat().st_size <= _MAX_BYTES, f"{path} is over 20 MB. Keep its commonest 300,000 words or so.")
    dictionary: dict[str, Sound] = {}
    for number, line in enumerate(read_lines(path, None), 1):
        entry = line.partition(" #")[0].split()
        if not entry or entry[0].startswith((";;;", "#")):
            continue
        word = unicodedata.normalize("NFKC", entry[0]).lower().replace("\u2019", "'")
        # The aligner's dictionaries give probabilities between the word and its phonemes.
        phonemes = tuple(part for part in entry[1:] if not re.fullmatch(r"\d*\.\d+", part))
        require(
            phonemes,
            f"{path}, line {number}: '{line.strip()[:40]}' has no phonemes. Write a word and then its phonemes, with "
            "spaces between them, as in: cat K AE1 T",
        )
        is_word = len(word) <= _LONGEST_WORD and all(unicodedata.category(c)[0] in "LM" or c == "'" for c in word)
        is_sign = len(word) == 1 and word not in MARKS
        if is_word or is_sign:  # Not "read(2)" or "a.m.", which the rules would never meet.
            dictionary.setdefault(word, phonemes)
    require(dictionary, f"{path} holds no words. Write a word and then its phonemes on each line.")
    return dictionary


def words_of(texts: Iterable[str]) -> list[str]:
    """As a dictionary spells them, the commonest first."""
    lowered = (unicodedata.normalize("NFKC", text).lower().replace("\u2019", "'") for text in texts)
    counts = Counter(word for text in lowered for word in regex.findall(r"[\p{L}\p{M}]+(?:'[\p{L}\p{M}]+)*", text))
    return [word for word, _ in counts.most_common(_MOST_WORDS) if len(word) <= _LONGEST_WORD]


def spelt_out(words: Iterable[str]) -> dict[str, Sound]:
    """Each letter is taken for a sound."""
    return {word: tuple(word.replace("'", "")) for word in words}


def from_espeak(words: list[str], language: str) -> dict[str, Sound] | None:
    """None if it does not know the language."""
    require(
        shutil.which(_ESPEAK),
        f"This model reads phonemes, and those of '{language}' come from eSpeak NG, which is not installed. Install "
        f"{_ESPEAK} with apt, brew or conda, or give a dictionary as pronunciations=FILE, or pronunciations=letters.",
    )
    for voice in dict.fromkeys([language.lower().replace("_", "-"), primary_language(language)]):
        # It writes a line for each sentence.
        text = "".join(f"{word}!\n" for word in words)
        command = [_ESPEAK, "-q", "-b", "1", "--ipa", "--sep=_", "-v", voice, "--stdin"]
        said = subprocess.run(command, input=text, capture_output=True, encoding="utf-8", errors="replace")
        lines = [line for line in said.stdout.splitlines() if line.strip()]
        if said.returncode == 0 and len(lines) == len(words):
            # It names the language of a borrowed word, in brackets. Secondary stress is too rare to be learnt.
            sounds = (tuple(re.sub(r"\(.*?\)|[ˌ\u200d-]", "", line).replace("_", " ").split()) for line in lines)
            return {word: sound for word, sound in zip(words, sounds, strict=True) if sound}
    return None
