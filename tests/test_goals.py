"""What the jobs are judged by: delivery, and a goal with its guard."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import WORDS, cli, largest_difference, make_corpus, metrics, tokenised_row, tokenised_rows, vowel
from toy_speech import spoken, use_toy_judges

from gepard_train import fsq
from gepard_train.audio import delivery, levels
from gepard_train.corpus import phrases
from gepard_train.corpus.store import Corpus
from gepard_train.evaluation.cases import GENERAL, HELD_OUT, SHORT
from gepard_train.evaluation.checks import priced
from gepard_train.evaluation.config import EvalConfig
from gepard_train.methods.dpo.sampling import likeliest_to_fail
from gepard_train.methods.guidance import read_search
from gepard_train.methods.rollouts import read_prompt_set
from gepard_train.model.sources import find_checkpoint
from gepard_train.scoring import choice, measures
from gepard_train.scoring.comparisons import BETTER, UNCLEAR, WORSE, Comparison
from gepard_train.scoring.config import Hearing, Judges
from gepard_train.synthesis.config import Sampling
from gepard_train.synthesis.samples import Prompt, Sample
from gepard_train.training.history import read_history

SECOND = np.zeros(fsq.SAMPLE_RATE, np.float32)


def test_pauses_and_pitch_range():
    gaps = [vowel(0), SECOND[:2_205], vowel(0), SECOND[:11_025], vowel(0)]
    audio = np.concatenate([SECOND, *gaps, SECOND])
    assert delivery.pause_seconds(audio) == pytest.approx(0.5, abs=0.05) and delivery.pause_seconds(SECOND) == 0
    assert levels.spoken_seconds(audio) == pytest.approx(1.8 + 0.1 + 0.24, abs=0.06)
    # A glide of ten semitones spends four fifths of its time within eight.
    phase = 2 * np.pi * np.cumsum(120 * 2 ** np.linspace(0, 10 / 12, 44_100)) / fsq.SAMPLE_RATE
    glide = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 8)).astype(np.float32) / 4
    assert delivery.pitch_range(glide) == pytest.approx(8, abs=0.5)
    assert delivery.pitch_range(vowel(0)) < 0.5 and delivery.pitch_range(SECOND) is None


@pytest.mark.parametrize(("speaker", "outcome"), [(8, BETTER), (3, WORSE), (None, UNCLEAR)])
def test_delivery_is_judged_against_the_speaker(speaker, outcome):
    assert Comparison("voice", measures.PITCH_RANGE, 20, 7, 4, speaker, interval=(2, 4)).outcome == outcome


@pytest.mark.parametrize(
    ("goal", "gain", "rise", "accepted"),
    [
        ("language", 0.4, 0.02, [False, True, True]),
        ("language", 0.4, 0.04, [False, False, True]),
        ("language", 0.0, 0.02, [False, False, False]),
        (None, 0.4, 0.02, [False, False, False]),
    ],
)
def test_a_goal_that_is_reached_is_worth_a_small_rise_elsewhere(goal, gain, rise, accepted):
    def change(check, measure, by):
        return Comparison(check, measure, 400, 0.5 + by, 0.5, interval=(by - 0.01, by + 0.01))

    found = [change(HELD_OUT, measures.WER, -gain), change(GENERAL, measures.WER, rise)]
    found.append(change(SHORT, measures.FAILURES, 0.2))
    assert [one.is_accepted for one in priced(found, EvalConfig(checkpoint="", goal=goal))] == accepted


def test_a_step_that_reaches_the_goal_may_cost_some_voice_but_no_words():
    start = choice.Heard(0, 0.42, 0.716, 10.2, short_failures=0.88)
    dearer = choice.Heard(1, 0.16, 0.68, 12.9, short_failures=0.56)
    goal = choice.Goal(["short_failures", "wer"], must_gain=True)
    assert choice.best([dearer], start, goal) is dearer
    assert "but speaker similarity went from 0.716 to 0.680" in choice.verdict(dearer, start, goal)[1]
    free = replace(dearer, similarity=0.716, speaking_rate=10.2, short_failures=0.7, wer=0.43)
    assert choice.best([free, dearer], start, goal) is free
    assert choice.best([replace(dearer, wer=0.6), replace(dearer, short_failures=0.88)], start, goal) is start
    assert choice.best([dearer], start, choice.Goal(["wer"], must_gain=True)) is start


def test_another_language_gets_a_recogniser_that_knows_it():
    hearing = Hearing(judges=Judges(recogniser="facebook/wav2vec2-base-960h", speaker=None), other_recogniser="any")
    assert [hearing.judges_for(tag).recogniser[:3] for tag in (None, "en-GB", "de")] == ["fac", "fac", "any"]


def test_a_corpus_gives_its_short_texts_as_prompts_and_none_that_it_holds_out(toy):
    corpus = Corpus(toy / "corpus")
    held_out, trained = (
        {corpus.value(row, "text") for row in rows} for rows in (corpus.validation_rows, corpus.training_rows)
    )
    shipped = ["Shipped.", min(held_out).upper()]
    texts = set(read_prompt_set(find_checkpoint(toy / "run"), str(toy / "corpus"), shipped, [], "en", 1, 0).texts)
    assert texts >= {"Shipped.", *filter(measures.is_short, trained)} and not texts & {*held_out, shipped[1]}


def test_the_first_rollouts_to_be_heard_are_the_odd_ones():
    def rollout(frames, scale=1, stopped=True):
        return Sample(Prompt("", sampling=Sampling(cfg_scale=scale)), np.zeros((frames, 32), np.uint8), stopped)

    group = [rollout(3, 3), rollout(80, 3, False), *map(rollout, (12, 4, 11, 30, 13))]
    assert likeliest_to_fail(group) == {0, 1, 2, 3, 5}


@pytest.fixture
def tuning(toy, monkeypatch):
    use_toy_judges(monkeypatch)
    Path("choosing.txt").write_text("yes no.\none two.")
    return {"checkpoint": toy / "run/final", "listen.texts": "choosing.txt", "listen.times": 1, "trainer.steps": 2} | {
        "trainer.previews": 0,
        "trainer.batch_size": 2,
    }


def test_a_run_listens_for_its_goal(tuning, toy):
    Path("terms.txt").write_text("order\n")
    cli("finetune", tuning, corpus=toy / "corpus", terms="terms.txt", distil=False, out="terms")
    german = make_corpus(Path("german"), tokenised_rows(8), language="de")
    cli("finetune", tuning, corpus=german, distil=False, out="language")
    cli("distil", tuning, prompts=toy / "corpus", goal="short-phrases", **{"listen.limit": 3}, out="short")
    terms, language = (read_history(Path(name)) for name in ("terms", "language"))
    assert (terms.goal.aims[0], language.goal.aims[0]) == ("missed_terms", "cer")
    assert "They call it order." in terms.texts and terms.start.missed_terms is not None
    search = read_search(Path("short"))
    assert search.one_pass.short_failures is not None and len(search.settings["texts"]) == 3


def test_a_fine_tune_goes_on_with_the_cuts_that_it_began_with(tuning, monkeypatch):
    rows = [tokenised_row(f"{word} yes no.", np.repeat(spoken([word, "yes", "no"], 0), 20, 0), "s0") for word in WORDS]
    tuning |= {"corpus": make_corpus(Path("long"), rows), "distil": False, "trainer.save_every": 1}
    monkeypatch.setattr(phrases, "cuts_of", lambda text, *_: (phrases.Cut(text.index(" ") + 1, 60, 60),))
    cli("finetune", tuning, out="cut")
    monkeypatch.setattr(phrases, "cuts_of", None)
    cli("finetune", tuning, cut_over_seconds="null", out="whole")
    shutil.copytree("cut", "again", ignore=shutil.ignore_patterns("final", "adapter", "checkpoint-2"))
    cli("finetune", tuning, out="again")
    assert largest_difference("cut/checkpoint-2", "again/checkpoint-2") == 0
    frames = [sum(line.get("frames", 0) for line in metrics(Path(run))) for run in ("cut", "whole")]
    assert frames[0] < frames[1] == 4 * 180
