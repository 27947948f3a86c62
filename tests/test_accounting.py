"""Every file of a source is used or named, and what is structure is never stored as speech."""

import gzip
import json
from pathlib import Path

import av
import numpy as np
import pytest
import soxr
from helpers import column, refusal, report, tokenised_rows, vowel, write_audio, write_parquet
from hypothesis import given
from hypothesis import strategies as st
from test_alignment import HEARD, LINES, built, hearing, record  # noqa: F401
from test_archives import write_zip
from test_layouts import found_in

from gepard_train.audio.decoding import seconds_of
from gepard_train.audio.reading import read_recording
from gepard_train.audio.writing import wav_bytes
from gepard_train.corpus.advice import advice
from gepard_train.corpus.readers import labels, nested
from gepard_train.corpus.store import Corpus
from gepard_train.corpus.survey import survey

TEXTS = ["Hello there, café.", "It is 10: time to go.", "Goodbye for now."]


def write(name, content):
    path = Path("in", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    content = content.encode() if isinstance(content, str) else content
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


def clips(pattern="wavs/{}.wav", first=0, count=3):
    for number in range(first, first + count):
        write_audio(Path("in", pattern.format(number)), vowel(number))


def each(line):
    return "".join(line.format(n=n, text=text) + "\n" for n, text in enumerate(TEXTS))


def json_lines(rows):
    return "\n".join(map(json.dumps, rows))


def unused():
    return {Path(one["file"]).name: one["reason"] for one in report(Path("corpus"))["unused_files"]}


def sheet(rows):
    """An OpenDocument spreadsheet, with a sheet of notes before the rows."""

    def cell(value):
        kind = f'"float" office:value="{value}"' if isinstance(value, int) else '"string"'
        return f"<table:table-cell office:value-type={kind}><text:p>{value}</text:p></table:table-cell>"

    tables = (
        f'<table:table table:name="{name}">'
        + "".join(f"<table:table-row>{''.join(map(cell, row))}</table:table-row>" for row in own)
        + "</table:table>"
        for name, own in {"About": [["Recorded in May"]], "Rows": rows}.items()
    )
    parts = {"mimetype": "application/vnd.oasis.opendocument.spreadsheet", "META-INF/manifest.xml": "<manifest/>"}
    write_zip("sheet.ods", parts | {"content.xml": f"<office:spreadsheet>{''.join(tables)}</office:spreadsheet>"})
    return Path("sheet.ods").read_bytes()


def lhotse_recording(n):
    return {
        "id": f"r{n}",
        "sources": [{"type": "file", "channels": [0], "source": f"/old/wavs/{n}.wav"}],
        "sampling_rate": 22_050,
    }


def supervision(n):
    return {"id": f"s{n}", "recording_id": f"r{n}", "start": 0, "duration": 0.6, "channel": 0, "text": TEXTS[n]}


def task(n):
    results = [[{"type": "textarea", "value": {"text": [text]}}] for text in ("A first try.", TEXTS[n])]
    return {
        "id": n,
        "data": {"audio": f"/data/upload/4/0a1b2c3d-{n}.wav"},
        "annotations": [{"result": one} for one in results],
    }


LISTS = {
    "a spreadsheet": lambda: {"list.ods": sheet([["File", "Text"], *enumerate(TEXTS)])},
    "a spreadsheet with no header": lambda: {"list.ods": sheet([[text, f"{n}.wav"] for n, text in enumerate(TEXTS)])},
    "compressed": lambda: {"list.csv.gz": each("{n}|{text}")},
    "asterisk": lambda: {"a/b/c/list.txt.gz": "; Prompts\n\n" + each("{n}: {text} [a remark]")},
    "festival": lambda: {"etc/txt.done.data": each('( {n} "{text}" )')},
    "pasted from a page": lambda: {"list.txt": each("\x1b[32m{n}:\xa0{text}")},
    "a space": lambda: {"prompts": each("{n}.wav {text}")},
    "an equals sign": lambda: {"prompts.properties": each("{n}={text}")},
    "lhotse's cuts": lambda: {
        "cuts.jsonl.gz": json_lines(
            {"start": 0, "supervisions": [supervision(n)], "recording": lhotse_recording(n)} for n in range(3)
        )
    },
    "lhotse's pair": lambda: {
        "recordings.jsonl.gz": json_lines(map(lhotse_recording, range(3))),
        "supervisions.jsonl.gz": json_lines(map(supervision, range(3))),
    },
    "label studio": lambda: {"project.json": json.dumps(list(map(task, range(3))))},
    "label studio's csv": lambda: {
        "p.csv": "audio,id,transcription\n" + each('/data/upload/4/0a1b2c3d-{n}.wav,7,"{text}"')
    },
    "transcripts' paths": lambda: (
        {"list.csv": each("wavs/{n}.wav,words/t{n}.txt")} | {f"words/t{n}.txt": TEXTS[n] for n in range(3)}
    ),
    "their paths in json": lambda: (
        {
            "list.jsonl": json_lines(
                {"audio_filepath": f"wavs/{n}.wav", "text_filepath": f"t/t{n}.txt"} for n in range(3)
            )
        }
        | {f"t/t{n}.txt": TEXTS[n] for n in range(3)}
    ),
    "their stale paths": lambda: (
        {"list.tsv": "audio\ttranscript_path\n" + each("{n}\tD:\\x\\txt\\{n}.lab")}
        | {f"txt/{n}.lab": TEXTS[n] for n in range(3)}
    ),
    "labels in the texts": lambda: {"list.txt": each("{n}|Speaker 1: {text}")},
    "an stm": lambda: {"all.stm": each("{n} 1 ann 0.0 0.6 <o,f0,female> {text}")},
}


@pytest.mark.parametrize("form", LISTS)
def test_each_list_gives_its_texts_in_its_folder_and_when_it_is_named(form):
    clips()
    for name, content in (lists := LISTS[form]()).items():
        write(name, content)
    assert built() == TEXTS and not unused() and not report(Path("corpus"))["rejected"]
    if "/" not in (name := next(name for name in lists if "recordings" not in name)):
        assert [clip.text for clip in found_in(f"in/{name}")] == TEXTS


def test_a_folder_may_mix_layouts_and_every_file_is_used_or_named(capsys):
    clips(count=4)
    write("metadata.csv", each("{n}|{text}"))
    write("metadata_old.csv", "0|Old.\n3|Taken out.")
    clips("{}.wav", 10, 1)
    write("10.txt", "Beside it.")
    write_zip("in/more.zip", {"20.wav": wav_bytes(vowel(20)), "20.txt": "Zipped."})
    write_zip("in/backup.zip", {"0.wav": Path("in/wavs/0.wav").read_bytes()})
    record("talk.wav", [6, 3])
    write("cover.jpg", b"\xff\xd8\xff")
    write("README.md", "About these.")
    assert sorted(built()) == sorted([*TEXTS, "Beside it.", "Zipped.", HEARD[6], HEARD[3]])
    assert set(unused()) == {"metadata_old.csv", "3.wav", "backup.zip", "cover.jpg", "README.md"}
    said = capsys.readouterr().err
    assert all(name in said for name in unused())


@pytest.mark.parametrize(
    "name", ["talk.doc", "words.7z", "talk.trs", "other.srt", "talk.docx", "cuts.jsonl", "list.csv"]
)
def test_a_file_that_may_hold_the_words_stops_the_transcribing(name):
    record("talk.wav", [6])
    write(
        name,
        {"trs": '<?xml version="1.0"?><Trans/>', "srt": "1", "onl": "", "csv": "file,text"}.get(
            name[-3:], bytes(range(256))
        ),
    )
    assert name in refusal("dataset", source="in", codec="builtin")
    assert built(layout="untranscribed") == [HEARD[6]] and name in unused()


def test_the_files_beside_tables_are_named():
    write_parquet(Path("in/rows.parquet"), tokenised_rows(3))
    clips(count=1)
    assert len(built()) == 3 and set(unused()) == {"0.wav"}


@pytest.mark.parametrize("test", ["test.jsonl", "my_test_list.jsonl", "test/metadata.jsonl"])
def test_a_test_set_is_not_trained_on_unless_it_is_named(test):
    clips()
    clips("held/{}.wav", 3, 1)
    write(test.replace("test", "train"), json_lines({"audio": f"{n}.wav", "text": TEXTS[n]} for n in range(3)))
    write(test, json.dumps({"audio": "held/3.wav", "text": "Held out."}))
    assert built() == TEXTS and "test set" in unused()["3.wav"]
    assert [(clip.text, clip.problem) for clip in found_in(f"in/{test}")] == [("Held out.", None)]


@pytest.mark.parametrize("copies", ["wavs/{}.flac", "flac/{}.flac"])
def test_stale_paths_find_clips_that_are_there_in_two_formats(copies):
    clips()
    clips(copies)
    write("metadata.csv", each("/old/wavs/{n}.wav|{text}"))
    assert built() == TEXTS and set(unused()) == {"0.flac", "1.flac", "2.flac"}


def test_durations_are_not_texts():
    clips()
    write("metadata.csv", "0.wav|yes|1.00\n1.wav|yes|0.95\n2.wav|no|1.00")
    assert [(clip.text, clip.speaker) for clip in found_in("in")] == [("yes", "in"), ("yes", "in"), ("no", "in")]
    for content in ("0|yes|1000\n1|yes|950\n2|no|990", "0|1.00\n1|0.95"):
        write("metadata.csv", content)
        assert "columns=" in refusal("dataset", source="in", codec="builtin")


@pytest.mark.parametrize("sides", [(0, 1), (1, 2), ("left", "right")])
def test_each_row_comes_from_its_own_channel(sides):
    write_audio(Path("in/call.wav"), np.stack([vowel(0), vowel(1) / 5], 1))
    write(
        "calls.jsonl",
        json_lines({"audio": "call.wav", "channel": side, "text": TEXTS[n]} for n, side in enumerate(sides)),
    )
    assert built() == TEXTS[:2] and len(set(column("corpus", "speaker"))) == len(set(column("corpus", "id"))) == 2
    assert np.subtract(*column("corpus", "speech_db")) > 10


@pytest.mark.parametrize(
    ("ending", "form", "codec", "rate"),
    [("g722", "g722", "g722", 16_000), ("alaw", "alaw", "pcm_alaw", 8_000), ("sln16", "s16le", "pcm_s16le", 16_000)],
)
def test_telephony_audio_has_its_endings_rate(ending, form, codec, rate):
    frame = av.AudioFrame.from_ndarray(vowel(0, 1, rate)[None], "flt", "mono")
    frame.rate = rate
    with av.open(f"a.{ending}", "w", form) as file:
        stream = file.add_stream(codec, rate, layout="mono")
        file.mux([*stream.encode(frame), *stream.encode(None)])
    heard = read_recording(Path(f"a.{ending}"))
    spectra = [np.abs(np.fft.rfft(samples, 22_050)) for samples in (heard.samples, vowel(0, 1))]
    assert heard.original_rate == rate and len(heard.samples) == 22_050 and np.corrcoef(spectra)[0, 1] > 0.99


def test_any_number_of_joined_wavs_is_read_whole():
    Path("joined.wav").write_bytes(wav_bytes(vowel(0, 0.01)) * 1_200)
    assert len(read_recording(Path("joined.wav")).samples) == 1_200 * 220
    assert seconds_of(Path("joined.wav")) == pytest.approx(1_200 * 220 / 22_050, abs=0.01)


def test_long_silence_is_cut_and_short_silence_stays():
    for number, (before, after) in enumerate([(2, 0.1), (0.1, 3), (0.4, 0.4)]):
        write_audio(Path(f"in/{number}.wav"), np.pad(vowel(number, 1), (round(before * 22_050), round(after * 22_050))))
    write("metadata.csv", each("{n}|{text}"))
    built()
    assert [frames / 21.5 for frames in column("corpus", "encoded_len")] == pytest.approx([1.35, 1.35, 1.8], abs=0.07)


def test_narrow_band_audio_and_cut_words_are_named(capsys):
    hiss = np.random.default_rng(0).normal(0, 0.01, 13_230)
    whole = np.pad(vowel(0) + hiss, 2_000)
    through_a_telephone = soxr.resample(soxr.resample(whole, 22_050, 8_000), 8_000, 22_050)
    for number, samples in enumerate([whole, through_a_telephone, whole[:9_000]]):
        write_audio(Path(f"in/{number}.wav"), samples)
    write("metadata.csv", each("{n}|{text}"))
    for _ in range(2):
        built()
        assert (report(Path("corpus"))["narrowband"], report(Path("corpus"))["ends_abruptly"]) == (["1"], ["2"])
    for said in (capsys.readouterr().err, " ".join(advice(survey(Corpus("corpus"))))):
        assert "sound dull: 1." in said and "last words: 2." in said


def test_a_shifted_manifest_is_refused_with_no_recogniser():
    lengths = np.random.default_rng(0).integers(2, 9, 24)
    for number, length in enumerate(lengths):
        write_audio(Path(f"in/{number}.wav"), vowel(number, length / 10))
    write("metadata.csv", "\n".join(f"{n}|{'word ' * length}" for n, length in enumerate(np.roll(lengths, 1))))
    assert "shifted" in refusal("dataset", source="in", codec="builtin", out="corpus") and not Path("corpus").exists()
    write("metadata.csv", "\n".join(f"{n}|{'word ' * length}" for n, length in enumerate(lengths)))
    assert len(built()) == 24


JSON = st.recursive(
    st.none() | st.integers(0, 2) | st.text("a", max_size=1),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(
                [
                    "supervisions",
                    "start",
                    "duration",
                    "recording_id",
                    "recording",
                    "data",
                    "annotations",
                    "result",
                    "value",
                ]
            ),
            inner,
        )
    ),
    max_leaves=8,
)


@given(JSON)
def test_no_nested_record_crashes_its_reader(record_):
    assert list(nested.rows_in(record_, {}))


@given(
    st.lists(st.text("abc ,.", min_size=1).map(lambda text: f"We{text}x"), min_size=3, max_size=6),
    st.sampled_from(["{}: ", "[{}] ", ">> {}: ", "{} (0:07): "]),
)
def test_labels_come_off_and_no_word_is_lost(texts, form):
    texts = [" ".join(text.split()) for text in texts]
    names = [("Ann", "Dr. Li")[n % 2] for n in range(len(texts))]
    assert labels.turns([form.format(name) + text for name, text in zip(names, texts, strict=True)]) == list(
        zip(names, texts, strict=True)
    )
    assert labels.turns(texts) == [(None, text) for text in texts]
