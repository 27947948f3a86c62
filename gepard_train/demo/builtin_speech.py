"""What `checkpoint=builtin` learns from: random English texts, their pronunciations, and Piper's speech of them."""

import re
import string
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from gepard_train import console, files, hub
from gepard_train.audio import vocoder
from gepard_train.audio.writing import write_wav
from gepard_train.cores import usable_cores
from gepard_train.demo.piper import PiperSpeaker
from gepard_train.processes import Spawning, exit_with_parent

# The model reads phonemes, so it needs every sound in many contexts, and no grammar. With random words it also cannot
# guess what comes next, and has to learn to read its prompt.
# BERT's vocabulary has no word with an apostrophe in it.
CONTRACTIONS = (  # noqa: SIM905
    "I'm I'll I've I'd you're you'll you've you'd he's he'll he'd she's she'll she'd it's it'll we're we'll we've we'd "
    "they're they'll they've they'd that's there's here's what's who's where's how's let's don't doesn't didn't isn't "
    "aren't wasn't weren't can't couldn't won't wouldn't shouldn't haven't hasn't hadn't mustn't o'clock"
).split()  # fmt: skip
_WORDS_IN_A_SENTENCE = (1, 2, 3, 4, 5, 6, 6, 7, 7, 8, 8, 9, 9, 10, 10, 11, 12, 13, 14, 16, 18)
_SENTENCES_IN_A_TEXT = (1, 1, 1, 1, 1, 1, 1, 2, 2, 3)
_ENDINGS = ".......??!"
_MOST_WORDS = 24
_COMMA_SHARE = 0.06
_CONTRACTION_SHARE = 0.02
# A stress mark goes with the vowel after it. Diphthongs, long vowels and affricates are one sound each.
_PHONEME = re.compile(r"[ˈˌ]?(?:[aeɔ]ɪ|[aoə]ʊ|tʃ|dʒ|[^ˈˌːʲ \u0300-\u036f])ː?")
_POSSESSIVES = 1_500
TEXTS_IN_A_SHARD = 100
_DEFAULT_VOICE_TEXT = "This is the voice that speaks when nobody has asked for another, and it is glad to help."
# Shards take these in turn. Recognisers understand `ljspeech` better, so she gets more.
_VOICES = ("ljspeech", "ljspeech", "john")


@cache
def common_words() -> list[str]:
    """About 22,000 words, the commonest first. BERT's vocabulary lists them so, after its single letters."""
    tokens = hub.download_file("google-bert/bert-base-uncased", "vocab.txt").read_text(encoding="utf-8").split()
    return ["a", "I", *(token for token in tokens if len(token) > 1 and token.isascii() and token.isalpha())]


@cache
def _word_shares() -> np.ndarray:
    """Zipf's law, which gives unstressed little words about the share that they have in real sentences."""
    weights = 1 / (np.arange(len(common_words())) + 4.0)
    return weights / weights.sum()


def _sentence(length: int, rng: np.random.Generator) -> str:
    words = [common_words()[number] for number in rng.choice(len(common_words()), length, p=_word_shares())]
    words = [str(rng.choice(CONTRACTIONS)) if rng.random() < _CONTRACTION_SHARE else word for word in words]
    body = "".join(word + (", " if rng.random() < _COMMA_SHARE else " ") for word in words[:-1]) + words[-1]
    return body[0].upper() + body[1:] + _ENDINGS[rng.integers(len(_ENDINGS))]


def random_text(rng: np.random.Generator) -> str:
    """Three texts in ten have several sentences, so that the stop head does not learn to stop at the first pause."""
    lengths = rng.choice(_WORDS_IN_A_SENTENCE, rng.choice(_SENTENCES_IN_A_TEXT))
    while lengths.sum() > _MOST_WORDS:
        lengths = (lengths + 1) // 2
    return " ".join(_sentence(length, rng) for length in lengths)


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


class Utterance(NamedTuple):
    voice: str
    text: str
    parameters: np.ndarray  # [steps, vocoder.PARAMETERS]


def _shard_path(folder: Path, number: int) -> Path:
    return folder / f"{number:04d}.npz"


def _speak_shard(folder: Path, number: int) -> None:
    voice = _VOICES[number % len(_VOICES)]
    # A process for each core speaks twice as fast as one process with two threads.
    speaker = PiperSpeaker(voice, seed=number, threads=1)
    rng = np.random.default_rng(number)
    texts = [random_text(rng) for _ in range(TEXTS_IN_A_SHARD)]
    with threadpool_limits(1):
        clips = [vocoder.analyse(speaker.say(text)).astype(np.float16) for text in texts]
    with files.atomic_file(_shard_path(folder, number)) as scratch, scratch.open("wb") as file:
        np.savez(file, voice=voice, texts=texts, steps=[len(clip) for clip in clips], parameters=np.concatenate(clips))


def speak(folder: Path, shards: int) -> None:
    """Makes the shards that `folder` lacks."""
    missing = [number for number in range(shards) if not _shard_path(folder, number).is_file()]
    with (
        ProcessPoolExecutor(usable_cores(), Spawning(), exit_with_parent) as pool,
        console.progress("speaking", shards, "shards", shards - len(missing)) as bar,
    ):
        for _ in pool.map(_speak_shard, repeat(folder), missing):
            bar.update()


def write_default_voice(path: Path) -> None:
    write_wav(path, PiperSpeaker("ljspeech").say(_DEFAULT_VOICE_TEXT))


def utterances(folder: Path, shards: int) -> Iterator[Utterance]:
    for number in range(shards):
        with np.load(_shard_path(folder, number), allow_pickle=False) as shard:
            clips = np.split(shard["parameters"].astype(np.float32), np.cumsum(shard["steps"])[:-1])
            for text, parameters in zip(shard["texts"], clips, strict=True):
                yield Utterance(str(shard["voice"]), str(text), parameters)
