"""Writes a tokenised corpus of Piper saying runs of common words, from which a small model learns to read English.

The words are drawn at random, so only the text can tell a model what comes next, and most runs are short, so it soon
finds which letters go with which frames.
"""

import argparse
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import chain, repeat
from pathlib import Path

import numpy as np
import soxr
from build_demo_corpus import Spoken, write
from threadpoolctl import threadpool_limits

from gepard_train import console, fsq, hub
from gepard_train.audio.codecs import BUILTIN_ID, load_codec
from gepard_train.demo.piper import PiperSpeaker

VOCABULARY = 12_000
LENGTHS = (1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 10, 12)
# Speaking costs twenty times as much as encoding, so each clip is also played slower and faster, as two more speakers.
SPEEDS = {"low": 0.89, "plain": 1.0, "high": 1.1}
# Two processes speak twice as fast as one with two threads.
SEEDS = (0, 1)


def common_words() -> list[str]:
    """BERT's vocabulary lists whole words by frequency, after its single letters."""
    tokens = Path(hub.download_file("google-bert/bert-base-uncased", "vocab.txt")).read_text(encoding="utf-8").split()
    return ["a", "I", *(one for one in tokens if len(one) > 1 and one.isascii() and one.isalpha())][:VOCABULARY]


def word_runs(count: int, seed: int) -> Iterator[str]:
    words, rng = common_words(), np.random.default_rng(seed)
    # Flatter than English, since the rare words are the ones that teach spelling.
    weights = (np.arange(len(words)) + 12.0) ** -0.9
    for length in rng.choice(LENGTHS, count):
        drawn = [words[number] for number in rng.choice(len(words), (length,), p=weights / weights.sum())]
        cased = [word.title() if place == 0 or rng.random() < 0.04 else word for place, word in enumerate(drawn)]
        yield "".join(word + (", " if rng.random() < 0.05 else " ") for word in cased[:-1]) + cased[-1] + "."


def speak_and_encode(count: int, seed: int) -> list[Spoken]:
    codec, speaker, clips = load_codec(BUILTIN_ID), PiperSpeaker("ljspeech", seed, threads=1), []
    with threadpool_limits(1), console.progress("speaking", count, "texts") as bar:
        for text in word_runs(count, seed):
            audio = speaker.say(text)
            for name, speed in SPEEDS.items():
                clips.append((name, text, fsq.pack(codec.encode(soxr.resample(audio, speed, 1)))))
            bar.update()
    return clips


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="The Parquet file to write.")
    parser.add_argument("--texts", type=int, default=9_000)
    arguments = parser.parse_args()
    with ProcessPoolExecutor(len(SEEDS)) as pool:
        parts = pool.map(speak_and_encode, repeat(arguments.texts // len(SEEDS)), SEEDS)
        write(chain.from_iterable(parts), arguments.out)
