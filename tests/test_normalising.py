"""From what is written to what is said."""

import json
import re
from pathlib import Path

import pytest
from helpers import ROOT
from hypothesis import given
from hypothesis import strategies as st
from readings import mistakes
from text_to_num import text2num

from gepard_train import GepardError, normalise
from gepard_train.synthesis.reading import read_lexicon
from gepard_train.text.normalising import Reader
from gepard_train.text.script import Pause, Utterance, script
from gepard_train.text.sentences import LONGEST, SHORTEST, SentenceBuffer, split_text

NORMALISING = Reader.of(True, None)
PIECES = [
    *"0159 .,:/-$%#*_<>@&'\n",
    "12",
    "2027",
    "March ",
    " St. ",
    " pm",
    "kg",
    "½",
    "²",
    "٣",
    "😊",
    "a",
    "I",
    "<spell>",
]
texts = st.lists(st.sampled_from([*PIECES, "</spell>", '<break time="1s"/>']), max_size=14).map("".join)


@pytest.mark.parametrize(
    ("written", "said"),
    [
        ("It is $1,249.99.", "It is one thousand two hundred forty-nine dollars and ninety-nine cents."),
        ("A $5 fee, or £0.50/day.", "A five dollar fee, or fifty pence per day."),
        ("From $1.5M to -$20.", "From one point five million dollars to minus twenty dollars."),
        ("By 03/14/2027 or 1 Feb.", "By March fourteenth, twenty twenty-seven or the first of February."),
        ("Mon-Fri, 9:05am-5 p.m.", "Monday to Friday, nine oh five A M to five P M."),
        ("Wait 3-5 days for the 21st.", "Wait three to five days for the twenty-first."),
        ("At 72°F, go 1 mi.", "At seventy-two degrees Fahrenheit, go one mile."),
        ("Call 555-0132 ext. 204.", "Call five five five, zero one three two extension two zero four."),
        (
            "Dr. Lee is at 221 N. Elm Dr., Apt. 4B.",
            "Doctor Lee is at two twenty-one North Elm Drive, Apartment four B.",
        ),
        ("On Monday Dr. Lee is on Elm St. It is near.", "On Monday Doctor Lee is on Elm Street. It is near."),
        ("Get a $15 T-shirt.", "Get a fifteen dollar T-shirt."),
        ("₹1,50,000 or €1,50", "one hundred fifty thousand rupees or one euro and fifty cents"),
        ("Balance:-$20", "Balance: minus twenty dollars"),
        ("Cut it by 1/2, to 1-1/2 cups.", "Cut it by one half, to one and a half cups."),
        ("In 30s, or in the 30s.", "In thirty seconds, or in the thirties."),
        ("In March 25% came.", "In March twenty-five percent came."),
        ("Born 4/12/45.", "Born April twelfth, forty-five."),
        ("From 3/14-3/20 at 10:30:00 AM.", "From March fourteenth to March twentieth at ten thirty A M."),
        ("If a <b or c >2, 5*3.", "If a less than b or c more than two, five times three."),
        ("İ.e. Ave Maria", "İ.e. Ave Maria"),
        ("In St. Paul, MN 55101.", "In Saint Paul, Minnesota five five one zero one."),
        ("Mail jo_b2@example.com.", "Mail jo underscore b two at example dot com."),
        ("## Next\n- **Pay** [here](https://example.com)\n- Relax 😊", "Next. Pay here. Relax."),
        ("Tap the ⚙️ icon.", "Tap the gear icon."),
        ('<emotion value="sad"/>Code <spell>ab-12</spell>.', "Code A B, one two."),
    ],
)
def test_each_kind_is_said(written, said):
    assert normalise(written) == said


@pytest.mark.parametrize(
    ("language", "written", "said"),
    [
        (
            "es-MX",
            "Son $1,221.50 o 15%.",
            "Son mil doscientos veintiún pesos con cincuenta centavos o quince por ciento.",
        ),
        ("pt-BR", "São R$ 1.200 e 3,5 kg.", "São mil e duzentos reais e três vírgula cinco kg."),
        ("es", "$5 millones o $20 USD", "cinco millones de pesos o veinte dólares"),
        ("nl", "Dat is € 21, of -4.", "Dat is eenentwintig euro, of min vier."),
    ],
)
def test_numbers_in_the_models_other_languages(language, written, said):
    assert normalise(written, language) == said


def test_an_unknown_language_is_refused():
    with pytest.raises(GepardError, match="cannot be written out in 'xx'"):
        normalise("Hello.", "xx")


@pytest.mark.parametrize("path", sorted((ROOT / "tests/agent_lines").glob("*.jsonl")), ids=lambda path: path.stem)
def test_lines_that_an_agent_might_say(path):
    wrong, count = mistakes(path)
    assert count >= 200 and len(wrong) <= 0.03 * count, wrong


def test_plain_prose_passes_unchanged():
    lines = [line for path in (ROOT / "data").rglob("*.txt") for line in path.read_text("utf-8").splitlines()]
    prose = [line for line in lines if re.fullmatch(r"[A-Za-z ,'-]+[.?!]", line)][::3]
    assert len(prose) > 400 and [line for line in prose if normalise(line) != line] == []


@given(st.integers(0, 10**12 - 1))
def test_a_number_reads_back_as_itself(number):
    assert text2num(normalise(f"{number:,}"), "en") == number


@given(texts, st.sampled_from(["en", "es", "nl"]))
def test_no_digit_is_left(text, language):
    assert not re.search(r"\d", normalise(text, language))


@given(texts)
def test_a_script_keeps_the_written_words_in_order(text):
    utterances = [line for line in script(text, NORMALISING) if isinstance(line, Utterance)]
    rest = text
    for one in utterances:
        assert [start for _, start, _ in one.words] == sorted(start for _, start, _ in one.words)
        for word, start, end in one.words:
            assert word in rest and 0 <= start <= end + 1e-9 <= len(one.spoken.split()) + 1e-6
            rest = rest[rest.index(word) + len(word) :]


def test_written_words_span_the_words_that_say_them():
    (line,) = script("Pay $25 by Friday.", NORMALISING)
    assert line.words == (("Pay", 0, 1), ("$25", 1, 3), ("by", 3, 4), ("Friday.", 4, 5))


def test_a_sentence_that_grows_too_long_is_cut_again():
    written = ", and ".join(["$7,777.77"] * 18)
    lines = script(written, NORMALISING)
    assert len(split_text(written)) == 1 and all(len(line.spoken) <= LONGEST + SHORTEST for line in lines)
    assert [word for line in lines for word, _, _ in line.words] == written.split()


def test_breaks_and_spelling_always_apply_and_nothing_else_does():
    lines = script("Pay $5 <b>now</b>. <break time='1.5s' /> <spell>A 1. B</spell><break time=\"250ms\"/>", Reader())
    said = [line if isinstance(line, Pause) else line.spoken for line in lines]
    assert said == ["Pay $5 <b>now</b>.", Pause(1.5), "A, one dot, B", Pause(0.25)]


WHOLE = [
    "$1,249.99",
    "3.5 million",
    "415 555 0132",
    "March 3, 2027",
    "Apt. 4B",
    '<break time="1s"/>',
    "<spell>A. B C</spell>",
]


@given(st.lists(st.sampled_from(WHOLE), min_size=1, max_size=40), st.integers(1, 9), st.booleans())
def test_streamed_text_is_never_cut_inside_a_number_or_a_tag(items, size, is_impatient):
    text, buffer, utterances = " and then ".join(items), SentenceBuffer(keeps_lines=True), []
    for start in range(0, len(text), size):
        utterances += buffer.push(text[start : start + size])
        if is_impatient and not buffer.is_unfinished() and text[: start + size].endswith("and th"):
            utterances += buffer.whole_words()
    utterances += buffer.push("", is_last=True)
    assert all(sum(one.count(item) for one in utterances) == items.count(item) for item in WHOLE)


def test_a_lexicon_respells_whole_words_and_overrules_the_rules():
    respellings = {
        "Nguyen": "win",
        "US": "you ess",
        "New York": "noo york",
        "New": "gnu",
        "C++": "see plus plus",
        "7up": "x",
    }
    reader = Reader.of(True, None, respellings)
    said = reader.spoken("NGUYEN's Nguyens told us of the US, New York, C++ and 7up.")
    assert said == "win's Nguyens told us of the you ess, noo york, see plus plus and x."


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "# Names\n\nNguyễn = win\r\nSt. Clair, Inc=sinclair\n".encode("utf-8-sig")),
        ("a.tsv", "word\tpronunciation\nNguyễn\twin\nSt. Clair, Inc\tsinclair\t\n".encode("utf-16")),
        ("a.csv", 'Nguyễn,win\n"St. Clair, Inc","sinclair"\n,\n'.encode()),
        ("b.csv", "sep=;\nnote;Pronunciation;word\na name;win;Nguyễn\n;sinclair;St. Clair, Inc\n".encode()),
        ("a.yaml", "Nguyễn: win\nSt. Clair, Inc: sinclair".encode()),
        ("a.json", json.dumps({"Nguyễn": "win", "St. Clair, Inc": "sinclair"}).encode()),
    ],
)
def test_lexicons_as_people_save_them(name, content):
    Path(name).write_bytes(content)
    assert read_lexicon(name) == {"Nguyễn": "win", "St. Clair, Inc": "sinclair"}


@pytest.mark.parametrize(
    ("content", "message"),
    [("a = b\nalone", "line 2: this is not"), ("a = b\na = c", "line 2: 'a' is there twice"), ("# a", "no entries")],
)
def test_a_bad_lexicon_is_refused_by_line(content, message):
    Path("a.txt").write_text(content)
    with pytest.raises(GepardError, match=message):
        read_lexicon("a.txt")
