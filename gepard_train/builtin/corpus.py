"""Writes the tokenised corpus: each of Piper's utterances, said by several pseudo-speakers."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from gepard_train import files, fsq
from gepard_train.audio.builtin import BuiltinCodec
from gepard_train.audio.codecs import BUILTIN_ID
from gepard_train.builtin.pseudo_speakers import PseudoSpeaker
from gepard_train.builtin.speech import Utterance
from gepard_train.corpus.readers.huggingface import CODEC_KEY
from gepard_train.corpus.store import LAYERS

# Far more than the model could learn by heart, so it has to listen to its reference.
_SPEAKERS_FOR_EACH_VOICE = 600
_PLAIN_SHARE = 0.08


class Clip(NamedTuple):
    speaker: str
    text: str
    tokens: np.ndarray  # [8, T]


def by_pseudo_speakers(utterances: Iterable[Utterance], uses: int) -> Iterator[Clip]:
    codec = BuiltinCodec()
    rng = np.random.default_rng(0)
    speakers: dict[str, PseudoSpeaker] = {}
    for voice, text, parameters in utterances:
        for _ in range(uses):
            is_plain = rng.random() < _PLAIN_SHARE
            name = voice if is_plain else f"{voice}-{rng.integers(_SPEAKERS_FOR_EACH_VOICE)}"
            if name not in speakers:
                speakers[name] = PseudoSpeaker(voice) if is_plain else PseudoSpeaker.random(voice, rng)
            yield Clip(name, text, fsq.pack(codec.quantise(speakers[name].say(parameters, rng))))


def write_parquet(clips: Iterable[Clip], path: Path) -> None:
    """In the columns of the tokenised corpora on the Hub, which `dataset` reads."""
    rows = [
        {"text": text, "speaker": speaker, "encoded_len": tokens.shape[1], **dict(zip(LAYERS, tokens, strict=True))}
        for speaker, text, tokens in clips
    ]
    table = pa.Table.from_pylist(rows).replace_schema_metadata({CODEC_KEY: BUILTIN_ID.encode()})
    with files.atomic_file(path) as scratch:
        parquet.write_table(table, scratch, compression="zstd", compression_level=19)
