"""Memory at the sizes that the docs state. Times are printed, and judged by the reader."""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pytest
import soundfile
from helpers import COMMAND, arguments, column, peak_memory, report, vowel
from judging import verdict_texts
from pyarrow import parquet

from gepard_train.corpus.store import LAYERS

pytestmark = pytest.mark.acceptance


def tokenised(path, rows, frames=40):
    rng, writer, size = np.random.default_rng(0), None, 20_000
    for start in range(0, rows, size):
        columns = {
            "text": [f"Sentence {n}." for n in range(start, start + size)],
            "speaker": [f"s{n // 16}" for n in range(start, start + size)],
        }
        offsets = pa.array(np.arange(size + 1) * frames, pa.int32())
        columns |= {layer: pa.ListArray.from_arrays(offsets, rng.integers(0, 2_016, size * frames)) for layer in LAYERS}
        writer = writer or parquet.ParquetWriter(path, pa.table(columns).schema)
        writer.write_table(pa.table(columns))
    writer.close()
    return path


@pytest.mark.parametrize("rows", [100_000, 1_000_000])
def test_tokenised_rows(rows):
    child, peak = (
        subprocess.Popen([*COMMAND, *arguments("dataset", source=tokenised("rows.parquet", rows), out="corpus")]),
        0,
    )
    started, watched = time.monotonic(), psutil.Process(child.pid)
    while child.poll() is None:
        memory = watched.memory_info()
        peak = max(peak, memory.rss - memory.shared)
        time.sleep(0.2)
    print(f"{rows:,} rows: {time.monotonic() - started:.0f} s, {peak / 1e9:.2f} GB private")
    assert report(Path("corpus"))["kept"] == rows and peak < 2e9


def test_a_three_hour_recording_is_cut_in_under_2_gb():
    sentence = np.pad(vowel(0, 4, 48_000), 24_000)
    with soundfile.SoundFile("long.wav", "w", 48_000, 1) as file:
        for _ in range(3 * 720):
            file.write(sentence)
    script = "import pathlib, gepard_train.audio.pauses as p\n"
    script += "print(sum(1 for _ in p.cut_in_pauses(pathlib.Path('long.wav'))))"
    output, peak = peak_memory([sys.executable, "-c", script])
    Path("long.wav").unlink()
    print(f"Three hours: {output.strip()} clips, {peak:.2f} GB")
    assert int(output) >= 1_080 and peak < 2


def test_the_sampler_at_the_size_of_the_reference_corpus():
    script = """
import time, types, numpy as np
from gepard_train.corpus import store
from gepard_train.corpus.config import ExampleConfig
from gepard_train.corpus.examples import References
from gepard_train.corpus.sampler import Sampler
index, rng = np.zeros(27_600_000, store._INDEX), np.random.default_rng(0)
index["speaker"] = rng.integers(0, 1_700_000, len(index), np.int32)
index["frames"] = rng.integers(20, 400, len(index), np.uint16)
corpus = store.Corpus.__new__(store.Corpus)
corpus.index, corpus.description = index, {"speakers": 1_700_000}
for step in (0, 30_000):
    started = time.monotonic()
    references = References(corpus, ExampleConfig())
    batch = Sampler(len(index), 512, 0, index["speaker"][corpus.training_rows]).batch(step).copy()
    print(f"Step {step}: {time.monotonic() - started:.0f} s")
    assert len(batch) >= 511 and len(set(index["speaker"][batch])) < 230
    del references
"""
    output, peak = peak_memory([sys.executable, "-c", script])
    print(output, f"{peak:.2f} GB")
    assert peak < 2


# Each sentence is a tone of 3 s. The stand-in recogniser is given them in order, and says the next line of the text.
_BOOK = """
import itertools, pathlib, sys, time
import gepard_train, gepard_train.audio.recogniser as recogniser
lines = iter(pathlib.Path("in/book.txt").read_text().splitlines())
class Hearing:
    def __init__(self, *_): pass
    def listen_for(self, language): pass
    def detect_language(self, clips): return "en"
    def transcribe(self, clips, *_): return list(itertools.islice(lines, len(clips)))
recogniser.Recogniser = Hearing
gepard_train.dataset("in", out="corpus", codec="builtin", workers=1, detect_speech=False, speaker="reader")
print(time.process_time())
"""


@pytest.mark.parametrize("hours", [1, 10])
def test_a_book_is_aligned_with_its_recording_in_under_2_gb(hours):
    rng, sounds = np.random.default_rng(0), [vowel(seed, 3, 16_000) for seed in range(50)]
    words = np.array(sorted(filter(str.isalpha, set(" ".join(verdict_texts()).lower().split()))))
    lines = [" ".join(rng.choice(words, 9)) + "." for _ in range(hours * 800)]
    Path("in").mkdir()
    Path("in/book.txt").write_text("\n".join(lines))
    with soundfile.SoundFile("in/book.wav", "w", 16_000, 1) as file:
        for number in range(len(lines)):
            file.write(np.pad(sounds[number % 50] * rng.uniform(0.5, 1), 12_000))
    output, peak = peak_memory([sys.executable, "-c", _BOOK])
    print(f"{hours} hours: {float(output.split()[-1]):.0f} core-seconds, {peak:.2f} GB")
    assert column("corpus", "text") == lines and peak < 2
