"""From what is written to what is said."""

import json
import re
from pathlib import Path

import pytest
from helpers import ROOT
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from readings import mistakes
from text_to_num import alpha2digit, text2num

from gepard_train import GepardError, normalise
from gepard_train.synthesis.reading import read_lexicon
from gepard_train.text.normalising import Reader
from gepard_train.text.numbers import cardinal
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
        ("1.000.000, 12 500 or 1'000", "one million, twelve thousand five hundred or one thousand"),
        ("020.7946.0018", "zero two zero, seven nine four six, zero zero one eight"),
        ("> 5 mg", "more than five milligrams"),
        ("> A quotation.", "A quotation."),
        ("2 ** 10, 1e-5, 5²", "two to the power of ten, one times ten to the power of minus five, five squared"),
        ("Use <A123> or <laugh>, <b>now</b>.", "Use A one two three or <laugh>, now."),
        ("C# and F#", "C sharp and F sharp"),
        ("5 - 3 = 2, A > B, x != -1", "five minus three equals two, A more than B, x is not equal to minus one"),
        ("$5-€10, 5°C-50°F", "five dollars-ten euros, five degrees Celsius to fifty degrees Fahrenheit"),
        ("At 10:30:45 AM in 2020-05.", "At ten thirty A M and forty-five seconds in May twenty twenty."),
        ("1.02.3 or 007.5", "one point zero two point three or zero zero seven point five"),
        ("Ramesses II and Cleopatra VII, Rocky II", "Ramesses the second and Cleopatra the seventh, Rocky II"),
        ("Super Bowl LVIII", "Super Bowl fifty-eight"),
        ("She lived from 1815 to 1852.", "She lived from eighteen fifteen to eighteen fifty-two."),
        ("Built c. 1450, or 1200 BC.", "Built circa fourteen fifty, or twelve hundred BC."),
        ("A Boeing 747, at 60/40.", "A Boeing seven forty-seven, at sixty forty."),
        ("Las Vegas, 5 nights", "Las Vegas, five nights"),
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
        ("de", "Es wurde 1987 gebaut.", "Es wurde neunzehnhundertsiebenundachtzig gebaut."),
        ("de", "3,14 oder 1.200", "drei Komma vierzehn oder eintausendzweihundert"),
        ("fr", "Il y a 12 500 habitants.", "Il y a douze mille cinq cents habitants."),
        ("ru", "В городе 12 500 жителей.", "В городе двенадцать тысяч пятьсот жителей."),
    ],
)
def test_numbers_in_the_models_other_languages(language, written, said):
    assert normalise(written, language) == said


@pytest.mark.parametrize(
    ("language", "written"),
    [
        ("de", "Am 3. Mai, am 12.03.2027 um 14:30 Uhr, mit 1 Katze und 3,141 kg."),
        ("fr", "À 14h30, au 06 12 34 56 78."),
        ("es", "El 3.º, el 12/03/2027, 1,234 o 21 libros."),
        ("ru", "В 1987 году, -5 % и 3,5."),
        ("en", "Tengo 2 perros."),
        ("en", "У меня 2 собаки."),
    ],
)
def test_what_cannot_be_read_with_certainty_stays_as_written(language, written):
    assert normalise(written, language) == written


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


@given(texts)
def test_no_digit_is_left_in_english(text):
    assert not re.search(r"\d", normalise(text))


# What stands before and after a number, and the words that must then be said.
SETTINGS = [
    ("", "", ""),
    ("-", " degrees", "minus degrees"),
    ("> ", " mg", "more than milligram"),
    ("it is <", " now", "it is less than now"),
    ("x ** ", "", "x power"),
    ("**", "** left", "left"),
    ("(-", "%)", "minus percent"),
    ("-$", "", "minus dollar"),
    ("x >= ", "", "x at least"),
]
amounts = st.integers(2, 999) | st.integers(1_000, 99_999) | st.integers(10**6, 10**8 - 1)


def values(said, language):
    return re.findall(r"\d+", alpha2digit(said.replace("\xad", ""), language, threshold=0))


@settings(max_examples=300)
@given(amounts, st.sampled_from(",. '\u202f"), st.sampled_from(SETTINGS))
def test_english_keeps_the_value_and_every_word(number, mark, setting):
    assume(mark != "." or number >= 10**6)  # 1.234 is a decimal number.
    before, after, needed = setting
    said = normalise(before + f"{number:,}".replace(",", mark) + after)
    assert values(said, "en") == [str(number)] and re.search(".*".join(needed.split()), said)


@given(st.lists(st.text("0159", min_size=1, max_size=4), min_size=3, max_size=5))
def test_english_keeps_every_digit_of_a_dotted_code(groups):
    assume(len(groups[-1]) < 4 or len(groups) > 3)  # It may be a date.
    said = normalise(".".join(groups)).replace(" point ", ", ")
    assert "".join(values(said, "en")) == "".join(groups)


@given(st.lists(st.sampled_from(["cat", "Dog", "fox", *"<>*_#|`~[]()\n ", "**", " = ", "- "]), max_size=12))
def test_no_word_is_dropped_with_the_marks_around_it(pieces):
    text = "".join(pieces)
    assume(not re.search(r"\]\(|```", text))  # A link's address and the language of a block of code are not said.
    assert re.findall("cat|Dog|fox", normalise(text)) == re.findall("cat|Dog|fox", text)


@settings(max_examples=300)
@given(amounts, st.sampled_from(["", ".", " ", "\u202f"]), st.sampled_from(["es", "fr", "nl", "pt", "de"]))
def test_other_languages_keep_the_value_or_the_writing(number, mark, language):
    assume(mark or not (1_100 <= number < 2_000 or number >= 10**7))  # Those are said as years and as codes.
    written = f"{number:,}".replace(",", mark)
    said = normalise(written, language)
    assert said in (written, cardinal(number, language))


@given(
    st.lists(st.integers(0, 2_100), min_size=3, max_size=3), st.sampled_from("/-:"), st.sampled_from(["es", "de", "ru"])
)
def test_other_languages_leave_dates_and_times(parts, mark, language):
    written = mark.join(map(str, parts))
    assert normalise(f"xx {written} xx", language) == f"xx {written} xx"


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


def test_a_lexicon_entry_matches_only_what_is_written_like_it():
    Path("a.txt").write_text('.net = dot net\n5" = five inches\n7 = sieben\nकम = less\n', encoding="utf-8")
    reader = Reader.of(False, None, read_lexicon("a.txt"))
    assert reader.spoken('Use .NET or ASP.NET on 5" screens.') == "Use dot net or ASP dot net on five inches screens."
    untouched = 'Sales rose. Net profit was 5, or 7.5, "high" कमी.'
    assert reader.spoken(untouched) == untouched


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
