"""Does each recipe reach its goal on `builtin`, with no key but its inputs, and keep ordinary English?

Every figure is from texts that neither trained nor chose the model.
"""

import json
import shutil
import time
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
from campplus import CamPlusPlus
from helpers import missing, write_audio
from judging import Judge, plain_fine_tune, spoken, verdict_texts

import gepard_train
from gepard_train.audio import vocoder
from gepard_train.audio.reading import read_recording
from gepard_train.demo.piper import UNSEEN_VOICE, PiperSpeaker
from gepard_train.fsq import SAMPLE_RATE
from gepard_train.scoring import table
from gepard_train.scoring.measures import WER, total
from gepard_train.stages.respell import is_used_up
from gepard_train.synthesis.samples import Prompt
from gepard_train.text.sounds import around, sound_distance

pytestmark = pytest.mark.acceptance
PHONE_PROMPTS = Path("/usr/share/asterisk/sounds/en_US_f_Allison")
PHONE_TEXTS = Path("/usr/share/doc/asterisk-core-sounds-en/core-sounds-en.txt.gz")
# Each name, and a spelling that makes Piper say it. The recipe is never given those.
NAMES = {
    **{"Siobhan": "shivawn", "Saoirse": "seersha", "Caoimhe": "keeva", "Niamh": "neeve", "Tadhg": "tighe"},
    **{"Aoife": "eefa", "Cholmondeley": "chumley", "Featherstonhaugh": "fanshaw", "Krzysztof": "shishtoff"},
    **{"Xochitl": "sochee", "Dalziel": "dee ell", "Oisin": "usheen"},
}
SENTENCES = (
    *("Send the parcel to {} tomorrow.", "{} is waiting in the hall.", "We met {} at the station.", "Where is {}?"),
    *("My neighbour {} keeps bees.", "This letter is from {}.", "{} will call you back.", "Thank {} for the flowers."),
    *("I think {} has the keys.", "The prize goes to {} again."),
)
BUZZ_HERTZ = 440
MISSED_ON_BUILTIN = pytest.mark.xfail(reason="54.6% to 43.3% over a floor of 20%, which is a third")
MISSED_BY_TRAINING = pytest.mark.xfail(reason="WER goes from 8.8% to 22.9%, so the result is the starting model")
MISSED_ON_163 = pytest.mark.xfail(reason="Rate 12.6 to 13.9 against his 10.6; pitch range 5.7 to 5.4 against 9.5")


def comparison(job, check, measure):
    found = json.loads((job / "eval/results.json").read_text())["comparisons"]
    (one,) = (one for one in found if (one["check"], one["measure"]) == (check, measure))
    print(f"{job.name}, {check}, {measure}: {one['baseline']:.3f} to {one['candidate']:.3f}; a person {one['ceiling']}")
    return one


def check_english(job, most=0.03):
    wer = comparison(job, "general text", "WER")
    assert wer["count"] == 400 and wer["candidate"] - wer["baseline"] <= most


@pytest.fixture
def phone_prompts(out):
    if not PHONE_TEXTS.is_file():
        missing("Debian's asterisk-core-sounds-en-g722 is not installed")
    if not (folder := out / "phone-recordings").exists():
        shutil.copy(PHONE_TEXTS, shutil.copytree(PHONE_PROMPTS, folder))
    return folder


@pytest.mark.parametrize("start", [pytest.param("builtin", marks=MISSED_ON_BUILTIN), "fine-tuned"])
def test_half_of_the_short_phrases_that_fail_above_the_judge_s_floor_are_mended(speech, phone_prompts, out, start):
    checkpoint = plain_fine_tune(speech, out) if start == "fine-tuned" else start
    job = gepard_train.run("short-phrases", source=phone_prompts, checkpoint=checkpoint, out=out / f"short-{start}").out
    failures = comparison(job, "short phrases", "failures")
    check_english(job)
    assert failures["candidate"] - failures["ceiling"] <= max(failures["baseline"] - failures["ceiling"], 0) / 2


def recorded_names(folder):
    if not folder.exists():
        speaker = PiperSpeaker(UNSEEN_VOICE)
        for name, sound in NAMES.items():
            for number, sentence in enumerate(SENTENCES):
                write_audio(folder / f"{name}-{number}.wav", speaker.say(sentence.format(sound)))
                (folder / f"{name}-{number}.txt").write_text(sentence.format(name))
    (terms := folder.with_suffix(".txt")).write_text("\n".join(NAMES))
    return {"source": folder, "terms": terms, "checkpoint": "builtin"}


def distances_by_whisper(job):
    """From the spelling that Piper was given. The recipe chooses by its own score, and never sees this one."""
    found = {"baseline": [], "candidate": []}
    for row in table.read(job / "eval/samples.parquet"):
        for name in (name for name in NAMES if name in row["text"] and row["check"] == "terms"):
            found[row["system"]].append(sound_distance(around(name, row["text"], row["heard"], "en")[1], NAMES[name]))
    return {side: np.mean(distances) for side, distances in found.items()}


@pytest.mark.parametrize("means", ["lexicon", pytest.param("training", marks=MISSED_BY_TRAINING)])
def test_names_are_said_as_in_the_recordings(out, means):
    keys = recorded_names(out / "names")
    if means == "training":
        keys |= {"skip": "respell", "finetune.checkpoint": "builtin", "finetune.terms": keys["terms"]}
        keys["export.fallback"] = "builtin"
    job = gepard_train.run("vocabulary", **keys, out=out / f"names-{means}").out
    # The whole recipe shows the lexicon alone, as long as that leaves no term to train for.
    assert means == "training" or is_used_up(str(job / "respelt/remaining.txt"))
    rows = json.loads((job / "eval/results.json").read_text())["terms"]
    shares = {
        side: np.divide(*np.sum([row[side] for row in rows], 0)) for side in ("baseline", "candidate", "recordings")
    }
    right = sum(2 * row["candidate"][0] > row["candidate"][1] for row in rows)
    by_whisper = distances_by_whisper(job)
    print(f"{means}: {right} of {len(rows)} are right. {shares}. By Whisper, {by_whisper}")
    assert by_whisper["candidate"] < by_whisper["baseline"]
    check_english(job)
    assert all(row["recordings"][1] == len(SENTENCES) for row in rows)
    assert shares["recordings"] >= 0.9 and shares["baseline"] <= 0.2 and (right >= 10 or means == "training")


@pytest.mark.parametrize("name", ["phone-prompts", pytest.param("163", marks=MISSED_ON_163)])
def test_a_fine_tune_halves_the_distance_from_the_speaker_s_delivery(speech, out, name, request):
    source = speech / "readers/163" if name == "163" else request.getfixturevalue("phone_prompts")
    job = gepard_train.run("voice", source=source, checkpoint="builtin", out=out / name).out
    check_english(job)
    for measure in ("speaking rate", "pitch range"):
        one = comparison(job, "voice and sound", measure)
        cloned, tuned = (abs(one[side] / one["ceiling"] - 1) for side in ("baseline", "candidate"))
        assert cloned < 0.1 or tuned <= cloned / 2


def test_german_closes_most_of_the_gap_to_the_speaker(speech, out):
    started = time.process_time()
    job = out / "german"
    gepard_train.run("new-language", source=speech / "kerstin", language="de", checkpoint="builtin", out=job)
    print(f"{(time.process_time() - started) / 60:.0f} core-minutes")
    check_english(job, 0.05)
    keys = {"general": "none", "edges": "none", "short": "none", "corpus": job / "corpus", "baseline": "builtin"}
    keys["judges"] = {"recogniser": "openai/whisper-small", "speaker": None, "quality": False}
    gepard_train.evaluate(job / "finetune/final", out=out / "german-by-small/eval", **keys)
    cer = comparison(out / "german-by-small", "held-out text", "CER")
    assert cer["baseline"] - cer["candidate"] >= 0.8 * (cer["baseline"] - cer["ceiling"])


def buzz():
    phase = 2 * np.pi * BUZZ_HERTZ * np.arange(SAMPLE_RATE // 2) / SAMPLE_RATE
    return np.pad(sum(np.sin(n * phase) / n for n in range(1, 9)).astype(np.float32) / 16, SAMPLE_RATE // 10)


def has_a_buzz(audio):
    hertz, periodicity = vocoder.track_pitch(audio)
    # The codec returns the buzz at about 480 Hz. None of the speakers holds a note that high.
    runs = groupby((hertz > 0.93 * BUZZ_HERTZ) & (periodicity > 0.7))
    return any(is_buzz and len(list(steps)) * vocoder.HOP > SAMPLE_RATE / 5 for is_buzz, steps in runs)


def with_a_tag(text, number):
    return f"<buzz> {text}" if number % 2 else f"{text} <buzz>"


@pytest.fixture(scope="module")
def three_speakers(speech):
    """Each one's recordings and texts."""
    found = {}
    for name, folder, count in (
        ("Kathleen", "kathleen", 132),
        ("Man", "readers/460", 36),
        ("Woman", "readers/2416", 36),
    ):
        lines = (line.split("|") for line in (speech / folder / "metadata.csv").read_text().splitlines()[:count])
        found[name] = [(read_recording(speech / folder / f"wavs/{one}.ogg").samples, text) for one, text, *_ in lines]
    return found


@pytest.fixture
def cast(three_speakers, out):
    """A model of the three, in a third of whose short clips a buzz stands before or after the words."""
    if not (folder := out / "cast-recordings").exists():
        for name, clips in three_speakers.items():
            for number, (audio, text) in enumerate(clips[12:]):
                if name == "Kathleen" and number % 3 == 0:
                    audio, text = np.concatenate([buzz(), audio][:: 1 if number % 2 else -1]), with_a_tag(text, number)
                write_audio(folder / f"{name}/{number}.wav", audio).with_suffix(".txt").write_text(text)
    corpus = out / "cast-corpus"
    if not corpus.exists():
        gepard_train.dataset(folder, pattern="{speaker}/{}", codec_of="builtin", out=corpus)
    return gepard_train.load(gepard_train.finetune(corpus, checkpoint="builtin", out=out / "cast").out)


@pytest.mark.xfail(reason="The sound comes in 98% of texts with the tag, but also in 12% without")
def test_a_tag_gives_its_sound_and_nothing_else_does(cast, out):
    texts = verdict_texts()[::10]
    tagged = [with_a_tag(text, number) for number, text in enumerate(texts)]
    shares = [
        np.mean([has_a_buzz(one.audio) for one in cast.generate(own, voice="Kathleen", seed=0)])
        for own in (tagged, texts)
    ]
    print(f"A buzz in {shares[0]:.0%} of {len(texts)} sentences with the tag, and in {shares[1]:.0%} without")
    judge, prompts = Judge(out), [Prompt(text) for text in verdict_texts()[::4]]
    before, after = (total(WER, judge(spoken(model, prompts))) for model in (gepard_train.load("builtin"), cast))
    print(f"WER {before:.1%} to {after:.1%}")
    assert shares[0] >= 0.9 and shares[1] <= 0.05 and after - before <= 0.03


@pytest.mark.xfail(reason="95% and 85% for two of them, and the second woman is mostly nearer to the first")
def test_three_speakers_are_told_apart_by_name(cast, three_speakers):
    judge = CamPlusPlus()
    centres = np.array([judge.centre([audio for audio, _ in clips[:12]]) for clips in three_speakers.values()])
    shares = []
    for number, name in enumerate(three_speakers):
        cosines = np.array(
            [centres @ judge.embed(one.audio) for one in cast.generate(verdict_texts()[::20], voice=name, seed=0)]
        )
        shares.append(np.mean(cosines.argmax(1) == number))
        print(f"{name}: {cosines.mean(0).round(3)}, nearest to their own in {shares[-1]:.0%}")
    assert min(shares) >= 0.9
