"""One list of recordings, in every spelling that people use."""

import csv
import io
import json
from pathlib import Path

import pytest
from helpers import vowel, write_audio
from hypothesis import given
from hypothesis import strategies as st

from gepard_train import GepardError
from gepard_train.corpus.config import SourceConfig
from gepard_train.corpus.readers.clip import clean
from gepard_train.corpus.readers.detect import read_source

TEXTS = [
    "Café, s'il vous plaît; merci.",
    'He said "go" twice.',
    "1963.",
    "NA",
    "007",
    '"Never closed, he said',
    "It costs 5 €.",
]
NAMES = [f"take.{number}" for number in range(len(TEXTS))]
SPEAKERS = ["ana", "ben"] * 3 + ["ana"]
ROWS = list(zip(NAMES, SPEAKERS, TEXTS, strict=True))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recordings")
    for number, name in enumerate(NAMES):
        write_audio(folder / "wavs" / f"{name}.wav", vowel(number, 0.3))
    return folder


def table(header="file_name,speaker,text", rows=None, **options):
    writer = csv.writer(text := io.StringIO(), lineterminator="\n", **options)
    writer.writerows([header.split(","), *(rows or [(f"wavs/{name}.wav", who, said) for name, who, said in ROWS])])
    return text.getvalue()


def lines(pattern, header=""):
    return header + "".join(pattern.format(name=name, who=who, text=text) + "\n" for name, who, text in ROWS)


def json_lines(audio="audio_filepath", **options):
    return "".join(json.dumps({audio: f"wavs/{n}.wav", "speaker": w, "text": t}, **options) + "\n" for n, w, t in ROWS)


def read(folder, content, name="manifest.csv", **keys):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    try:
        return list(read_source(SourceConfig(path=str(folder), **keys)).clips)
    finally:
        (folder / name).unlink()


LAYOUTS = {
    "csv": table(),
    "every cell quoted": table(quoting=csv.QUOTE_ALL),
    "semicolons": table(delimiter=";"),
    "excel's sep line": "sep=;\n" + table(delimiter=";"),
    "tsv": table(delimiter="\t"),
    "a title": "My recordings, 2nd session\n\n" + table(),
    "header case and spaces": table(" File Name ,SPEAKER, Transcription"),
    "empty columns and rows": table().replace("\n", ",,\n") + ",,,,\n",
    "typed without quotes": lines("wavs/{name}.wav, {who}, {text}", "file_name, speaker, text\n"),
    "common voice": lines("{who}\t{name}.wav\t{text}\t2\ten", "client_id\tpath\tsentence\tup_votes\tlocale\n"),
    "pipes from a csv writer": table(delimiter="|"),
    "piper": lines("{name}|{who}|{text}"),
    "coqui": lines("wavs/{name}.wav|{text}|{who}", "audio_file|text|speaker_name\n"),
    "coqui without a header": lines("wavs/{name}.wav|{text}|{who}"),
    "gpt-sovits": lines("/another/machine/wavs/{name}.wav|{who}|EN|{text}"),
    "windows paths": lines("C:\\Users\\me\\WAVS\\{name}.WAV|{who}|{text}"),
    "nemo": json_lines(ensure_ascii=False),
    "qwen3-tts": json_lines("audio"),
    "a json array": json.dumps([json.loads(line) for line in json_lines().splitlines()], indent=1),
}
SAVINGS = {
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_spelling_reads_the_same(folder, layout):
    expected = [(f"wavs/{name}", who, text, folder / "wavs" / f"{name}.wav", None) for name, who, text in ROWS]
    for saving, saved in SAVINGS.items():
        clips = read(folder, saved(LAYOUTS[layout]))
        assert [(c.id, c.speaker, c.text, c.audio, c.problem) for c in clips] == expected, saving


@pytest.mark.parametrize(
    "content",
    [
        lines("{name}|{text}"),
        lines("{name}|{text}|"),
        lines("{name}||{text}"),
        lines("{name}|{text}!|{text}"),
        lines("{name}.wav|{text}", "audio_file|text\n"),
    ],
)
def test_pipe_files_of_one_voice(folder, content):
    assert [(clip.text, clip.speaker) for clip in read(folder, content)] == [(text, folder.name) for text in TEXTS]


def test_quotes_are_literal_in_pipe_files_and_common_voice(folder):
    for content in ('take.0|"Quoted."\n', 'client_id\tpath\tsentence\nana\ttake.0.wav\t"Quoted."\n'):
        assert read(folder, content)[0].text == '"Quoted."'


def test_ambiguous_columns_name_the_key_that_settles_them(folder):
    content = "take.0|19|nineteen\ntake.1|63|sixty three\n"
    with pytest.raises(GepardError, match="columns=audio,speaker,text"):
        read(folder, content)
    assert [clip.speaker for clip in read(folder, content, columns=["audio", "speaker", "text"])] == ["19", "63"]


def test_unusual_column_names(folder):
    with pytest.raises(GepardError, match="text_column="):
        read(folder, table("file_name,who,words"))
    clips = read(folder, table("clip,who,words"), audio_column="clip", text_column="words", speaker_column="who")
    assert [(clip.speaker, clip.text) for clip in clips] == list(zip(SPEAKERS, TEXTS, strict=True))


@pytest.mark.parametrize(
    ("encoding", "texts"),
    [
        ("cp1250", ["Mały kot śpi pod stołem.", "Proszę zamknąć okno.", "Jutro będzie ciepły dzień."]),
        ("cp1251", ["ok", "Привет, мир"]),
        ("cp1254", ["Günaydın arkadaşlar.", "Bugün hava çok güzel, değil mi?"]),
        ("cp932", ["こんにちは、元気ですか。"]),
        ("gbk", ["今天天气很好，我们去公园吧。"]),
    ],
)
def test_another_code_page_is_detected_and_named(folder, capsys, encoding, texts):
    content = "".join(f"take.{number}|{text}\n" for number, text in enumerate(texts)).encode(encoding)
    assert [clip.text for clip in read(folder, content, f"{encoding}.csv")] == texts
    assert f"{encoding}.csv as " in capsys.readouterr().err
    assert [clip.text for clip in read(folder, content, encoding=encoding)] == texts
    with pytest.raises(GepardError, match="encoding="):
        read(folder, content, encoding="utf-8")


def test_lines_in_two_encodings_both_come_out_right(folder):
    texts = ["Ça a été très bien, merci beaucoup.", "It’s the café on the corner.", "Très bien, à demain après-midi."]
    saved = zip(NAMES, texts, ("cp1252", "utf-8", "cp1252"), strict=False)
    assert [clip.text for clip in read(folder, b"".join(f"{n}|{t}\n".encode(e) for n, t, e in saved))] == texts


@pytest.mark.parametrize(
    "row",
    [
        "wavs/{name}.wav|{text}|{who}|{mood}",
        "{text}|{who}|wavs/{name}.wav",
        "{who}\t2.5{n}\t{name}\t{text}",
        "{n}|{mood}|wavs/{name}.wav|en|{who}|{text}",
        "{name}|{who}|en|{text}|female",
        "{name}|{mood}|{who}|{text}",
        '{who},wavs/{name}.wav,"{text}",1.2{n}',
    ],
)
@pytest.mark.parametrize("speakers", [("LJ", "WS"), ("ana", "ben")])
def test_columns_are_told_by_their_content(folder, row, speakers):
    rows = [(name, speakers[n % 2], f"Yes, this is sentence {n} of them.") for n, name in enumerate(NAMES[:4])]
    moods = ("neutral", "happy", "sad", "neutral")
    content = "\n".join(row.format(name=a, who=b, text=c, n=n, mood=moods[n]) for n, (a, b, c) in enumerate(rows))
    assert [(clip.audio.stem, clip.speaker, clip.text) for clip in read(folder, content)] == rows


@given(st.permutations(range(5)), st.integers(2, 5), st.sampled_from("|\t"))
def test_any_order_of_columns_gives_the_text(folder, order, width, delimiter):
    rows = [(f"{name}.wav", f"Well, here is line {n}.", SPEAKERS[n], "1.50", "sad") for n, name in enumerate(NAMES)]
    content = "\n".join(delimiter.join(row[place] for place in order if place < width) for row in rows)
    clips = read(folder, content)
    assert [(clip.audio.name, clip.text) for clip in clips] == [row[:2] for row in rows]
    assert [clip.speaker for clip in clips] == (SPEAKERS if width > 2 else [clips[0].speaker] * 7)


def test_a_folder_that_was_renamed_on_its_way_here(folder):
    assert [clip.text for clip in read(folder, lines("D:\\studio\\takes\\{name}.wav|{text}")) if clip.audio] == TEXTS


def test_a_bad_row_costs_only_itself(folder):
    content = 'file_name,text,speaker\ntake.0.wav,"Two\nlines",a\ntake.1.wav,"Open,a\n'
    content += 'gone.wav,Hi,a\ntake.2.wav,x,y,z\ntake.3.wav,Shut",a\n'
    assert [(clip.line, clip.text, clip.problem and clip.problem[0]) for clip in read(folder, content)] == [
        (2, "Two lines", None),
        (4, '"Open', None),
        (5, "Hi", "missing audio"),
        (6, "", "malformed row"),
        (7, 'Shut"', None),
    ]
    clips = read(folder, '{"audio": "take.0", "text": 1963}\n{"audio": \n{"audio": "take.1", "text": 1.50}\n')
    assert [(clip.text, bool(clip.problem)) for clip in clips] == [("1963", False), ("", True), ("1.50", False)]


def test_a_missing_file_is_not_taken_from_another_speakers_folder(tmp_path):
    write_audio(tmp_path / "ben/1.wav", vowel(0))
    assert [clip.problem and clip.problem[0] for clip in read(tmp_path, "ana/1.wav|Hi\nben/1.wav|Ho\n")] == [
        "missing audio",
        None,
    ]


@given(st.lists(st.text("ab ,;\"'\t\né|", min_size=1, max_size=12), min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_whatever_a_csv_writer_writes_comes_back(folder, texts, delimiter):
    rows = [(f"{name}.wav", text, "ana") for name, text in zip(NAMES, texts, strict=False)]
    clips = read(folder, table("file_name,text,speaker", rows, delimiter=delimiter))
    assert [(clip.text, clip.speaker) for clip in clips] == [(clean(text), "ana") for text in texts]


@given(
    st.binary(max_size=60) | st.text('a,|"{}[]:\n\\take.0', max_size=60).map(str.encode),
    st.sampled_from([b"", b"file_name,text\n", b"take.0|a\n"]),
)
def test_no_content_crashes_a_reader(folder, content, opening):
    path = Path(folder, "anything.csv")
    path.write_bytes(opening + content)
    try:
        assert all(clip.problem or clip.audio for clip in read_source(SourceConfig(path=str(path))).clips)
    except GepardError as error:
        assert "anything.csv" in str(error)
    finally:
        path.unlink()


def test_an_open_quote_never_swallows_rows_that_have_bare_ids(folder):
    clips = read(folder, 'id,text\ntake.0,"I will go,\ntake.1,and return.\ntake.2,Goodbye."\n')
    assert [clip.text for clip in clips] == ['"I will go,', "and return.", 'Goodbye."']


def test_unquoted_commas_stay_as_typed_or_reject_the_row(folder):
    assert read(folder, "file,text\ntake.0,It is 1,000, or so,\ntake.1,Hi\n")[0].text == "It is 1,000, or so,"
    assert read(folder, "file,text,speaker\ntake.0,Hello, world,\ntake.1,Hi,a\n")[0].problem[0] == "malformed row"


def test_a_pipe_file_that_a_spreadsheet_has_saved(folder):
    clips = read(folder, 'take.0|Hello there.,,\ntake.1|One, two, three.\n"take.2|Say ""hi"".",,\n')
    assert [clip.text for clip in clips] == ["Hello there.", "One, two, three.", 'Say "hi".']


def test_only_names_are_taken_for_speakers(folder):
    with pytest.raises(GepardError, match="columns="):
        read(folder, "\n".join(f"take.{n}|你好吗{n}？|ni hao ma {n}" for n in range(7)))
    clips = read(folder, "\n".join(f"take.{n}|Some words here {n}|3.25" for n in range(7)))
    assert [(clip.text, clip.speaker) for clip in clips] == [(f"Some words here {n}", folder.name) for n in range(7)]
