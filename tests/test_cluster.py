"""`dataset ray=`, sources at a URL, and `min_quality`. The quick tests share out the jobs without Ray."""

import io
import json
import pickle
import threading
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import clusters
import fsspec
import numpy as np
import pyarrow as pa
import pytest
import soundfile
from helpers import WORDS, cli, column, need, refusal, report, tokenised_row, vowel, write_parquet
from pyarrow import parquet
from test_archives import write_tar
from toy_speech import spoken, use_toy_judges

from gepard_train.audio.builtin import BuiltinCodec
from gepard_train.corpus import cluster, encoding, machine
from gepard_train.corpus.clip_list import read_clip_list
from gepard_train.corpus.cluster import Cluster
from gepard_train.corpus.store import Corpus
from gepard_train.corpus.workers import Step, Workers
from gepard_train.stages.fingerprints import by_content, named_inputs

ON_RAY = {"ray": "local"}


class Elsewhere(Workers):
    """As on a cluster, the work and each job are copies, and the jobs finish out of order."""

    def results(self, step, work, jobs):
        work = pickle.loads(pickle.dumps(work))
        for place, job in reversed(list(enumerate(jobs))):
            yield place, pickle.loads(pickle.dumps(work(pickle.loads(pickle.dumps(job)), lambda _: None)))


@pytest.fixture
def without_ray(monkeypatch):
    monkeypatch.setattr("gepard_train.corpus.building.connected", lambda *_: nullcontext(Elsewhere()))
    monkeypatch.setattr("gepard_train.corpus.config.find_spec", lambda _: True)
    monkeypatch.setattr("gepard_train.corpus.finished._ENOUGH_JOBS", 2)
    monkeypatch.setattr("gepard_train.corpus.finished._USUAL_ROWS", 4)
    monkeypatch.setattr("gepard_train.corpus.readers.huggingface._ROWS_IN_A_PART", 4)


def sound(number, seconds=0.2):
    soundfile.write(buffer := io.BytesIO(), vowel(number, seconds), 22_050, format="WAV")
    return buffer.getvalue()


def rows():
    """Each is a name, a text, a speaker and audio. The last four are a duplicate, and three that cannot be used."""
    good = [(f"{n:02d}", f"This is clip {n}, in a cafÃ©.", f"s{n % 3}", sound(n)) for n in range(12)]
    bad = [("copy", "Again.", sound(0)), ("noise", "Hi.", b"no audio"), ("mute", "", sound(20)), ("cut", "Hi.", b"")]
    return good + [(name, text, "s0", audio) for name, text, audio in bad]


def manifest(every):
    for name, _, _, audio in every:
        Path("in").mkdir(exist_ok=True)
        if not (path := Path(f"in/{name}.wav")).exists():
            path.write_bytes(audio)
    lines = [json.dumps({"audio": f"{name}.wav", "text": text, "speaker": who}) for name, text, who, _ in every]
    Path("in/metadata.jsonl").write_text("\n".join(lines))


def tars(every, size=4, first=0):
    for start in range(0, len(every), size):
        members = {}
        for name, text, who, audio in every[start : start + size]:
            members |= {f"{name}.wav": audio, f"{name}.json": json.dumps({"text": text, "speaker": who}).encode()}
        write_tar(f"in/{first + start // size:03d}.tar", members)


def tables(every):
    Path("in").mkdir()
    table = pa.Table.from_pylist([{"text": text, "speaker": who, "audio": audio} for _, text, who, audio in every])
    for number in range(2):
        parquet.write_table(table[9 * number : 9 * number + 9], f"in/{number}.parquet", row_group_size=2)


def built(out, keys=None, source="in"):
    cli("dataset", {"codec": "builtin", "workers": 1} | (keys or {}), source=source, out=out)
    return report(Path(out))


def assert_alike(first, second):
    for name in ("data-00000.arrow", "index.npy", "corpus.json"):
        assert Path(first, name).read_bytes() == Path(second, name).read_bytes(), name
    assert report(Path(first)) | {"newly_encoded": 0} == report(Path(second)) | {"newly_encoded": 0}
    assert read_clip_list(Corpus(first)) == read_clip_list(Corpus(second))


@pytest.mark.parametrize("write", [manifest, tars, tables])
def test_shards_give_the_ordinary_corpus(without_ray, write):
    write(rows())
    assert built("plain")["rejected"] == 4
    listed = read_clip_list(Corpus("plain"))
    edits = [
        {"clip": listed[1].id, "text": "Corrected.", "audio": listed[1].audio_digest},
        {"clip": listed[2].id, "text": "Of another take.", "audio": "0" * 16},
        {"clip": listed[3].id, "drop": True},
        {"clip": listed[-1].id, "text": "It had no text."},
    ]
    Path("edits.jsonl").write_text("\n".join(map(json.dumps, edits)))
    for keys in ({}, {"edits": "edits.jsonl", "speaker": "Ann"}, {"limit": 6}):
        built("plain", keys), built("shared", keys | ON_RAY)
        assert_alike("plain", "shared")
        assert ("Corrected." in column("shared", "text")) == ("edits" in keys)


def test_only_what_is_missing_or_has_changed_is_encoded_again(without_ray):
    every = rows()[:12]
    tars(every[:8])
    assert [built("corpus", ON_RAY)["newly_encoded"] for _ in range(2)] == [8, 0]
    tars(every[8:], first=2)
    assert built("corpus", ON_RAY)["newly_encoded"] == 4
    tars([("new", "Another.", "s0", sound(30))], first=1)
    assert built("corpus", ON_RAY)["newly_encoded"] == 1 and len(Corpus("corpus")) == 9
    first, *_ = shards = list(Path(".corpus.shards").iterdir())
    first.write_bytes(b"damaged")
    assert len(shards) == 3 and f"{first.name} cannot be read" in refusal(
        "dataset", ON_RAY, source="in", out="corpus", codec="builtin"
    )


def test_a_new_row_or_recording_in_a_list_costs_only_its_own_shard(without_ray):
    every = [(f"{n:02d}", "Hello.", "s", sound(n)) for n in range(20)]
    manifest(every[1:])
    built("shared", ON_RAY)
    manifest([(name, "Changed.", who, audio) for name, _, who, audio in every])
    assert 0 < built("shared", ON_RAY)["newly_encoded"] < 10
    Path("in/19.wav").write_bytes(sound(99, 0.3))
    assert 0 < built("shared", ON_RAY)["newly_encoded"] < 10
    built("plain")
    assert_alike("plain", "shared")


def test_a_node_that_cannot_see_the_recordings_rejects_none(without_ray, monkeypatch):
    def unmounted(self, step, work, jobs):
        Path("in").rename("away")
        yield 0, work(jobs[0], lambda _: None)

    manifest(rows()[:3])
    monkeypatch.setattr(Elsewhere, "results", unmounted)
    assert "cannot read in/00.wav" in refusal("dataset", ON_RAY, source="in", out="corpus", codec="builtin")
    assert not list(Path(".corpus.shards").iterdir())


def test_the_check_hears_each_shard_once(without_ray, monkeypatch):
    use_toy_judges(monkeypatch)
    texts = [[WORDS[(n + step) % 12] for step in (0, 2, 5, 7)] for n in range(12)]
    table = [tokenised_row(" ".join(words), spoken(words, 1), "s") for words in texts]
    table[2]["text"], table[5]["text"] = "A completely different sentence about gulls.", table[5]["text"] + " yes"
    table[4]["encoded_len"] = 99
    write_parquet(Path("in/rows.parquet"), table)
    built("plain", {"check": True})
    assert built("shared", ON_RAY | {"check": True})["rejected_by_reason"]["wrong transcript"] == 1
    assert_alike("plain", "shared")
    assert np.flatnonzero(column("shared", "disagreement")).tolist() == [3]
    monkeypatch.setattr("gepard_train.audio.recogniser.Recogniser", None)
    assert built("shared", ON_RAY | {"check": True, "check.max_disagreement": 0})["kept"] == 9


@pytest.mark.parametrize("where", [{}, ON_RAY])
def test_another_threshold_of_quality_needs_no_second_hearing(without_ray, monkeypatch, where):
    rated = []
    judge = SimpleNamespace(rate=lambda samples: rated.append(1) or len(samples) / 2_205)
    monkeypatch.setattr("gepard_train.audio.quality.Dnsmos", lambda: judge)
    encoding.release_models()
    manifest([(str(tenths), "Hello.", "s", sound(tenths, tenths / 10)) for tenths in (2, 3, 4)])
    assert built("corpus", where)["newly_encoded"] == 3 and not rated
    for least, scores in ((3.5, [4]), (3, [3, 4]), (0, [2, 3, 4])):
        found = built("corpus", where | {"min_quality": least})
        assert column("corpus", "dnsmos") == scores and (found["newly_encoded"], len(rated)) == (0, 3)
        assert [row["reason"] for row in found["rejected_rows"]] == ["low quality"] * (3 - len(scores))
    assert built("best", where | {"min_quality": 3}, source="corpus")["kept"] == 2 and len(rated) == 3
    built("unrated")
    assert "no score" in refusal("dataset", where, source="unrated", min_quality=3, out="none")
    encoding.release_models()


@pytest.mark.parametrize(
    ("write", "ending"), [(tars, ""), (tars, "/*.tar"), (tables, "/"), (manifest, "/metadata.jsonl")]
)
def test_a_source_at_a_url_gives_what_it_gives_on_disk(without_ray, tmp_path, write, ending):
    write(rows())
    root = f"/{tmp_path.name}/in"
    store = fsspec.filesystem("memory")
    store.put("in", root, recursive=True)
    url = f"memory:/{root}{ending}"
    built("plain"), built("fetched", source=url), built("shared", ON_RAY, source=url)
    assert Corpus("plain").fingerprint == Corpus("fetched").fingerprint == Corpus("shared").fingerprint
    assert column("plain", "id") == column("shared", "id") and Corpus("shared").sources[0]["name"] == "in"
    assert built("shared", ON_RAY, source=url)["newly_encoded"] == 0
    before = by_content({"source": [url]})
    store.pipe(store.glob(f"{root}{ending if ending[1:] else '/*'}")[0], b"changed")
    assert by_content({"source": [url]}) != before and not list(named_inputs({"source": [url]}))


def test_mistakes_are_named(monkeypatch):
    assert "cannot be read" in refusal("dataset", source="memory://nothing/here", codec="builtin")
    assert "HOST:PORT" in refusal("dataset", source="in", ray="head")
    monkeypatch.setattr("gepard_train.corpus.config.find_spec", lambda _: None)
    assert "the 'ray' extra" in refusal("dataset", source="in", ray="local")


def test_a_gpu_gets_batches_while_threads_decode(monkeypatch):
    batches, decoders = [], set()
    own = encoding.checked_recording

    class OnADevice(BuiltinCodec):
        def encode_together(self, clips):
            batches.append(len(clips))
            return super().encode_together(clips)

    manifest(rows())
    built("plain")
    monkeypatch.setattr(encoding, "load_codec", lambda *_: OnADevice())
    monkeypatch.setattr(encoding, "checked_recording", lambda *a: decoders.add(threading.current_thread()) or own(*a))
    monkeypatch.setattr(machine, "_worker_devices", lambda *_: ["cuda"])
    monkeypatch.setattr(encoding, "GPU_BATCH", 4)
    built("batched")
    assert_alike("plain", "batched")
    assert max(batches) == 4 and sum(batches) == 13 and threading.main_thread() not in decoders


@pytest.mark.parametrize(
    ("step", "workers", "expected"),
    [
        (Step("", "", uses_gpu=True), None, (16, {"num_cpus": 1, "num_gpus": 0.5})),
        (Step("", "", uses_gpu=True), 8, (8, {"num_cpus": 1, "num_gpus": 1})),
        (Step("", "", has_model=True), None, (16, {"num_cpus": 8})),
        (Step("", ""), None, (128, {"num_cpus": 1})),
    ],
)
def test_actors_fill_the_nodes_that_are_alive(step, workers, expected):
    resources = [(True, {"CPU": 64, "GPU": 8}), (True, {"CPU": 64}), (False, {"CPU": 64, "GPU": 8}), (True, {})]
    ray = SimpleNamespace(nodes=lambda: [{"Alive": alive, "Resources": own} for alive, own in resources])
    assert Cluster(ray, Path("mark"), workers)._actors(step) == expected


def test_an_actor_refuses_a_disk_of_its_own_and_a_job_that_keeps_killing_workers():
    def dying(job, tick):
        raise SystemExit

    def mistake():
        driver = cluster._Driver(str(Path.cwd()), {}, Path("out/driver/mark"))
        done = cluster._Actor(Step("encoding", ""), dying, driver)({"place": 3, "job": pickle.dumps(None)})
        return pickle.loads(done["done"])[1]

    assert "does not see out" in mistake()
    Path("out/driver/mark").mkdir(parents=True)
    for _ in range(5):
        with pytest.raises(SystemExit):
            mistake()
    assert "5 workers died on one job while encoding" in mistake()


@pytest.mark.full
def test_ray_on_this_machine_gives_the_ordinary_corpus_and_reaches_nothing_outside():
    need("ray")
    manifest(rows())
    keys = {"source": "in", "codec": "builtin", "min_quality": 0, "limit": 3}
    (done,) = clusters.isolated(clusters.commands, keys | ON_RAY | {"out": "shared"})
    assert done["status"] == 0 and "Traceback" not in done["said"], done["said"]
    built("plain", {"min_quality": 0, "limit": 3})
    assert Corpus("plain").fingerprint == Corpus("shared").fingerprint
    assert column("shared", "dnsmos") == pytest.approx(column("plain", "dnsmos"), abs=1e-4)


def many_tars(count):
    tars([(f"{n:03d}", f"Clip {n}.", f"s{n % 3}", sound(n, 3)) for n in range(20 * count)], 20)
    built("plain")
    return {"source": "in", "codec": "builtin", "out": "shared"}


@pytest.mark.full
def test_a_lost_node_costs_one_shard():
    need("ray")
    assert clusters.isolated(clusters.with_a_lost_node, many_tars(12), 5) == 0
    assert_alike("plain", "shared")
    assert 12 <= len(clusters.lines("begun.log")) <= 13


@pytest.mark.acceptance
def test_the_slurm_script_starts_ray_and_the_job():
    assert clusters.isolated(clusters.under_slurm, many_tars(2)) == 0
    assert_alike("plain", "shared")
