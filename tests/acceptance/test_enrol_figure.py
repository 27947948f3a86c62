"""Does a minute's enrolment beat cloning the best clip of that minute?

No setting was chosen on these speakers, and nothing in the product hears with CAM++.
"""

from functools import cache

import numpy as np
import pytest
import soundfile
from campplus import CamPlusPlus
from judging import Judge, spoken, verdict_texts

import gepard_train
from gepard_train.audio.reading import read_recording
from gepard_train.model.enrolled_voice import read_voice
from gepard_train.scoring.measures import WER, total
from gepard_train.synthesis.samples import Prompt
from gepard_train.synthesis.voices import ReferenceVoice

pytestmark = pytest.mark.acceptance
SPEAKERS = ["kathleen", "readers/163", "readers/1088"]


@cache
def changes(folder, out):
    """In similarity and in WER, from cloning to the enrolled voice."""
    lines = (line.split("|") for line in (folder / "metadata.csv").read_text(encoding="utf-8").splitlines())
    rows = [(next((folder / "wavs").glob(f"{name}.*")), text) for name, text, *_ in lines]
    count = np.searchsorted(np.cumsum([soundfile.info(path).duration for path, _ in rows]), 60)
    minute = out / f"minute-{folder.name}.csv"
    minute.write_text("".join(f"{path}|{text}\n" for path, text in rows[:count]), encoding="utf-8")
    result = gepard_train.enrol("builtin", source=minute, out=minute.with_suffix(".voice"), overwrite=True)

    enrolled, model = read_voice(result.out), gepard_train.load("builtin")
    voices = (ReferenceVoice(folder.name, enrolled.reference), ReferenceVoice.of_enrolled(enrolled))
    samples = [spoken(model, [Prompt(text, voice) for text in verdict_texts()[::4]]) for voice in voices]
    speakers, words = CamPlusPlus(), Judge(out)
    centre = speakers.centre([read_recording(path).samples for path, _ in rows[-12:]])
    similarities = [speakers.similarity(one, centre) for one in samples]
    wers = [total(WER, words(one)) for one in samples]
    print(f"{folder.name}: CAM++ {similarities[0]:.3f} to {similarities[1]:.3f}; WER {wers[0]:.1%} to {wers[1]:.1%}")
    return similarities[1] - similarities[0], wers[1] - wers[0]


@pytest.mark.parametrize("name", SPEAKERS)
def test_enrolment_is_no_worse_than_cloning(speech, out, name):
    similarity, wer = changes(speech / name, out)
    assert similarity >= -0.01 and wer <= 0.03


@pytest.mark.xfail(reason="On two other speakers it gained 0.000 and 0.006")
@pytest.mark.parametrize("name", SPEAKERS)
def test_enrolment_is_closer_to_the_voice_than_cloning(speech, out, name):
    assert changes(speech / name, out)[0] >= 0.03
