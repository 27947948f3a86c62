"""`speak texts=` with the lists of public benchmarks."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
from editing import set_key
from helpers import cli, refusal, vowel, write_audio
from test_nothing_lost import interrupting

import gepard_train
from gepard_train.synthesis import long_text
from gepard_train.synthesis.api import Synthesiser
from gepard_train.synthesis.texts import read_list

SEED_LIST = """common_voice_1-common_voice_2|Not spoken.|prompt-wavs/a.wav|Yes please.
take.2|Not spoken.|prompt-wavs/b.wav|Yes please.|wavs/not-downloaded.wav
third|Not spoken.|prompt-wavs/a.wav|Yes please.
"""


@pytest.fixture
def keys(pretrained):
    for seed, name in enumerate("ab"):
        write_audio(Path(f"en/prompt-wavs/{name}.wav"), vowel(seed))
    Path("en/meta.lst").write_text(SEED_LIST)
    return {"checkpoint": pretrained, "texts": "en/meta.lst", "seed": 5, "max_frames": 4, "temperature": 1}


def written(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in Path(folder).rglob("*.*")}


def test_a_seed_list_gives_a_wav_for_each_name_in_its_rows_voice(keys, pretrained):
    cli("speak", keys, out="said")
    rows = {"common_voice_1-common_voice_2.wav": "a", "take.2.wav": "b", "third.wav": "a"}
    assert written("said").keys() == rows.keys()
    model = gepard_train.load(pretrained)
    for seed, (name, own) in enumerate(rows.items(), 5):
        for voice in "ab":
            alone = model.generate("Yes please.", f"en/prompt-wavs/{voice}.wav", 1, max_frames=4, seed=seed).audio
            audio = soundfile.read(f"said/{name}")[0]
            assert (len(audio) == len(alone) and np.abs(audio - alone).max() < 1e-4) == (voice == own)
    assert "overwrite=true" in refusal("speak", keys, out="said")
    assert "would do nothing" in refusal("speak", keys, reference="en/prompt-wavs/a.wav")


def test_a_list_resumes_beside_itself_unless_a_reference_has_changed(keys, monkeypatch):
    cli("speak", keys, out="straight")
    spoken = interrupting(monkeypatch, long_text, "speak_in_order", 2)
    with pytest.raises(KeyboardInterrupt):
        cli("speak", keys, out="en/said")
    write_audio(Path("en/prompt-wavs/b.wav"), vowel(7))
    assert "already exists" in refusal("speak", keys, out="en/said")
    write_audio(Path("en/prompt-wavs/b.wav"), vowel(1))
    cli("speak", keys, out="en/said")
    assert written("en/said") == written("straight") and len(spoken) == 3


def test_a_rows_language_names_its_folder_reads_its_numbers_and_is_a_tag_only_if_learnt(keys, pretrained, monkeypatch):
    rows = [{"utt": 1, "lang": language, "text": "2."} for language in ("en", "es", "nl")]
    Path("list.jsonl").write_text("\n".join(map(json.dumps, rows)))
    tuned = Path(shutil.copytree(pretrained / "final", "tuned"))
    set_key(tuned / "gepard_config.json", "gepard_train.language", "nl-NL")
    request, asked = Synthesiser.request, []

    def watched(self, spoken, *arguments):
        asked.append((spoken, arguments[-1]))
        return request(self, spoken, *arguments)

    monkeypatch.setattr(Synthesiser, "request", watched)
    cli("speak", keys | {"checkpoint": tuned, "texts": "list.jsonl", "normalise": True}, out="said")
    assert written("said").keys() == {"en/1.wav", "es/1.wav", "nl/1.wav"}
    assert asked == [("two.", ""), ("dos.", ""), ("twee.", "nl-NL")]


def test_only_a_list_has_names():
    Path("plain.txt").write_text("A name | and a text.\nYes.")
    Path("unnamed.csv").write_text("text,speaker\nYes.,a\nYes.,a")
    Path("named.csv").write_text("Name;Text\n007.wav;Yes.")
    assert read_list("plain.txt", "texts") is None
    assert [item.wav for item in read_list("unnamed.csv", "texts")] == [None, None]
    assert [item.wav for item in read_list("named.csv", "texts")] == [Path("007.wav")]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("../up,en,Yes.", "line 2: the name '../up' cannot be"),
        ("/root,en,Yes.", "the name '/root' cannot be"),
        ("a,en,Yes.\n,en,No.", "line 3: the name '' cannot be"),
        ("a,..,Yes.", "the language '..' is not a code"),
        ("a,en,Yes.\nA,en,No.", "line 3: line 2 is named 'A' too"),
    ],
)
def test_a_name_that_would_leave_the_folder_or_replace_another_is_refused_first(rows, message):
    Path("list.csv").write_text(f"name,language,text\n{rows}")
    assert message in refusal("speak", checkpoint="./nowhere", texts="list.csv")
