"""Piper's speech as the vocoder's parameters, kept in shards so that a stopped job loses at most one for each core."""

from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from gepard_train import console, files
from gepard_train.audio import vocoder
from gepard_train.audio.writing import write_wav
from gepard_train.builtin.texts import random_text
from gepard_train.cores import usable_cores
from gepard_train.demo.piper import PiperSpeaker
from gepard_train.processes import Spawning, exit_with_parent

TEXTS_IN_A_SHARD = 100
_DEFAULT_VOICE_TEXT = "This is the voice that speaks when nobody has asked for another, and it is glad to help."
# Shards take these in turn. Recognisers understand `ljspeech` better, so she gets more.
_VOICES = ("ljspeech", "ljspeech", "john")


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
