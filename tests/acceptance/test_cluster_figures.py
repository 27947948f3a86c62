"""`dataset` on Ray: the same corpus, what a loss costs, and its growth. Times are printed, and judged by the reader."""

import json
from contextlib import chdir
from pathlib import Path

import clusters
import numpy as np
import pyarrow as pa
import pytest
from helpers import column, report, write_audio
from pyarrow import parquet
from test_archives import write_tar

from gepard_train import hub
from gepard_train.audio.reading import read_recording
from gepard_train.corpus.store import Corpus, default_share

pytestmark = pytest.mark.acceptance
_CLIPS_IN_A_TAR = 100
_HOUR = 3_600


def rows(speech):
    """Kathleen, AN4 and the readers: each clip's audio, text and speaker."""
    for folder in (speech / "kathleen", *sorted(path for path in (speech / "readers").iterdir() if path.is_dir())):
        audio = {path.stem: path for path in (folder / "wavs").iterdir()}
        for line in (folder / "metadata.csv").read_text(encoding="utf-8").splitlines():
            name, text = line.split("|")[:2]
            yield audio[name], text, folder.name
    for row in map(json.loads, (speech / "an4/train.jsonl").read_text().splitlines()):
        yield speech / "an4" / row["audio_filepath"], row["text"], row["speaker"]


def timed(*keys):
    command = ("-m", "gepard_train", "dataset", "codec=builtin", *keys)
    return clusters.isolated(clusters.measured, *command, watched=False, seconds=_HOUR)


@pytest.fixture(scope="module")
def plain(speech, tmp_path_factory):
    """The manifest, its corpus without Ray, and what that took."""
    folder = tmp_path_factory.mktemp("plain")
    lines = (json.dumps({"audio": str(audio), "text": text, "speaker": who}) for audio, text, who in rows(speech))
    (manifest := folder / "speech.jsonl").write_text("\n".join(lines))
    with chdir(folder):
        took = timed(f"source={manifest}", "out=corpus")
    return manifest, Corpus(folder / "corpus"), took


def test_what_ray_costs_on_one_machine(plain):
    manifest, corpus, took = plain
    print(f"\n{report(corpus.folder)['hours']} hours. Without Ray: {took}")
    print(f"With ray=local: {timed(f'source={manifest}', 'out=corpus', 'ray=local')}")
    assert Corpus("corpus").fingerprint == corpus.fingerprint


def test_two_nodes_give_the_same_corpus_of_a_manifest(plain):
    manifest, corpus, _ = plain
    keys = {"source": manifest, "out": "corpus", "codec": "builtin"}
    (done,) = clusters.isolated(clusters.on_two_nodes, keys, seconds=_HOUR)
    assert done["status"] == 0, done["said"]
    assert Corpus("corpus").fingerprint == corpus.fingerprint and report(Path("corpus")) == report(corpus.folder)


def test_a_lost_node_and_a_lost_driver_cost_a_shard_each(plain, speech):
    every = list(rows(speech))
    starts = range(0, len(every), _CLIPS_IN_A_TAR)
    for start in starts:
        members = {}
        for number, (audio, text, who) in enumerate(every[start : start + _CLIPS_IN_A_TAR], start):
            labels = json.dumps({"text": text, "speaker": who}).encode()
            members |= {f"{number}{audio.suffix}": audio.read_bytes(), f"{number}.json": labels}
        write_tar(f"in/{start:05d}.tar", members)
    # The manifest's share follows from its number of rows, which tars do not state.
    keys = {"source": "in", "out": "corpus", "codec": "builtin", "validation_share": default_share(len(every))}
    finished = clusters.isolated(clusters.with_losses, keys, 6, 16, seconds=_HOUR)
    begun = clusters.lines("begun.log")
    print(f"\n{len(starts)} shards, of which {finished} were finished at the losses. {len(begun)} were begun.")
    assert Corpus("corpus").fingerprint == plain[1].fingerprint
    assert finished[1] < len(starts) == len(set(begun)) and len(begun) <= len(starts) + 2


def test_two_nodes_give_the_same_corpus_of_untranscribed_recordings(speech):
    by_speaker = {}
    for audio, _, who in rows(speech):
        by_speaker.setdefault(who, []).append(audio)
    for who, count in (("kathleen", 6), ("163", 2), (list(by_speaker)[-1], 5)):
        clips = [np.pad(read_recording(audio).samples, (0, 30_000)) for audio in by_speaker[who][:count]]
        write_audio(Path(f"in/{who}/talk.flac"), np.concatenate(clips))
    whisper = hub.locate("openai/whisper-tiny", "transcriber")  # The namespace cannot download it.
    keys = {"source": "in", "codec": "builtin", "transcriber": whisper, "check": True, "check.recogniser": whisper}
    done = clusters.isolated(clusters.commands, keys | {"out": "plain"}, seconds=_HOUR)
    done += clusters.isolated(clusters.on_two_nodes, keys | {"out": "shared"}, seconds=_HOUR)
    assert [one["status"] for one in done] == [0, 0], done
    print("", *column("shared", "text"), done[1]["said"], sep="\n")
    assert Corpus("plain").fingerprint == Corpus("shared").fingerprint and len(Corpus("shared")) >= 12
    assert Corpus("shared").sources[0]["spoken"] == "en"
    assert column("plain", "disagreement") == column("shared", "disagreement")


def table(count):
    """Each clip is 400 bytes, which `cheap_driver.py` takes for its audio."""
    rng, size = np.random.default_rng(0), 20_000
    for start in range(0, count, size):
        numbers = range(start, start + size)
        columns = {"text": [f"This is sentence {n}, of about the usual length for a clip." for n in numbers]}
        columns |= {"speaker": [f"s{n // 16}" for n in numbers], "audio": [rng.bytes(400) for _ in numbers]}
        Path("in").mkdir(exist_ok=True)
        parquet.write_table(pa.table(columns), f"in/{start:07d}.parquet", row_group_size=2_000)
    return "in"


def manifest(count):
    """Segments of a thousand recordings."""
    for number in range(1_000):
        Path("in").mkdir(exist_ok=True)
        Path(f"in/{number}.wav").write_bytes(np.random.default_rng(number).bytes(400))
    with open("in/list.jsonl", "w") as file:
        for n in range(count):
            row = {"audio": f"{n * 1_000 // count}.wav", "offset": n, "duration": 1, "speaker": f"s{n // 16}"}
            print(json.dumps(row | {"text": f"This is sentence {n}, of about the usual length for a clip."}), file=file)
    return "in/list.jsonl"


@pytest.mark.parametrize("count", [100_000, 1_000_000])
@pytest.mark.parametrize("write", [table, manifest])
def test_many_clips(write, count):
    script = Path(__file__).with_name("cheap_driver.py")
    took = clusters.isolated(
        clusters.measured, script, f"source={write(count)}", "out=corpus", watched=False, seconds=_HOUR
    )
    print(f"\n{count:,} clips in a {write.__name__}: {took}")
    assert len(Corpus("corpus")) == count and took["driver_gb"] < 2
