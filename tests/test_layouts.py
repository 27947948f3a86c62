"""Folders and datasets, each detected by itself and taken all the way to a corpus."""

import json
from pathlib import Path

import datasets
import numpy as np
import pytest
from helpers import cli, column, make_corpus, refusal, report, tokenised_rows, vowel, write_audio, write_parquet

from gepard_train.corpus.config import SourceConfig
from gepard_train.corpus.readers.detect import read_source
from gepard_train.corpus.store import LAYERS, Corpus

ROWS = [("19", "Hello there."), ("19", "It is 5 o'clock."), ("26", "Goodbye.")]


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with open(path, "a", encoding="utf-8") as file:
        file.write(text + "\n")


def audio(path, number):
    return write_audio(Path(path), vowel(number), subtype="PCM_16")


def sidecars(number, who, text):
    audio(f"in/{who}/1/a.b.{number}.wav", number)
    write(f"in/{who}/1/a.b.{number}{['.txt', '.lab', '.normalized.txt'][number]}", text)
    write("in/26/1/a.b.2.original.txt", "Not this one.")
    write(f"in/{who}/1/._a.b.{number}.wav", "litter")


def librispeech(number, who, text):
    audio(f"in/train/{who}/7/{who}-7-{number}.flac", number)
    write(f"in/train/{who}/7/{who}-7.trans.txt", f"{who}-7-{number} {text}")


def vctk(number, who, text):
    audio(f"in/wav48_silence_trimmed/{who}/{who}_{number}_mic1.flac", number)
    write(f"in/txt/{who}/{who}_{number}.txt", text)


def kaldi(number, who, text):
    audio(f"in/audio/{number}.wav", number)
    for name, value in {"wav.scp": f"audio/{number}.wav", "text": text, "utt2spk": who}.items():
        write(f"in/data/train/{name}", f"u{number}\t{value}")


def kaldi_segments(number, who, text):
    if number == 0:
        write_audio(Path("in/long.flac"), np.concatenate([vowel(n) for n in range(3)]))
        write("in/wav.scp", "long long.flac")
    for name, value in {"segments": f"long {number * 0.6} {number * 0.6 + 0.6}", "text": text, "utt2spk": who}.items():
        write(f"in/{name}", f"u{number} {value}")


def nemo_offsets(number, who, text):
    write_audio(Path("in/long.flac"), np.concatenate([vowel(n) for n in range(3)]))
    row = {"audio_filepath": "long.flac", "offset": number * 0.6, "duration": 0.6, "text": text, "speaker": int(who)}
    write("in/manifest.json", json.dumps(row))


def an4(number, who, text):
    audio(f"in/wav/an4_clstk/{who}/an{number}.wav", number)
    write("in/etc/an4_train.fileids", f"an4_clstk/{who}/an{number}")
    write("in/etc/an4_train.transcription", f"<s> {text} </s> (an{number})")


def common_voice(number, who, text):
    audio(f"in/en/clips/{number}.wav", number)
    for name in ("validated", "train", "invalidated"):
        write(f"in/en/{name}.tsv", "client_id\tpath\tsentence\n" * (number == 0) + f"{who}\t{number}.wav\t{text}")


def audiofolder(number, who, text):
    audio(f"in/data/train/{number}.wav", number)
    write(
        "in/data/train/metadata.jsonl",
        json.dumps({"file_name": f"{number}.wav", "transcription": text, "speaker": who}),
    )
    write("in/README.txt", "A line | with a pipe")


def embedded():
    return [
        {"audio": {"bytes": audio("x.wav", n).read_bytes(), "path": None}, "sentence": t, "speaker_id": int(w)}
        for n, (w, t) in enumerate(ROWS)
    ]


def parquet_with_audio(number, who, text):
    write_parquet(Path(f"in/data/train-0000{number}.parquet"), embedded()[number : number + 1])
    write_parquet(Path("in/data/test-00000.parquet"), embedded())


def saved_dataset(number, who, text):
    table = datasets.Dataset.from_list(embedded())
    datasets.DatasetDict(test=table.select([0]), train=table).save_to_disk("in")


@pytest.mark.parametrize(
    "lay_out",
    [
        sidecars,
        librispeech,
        vctk,
        kaldi,
        kaldi_segments,
        nemo_offsets,
        an4,
        common_voice,
        audiofolder,
        parquet_with_audio,
        saved_dataset,
    ],
)
def test_every_layout_gives_the_same_corpus(lay_out):
    for number, (who, text) in enumerate(ROWS):
        lay_out(number, who, text)
        write(
            "plain/metadata.csv",
            "file|speaker|text\n" * (number == 0) + f"{audio(f'plain/{number}.wav', number).name}|{who}|{text}",
        )
    cli("dataset", source="in", out="found", codec="builtin")
    cli("dataset", source="plain", out="expected", codec="builtin")
    assert list(Corpus("found").columns("speaker", "text")) == ROWS and report(Path("found"))["rejected"] == 0
    assert all((Corpus("found").codes(n) == Corpus("expected").codes(n)).mean() > 0.97 for n in range(3))


def test_a_command_in_wav_scp_is_never_run():
    kaldi(0, "a", "Fine.")
    write("in/data/train/wav.scp", "bad touch was-run |")
    write("in/data/train/text", "bad Not fine.")
    cli("dataset", source="in", out="corpus", codec="builtin")
    (row,) = report(Path("corpus"))["rejected_rows"]
    assert (row["reason"], row["line"], Path(row["file"]).name) == ("command in wav.scp", 2, "wav.scp")
    assert not list(Path().rglob("was-run"))


def test_sidecars_without_a_partner_are_reported():
    sidecars(0, "19", "Fine.")
    audio("in/19/1/lonely.wav", 5)
    cli("dataset", source="in", out="corpus", codec="builtin")
    assert report(Path("corpus"))["rejected_by_reason"] == {"no transcript": 1, "missing audio": 1}


def test_a_corpus_opens_in_datasets_and_feeds_back(tmp_path, monkeypatch):
    monkeypatch.setattr("gepard_train.corpus.store._BATCH_ROWS", 4)
    monkeypatch.setattr("gepard_train.corpus.store._SHARD_BATCHES", 2)
    rows = tokenised_rows(30)
    table = datasets.load_from_disk(make_corpus(tmp_path / "first", rows))
    assert table.select_columns(list(rows[0])).to_list() == rows and table.features[LAYERS[0]].feature.dtype == "uint16"
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    table.select(range(1, 30)).save_to_disk("sliced")
    for source, codec, skipped in (("first", "null", 0), ("rows.jsonl", "builtin", 0), ("sliced", "builtin", 1)):
        cli("dataset", source=source, out=f"{source}-again", codec=codec)
        again = Corpus(f"{source}-again")
        assert again.codec_id == "gepard-train/builtin-v1"
        assert [again.tokens(n)[7].tolist() for n in range(len(again))] == [row[LAYERS[7]] for row in rows[skipped:]]
    assert "Codec mismatch" in refusal("dataset", source="first", out="x", codec="nanocodec")


def test_faulty_tokenised_rows_are_named(tmp_path):
    rows = tokenised_rows(7)
    rows[1][LAYERS[2]][1], rows[2]["encoded_len"], rows[3][LAYERS[0]], rows[4][LAYERS[5]][0] = 2_016, 999, [1], -1
    rows[5][LAYERS[1]] = None
    found = report(make_corpus(tmp_path / "corpus", rows))
    assert [(row["line"], row["reason"]) for row in found["rejected_rows"]] == [
        (2, "codes out of range"),
        (3, "lengths disagree"),
        (4, "lengths disagree"),
        (5, "codes out of range"),
        (6, "malformed row"),
    ]
    assert "nano_layer_3 holds 2016" in found["rejected_rows"][0]["detail"] and found["kept"] == 2
    four = write_parquet(tmp_path / "four.parquet", [{k: v for k, v in rows[0].items() if k not in LAYERS[4:]}])
    assert "4 code layers" in refusal("dataset", source=four, out="x")
    four.write_bytes(four.read_bytes()[:-20])
    assert "cut off" in refusal("dataset", source=four, out="x")


def test_several_sources_keep_their_shares_tags_and_speakers(tmp_path):
    new, old = (
        write_parquet(tmp_path / "n.parquet", tokenised_rows(4)),
        write_parquet(tmp_path / "o.parquet", tokenised_rows(9, 1)),
    )
    keys = {"sources.new.path": new, "sources.new.language": "ar", "sources.old.path": old, "sources.old.share": 0.5}
    cli("dataset", keys | {"sources.old.limit": 8}, out="corpus", codec="builtin")
    assert column("corpus", "language") == ["ar"] * 4 + [None] * 8
    assert column("corpus", "speaker")[::4] == ["new/speaker 0", "old/speaker 0", "old/speaker 0"]
    assert [source["share"] for source in Corpus("corpus").sources] == [None, 0.5]
    assert "add up to 1" in refusal("dataset", keys | {"sources.new.share": 0.9}, out="x")


@pytest.mark.parametrize(
    ("name", "clips", "speakers"), [("kathleen", 1_132, 1), ("an4", 948, 74), ("excerpts", 160, 2)]
)
def test_the_human_speech_folders_are_read_whole(speech, name, clips, speakers):
    found = found_in(str(speech / name))
    assert len(found) == clips and len({clip.speaker for clip in found} - {None}) == speakers
    assert all(clip.text and not clip.problem for clip in found)


def found_in(path, **keys):
    return list(read_source(SourceConfig(path=path, **keys)).clips)


@pytest.mark.parametrize("layout", ["manifests", "vctk", "an4", "splits"])
def test_speakers_who_number_their_files_alike_are_never_mixed_up(layout):
    for number, who in enumerate(("ana", "ben")):
        folder = {"manifests": f"in/{who}/wavs", "splits": f"in/{['train-a', 'dev'][number]}/{who}"}.get(
            layout, f"in/wav/{who}"
        )
        audio(f"{folder}/1.wav", number)
        lines = {
            "manifests": {f"in/{who}/metadata.csv": f"1|I am {who}"},
            "vctk": {f"in/txt/{who}/1.txt": f"I am {who}"},
            "an4": {"in/etc/a.fileids": f"{who}/1", "in/etc/a.transcription": f"I am {who} (1)"},
            "splits": {f"{folder}/1.txt": f"I am {who}"},
        }
        for path, line in lines[layout].items():
            write(path, line)
    clips = found_in("in")
    assert len(clips) == 2 and all(c.text == f"I am {c.speaker}" and c.speaker in c.audio.parts for c in clips)
    next(Path("in").rglob("ana/**/1.wav")).unlink()
    assert sorted(clip.problem[0] if clip.problem else clip.text for clip in found_in("in")) == [
        "I am ben",
        "missing audio",
    ]


def test_existing_transcripts_are_neither_replaced_nor_misread():
    audio("in/wavs/1.wav", 0)
    write("in/metadata.csv", "1|Hello.")
    assert "layout=untranscribed" in refusal("dataset", source="in/wavs", codec="builtin")
    assert "split=" in refusal("dataset", source="in", codec="builtin", split="train")
    write("in/wavs/1.txt", "0 46797 She had your suit.")
    assert found_in("in/wavs")[0].problem == ("malformed row", "it holds times; keep only the words")


def test_subsets_and_segments_of_parquet_files():
    audio("in/a.wav", 0)
    for name in ("german", "dutch"):
        write_parquet(Path(f"in/{name}/train-0.parquet"), [{"file": "a.wav", "text": name, "start": 0.1, "end": 0.4}])
    assert [(clip.text, clip.start, clip.end) for clip in found_in("in", subset="dutch")] == [("dutch", 0.1, 0.4)]
