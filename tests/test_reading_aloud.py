"""Normalising, lexicons, pauses, speed and word times, through `generate`, `speak`, training and the server."""

import json
import time
from pathlib import Path

import numpy as np
import pytest
import soundfile
from helpers import ROOT, cli, column, make_corpus, refusal, tokenised_rows
from hypothesis import given
from hypothesis import strategies as st
from servers import floats, generation, is_same, serving
from websockets.sync.client import connect

import gepard_train
from gepard_train.audio.tempo import Tempo, at_speed
from gepard_train.corpus.store import Corpus
from gepard_train.model.config import read_config, write_config
from gepard_train.synthesis.reading import reader_for
from gepard_train.synthesis.word_times import word_times
from gepard_train.text.normalising import Reader, training_text
from gepard_train.text.script import script, utterances_of

WRITTEN, SPOKEN = "Nguyen, please hold **2**.", "order, please hold two."
RATE = 22_050
BUILTIN = ROOT / "data/builtin"
TONE = 0.3 * np.sin(2 * np.pi * 180 * np.arange(RATE) / RATE, dtype=np.float32)


@pytest.fixture(scope="module")
def voice(pretrained):
    return gepard_train.load(pretrained, "cpu")


@pytest.fixture(scope="module")
def lexicon(tmp_path_factory):
    path = tmp_path_factory.mktemp("lexicon") / "names.txt"
    path.write_text("Nguyen = order\n")
    return path


@pytest.fixture(scope="module")
def server(pretrained, lexicon):
    with serving(pretrained, lexicon=lexicon, trim_silence=False) as server:
        yield server


def codes(voice, text, **options):
    return voice.generate(text, seed=0, temperature=1, **options).codes.tolist()


def events_of(server, *pieces, gap=0.0, **fields):
    with connect(server.url.replace("http", "ws") + "/tts/websocket", proxy=None) as socket:
        for piece in (*pieces, ""):
            socket.send(json.dumps(generation(piece, context_id="a", seed=0, **fields) | {"continue": bool(piece)}))
            time.sleep(gap)
        events = []
        while not (event := json.loads(socket.recv(60)))["done"]:
            events.append(event)
        assert event["type"] == "done", event
        return events


def timed(events):
    found = [event["word_timestamps"] for event in events if event["type"] == "timestamps"]
    return [list(zip(one["words"], one["start"], one["end"], strict=True)) for one in found]


@given(st.sampled_from([0.5, 0.75, 1.5, 2]), st.lists(st.integers(0, RATE), max_size=6))
def test_tempo_keeps_the_pitch_in_chunks_of_any_size(speed, cuts):
    tempo, whole = Tempo(speed), at_speed(TONE, speed)
    *chunks, last = np.split(TONE, sorted(cuts))
    assert np.array_equal(np.concatenate([*(tempo.push(one, False) for one in chunks), tempo.push(last, True)]), whole)
    assert len(whole) == round(RATE / speed) and abs(np.abs(np.fft.rfft(whole, RATE)).argmax() - 180) <= 1


def test_generate_normalises_unless_told_not_to(voice, lexicon):
    assert codes(voice, WRITTEN, lexicon=lexicon) == codes(voice, SPOKEN)
    assert codes(voice, SPOKEN) != codes(voice, WRITTEN, normalise=False, lexicon=lexicon)
    assert codes(voice, "2", normalise="es") == codes(voice, "dos")
    with pytest.raises(gepard_train.GepardError, match="only markup"):
        voice.generate("<break/>")


def test_a_break_is_silence_and_speed_changes_only_the_audio(voice):
    first = voice.generate("Please hold.", seed=0)
    speech = voice.generate('Please hold.<break time="500ms"/> Thanks.', seed=0)
    pause = speech.audio[len(first.audio) + RATE // 100 :][: RATE // 2]
    assert is_same(speech.audio[: len(first.audio)], first.audio) and len(pause) == RATE // 2 and not pause.any()
    assert speech.seconds == pytest.approx(len(speech.audio) / RATE)
    fast = voice.generate("Please hold.", seed=0, speed=2)
    assert fast.codes.equal(first.codes) and len(fast.audio) == len(first.audio) // 2 == round(fast.seconds * RATE)


def test_speak_and_both_protocols_give_the_same_speech(pretrained, lexicon, server):
    text = f'{WRITTEN} <break time="300ms"/> Code <spell>12</spell>.'
    cli("speak", checkpoint=pretrained, text=text, lexicon=lexicon, speed=0.8, seed=3, out="a.wav")
    plain = f'{SPOKEN} <break time="300ms"/> Code one two.'
    cli("speak", checkpoint=pretrained, text=plain, speed=0.8, seed=3, out="b.wav")
    assert Path("a.wav").read_bytes() == Path("b.wav").read_bytes()
    expected = soundfile.read("a.wav")[0]
    assert is_same(floats(server.speak(text, seed=3, generation_config={"speed": 0.8}).content), expected, 0.02)
    asked = {"input": text, "voice": "alloy", "response_format": "pcm", "sample_rate": RATE, "speed": 0.8, "seed": 3}
    assert is_same(
        np.frombuffer(server.http.post("/v1/audio/speech", json=asked).content, "<i2") / 32_768, expected, 0.02
    )


def test_a_request_can_turn_normalising_off_or_name_its_language(server, voice):
    for fields, text in (
        ({"normalization": "off"}, "2"),
        ({"normalization": "auto"}, "two"),
        ({"language": "nl"}, "twee"),
        ({"language": "xx"}, "2"),
    ):
        heard = floats(server.speak("2", seed=0, temperature=1, **fields).content)
        assert is_same(heard, voice.generate(text, seed=0, temperature=1, normalise=False).audio)
    assert server.speak("---").status_code == 200


def test_mistakes_come_before_any_speech(pretrained):
    keys = {"checkpoint": pretrained, "text": "Tengo 2 perros y un gato en la casa de mi madre, por el parque."}
    assert "normalise=es" in refusal("speak", keys, normalise=True)
    assert "cannot be written out in 'xx'" in refusal("speak", keys, normalise="xx")
    assert "speed=3" in refusal("speak", keys, speed=3)
    assert "lexicon=gone.txt does not exist" in refusal("serve", checkpoint="./nowhere", port=0, lexicon="gone.txt")
    assert "up to 10 s" in refusal("speak", checkpoint="./nowhere", text='a <break time="soon"/>')


def test_a_checkpoint_remembers_normalising_and_an_export_carries_its_lexicon(pretrained, lexicon):
    rows = [row | {"text": f"Hold {number}."} for number, row in enumerate(tokenised_rows(24))]
    corpus = make_corpus(Path("corpus"), rows)
    assert column(corpus, "text")[21] == "Hold 21."
    cli("finetune", {"trainer.steps": 2}, checkpoint=pretrained, corpus=corpus, out="run")
    cli("merge", checkpoint="run/adapter", lexicon=lexicon, out="export")
    voice = gepard_train.load("export", "cpu")
    assert codes(voice, WRITTEN) == codes(voice, SPOKEN) != codes(voice, WRITTEN, normalise=False)
    assert voice.prompt(WRITTEN) == voice.prompt(SPOKEN)  # Which is what evaluation and DPO ask for.


def test_a_corpus_that_is_not_english_is_not_normalised():
    rows = [row | {"text": f"Tengo {number} perros en la casa."} for number, row in enumerate(tokenised_rows(8))]
    corpus = make_corpus(Path("corpus"), rows)
    assert not Corpus(corpus).sources[0].get("normalise")


def test_training_reads_a_transcript_as_speaking_does():
    assert training_text("Pay $2.", True, None) == "Pay two dollars." and training_text("2", True, "nl") == "nl: twee"
    assert training_text("Pay $2.", False, None) == "Pay $2." and training_text("<b>", True, None) == "<b>"


@pytest.mark.parametrize(
    ("source", "size", "is_new", "said", "longest"),
    [
        ({"normalise": True}, 150, False, "two", 150),
        ({}, 110, False, "2", 126),
        ({"normalise": "es"}, 110, True, "dos", 110),
        ({"normalise": True}, 900, True, "two", 300),
    ],
)
def test_a_checkpoint_records_the_form_and_the_length_of_its_texts(source, size, is_new, said, longest):
    texts = ["a" * size] * 99 + ["a" * 2_000]
    write_config(read_config(BUILTIN).trained_on([{"language": None} | source], texts, is_new), Path())
    reader = reader_for(read_config(Path()))
    assert (reader.spoken("2"), reader.longest) == (said, longest)


@pytest.fixture(scope="module")
def builtin():
    return gepard_train.load("builtin", "cpu")


def test_a_sentence_is_cut_to_what_the_checkpoint_was_trained_on(builtin):
    sentence = " ".join(["we all go on to the sea"] * 8) + "."
    utterances = utterances_of(script(sentence, builtin.reader))
    assert " ".join(utterances) == sentence and len(utterances) == 2 and len(script(sentence, Reader())) == 1
    assert len(builtin.generate(sentence, max_frames=2).codes) == 4


@pytest.mark.parametrize(
    ("text", "named"), [("你好", "'你', '好'"), ("Say да now.", "'д', 'а'"), ("It is ₿5.", "'₿'"), ("?!", "'\\?', '!'")]
)
def test_what_the_tokenizer_cannot_read_is_refused_by_name(builtin, text, named):
    with pytest.raises(gepard_train.GepardError, match=f"cannot read {named}, in"):
        builtin.generate(["Café “<laugh>” – $5.", text])


def test_speak_and_the_server_refuse_it_too():
    assert "cannot read 'д'" in refusal("speak", checkpoint="builtin", text="да", out="a.wav")
    assert not Path("a.wav").exists()
    with (
        serving("builtin") as server,
        connect(server.url.replace("http", "ws") + "/tts/websocket", proxy=None) as socket,
    ):
        answer = server.speak("да")
        assert answer.status_code == 400 and "cannot read 'д'" in answer.json()["message"]
        for name, continues in (("whole", False), ("spoken by a timer", True)):
            socket.send(json.dumps(generation("Say да.", context_id=name) | {"continue": continues}))
            assert "cannot read 'д'" in json.loads(socket.recv(60))["message"]


def test_word_times_skip_the_pauses():
    (line,) = script("aaa bbb. ccc ddd.", Reader())
    audio = np.concatenate([np.zeros(RATE // 2), TONE, np.zeros(RATE), TONE, np.zeros(RATE // 2)])
    times = word_times(line, audio, RATE, 10)
    assert (times[0].start, times[-1].end) == pytest.approx((10.5, 13.5), abs=0.03)
    assert not any(11.55 < edge < 12.45 for word in times for edge in word[1:])


def test_timestamps_are_of_the_written_words_and_follow_the_first_audio(server):
    text = 'Please hold $25, thanks. <break time="2s"/> Order ready on Monday.'
    events = events_of(server, text, add_timestamps=True)
    first, second = timed(events)
    audio = [event["data"] for event in events if event["type"] == "chunk"]
    plain = [event["data"] for event in events_of(server, text)]
    assert events[0]["type"] == "chunk" and audio[0] == plain[0]
    assert [word for word, _, _ in first + second] == [
        "Please",
        "hold",
        "$25,",
        "thanks.",
        "Order",
        "ready",
        "on",
        "Monday.",
    ]
    edges = [edge for _, start, end in first + second for edge in (start, end)]
    assert edges == sorted(edges) and second[0][1] - first[-1][2] >= 2
    assert edges[-1] <= sum(map(len, audio)) * 3 / 4 / 4 / RATE + 0.001  # Times are rounded to that.
    (spoken,) = timed(events_of(server, "Hold $2.", add_timestamps=True, use_normalized_timestamps=True))
    assert [word for word, _, _ in spoken] == ["Hold", "two", "dollars."]


@pytest.mark.parametrize("delay", [0, 20])
def test_a_context_waits_for_the_rest_of_a_number_or_a_tag(server, delay):
    pieces = ("Please hold $1,", "249.", "50 <break ti", 'me="9s"/> thanks.')
    events = events_of(server, *pieces, gap=0.3, add_timestamps=True, max_buffer_delay_ms=delay)
    assert [[word for word, _, _ in one] for one in timed(events)] == [["Please", "hold", "$1,249.50"], ["thanks."]]
