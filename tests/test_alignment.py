"""The user's own text, matched to recordings by what is heard in them."""

import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers import cli, column, refusal, report, write_audio
from hypothesis import given
from hypothesis import strategies as st

from gepard_train.audio import pauses
from gepard_train.audio.voice_activity import VoiceDetector
from gepard_train.corpus import alignment
from gepard_train.corpus.alignment import Phrase, Text
from gepard_train.corpus.readers.clip import Passage

LINES = [
    "Dr. Quill’s ferry left the harbour at dawn.",
    "“Nobody waved,” she wrote in 1963.",
    "A grey heron followed them up the river.",
    "By noon the engine had begun to cough.",
    "They tied up under an old willow.",
    "Supper was bread, cheese and cold tea.",
]
HEARD = [
    "doctor quills ferry left the harbor at dawn",
    "nobody waved she wrote in nineteen sixty three",
    "a gray herring followed them up the river",
    "by noon the engine had begun to cough",
    "they tied up under an old willow",
    "supper was bread cheese and cold tea",
    "sorry let me close that window first",
]


def tone(number, seconds=1.0):
    """Stands for the sentence of that number."""
    time = np.arange(round(seconds * 22_050)) / 22_050
    return 0.3 * np.sin(2 * np.pi * (200 + 100 * number) * time) * np.minimum(1, 10 * np.minimum(time, seconds - time))


class Hearing:
    """Stands in for Whisper."""

    calls = 0

    def __init__(self, *_):
        pass

    def detect_language(self, clips):
        return "en"

    def listen_for(self, language):
        pass

    def transcribe(self, clips):
        Hearing.calls += len(clips)
        return [HEARD[round(np.abs(np.fft.rfft(one)).argmax() * 22_050 / len(one) / 100) - 2] for one in clips]


@pytest.fixture(autouse=True)
def hearing(monkeypatch):
    monkeypatch.setattr("gepard_train.audio.recogniser.Recogniser", Hearing)
    monkeypatch.setattr(VoiceDetector, "__init__", lambda _: None)
    monkeypatch.setattr(VoiceDetector, "stretches", lambda _, samples: [(0, len(samples), True)])


def record(name, numbers, seconds=1.0, pause=1.1):
    parts = [np.pad(tone(number, seconds), (0, round(pause * 22_050))) for number in numbers]
    return write_audio(Path("in", name), np.concatenate(parts))


def built(source="in", **keys):
    cli("dataset", source=source, out="corpus", codec="builtin", **keys)
    return column("corpus", "text")


def test_a_chapter_keeps_the_users_words_and_reports_what_did_not_match():
    record("chapter.flac", [0, 1, 6, 2, 4, 5], pause=7)
    Path("in/chapter.txt").write_text("CHAPTER ONE\n\n" + " ".join(LINES).replace("the river", "the\nriver"), "utf-8")
    assert built() == [LINES[n] for n in (0, 1, 2, 4, 5)]
    assert [frames / 21.5 for frames in column("corpus", "encoded_len")] == pytest.approx([1.3] * 5, abs=0.2)
    missed = [(row["reason"], row["line"], row["detail"]) for row in report(Path("corpus"))["rejected_rows"]]
    assert [one[:2] for one in missed] == [("not in the text", None), ("not in the audio", 1), ("not in the audio", 4)]
    assert HEARD[6] in missed[0][2] and LINES[3] in missed[2][2]

    # The advice works, and nothing is heard twice.
    calls = Hearing.calls
    Path("in/chapter.txt").write_text(" ".join([*LINES, "Sorry, let me close that window first!"]), "utf-8")
    assert built()[2] == "Sorry, let me close that window first!" and Hearing.calls == calls


def test_a_manifests_long_rows_are_aligned_unless_clips_may_be_that_long():
    record("chapter.flac", range(6), pause=7)
    Path("in/metadata.csv").write_text("chapter|" + " ".join(LINES), "utf-8")
    assert built() == LINES and built(shrink=True, **{"audio.max_seconds": 60}) == [" ".join(LINES)]


def docx(path):
    import docx

    document = docx.Document()
    document.add_heading("Lines for Tuesday")
    document.add_paragraph(LINES[0])
    for row, line in zip(document.add_table(5, 2).rows, LINES[1:], strict=True):
        row.cells[1].text = line
    document.save(path)


def packed(path, name, content):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(name, content)


def pdf(path):
    from matplotlib.figure import Figure

    figure = Figure()
    for number, line in enumerate(LINES):
        figure.text(0, 0.9 - number / 10, line)
    figure.savefig(path)


PAGE = "<html><head><title>x</title></head><body>" + "".join(f"<p><i>{one[:5]}</i>{one[5:]}</p>" for one in LINES)
DOCUMENTS = {
    "script.txt": lambda path: path.write_text("\n".join(f"{n}. {line}" for n, line in enumerate(LINES, 1)), "utf-16"),
    "script": lambda path: path.write_text("\n".join(LINES), "utf-8"),
    "script.md": lambda path: path.write_text("# Script\n" + "".join(f"- **{one}**\n" for one in LINES), "utf-8"),
    "script.csv": lambda path: path.write_text("n,text\n" + "".join(f'7,"{one}"\n' for one in LINES), "utf-8"),
    "script.docx": docx,
    "script.pdf": pdf,
    "script.html": lambda path: path.write_text(PAGE, "utf-8"),
    "script.epub": lambda path: packed(path, "text/1.xhtml", PAGE),
    "script.odt": lambda path: packed(path, "content.xml", "".join(f"<text:p>{one}</text:p>" for one in LINES)),
    "script.rtf": lambda path: path.write_bytes(("{\\rtf1\\ansi " + "\\par ".join(LINES) + "}").encode("cp1252")),
}


@pytest.mark.parametrize("name", DOCUMENTS)
def test_takes_find_their_lines_in_any_document(name):
    for take, number in enumerate([3, 0, 5, 1]):
        record(f"take_{take}.wav", [number], pause=0.1)
    DOCUMENTS[name](Path("in", name))
    for source in ("in", f"in/{name}"):
        assert built(source, overwrite=True) == [LINES[n] for n in (3, 0, 5, 1)]
        assert column("corpus", "id") == [f"take_{n}" for n in range(4)]


def test_a_text_that_matches_nothing_is_not_replaced_by_a_guess():
    record("talk.wav", [6])
    Path("in/script.md").write_text(LINES[0], "utf-8")
    assert "layout=untranscribed" in refusal("dataset", source="in", codec="builtin")
    assert built("in/talk.wav", layout="untranscribed") == [HEARD[6]]


def test_turns_in_a_document_name_their_speakers():
    record("talk.wav", range(4))
    Path("in/talk.txt").write_text("\n".join(f"{('Ann', 'Ben Li')[n % 2]}: {LINES[n]}" for n in range(4)), "utf-8")
    assert built() == LINES[:4] and column("corpus", "speaker") == ["Ann", "Ben Li"] * 2


def found(text, heard, language="en"):
    own = Text([Passage("text", 1, text)], language)
    phrases = own.aligned([Phrase(n, n + 0.7, one) for n, one in enumerate(heard)])
    return [one.span and own.written(one.span) for one in phrases]


def test_the_next_sentence_need_only_sound_the_same():
    names = ["Whiz-zip-bang.", "Poor little Crooked-Leg was terribly scared."]
    heard = [HEARD[0], "wizard bang", "portal cricut lake was terribly scared"]
    assert found(" ".join([LINES[0], *names]), heard) == [LINES[0], *names]


def test_sentences_with_hardly_a_pause_between_them_share_a_clip():
    text = Text([Passage("text", 1, " ".join(LINES[:2])), Passage("text", 3, LINES[2])], "en")
    phrases = text.aligned([Phrase(n, n + 1, HEARD[n]) for n in range(3)])
    assert [text.written(one.span) for one in phrases] == [" ".join(LINES[:2]), LINES[2]]


def test_the_phrases_of_a_sentence_are_one_clip_and_a_retake_is_another():
    heard = ["supper was bread", "cheese and cold tea", HEARD[5], "yes", HEARD[3]]
    assert found(" ".join([*LINES, "Yes."]), heard) == [LINES[5], LINES[5], "Yes.", LINES[3]]


@pytest.mark.parametrize(
    "heard",
    [
        f"{HEARD[3]} {HEARD[6]}",
        "by noon the poor exhausted engine had begun to cough",
        "by noon had begun to cough they tied up under an old willow",
        "for sales press three and hold the line",
    ],
)
def test_a_phrase_with_words_added_skipped_or_changed_gets_no_text(heard):
    assert found(" ".join([*LINES, "For sales, press 2 and hold the line."]), [heard]) == [None]


@pytest.mark.parametrize(
    ("language", "sentences", "heard"),
    [
        ("zh", ["今天天气很好，我们去公园吧。", "「明天会下雨吗？」"], ["今天天氣很好我們去公園吧", "明天會下雨嗎"]),
        (
            "ru",
            ["Ёлка стояла у окна.", "Всё было тихо, как прежде."],
            ["елка стояла у окна", "все было тихо как прежде"],
        ),
        (
            "de",
            ["Die Straße war leer.", "Es kostet 25 Euro."],
            ["die strasse war leer", "es kostet fünfundzwanzig euro"],
        ),
        ("ar", ["ذَهَبَ الوَلَدُ إلى المَدْرَسَةِ.", "هل تريد أن تأكل؟"], ["ذهب الولد الى المدرسه", "هل تريد ان تاكل"]),
    ],
)
def test_other_languages_keep_their_spelling(language, sentences, heard):
    assert found(("" if language == "zh" else " ").join(sentences), heard, language) == sentences


def sentences(count):
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list("abdegiklmnoprstu"), rng.integers(3, 8))) for _ in range(400)]
    return [" ".join(rng.choice(words, rng.integers(5, 12))).capitalize() + "." for _ in range(count)]


SENTENCES = sentences(800)


@given(
    st.lists(st.integers(0, 39), min_size=1, max_size=12), st.sets(st.integers(0, 39), max_size=10), st.integers(8, 30)
)
def test_any_order_with_any_gaps_gives_each_sentence_its_own_words(order, lacking, slip):
    text = " ".join(one for n, one in enumerate(SENTENCES[:40]) if n not in lacking)
    heard = ["".join("x" if n % slip == 5 else c for n, c in enumerate(SENTENCES[number])) for number in order]
    assert found(text, heard) == [None if number in lacking else SENTENCES[number] for number in order]


@given(st.text("ab .—「好\n-", max_size=30), st.lists(st.text("ab 好.", max_size=20), max_size=4))
def test_no_text_crashes_the_alignment(text, heard):
    assert all(one is None or one in text for one in found(text, heard))


def test_the_work_for_a_phrase_does_not_grow_with_the_text(monkeypatch):
    compared, distance = [], alignment.Levenshtein.distance
    monkeypatch.setattr(
        alignment.Levenshtein, "distance", lambda a, b: compared.append(len(a) * len(b)) or distance(a, b)
    )
    work = []
    for count in (100, 800):
        compared.clear()
        assert found(" ".join(SENTENCES[:count]), SENTENCES[:count]) == SENTENCES[:count]
        work.append(sum(compared) / count)
    assert work[1] < 1.3 * work[0]


def test_even_pauses_are_all_found_in_one_pass(monkeypatch):
    split, windows = pauses._split, []
    monkeypatch.setattr(pauses, "_split", lambda span, *rest: windows.append(span[1] - span[0]) or split(span, *rest))
    level = np.tile([-20.0] * 100 + [-70.0] * 20, 500)
    assert len(pauses.find_clips(level, 50, pauses.PHRASE_PAUSE)) == 500 and sum(windows) < len(level)
