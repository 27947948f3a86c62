"""The two marks that a speaker similarity is read between. Each judge has a scale of its own."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path

import numpy as np
from pyarrow import parquet

from gepard_train import fsq
from gepard_train.audio.codecs import BUILTIN_ID, load_codec
from gepard_train.corpus.store import LAYERS, Corpus
from gepard_train.files import shipped
from gepard_train.scoring.panel import Panel
from gepard_train.synthesis.voices import ReferenceVoice

_CLIPS_OF_EACH_STRANGER = 3
_MOST_OWN_CLIPS = 12
_MOST_VOICES = 8


@cache
def _strangers() -> list[tuple[str, np.ndarray]]:
    """The longest clips of the demo's two voices, a woman's and a man's. They are codes of the built-in codec."""
    rows = parquet.read_table(shipped("data", "demo", "pretrain.parquet")).sort_by([("encoded_len", "descending")])
    speakers = np.array(rows["speaker"].to_pylist())
    chosen = np.concatenate([np.flatnonzero(speakers == one)[:_CLIPS_OF_EACH_STRANGER] for one in np.unique(speakers)])
    return [
        (row["speaker"], fsq.unfold(np.array([row[layer] for layer in LAYERS])))
        for row in rows.take(chosen).to_pylist()
    ]


def _distinct(voices: Iterable[ReferenceVoice | None]) -> list[ReferenceVoice]:
    return list(dict.fromkeys(filter(None, voices)))[:_MOST_VOICES]


def other_speakers(panel: Panel, voices: Iterable[ReferenceVoice | None]) -> float | None:
    """The mean similarity of strangers to the references."""
    references = _distinct(voices) if panel.compares_voices else []
    if not references:
        return None
    codec = load_codec(BUILTIN_ID)
    cosines: list[float] = []
    for name, codes in _strangers():
        # The demo trains on these two, and one of them is the default voice of the built-in model.
        others = [voice for voice in references if Path(voice.name).stem != name]
        cosines += panel.similarities(codec.decode(codes), others)
    return float(np.mean(cosines))


def own_recordings(panel: Panel, voices: Iterable[ReferenceVoice | None], corpus: Corpus) -> float | None:
    """The mean similarity of held-out clips, through the codec, to the reference that has their speaker's name."""
    by_name = {voice.name: voice for voice in _distinct(voices) if panel.compares_voices}
    rows = [row for row in corpus.validation_rows if corpus.value(row, "speaker") in by_name][:_MOST_OWN_CLIPS]
    cosines = [
        panel.similarities(panel.codec.decode(corpus.codes(row)), [by_name[corpus.value(row, "speaker")]])
        for row in rows
    ]
    return float(np.mean(cosines)) if cosines else None
