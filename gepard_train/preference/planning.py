"""Which prompts are spoken in which voices."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from gepard_train import fsq
from gepard_train.audio.codecs import Codec
from gepard_train.corpus.readers.clip import clean
from gepard_train.corpus.readers.folder import Folder
from gepard_train.corpus.readers.text_files import numbered_lines
from gepard_train.corpus.split import text_key
from gepard_train.corpus.store import CORPUS_FILE, NO_SPEAKER, Corpus
from gepard_train.errors import require
from gepard_train.model.sources import Source
from gepard_train.preference.config import SampleConfig
from gepard_train.preference.workspace import Group
from gepard_train.resources import shipped
from gepard_train.synthesis.inputs import MAX_CHARACTERS, REFERENCE_SECONDS, reference_audio

MAX_PROMPTS, MAX_VOICE_FILES = 200_000, 5_000


def read_prompts(name: str | None) -> list[str]:
    path = Path(name).expanduser() if name else shipped("data", "dpo_prompts.txt")
    require(path.is_file(), f"prompts={name} does not exist. Give a text file with one prompt on each line.")
    lines = [(number, clean(line)) for number, line in numbered_lines(path) if not line.startswith("# ")]
    require(0 < len(lines) <= MAX_PROMPTS, f"{path} has {len(lines):,} prompts. Give from 1 to {MAX_PROMPTS:,}.")
    for number, text in lines:
        require(
            text_key(text) and len(text) <= MAX_CHARACTERS,
            f"{path}, line {number}: a prompt needs a word, and at most {MAX_CHARACTERS:,} characters. Correct it.",
        )
    return list(dict.fromkeys(text for _, text in lines))


def _from_corpus(corpus: Corpus, most: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Clips long enough to clone from, going round the speakers so that each is heard."""
    rows = rng.permutation(corpus.training_rows)[: 1_000 * most]
    rows = rows[np.argsort(corpus.index["frames"][rows] < 3 * fsq.FRAME_RATE, kind="stable")]
    turns: dict[int, int] = {}
    ordered: list[tuple[int, int, int]] = []
    for row, speaker in zip(rows, corpus.index["speaker"][rows].tolist(), strict=True):
        turns[speaker] = turn = turns.get(speaker, -1) + 1
        ordered.append((0 if speaker == NO_SPEAKER else turn, len(ordered), row))
    longest = round(REFERENCE_SECONDS * fsq.FRAME_RATE)
    return [corpus.codes(row)[:longest] for _, _, row in sorted(ordered)[:most]]


def read_voices(names: list[str], source: Source, config: SampleConfig, codec: Callable[[], Codec]) -> list[np.ndarray]:
    require(source.config.slots or not names, f"{source.name} was trained without cloning. Leave voices= out.")
    voices: list[np.ndarray] = []
    for name in names:
        path = Path(name).expanduser()
        require(path.exists(), f"voices={name} does not exist. Give a recording, a folder of them, or a corpus.")
        if (path / CORPUS_FILE).is_file():
            corpus = Corpus(path)
            corpus.check_codec(source.config.codec_id, source.name)
            voices += _from_corpus(corpus, config.max_voices, np.random.default_rng(config.seed))
            continue
        recordings = Folder(path).audio if path.is_dir() else [path]
        require(
            0 < len(recordings) <= MAX_VOICE_FILES,
            f"voices={name} holds {len(recordings):,} recordings. Give from 1 to {MAX_VOICE_FILES:,}, or a corpus.",
        )
        voices += [codec().encode(reference_audio(recording)) for recording in recordings]
    return voices


def plan_groups(prompts: list[str], voices: int, config: SampleConfig) -> list[Group]:
    rng, groups = np.random.default_rng(config.seed), []
    for number in rng.permutation(len(prompts))[: config.limit]:
        chosen = rng.permutation(voices)[: config.voices_per_text].tolist() or [None]
        groups += [Group(prompts[number], None if rng.random() < config.null_share else voice) for voice in chosen]
    return groups
