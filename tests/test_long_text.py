from pathlib import Path

import numpy as np
import pytest
import soundfile
from helpers import cli, refusal
from hypothesis import example, given
from hypothesis import strategies as st
from servers import spoken_whole

import gepard_train
from gepard_train.synthesis import joins, long_text
from gepard_train.text.sentences import LONGEST, SHORTEST, SentenceBuffer, split_text

LONG = "Please hold one two three. Thanks, order ready Monday yes no one!\n\nCode two. Yes please hold three one."
PIECES = [
    "word",
    "Another",
    "Dr.",
    "3.5",
    "end.",
    "Really?",
    '"',
    "a" * 90,
    "é",
    "好的。",
    "，",
    ",",
    " ",
    " ",
    "\n",
    "\t",
]
texts = st.lists(st.sampled_from(PIECES) | st.text(max_size=4), max_size=150).map("".join)


@pytest.mark.parametrize(
    "utterances",
    [
        ["Got it. Your order is on its way.", "It should be there by noon. Bye."],
        ["We asked for a meeting with Dr. J. Smith of the U.S. Navy.", "It cost $3.50, i.e. not much at all."],
        ['"Are you really coming?" she asked him.', '"I am not so sure of that."', "Then he left for good."],
        [
            "Please wait at gate No. 5 for the next one.",
            "It leaves at 9 a.m. on Monday or at 10.",
            "Do not be late for it.",
        ],
        ["¿Dónde está la estación?", "¡Está muy cerca de aquí!"],
        ["هل وصل الطلب إلى البيت؟", "نعم، وصل صباح اليوم."],
        ["آج موسم بہت اچھا ہے۔", "ہم سب باغ میں جائیں گے۔"],
        ["Այսօր եղանակը լավն է։", "Մենք գնում ենք այգի։"],
        ["Wir treffen uns alle am 3. Mai in der Stadt.", "Danach fahren wir nach Hause."],
    ],
)
def test_sentences(utterances):
    assert split_text(" ".join(utterances)) == utterances


def test_paragraphs_wrapped_lines_and_scripts_without_spaces():
    assert split_text("Chapter 1\r\n\r\n* * *\n\nIt was a dark\nand stormy night.") == [
        "Chapter 1",
        "It was a dark and stormy night.",
    ]
    assert split_text("今天天气非常好。我们一起去公园吧！") == ["今天天气非常好。", "我们一起去公园吧！"]
    assert all(part.endswith(",") for part in split_text("and then we walked on for a while, " * 30))


@given(texts)
def test_no_letter_is_lost_and_no_utterance_is_too_long(text):
    utterances = SentenceBuffer().push(text, is_last=True)
    assert list(filter(str.isalnum, "".join(utterances))) == list(filter(str.isalnum, text))
    assert all(0 < len(one.encode()) <= LONGEST + SHORTEST for one in utterances)


SENTENCES = ["This sentence is long enough. ", "Bye. ", "\n\n", "\n", "word " * 19, "<spell>A. B</spell>", "слово"]


@given(texts | st.lists(st.sampled_from(SENTENCES), max_size=20).map("".join), st.integers(1, 9), st.booleans())
@example("This sentence is long enough. Bye.\n\nAnother paragraph.", 1, False)
def test_text_in_pieces_is_cut_where_the_whole_is(text, step, keeps_lines):
    buffer = SentenceBuffer(keeps_lines, 100)
    pieces = [one for start in range(0, len(text), step) for one in buffer.push(text[start : start + step])]
    assert pieces + buffer.push("", is_last=True) == SentenceBuffer(keeps_lines, 100).push(text, is_last=True)


@pytest.mark.parametrize("tag", [f"<spell>{'AB 1' * 60}</spell>", f"<spell>{'Я' * 250}</spell>", '<break time="1s"/>'])
@pytest.mark.parametrize("before", ["", "word " * 15, "好" * 97, "a" * 290])
@pytest.mark.parametrize("step", [7, 1_000])
def test_a_tag_is_never_cut(tag, before, step):
    text, buffer = f"{before}{tag} and then a few more words.", SentenceBuffer()
    pieces = [one for start in range(0, len(text), step) for one in buffer.push(text[start : start + step])]
    assert any(tag in one for one in pieces + buffer.push("", is_last=True))


def test_a_sentence_waits_to_see_whether_a_short_one_ends_its_paragraph():
    buffer = SentenceBuffer()
    assert buffer.push("This sentence is long enough. It") == [] and buffer.holds_an_utterance
    assert buffer.whole_utterances() == ["This sentence is long enough."] and not buffer.holds_an_utterance
    assert buffer.push(" goes on.", is_last=True) == ["It goes on."]


def test_giving_up_on_a_sentence_keeps_a_half_word():
    buffer = SentenceBuffer()
    assert buffer.push("Ask Dr.") == [] and not buffer.seems_complete
    assert buffer.push(" Lee for the deli") == [] and buffer.whole_words() == ["Ask Dr. Lee for the"]
    assert buffer.push("very.") == [] and buffer.seems_complete and buffer.push("", True) == ["delivery."]


def test_a_join_never_jumps():
    joined = np.concatenate([[0.8], joins.lead_out(0.8), joins.lead_in(-0.9), [-0.9]])
    assert np.abs(np.diff(joined)).max() < 0.01


def test_speak_joins_a_long_text_in_order_however_it_is_batched(pretrained, monkeypatch):
    monkeypatch.setattr(long_text, "WINDOW", 2)
    Path("story.txt").write_bytes(LONG.replace("\n", "\r\n").encode("utf-16"))
    cli("speak", checkpoint=pretrained, text=LONG, seed=3, out="typed.wav")
    cli("speak", checkpoint=pretrained, text_file="story.txt", seed=3, out="read.wav")
    expected, (audio, _) = spoken_whole(gepard_train.load(pretrained), LONG, seed=3), soundfile.read("typed.wav")
    assert len(split_text(LONG)) == 3 and len(audio) == len(expected) and np.abs(audio - expected).max() < 1e-4
    assert Path("typed.wav").read_bytes() == Path("read.wav").read_bytes()


def test_speak_takes_a_file_of_texts_and_names_what_was_capped(pretrained, capsys):
    Path("lines.txt").write_text("\ufeff# Mine\r\nYes.\r\n\r\n  one two three please hold  \r\n", encoding="utf-8")
    keys = {"checkpoint": pretrained, "texts": "lines.txt", "seed": 0, "out": "clips", "max_frames": 2}
    cli("speak", keys)
    assert "cut off at 2 frames (max_frames), in: one two" in capsys.readouterr().err
    assert [path.read_text() for path in sorted(Path("clips").glob("*.txt"))] == [
        "Yes.\n",
        "one two three please hold\n",
    ]
    second = gepard_train.load(pretrained).generate("one two three please hold", seed=1, max_frames=2)
    assert np.abs(soundfile.read("clips/0002.wav")[0] - second.audio).max() < 1e-4
    assert "overwrite=true" in refusal("speak", keys)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "text= is missing"),
        ({"text": "Yes.", "texts": "lines.txt"}, "only one"),
        ({"texts": "gone.txt"}, "texts=gone.txt does not exist"),
        ({"texts": "lines.txt", "out": "one.wav"}, "must be a folder"),
        ({"texts": "lines.txt", "encoding": "klingon"}, "encoding=klingon"),
        ({"text_file": "table.csv"}, "not plain text"),
        ({"texts": "ids.txt"}, "is a table"),
        ({"text_file": "empty.txt"}, "is empty"),
        ({"text": "word " * 100_001}, "at most 500,000"),
        ({"text": "word " * 201, "split": False}, "at most 1,000"),
    ],
)
def test_mistakes_come_before_the_checkpoint_is_looked_for(keys, message):
    for name, content in {"lines.txt": "Yes.", "table.csv": "id,text\n1,Yes.", "empty.txt": " \n"}.items():
        Path(name).write_text(content)
    Path("ids.txt").write_text("a1|Yes.\na2|No.\n")
    assert message in refusal("speak", keys, checkpoint="./nowhere")
