"""The readers, statistics and failure classes behind `eval`."""

import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, need, vowel, write_audio
from hypothesis import given
from hypothesis import strategies as st

from gepard_train import GepardError
from gepard_train.audio import levels
from gepard_train.corpus.store import text_key
from gepard_train.evaluation.cases import Case
from gepard_train.evaluation.short_phrases import LengthBin, suggested_repetition
from gepard_train.evaluation.verdict import Check, Comparison, compare_all, sensitivity, verdict
from gepard_train.scoring import measures
from gepard_train.scoring.comparisons import paired_interval
from gepard_train.scoring.measures import total
from gepard_train.scoring.panel import Score, Scored
from gepard_train.synthesis.samples import Sample
from gepard_train.synthesis.texts import read_items, read_prompts
from gepard_train.text.wer import marked_words, word_errors

TEXTS = ["Well, the text is 7.", 'She said "no".', "Très bien; merci"]


def take(heard, text="Got it.", seconds=1.0, stopped=True):
    return Scored(Sample(Case(text), np.zeros((1, 32)), stopped), Score(heard, seconds, 0.1, seconds), 1.5)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "# A comment\n" + "\n\n".join(TEXTS)),
        ("a.csv", 'id,Text\n1,"Well, the text is 7."\n2,"She said ""no""."\n,\n3,Très bien; merci'),
        ("a.csv", 'My sentences\n\nsentence\nWell, the text is 7.\n"She said ""no""."\nTrès bien; merci'),
        ("a.csv", 'text;speaker;\nWell, the text is 7.;a;\nShe said "no".;a;\n"Très bien; merci";b;'),
        ("a.tsv", "speaker\ttranscript\n" + "\n".join(f"a\t{text}" for text in TEXTS)),
        ("metadata.csv", "\n".join(f"clip{n}|{text}" for n, text in enumerate(TEXTS))),
        ("a.jsonl", "\n".join(json.dumps({"id": n, "text": text}) for n, text in enumerate(TEXTS))),
        ("a.json", json.dumps([{"text": text} for text in TEXTS], indent=1)),
        ("meta.lst", "\n".join(f"n{n}|Prompt.|p\\voice.wav|{text}" for n, text in enumerate(TEXTS))),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_every_kind_of_list_gives_the_same_texts(name, content, encoding):
    reference = write_audio(Path("p/voice.wav"), vowel(0))
    Path(name).write_bytes(content.replace("\n", "\r\n").encode(encoding))
    items = read_items(name, "texts")
    assert [item.text for item in items] == TEXTS
    assert {item.reference for item in items} == {reference if name == "meta.lst" else None}


@given(st.lists(st.from_regex(r'[a-zé]{1,5}([ ,;"|]{1,2}[a-z]{1,5}){0,4}', fullmatch=True), min_size=1, unique=True))
def test_what_a_csv_writer_wrote_is_read_back(texts):
    with open("a.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("text", "speaker"), *((text, n) for n, text in enumerate(texts))])
    assert [item.text for item in read_items("a.csv", "texts")] == [" ".join(text.split()) for text in texts]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "Fine.\n...", "a.txt, line 2: a text needs a word"),
        ("a.txt", "a " * 600, "at most 1,000 characters"),
        ("a.txt", "\n", "has 0 texts"),
        ("a.csv", "words,who\nHello,me", "no column of texts"),
        ("a.csv", "text,speaker\nWell, yes,me", "line 2: 3 cells where 2"),
        ("a.jsonl", '{"text": "Fine."}\n{"text": ', "line 2: this is not a JSON object"),
        ("a.jsonl", '{"text": "Fine.", "ref_audio": "gone.wav"}', "'gone.wav' does not name one audio file"),
        ("a.lst", "n|Prompt.|p.wav|Fine.\nn|Prompt.", "line 2: a Seed-TTS-eval row"),
    ],
)
def test_a_bad_list_is_refused_by_its_line(name, content, message):
    Path(name).write_text(content)
    with pytest.raises(GepardError, match=message):
        read_items(name, "texts")


def test_the_shipped_texts_are_marked_and_kept_apart_from_dpos():
    paths = [ROOT / "data/dpo_prompts.txt", *(ROOT / "data/eval").iterdir()]
    prompts, *others = (read_prompts(path, "texts") for path in paths)
    assert all(path.read_text(encoding="utf-8").startswith("# Model-written") for path in paths)
    assert len(prompts) >= 1_000 and 0.6 < np.mean([len(prompt.split()) <= 3 for prompt in prompts]) < 0.85
    everything = [text_key(text) for texts in others for text in texts]
    assert not set(map(text_key, prompts)) & set(everything) and len(set(everything)) == len(everything)
    general, choosing = (read_prompts(ROOT / "data/eval" / f"{name}.txt", "") for name in ("general", "choosing"))
    assert len(general) >= 400
    for texts in (general, choosing[:48], prompts):
        assert np.mean([bool(re.search(r"[.?!] [A-Z]", text)) for text in texts]) > 0.06


def test_failures_are_classed():
    takes = [take("got it"), take("got it", stopped=False), take("got it", seconds=3.1), take("..."), take("got him")]
    assert [one.outcome for one in takes] == ["clean", "capped", "runaway", "nothing heard", "wrong words"]


@pytest.mark.parametrize(
    ("heard", "outcome"),
    [
        ("The road was closed.", "cut short"),
        ("The rode was closed, we had", "cut short"),
        ("We had to turn back and wait.", "wrong words"),
        ("The road was turn back and wait.", "wrong words"),
        ("La la la.", "wrong words"),
        ("The road was closed. We had to turn back and", "clean"),
    ],
)
def test_only_a_missing_end_is_cut_short(heard, outcome):
    assert take(heard, "The road was closed. We had to turn back and wait.").outcome == outcome


def test_wrong_words_are_marked():
    assert marked_words("The 20th.", "the twentieth") == [("the", "right"), ("twentieth", "right")]
    marks = marked_words("Well, I found five orders.", "I found 5 mortals")
    assert marks == [("Well,", "missing"), ("I", "right"), ("found", "right"), ("5", "right"), ("mortals", "wrong")]
    heard = "It is one of the thousands, I'm told: twenty one colours."
    marks = marked_words("It's one of the dozens, I am told: 21 bright colors.", heard)
    assert " ".join(word for word, mark in marks if mark != "missing") == heard
    assert [one for one in marks if one[1] != "right"] == [("thousands,", "wrong"), ("bright", "missing")]


@given(*[st.lists(st.sampled_from(["it", "is", "twenty", "one", "$5", "don't", "[a", "b]", "-", "你"]))] * 2)
def test_marking_keeps_what_was_heard_and_shows_that_it_differs(text, heard):
    marks = marked_words(" ".join(text), " ".join(heard))
    assert [word for word, mark in marks if mark != "missing"] == heard
    assert any(mark != "right" for _, mark in marks) == bool(word_errors(" ".join(text), " ".join(heard)).errors)


def noisy_pair(rng, count, rise):
    """Two models that say ten-word texts, with a WER near 20% and errors that come in bunches."""
    text = "red green blue black white brown pink grey gold teal"
    sides = []
    for wer in (0.2 + rise, 0.2):
        wrong = rng.binomial(10, rng.beta(4 * wer, 4 * (1 - wer), count))
        said = [" ".join(["la"] * n + text.split()[n:]) for n in wrong]
        sides.append([take(heard, text + "!" * number) for number, heard in enumerate(said)])
    return [Check("text", [measures.WER], *sides)]


def test_the_stated_smallest_change_is_found_four_times_in_five(monkeypatch):
    monkeypatch.setattr("gepard_train.scoring.comparisons.RESAMPLES", 400)
    rng = np.random.default_rng(0)
    stated = np.mean([compare_all(noisy_pair(rng, 60, 0))[0].detectable for _ in range(5)])
    found = [compare_all(noisy_pair(rng, 60, stated))[0].outcome == "worse" for _ in range(60)]
    assert 0.62 <= np.mean(found) <= 0.92


def test_400_texts_detect_5_points_and_24_are_called_too_few():
    rng = np.random.default_rng(0)
    many, few = (compare_all(noisy_pair(rng, count, 0)) for count in (400, 24))
    assert many[0].detectable < 0.05 < few[0].detectable and "its 400 texts" in sensitivity(many)
    assert verdict(many)[1].startswith("No clear difference") and "too few to tell" in verdict(few)[1]


def test_digits_are_scored_apart_and_a_loop_counts_as_one_wrong_clip():
    takes = [take("gate 1 5 now", "Gate 14 now."), take("la " * 200)]
    found = [total(m, takes) for m in (measures.WER, measures.WORDS_ALONE, measures.DIGITS_ALONE)]
    assert found == [3 / 6, 2 / 4, 1 / 2]


@pytest.mark.parametrize("texts", [10, 40])
def test_intervals_cover_the_truth_when_takes_of_a_text_fail_together(texts, monkeypatch):
    monkeypatch.setattr("gepard_train.scoring.comparisons.RESAMPLES", 1_000)
    rng, groups, covered, widths = np.random.default_rng(0), np.repeat(np.arange(texts), 8), 0, []
    for _ in range(300):
        chances = rng.uniform((0.2, 0.0), (1.0, 0.8), (texts, 2))[groups]
        first, second = (
            np.column_stack([side, np.ones(len(side))]) for side in (rng.random(chances.shape) < chances).T
        )
        low, high = paired_interval(first, second, groups.tolist())
        covered, widths = covered + (low <= 0.2 <= high), [*widths, high - low]
    assert 0.92 <= covered / 300 <= 0.985 and np.mean(widths) < 2 / texts**0.5


def test_a_few_texts_give_no_verdict():
    def outcome(count):
        ours, theirs = ([take(heard, f"Got it{'!' * n}") for n in range(count)] for heard in ("no", "got it"))
        return verdict(compare_all([Check("text", [measures.WER], ours, theirs)]))

    assert outcome(7) == (
        "no clear difference",
        "Not known, since the texts are too few to tell: whether WER changed (text).",
    )
    assert outcome(8) == ("worse", "Worse: WER rose from 0.0% to 100.0% (text). Nothing is clearly better.")


def test_the_published_failure_curve_suggests_the_published_thresholds():
    curve = {1: 96, 3: 80, 5: 60, 7: 40, 9: 25, 13: 5, 17: 6, 25: 4}
    bins = [LengthBin(tokens, 100, failures) for tokens, failures in curve.items()]
    assert suggested_repetition(bins) == {"apply_below": 13, "target_text_tokens": 16}
    assert suggested_repetition(bins[5:]) is None


def test_leading_silence_is_measured():
    start, end = levels.speech_span(np.concatenate([np.zeros(11_025), vowel(0), np.zeros(5_000)]))
    assert start / 22_050 == pytest.approx(0.5, abs=0.03) and (end - start) / 22_050 == pytest.approx(0.6, abs=0.05)
    assert levels.speech_span(np.zeros(100)) == (100, 100)


@pytest.mark.full
def test_the_real_judges_tell_speakers_noise_and_languages(speech):
    need("speechmos")
    from gepard_train.audio.quality import Dnsmos
    from gepard_train.audio.reading import read_recording
    from gepard_train.audio.recogniser import Recogniser
    from gepard_train.audio.similarity import speaker_encoder

    paths = [*sorted((speech / "kathleen/wavs").iterdir())[:2], next((speech / "an4/test").glob("m*/*"))]
    clips, encoder, quality = [read_recording(path).samples for path in paths], speaker_encoder("resemblyzer"), Dnsmos()
    first, same, other = map(encoder.embed, clips)
    assert first @ same > first @ other + 0.1 and first @ encoder.embed(clips[0] / 10) > 0.99
    assert np.isfinite(encoder.embed(np.zeros(5_000, np.float32))).all()
    noise = np.random.default_rng(0).normal(0, clips[0].std(), len(clips[0])).astype(np.float32)
    assert quality.rate(clips[0]) > quality.rate(clips[0] + noise) + 0.5
    with pytest.raises(GepardError, match="knows only English"):
        Recogniser("facebook/wav2vec2-base-960h", "pt-BR")


@pytest.mark.parametrize(("interval", "hides"), [((-0.2, 0.0), False), ((-0.1, 0.1), True)])
def test_a_wide_interval_is_doubted_only_if_it_allows_a_rise(interval, hides):
    one = Comparison("against cloning", measures.WER, 50, 0.1, 0.15, interval=interval, detectable=0.14)
    assert one.is_blunt and one.may_hide_a_rise == hides
