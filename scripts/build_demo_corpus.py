"""Rebuilds data/demo/pretrain.parquet from the Piper voices. It takes about 20 minutes on two cores."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from gepard_train import console, files, fsq
from gepard_train.audio.codecs import BUILTIN_ID, load_codec
from gepard_train.corpus.readers.huggingface import CODEC_KEY
from gepard_train.corpus.store import LAYERS
from gepard_train.demo import phrases
from gepard_train.demo.piper import VOICES, PiperSpeaker
from gepard_train.resources import shipped

SENTENCES, DRILLS, SPANS = 2_400, 700, 800  # For each voice.
Spoken = tuple[str, str, np.ndarray]  # Speaker, text, tokens.


def speak_and_encode(sentences: int, drills: int, spans: int) -> Iterator[Spoken]:
    codec = load_codec(BUILTIN_ID)
    with console.progress("speaking", (sentences + drills + spans) * len(VOICES), "clips") as bar:
        for number, name in enumerate(VOICES):
            speaker = PiperSpeaker(name, number)
            texts = phrases.training_texts(sentences, number + 1, short_share=0.03)
            for text in texts + phrases.order_drills(drills, number + 11) + phrases.spans(spans, number + 21):
                yield name, text, fsq.pack(codec.encode(speaker.say(text)))
                bar.update()


def write(clips: Iterable[Spoken], path: Path) -> None:
    rows = [
        {"text": text, "speaker": speaker, "encoded_len": tokens.shape[1], **dict(zip(LAYERS, tokens, strict=True))}
        for speaker, text, tokens in clips
    ]
    table = pa.Table.from_pylist(rows).replace_schema_metadata({CODEC_KEY: BUILTIN_ID.encode()})
    with files.atomic_file(path) as scratch:
        parquet.write_table(table, scratch, compression="zstd", compression_level=19)


if __name__ == "__main__":
    write(speak_and_encode(SENTENCES, DRILLS, SPANS), shipped("data", "demo", "pretrain.parquet"))
