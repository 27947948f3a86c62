"""Transcripts with times cut their recording."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from helpers import cli, column, report, vowel, write_audio
from hypothesis import given
from hypothesis import strategies as st
from test_layouts import found_in

from gepard_train import GepardError
from gepard_train.corpus.readers import timed

CUES = [(0.5, 1.5, "Hello there, café."), (2.25, 3.5, "It is 10:30 now."), (61.0, 62.5, "Goodbye for now.")]


def clock(seconds, mark=".", hours="00:"):
    return f"{hours}{int(seconds // 60):02d}:{seconds % 60:06.3f}".replace(".", mark)


def each(line, cues=CUES):
    return "".join(line(*cue) + "\n" for cue in cues)


def srt(cues=CUES):
    return each(lambda a, b, t: f"7\n{clock(a, ',')} --> {clock(b, ',')}\n<i>{t.replace(' ', chr(10), 1)}</i>\n", cues)


def text_grid(tiers):
    head = f'File type = "ooTextFile"\nObject class = "TextGrid"\n\n0\n63\n<exists>\n{len(tiers)}\n'
    return head + "".join(
        f'"IntervalTier"\n"{name}"\n0\n63\n{len(cues)}\n' + each(lambda a, b, t: f'{a}\n{b}\n"{t}"', cues)
        for name, cues in tiers.items()
    )


TRANSCRIPTS = {
    "talk.srt": srt(),
    "talk.en.srt": srt(),
    "talk.wav.txt": srt(),
    "talk.vtt": "WEBVTT\n\n"
    + each(lambda a, b, t: f"{clock(a, hours='')} --> {clock(b, hours='')} align:start\n{t}\n"),
    "talk.ass": "[Script Info]\nScriptType: v4.00+\n\n[Events]\n"
    + each(
        lambda a, b, t: (
            f"Dialogue: 0,{clock(a, hours='0:')[:-1]},{clock(b, hours='0:')[:-1]},Default,,0,0,0,,{{\\i1}}{t}"
        )
    ),
    "talk.txt": each(lambda a, b, t: f"[{clock(a, hours='')} --> {clock(b, hours='')}]  {t}"),
    "talk.normalized.txt": each(lambda a, b, t: f"\x1b[32m[{clock(a)}\xa0-->\xa0{clock(b)}] {t}\x1b[0m"),
    "TALK.TXT": each(lambda a, b, t: f"[{a:.2f}s -> {b:.2f}s] {t}"),
    "labels/talk.txt": each(lambda a, b, t: f"{a:.6f}\t{b:.6f}\t{t}"),
    "talk.lab": each(lambda a, b, t: f"{a:.3f} {b:.3f} {t}"),
    "talk.lrc": "[ar:Someone]\n" + each(lambda a, b, t: f"[{clock(a, hours='')}]{t}\n[{clock(b, hours='')}]"),
    "talk.tsv": "start\tend\ttext\n" + each(lambda a, b, t: f"{a * 1_000:.0f}\t{b * 1_000:.0f}\t{t}"),
    "talk.json": json.dumps({"text": "All.", "segments": [{"start": a, "end": b, "text": t} for a, b, t in CUES]}),
    "talk.wav.json": json.dumps({"chunks": [{"timestamp": [a, b], "text": t} for a, b, t in CUES]}),
    "talk.TextGrid": text_grid({"phones": [(0.5, 0.6, "HH")], "sentences": [(0, 0.5, ""), *CUES]}),
}


@pytest.fixture(autouse=True)
def _talk():
    write_audio(Path("in/talk.wav"), np.resize(vowel(0, 1, 8_000), 63 * 8_000), 8_000)


def write(name, text, encoding="utf-8"):
    Path("in", name).parent.mkdir(exist_ok=True)
    Path("in", name).write_bytes(text.encode(encoding))


def cut(source="in", **keys):
    return [
        clip.problem or (pytest.approx(clip.start), pytest.approx(clip.end), clip.text)
        for clip in found_in(source, **keys)
    ]


@pytest.mark.parametrize("name", TRANSCRIPTS)
def test_every_form_gives_the_same_clips(name):
    for encoding, line_end in (("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")):
        write(name, TRANSCRIPTS[name].replace("\n", line_end), encoding)
        assert cut() == CUES, encoding
    if "/" not in name:
        assert cut("in/talk.wav") == cut(f"in/{name}") == CUES


def test_subtitles_become_a_corpus_with_no_recogniser(monkeypatch, capsys):
    monkeypatch.setattr("gepard_train.audio.recogniser.Recogniser", None)
    write("talk.srt", srt([*CUES, (30, 35, "[Music]")]))
    write("talk.txt", "The whole talk, which is too long for one clip.")
    write("other.vtt", "WEBVTT\n")
    cli("dataset", source="in", out="corpus", codec="builtin")
    assert column("corpus", "text") == [text for _, _, text in CUES]
    assert [frames / 21.5 for frames in column("corpus", "encoded_len")] == pytest.approx([1, 1.25, 1.5], abs=0.05)
    said = capsys.readouterr().err
    assert report(Path("corpus"))["rejected_by_reason"] == {"not speech": 1}
    assert "not use talk.txt" in said and "not use other.vtt" in said
    assert "talk.wav, 0.5 to 1.5 s; speaker: in; text: Hello" in said


def test_an_aligners_words_are_joined_into_utterances():
    words = [(1.0, 1.2, "good"), (1.2, 1.7, "morning"), (1.7, 2.5, "sil"), (2.5, 2.8, "come"), (2.9, 3.2, "in")]
    expected = [(0.9, 1.8, "good morning"), (2.4, 3.3, "come in")]
    write("talk.ctm", each(lambda a, b, t: f"talk 1 {a} {b - a:.2f} {t} 0.9", words))
    assert cut() == expected
    write("talk.TextGrid", text_grid({"ana - words": words, "ana - phones": [(1.0, 1.1, "G")]}))
    assert cut() == expected and {clip.speaker for clip in found_in("in")} == {"ana"}


def test_scrolling_captions_say_each_line_once_and_name_their_speakers():
    cues = [
        (1, 3, "<v Ana>so here we are"),
        (3, 3.01, "so here we are"),
        (3.01, 5, "so here we are\nand<00:00:04.000><c> on</c> we go"),
    ]
    write("talk.vtt", "WEBVTT\n\n" + each(lambda a, b, t: f"{clock(a)} --> {clock(b)}\n{t}\n", cues))
    assert [(clip.speaker, clip.text) for clip in found_in("in")] == [("Ana", "so here we are"), ("in", "and on we go")]


def test_a_translation_is_never_taken_for_the_transcript():
    write("talk.de.srt", srt([(1, 2, "Hallo zusammen.")]))
    write("talk.en.srt", srt())
    assert "several languages" in cut()[0][1] and cut(language="en-GB") == cut("in/talk.en.srt") == CUES


def test_a_sentence_that_begins_with_times_stays_whole():
    for text in ("10:30 - 11:00 is the break.", "1.5 2.5 and 3.5 are halves."):
        write("talk.txt", text)
        assert [(clip.text, clip.end) for clip in found_in("in")] == [(text, None)]


@pytest.mark.parametrize("unit", [1, 1_000])
def test_clips_that_are_cut_already_are_not_cut_again(unit):
    rows = [
        {"file": f"{n}.wav", "text": "Hi.", "start": (0.45 + 3 * n) * unit, "end": (2.45 + 3 * n) * unit}
        for n in range(3)
    ]
    for n in range(3):
        write_audio(Path(f"cut/{n}.wav"), vowel(n, 2))
    Path("cut/metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    cli("dataset", source="cut", out="corpus", codec="builtin")
    assert column("corpus", "encoded_len") == [44] * 3 and "times were not used" in report(Path("corpus"))["notes"][0]
    Path("cut/metadata.jsonl").write_text(json.dumps(rows[0] | {"start": "0:00.2", "end": "0:01.8"}))
    assert cut("cut") == [(0.2, 1.8, "Hi.")]


@given(st.lists(st.tuples(st.integers(0, 900), st.integers(50, 700)), min_size=1, max_size=80))
def test_joining_words_keeps_them_all_in_order_and_apart(timings):
    edges = np.cumsum(timings).reshape(-1, 2) / 1_000
    utterances = timed.joined([timed.Cue(start, end, f"w{n}") for n, (start, end) in enumerate(edges)])
    assert " ".join(one.text for one in utterances).split() == [f"w{n}" for n in range(len(edges))]
    times = [time for one in utterances for time in (one.start, one.end)]
    assert times[0] >= 0 and min(np.diff(times)) > -1e-9 and max(np.diff(times)[::2]) < 21


@given(
    st.sampled_from(list(TRANSCRIPTS)),
    st.integers(0, 200),
    st.text('0.:,[]->\n\t" {e', max_size=6),
    st.integers(0, 400),
)
def test_no_damage_crashes_a_parser(name, place, damage, length):
    text = TRANSCRIPTS[name]
    try:
        cues = timed.read_cues((text[:place] + damage + text[place:])[:length].split("\n"), Path(name))
    except GepardError as error:
        assert "export it again" in str(error)
    else:
        assert all(cue.text and isinstance(cue.start, float) for cue in cues or ())


def turns(source="in"):
    return [clip.problem[0] if clip.problem else (clip.speaker, clip.text) for clip in found_in(source)]


def cues_of(*texts):
    return [(2 * n + 1, 2 * n + 2.5, text) for n, text in enumerate(texts)]


def plain_srt(*texts):
    return each(lambda a, b, t: f"{a:.0f}\n{clock(a, ',')} --> {clock(b, ',')}\n{t}\n", cues_of(*texts))


@pytest.mark.parametrize("name", ["talk.srt", "talk.vtt"])
def test_subtitles_lose_no_word(name):
    texts = [
        "If a < b and c > d, stop.",
        "Dear {name}, hello.",
        "Come back,\ncome back.",
        "come back.\nI said so.",
        "Warning: it is hot.",
        "The answer is\n42",
    ]
    write(
        name,
        plain_srt(*texts) if name.endswith("srt") else "WEBVTT\n\n" + re.sub(r",(?=\d{3})", ".", plain_srt(*texts)),
    )
    assert turns() == [("in", text.replace("\n", " ")) for text in texts]


def test_webvtts_structure_is_not_speech():
    write(
        "talk.vtt",
        "WEBVTT\n\nintro\n00:01.000 --> 00:02.000\nSalt &amp; pepper&nbsp;too.\n\nNOTE checked\nby Ann\n\n"
        "cue-2\n00:03.000 --> 00:04.000\n<c.loud>Is 1 &lt; 2?</c>\n",
    )
    assert turns() == [("in", "Salt & pepper too."), ("in", "Is 1 < 2?")]


@pytest.mark.parametrize(
    ("first", "second"), [("Speaker 1", "Speaker 2"), ("ANN", "DR. LI"), ("SPEAKER_00", "SPEAKER_01")]
)
@pytest.mark.parametrize("form", ["{}: ", "[{}]: ", ">> {}: "])
def test_labels_in_subtitles_are_speakers(first, second, form):
    one, other = form.format(first), form.format(second)
    write(
        "talk.srt",
        plain_srt(f"{one}How are you?", f"{other}Fine, thanks.", "And you?", f"{one}Me too.", "- Bye now.\n- Bye."),
    )
    assert turns() == [
        (first, "How are you?"),
        (second, "Fine, thanks."),
        (second, "And you?"),
        (first, "Me too."),
        "several speakers",
    ]


WORDS = [(1.0, 1.3, "Good", 0), (1.3, 1.7, "morning.", 0), (1.8, 2.1, "Come", 1), (2.1, 2.4, "in.", 1)]
SERVICES = {
    "elevenlabs": {
        "text": "All.",
        "words": [{"text": t, "start": a, "end": b, "speaker_id": s} for a, b, t, s in WORDS],
    },
    "assemblyai": {"words": [{"text": t, "start": a * 1_000, "end": b * 1_000, "speaker": s} for a, b, t, s in WORDS]},
    "deepgram": {
        "results": {
            "channels": [
                {
                    "alternatives": [
                        {
                            "words": [
                                {"word": "x", "punctuated_word": t, "start": a, "end": b, "speaker": s}
                                for a, b, t, s in WORDS
                            ]
                        }
                    ]
                }
            ]
        }
    },
    "rev": {"monologues": [{"speaker": s, "elements": [{"value": t, "ts": a, "end_ts": b}]} for a, b, t, s in WORDS]},
}


@pytest.mark.parametrize("service", SERVICES)
def test_a_services_words_are_joined_into_turns(service):
    write("talk.json", json.dumps(SERVICES[service]))
    assert turns() == [("0", "Good morning."), ("1", "Come in.")]
    assert cut() == [(0.9, 1.75, "Good morning."), (1.75, 2.5, "Come in.")]


def test_a_null_text_is_no_text():
    write("talk.json", json.dumps({"segments": [{"start": 1, "end": 2, "text": text} for text in (None, "Hi there.")]}))
    assert turns() == [("in", "Hi there.")]


@pytest.mark.parametrize("name", ["talk.ctm", "all.ctm"])
def test_a_ctm_of_two_recordings_gives_each_its_own_words(name):
    write_audio(Path("in/other.wav"), vowel(1, 3))
    write(name, each(lambda a, b, t, s: f"{('other', 'talk')[s]} 1 {a} {b - a:.2f} {t}", WORDS))
    assert [(clip.audio.stem, clip.text) for clip in found_in("in")] == [
        ("other", "Good morning."),
        ("talk", "Come in."),
    ]


@pytest.mark.parametrize("name", ["talk.eaf", "The frog story.eaf"])
def test_elan_gives_each_participants_words_and_no_translation(name):
    from pympi import Eaf

    document = Eaf()
    document.add_linguistic_type("translation", "Symbolic_Association", False)
    for person, cues in {"Ann": [CUES[0], (10, 12, "At once.")], "Ben": [CUES[1], (11, 13, "And me.")]}.items():
        document.add_tier(f"tx@{person}", part=person)
        document.add_tier(f"es@{person}", "translation", f"tx@{person}", part=person)
        for start, end, text in cues:
            document.add_annotation(f"tx@{person}", int(start * 1_000), int(end * 1_000), text)
            document.add_ref_annotation(
                f"es@{person}", f"tx@{person}", int(start * 1_000) + 1, "Una frase mucho más larga."
            )
    document.add_linked_file("file:///D:/field%20work/talk.wav")
    document.to_file(f"in/{name}")
    assert turns() == [("Ann", CUES[0][2]), ("Ben", CUES[1][2]), "several speakers", "several speakers"]
