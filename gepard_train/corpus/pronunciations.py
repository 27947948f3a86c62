"""Reading a pronouncing dictionary."""

import re
import unicodedata
from pathlib import Path

from gepard_train.corpus.readers.text_files import read_lines
from gepard_train.errors import require
from gepard_train.model.phonemes import MARKS, Sound

_MAX_BYTES = 20_000_000


def read_dictionary(path: Path) -> dict[str, Sound]:
    """Lines of a word and its phonemes, as CMUdict and the Montreal Forced Aligner write them."""
    require(path.is_file(), f"model.pronunciations={path} does not exist. Give the path of a pronouncing dictionary.")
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
        is_word = len(word) <= 60 and all(unicodedata.category(c)[0] in "LM" or c == "'" for c in word)
        is_sign = len(word) == 1 and word not in MARKS
        if is_word or is_sign:  # Not "read(2)" or "a.m.", which the rules would never meet.
            dictionary.setdefault(word, phonemes)
    require(dictionary, f"{path} holds no words. Write a word and then its phonemes on each line.")
    return dictionary
