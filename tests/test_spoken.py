"""A source's language, which recogniser checks it, and the terms that no recogniser can spell."""

import json
import multiprocessing
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
from helpers import cli, column, refusal, report, vowel, write_audio

from gepard_train import GepardError
from gepard_train.audio.voice_activity import VoiceDetector
from gepard_train.corpus.clip_list import read_clip_list
from gepard_train.corpus.store import Corpus
from gepard_train.text.languages import are_plainly_english, look_english
from gepard_train.text.terms import Terms, read_terms

# Model-written.
ENGLISH = ["They said that the ferry would be late.", "Please wait with your bags."]
POLISH = ["To jest bardzo ważna wiadomość.", "Proszę chwilę poczekać, już sprawdzam."]
TURKISH = ["Siparişiniz yarın öğleden sonra teslim edilecek.", "Lütfen hatta kalın."]
SWEDISH = ["Vi är på väg till stationen nu.", "Det går ett tåg från spår två."]
INDONESIAN = ["Pesanan anda akan tiba besok pagi.", "Silakan tunggu sebentar."]


class Listener:
    """Hears the texts in `said` in turn, in the language `speech`. It notes what it is asked to do."""

    said: ClassVar[list[str]] = []
    speech: ClassVar[list[str]] = []
    log: ClassVar[list[tuple]] = []

    def __init__(self, name, language=None, *_):
        self._name, self._language = name, language
        self.log.append(("load", name, len(multiprocessing.active_children())))

    def detect_language(self, clips):
        self.log.append(("detect", self._name))
        self.speech.append(self.speech.pop(0))
        return self.speech[-1]

    def listen_for(self, language):
        self._language = language

    def transcribe(self, clips, *_):
        self.log.append(("hear", self._name, self._language))
        return [self.said[place % len(self.said)] for place in range(len(clips))]


@pytest.fixture
def built(monkeypatch):
    monkeypatch.setattr("gepard_train.audio.recogniser.Recogniser", Listener)
    monkeypatch.setattr("gepard_train.corpus.voices.is_available", lambda: False)
    monkeypatch.setattr(VoiceDetector, "__init__", lambda _: None)
    monkeypatch.setattr(VoiceDetector, "stretches", lambda _, samples: [(0, len(samples), True)])
    models = {
        "ctc": {"config": {"architectures": ["Wav2Vec2ForCTC"]}, "vocab": {"A": 0}},
        "whisper": {"config": {"model_type": "whisper"}, "generation_config": {"is_multilingual": True}},
    }
    for name, stored in models.items():
        Path(name).mkdir()
        for file, content in stored.items():
            Path(name, f"{file}.json").write_text(json.dumps(content))

    def build(texts, speech, said=None, keys=None):
        """Returns the language that the corpus records, and what the recognisers did."""
        Listener.said, Listener.speech, Listener.log = said or texts, list(speech), []
        for number, text in enumerate(texts):
            write_audio(Path(f"in/{number}.wav"), vowel(number)).with_suffix(".txt").write_text(text, "utf-8")
        keys = {"check.enabled": bool(texts), "check.recogniser": "ctc", "transcriber": "whisper"} | (keys or {})
        keys["check.other_recogniser"] = "whisper"
        cli("dataset", keys, source="in", out="corpus", codec="builtin")
        return Corpus("corpus").sources[0]["spoken"], [one for one in Listener.log if one[0] != "load"]

    return build


def test_english_is_told_from_other_languages_by_its_words():
    assert are_plainly_english(ENGLISH) and are_plainly_english(["RUBOUT G M E F THREE NINE"])
    assert look_english(["Zoë and José ran a café in Malmö, with a naïve façade and the best crème brûlée.", *ENGLISH])
    assert not any(map(are_plainly_english, (POLISH, TURKISH, SWEDISH, INDONESIAN, ["Kubernetes"], [])))
    assert not any(map(look_english, (POLISH, TURKISH, SWEDISH)))


def test_plain_english_loads_no_whisper_and_the_codecs_workers_end_before_the_check(built):
    assert built(ENGLISH, [], keys={"workers": 2}) == ("en", [("hear", "ctc", "en")])
    assert Listener.log[0] == ("load", "ctc", 0) and len(Listener.log) == 2


def test_another_language_is_detected_once_and_checked_by_a_recogniser_that_knows_it(built):
    assert built(INDONESIAN, ["id"]) == ("id", [("detect", "whisper"), ("hear", "whisper", "id")])
    assert column("corpus", "language") == [None, None]
    assert built(INDONESIAN, ["id"]) == ("id", []) and not Listener.log
    assert built(INDONESIAN, [], keys={"check.language": "ms"}) == ("ms", [("hear", "whisper", "ms")])


def test_english_that_the_words_do_not_show_keeps_its_recogniser(built):
    assert built(["Kubernetes", "Nginx"], ["en"]) == ("en", [("detect", "whisper"), ("hear", "ctc", "en")])


def test_without_a_check_no_recogniser_is_loaded(built):
    assert built(POLISH, ["pl"], keys={"check.enabled": False}) == (None, []) and not Listener.log


@pytest.mark.parametrize(
    ("speech", "keys", "expected", "detections"),
    [(["es", "es", "zh", "es"], {}, "es", 4), (["es", "pt"], {}, None, 4), (["zh"], {"check.language": "es"}, "es", 0)],
)
def test_the_transcriber_is_given_the_sources_language(built, speech, keys, expected, detections):
    for number in range(2):
        write_audio(Path(f"in/talk-{number}.wav"), np.tile(np.pad(vowel(number, 1), 300), 50))
    spoken, log = built([], speech, ["Hasta luego."], keys)
    assert spoken == expected and log == [("detect", "whisper")] * detections + [("hear", "whisper", expected)] * 2


def test_a_term_may_be_heard_as_anything_of_about_its_length():
    terms = Terms({"Nguyen": "win", "AWS": None, "Saint Xochitl": None})
    for text, heard in [
        ("Nguyen.", "When?"),
        ("AWS", "A DOUBLE YOU ESS"),
        ("Ask Nguyen's team about AWS.", "ask wins team about a double u s"),
        ("It is in Saint Xochitl.", "It is in sent so cheat."),
    ]:
        assert terms.disagreement(text, heard) == 0 < Terms({}).disagreement(text, heard)
    for text, heard in [
        ("Nguyen.", ""),
        ("Nguyen.", "By noon the engine had begun to cough, so they tied up under an old willow."),
        ("Ask Nguyen about the spare keys.", "Supper was bread, cheese and cold tea."),
    ]:
        assert terms.disagreement(text, heard) > 0.5


def test_the_check_neither_sets_aside_nor_doubts_a_term(built):
    texts, said = [*ENGLISH, "Xochitl."], [*ENGLISH, "Sew sheet ale."]
    built(texts, [], said)
    assert report(Path("corpus"))["rejected_by_reason"] == {"wrong transcript": 1}
    Path("terms.txt").write_text("Xochitl\n")
    assert built(texts, [], said, {"check.terms": "terms.txt"}) == ("en", [])
    assert [(one.row, one.disagreement) for one in read_clip_list(Corpus("corpus"))] == [(0, 0), (1, 0), (2, 0)]
    assert "check.terms=lost.txt does not" in refusal(
        "dataset", {"check.enabled": True, "check.terms": "lost.txt", "check.recogniser": "ctc"}, source="in"
    )


def test_inspect_listens_for_the_language_that_was_detected_and_spares_terms(built):
    built([*INDONESIAN, "Xochitl."], ["id"])
    Listener.said, Listener.log = [*INDONESIAN, "Sociti."], []
    Path("terms.txt").write_text("Xochitl\n")
    doubted = []
    for keys in ({}, {"terms": "terms.txt"}):
        cli("inspect", keys, corpus="corpus", check=True, recogniser="whisper", players=0)
        ranked = json.loads(Path("corpus/inspect.transcripts.json").read_text())["ranked"]
        doubted.append([one["text"] for one in ranked if one["disagreement"]])
    assert doubted == [["Xochitl."], []] and Listener.log[-1] == ("hear", "whisper", "id")


def test_a_file_of_terms_is_read_as_people_save_it():
    path = Path("terms.txt")
    path.write_text('# Names\r\nNguyen\twin\r\n\r\n C# \t\r\n"Hale, Zoë"\t\thail\r\nNguyen\r\n', "utf-16")
    assert read_terms(path, "terms") == {"Nguyen": "win", "C#": None, "Hale, Zoë": "hail"}
    path.write_text(joined := "می\u200cخواهم", "utf-8")  # Persian spelling needs a character that does not print.
    assert read_terms(path, "terms") == {joined: None}
    for content, message in {
        "a\tb\tc": "line 1: this is not",
        "a\tb\na\tc": "line 2: 'a' has",
        "\n": "no terms",
    }.items():
        path.write_text(content)
        with pytest.raises(GepardError, match=message):
            read_terms(path, "terms")
