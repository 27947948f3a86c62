"""Where a long clip can be cut in a pause, so that a fine-tune covers the lengths that people will ask for.

Trained on little speech in long clips, a model loses its place in the text. So each draw of such a clip takes one run
of its phrases, with the user's own words for them.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, combinations, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import Levenshtein

from gepard_train import console, files, fsq
from gepard_train.audio import levels, pauses
from gepard_train.corpus.readers.clip import UNSPACED
from gepard_train.corpus.store import Corpus
from gepard_train.text.spoken_words import latin_letters, words

FORMAT_VERSION = 1
CUTS_FILE = "cuts.json"
# A word, or a tag with all its attributes, up to the start of the next one.
_WORD = re.compile(rf"(?:<[^<>]*>|[{UNSPACED}]|[^\s{UNSPACED}]+)\W*?(?:\s+|(?=\w)|$)")
# A corpus with more long clips than this teaches alignment well enough, and hearing them all would take long.
_MOST_CLIPS = 1_000
_SHORTEST_PIECE_FRAMES = round(1.5 * fsq.FRAME_RATE)
# In letters: a cut at any other word must fit what was heard worse by this much.
_CLEAR_LEAD = 2
_MOST_WRONG_SHARE = 0.35


class Cut(NamedTuple):
    character: int  # Where the text after the pause begins.
    end: int  # The frame that ends the speech before the pause.
    start: int  # The first frame of the speech after it.


class Piece(NamedTuple):
    text: slice
    frames: slice


Cuts = Mapping[int, tuple[Cut, ...]]  # By the corpus's row.


def places_in(text: str, phrases: Sequence[str], language: str) -> list[int | None]:
    """For each pause between what was heard, the character of the text that follows it. None where that is in doubt."""
    found = list(_WORD.finditer(text))
    spelt, heard = (
        [latin_letters(words(one, language)) for one in side] for side in ([word[0] for word in found], phrases)
    )
    written, said = "".join(spelt), "".join(heard)
    if len(found) < 2 or Levenshtein.normalized_distance(written, said) > _MOST_WRONG_SHARE:
        return [None] * (len(phrases) - 1)

    def place(pause: int) -> int | None:
        costs = [
            Levenshtein.distance(written[:offset], said[:pause]) + Levenshtein.distance(written[offset:], said[pause:])
            for offset in accumulate(map(len, spelt), initial=0)
        ]
        best, second = np.argsort(costs, kind="stable")[:2]
        is_clear = costs[second] - costs[best] >= _CLEAR_LEAD and 0 < best < len(found)
        return found[best].start() if is_clear else None

    # Where nothing was heard of a phrase, its words may lie on either side of the pause.
    offsets = accumulate(map(len, heard))
    return [place(offset) if all(sides) else None for offset, sides in zip(offsets, pairwise(heard), strict=False)]


def cuts_of(text: str, audio: np.ndarray, transcribe: Callable[..., list[str]], language: str) -> tuple[Cut, ...]:
    spans = pauses.find_clips(levels.window_levels(audio), fsq.SAMPLE_RATE / levels.WINDOW, pauses.PHRASE_PAUSE)
    if len(spans) < 2:
        return ()
    heard = transcribe([audio[start * levels.WINDOW : end * levels.WINDOW] for start, end in spans])
    frames = np.round(np.array(spans) * levels.WINDOW / fsq.SAMPLE_RATE * fsq.FRAME_RATE).astype(int).tolist()
    cuts: list[Cut] = []
    for character, (before, after) in zip(places_in(text, heard, language), pairwise(frames), strict=True):
        if character is not None and (not cuts or character > cuts[-1].character):
            cuts.append(Cut(character, before[1], after[0]))
    return tuple(cuts)


def find_cuts(
    corpus: Corpus,
    over_seconds: float,
    decode: Callable[[np.ndarray], np.ndarray],
    transcribe: Callable[..., list[str]],
    language: str,
) -> Cuts:
    """In the first source, whose language the recogniser listens for."""
    index = corpus.index[corpus.training_rows]
    rows = corpus.training_rows[(index["frames"] > over_seconds * fsq.FRAME_RATE) & (index["source"] == 0)]
    if not 0 < len(rows) <= _MOST_CLIPS:
        return {}
    cuts = {}
    with console.progress("finding the pauses in long clips", len(rows), "clips") as bar:
        for row in rows.tolist():
            if own := cuts_of(corpus.value(row, "text"), decode(corpus.codes(row)), transcribe, language):
                cuts[row] = own
            bar.update()
    return cuts


def write_cuts(run: Path, corpus: Corpus, cuts: Cuts) -> None:
    """Another device might hear other cuts, and a resumed run must go on with the same data."""
    files.write_json(run / CUTS_FILE, {"format_version": FORMAT_VERSION, "corpus": corpus.fingerprint, "cuts": cuts})


def read_cuts(run: Path, corpus: Corpus) -> Cuts:
    if not (run / CUTS_FILE).is_file():
        return {}
    stored = files.read_stamped(run / CUTS_FILE, FORMAT_VERSION)
    rows = stored["cuts"] if stored["corpus"] == corpus.fingerprint else {}
    return {int(row): tuple(Cut(*cut) for cut in cuts) for row, cuts in rows.items()}


@lru_cache(maxsize=_MOST_CLIPS)
def pieces(cuts: tuple[Cut, ...], frames: int) -> tuple[list[Piece], np.ndarray]:
    """Every run of a clip's phrases, the whole clip among them, and the chance of each. Short ones are likelier."""
    edges = [(0, 0, 0), *cuts, (None, frames, frames)]
    runs = [Piece(slice(first[0], last[0]), slice(first[2], last[1])) for first, last in combinations(edges, 2)]
    runs = [run for run in runs if run.frames.stop - run.frames.start >= min(_SHORTEST_PIECE_FRAMES, frames)]
    chances = np.array([run.frames.stop - run.frames.start for run in runs], float) ** -2
    return runs, chances / chances.sum()


def draws_to_cover(cuts: tuple[Cut, ...], frames: int) -> float:
    """How many pieces are as long as the clip, on average."""
    runs, chances = pieces(cuts, frames)
    return frames / float(chances @ [run.frames.stop - run.frames.start for run in runs])
