"""Hub names, through the real client."""

import json
from pathlib import Path

import datasets
import pytest
from helpers import column, largest_difference, process, tokenised_rows, vowel, write_audio, write_parquet
from local_hub import COMMIT, Fault, local_hub
from test_archives import write_tar, write_zip

pytestmark = pytest.mark.full


def test_a_hub_dataset_is_streamed_as_far_as_the_limit(tmp_path, monkeypatch):
    for shard in range(3):
        write_parquet(tmp_path / f"repo/data/train-0000{shard}-of-00003.parquet", tokenised_rows(400, shard))
    with local_hub({"someone/tokens": tmp_path / "repo"}, monkeypatch, tmp_path / "home") as hub:
        done = process("inspect", corpus="someone/tokens", limit=30, codec="builtin", out="page.html")
        assert "30 clips" in done.stdout and hub.fetched == {"train-00000-of-00003.parquet"}, done.stderr
        done = process("dataset", source="someone/missing", out="corpus")
        assert done.returncode == 1 and len(done.stderr.splitlines()) == 1 and "someone/missing" in done.stderr


def test_a_hub_dataset_with_audio_needs_no_ffmpeg(tmp_path, monkeypatch):
    rows = [
        {
            "audio": {"bytes": write_audio(Path("a.flac"), vowel(n)).read_bytes(), "path": f"{n}.flac"},
            "text": f"Clip {n}.",
        }
        for n in range(3)
    ]
    table = datasets.Dataset.from_list(rows).cast_column("audio", datasets.Audio())
    table.to_parquet(tmp_path / "repo/data/train-00000-of-00001.parquet")
    with local_hub({"someone/voices": tmp_path / "repo"}, monkeypatch, tmp_path / "home"):
        done = process("dataset", source="someone/voices", codec="builtin", out="corpus")
    assert done.returncode == 0, done.stderr
    assert column("corpus", "id") == ["0.flac", "1.flac", "2.flac"]


def test_a_hub_audiofolder_is_read_as_a_folder(tmp_path, monkeypatch):
    write_audio(tmp_path / "repo/train/a.wav", vowel(0))
    (tmp_path / "repo/train/metadata.csv").write_text("file_name,text\na.wav,Hello.\n")
    with local_hub({"someone/folder": tmp_path / "repo"}, monkeypatch, tmp_path / "home"):
        done = process("dataset", source="someone/folder", codec="builtin", out="corpus")
    assert done.returncode == 0 and column("corpus", "text") == ["Hello."], done.stderr


def test_an_adapter_of_a_hub_checkpoint_records_the_commit(corpus, pretrained, tmp_path, monkeypatch):
    with local_hub({"someone/model": pretrained / "final"}, monkeypatch, tmp_path / "home"):
        done = process(
            "finetune",
            {"trainer.steps": 2, "trainer.previews": 0},
            checkpoint="someone/model",
            corpus=corpus,
            out="run",
        )
    assert done.returncode == 0, done.stderr
    assert json.loads(Path("run/adapter/base.json").read_text())["places"] == [f"someone/model@{COMMIT}"]
    assert 0 < largest_difference("run/final", pretrained) < 0.01


def test_webdataset_zipped_folders_and_a_parquet_manifest(tmp_path, monkeypatch):
    sound = [write_audio(Path(f"{n}.flac"), vowel(n)).read_bytes() for n in range(4)]
    for n, split in enumerate(("train", "train", "test")):
        members = {f"{n}.flac": sound[n], f"{n}.json": json.dumps({"text": f"Clip {n}."}).encode()}
        write_tar(tmp_path / f"shards/{split}/000{n}.tar", members)
        write_audio(tmp_path / f"table/{split}/{n}.flac", vowel(n))
    for split, numbers in (("train", (0, 1)), ("test", (2,))):
        rows = [{"file_name": f"{n}.flac", "text": f"Clip {n}."} for n in numbers]
        write_parquet(tmp_path / f"table/{split}/metadata.parquet", rows)
        write_zip(tmp_path / f"zipped/{split}.zip", {f"{n}.flac": sound[n] for n in numbers})
        (tmp_path / f"zipped/{split}.csv").write_text(
            "file_name,text\n" + "".join(f"{n}.flac,Clip {n}.\n" for n in numbers)
        )
    names = ("shards", "table", "zipped")
    with local_hub({f"someone/{name}": tmp_path / name for name in names}, monkeypatch, tmp_path / "home") as hub:
        for name in names:
            hub.fetched.clear()
            done = process("dataset", source=f"someone/{name}", codec="builtin", out=f"{name}-x", split="dev")
            assert "no split 'dev'" in done.stderr and "train, test" in done.stderr and not hub.fetched
            for split, texts in (("null", ["Clip 0.", "Clip 1."]), ("test", ["Clip 2."])):
                done = process("dataset", source=f"someone/{name}", codec="builtin", out=f"{name}-{split}", split=split)
                assert done.returncode == 0, done.stderr
                assert column(f"{name}-{split}", "text") == texts


def test_each_failure_names_its_cause(pretrained, tmp_path, monkeypatch):
    for subset in ("dutch", "german"):
        write_parquet(tmp_path / f"tables/{subset}/train-0.parquet", tokenised_rows(3))
    configs = "".join(f"- config_name: {name}\n  data_files: {name}/*\n" for name in ("dutch", "german"))
    (tmp_path / "tables/README.md").write_text(f"---\nconfigs:\n{configs}---\n")
    repos = {"someone/model": pretrained / "final", "someone/tables": tmp_path / "tables"}
    with local_hub(repos, monkeypatch, tmp_path / "home") as hub:
        assert "no revision 'v9'" in process("verify", checkpoint="someone/model@v9").stderr
        assert "no such repo" in process("verify", checkpoint="someone/else").stderr
        assert "dutch, german with subset=" in process("dataset", source="someone/tables").stderr
        assert "no split 'dev'" in process("dataset", source="someone/tables", subset="dutch", split="dev").stderr
        assert not any(name.endswith(".parquet") for name in hub.fetched)
        hub.faults.append(Fault("/resolve/", 403, 99, {"X_Error_Code": "GatedRepo"}))
        assert "is gated. Accept its terms" in process("verify", checkpoint="someone/model").stderr


def test_a_mirror_that_lists_only_branches_serves_a_checkpoint(pretrained, tmp_path, monkeypatch):
    with local_hub({"someone/model": pretrained / "final"}, monkeypatch, tmp_path / "home") as hub:
        hub.faults.append(Fault(f"/tree/{COMMIT}", 404, times=100))
        done = process("merge", checkpoint="someone/model", out="merged")
    assert done.returncode == 0 and largest_difference("merged", pretrained / "final") == 0, done.stderr
