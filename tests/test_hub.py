"""Hub names, through the real client."""

import json
from pathlib import Path

import datasets
import pytest
from helpers import column, largest_difference, process, tokenised_rows, vowel, write_audio, write_parquet
from local_hub import COMMIT, local_hub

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
