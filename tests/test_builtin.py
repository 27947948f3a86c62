"""checkpoint=builtin: the files that ship, its small judges, the recipe that makes it, and the whole job on it."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import soundfile
from helpers import cli, kathleen, metrics, need

import gepard_train
from gepard_train.model.config import read_metadata
from gepard_train.model.sources import builtin_folder, find_checkpoint
from gepard_train.pipeline.recipes import planned_stages
from gepard_train.text.wer import word_errors

SENTENCE = "Please leave the small box by the garden door."


def test_it_is_at_most_16_mb_has_a_card_and_names_no_folder_of_the_machine_that_trained_it():
    shipped = list(builtin_folder().iterdir())
    assert sum(path.stat().st_size for path in shipped) <= 16e6 and builtin_folder() / "README.md" in shipped
    assert '"/' not in (builtin_folder() / "training_metadata.json").read_text()


def test_it_speaks_for_about_as_long_as_a_person_would_and_stops():
    model = gepard_train.load("builtin")
    short, long = model.generate(["Good morning.", SENTENCE], seed=0)
    assert 0.5 < short.seconds < 1.8 < long.seconds < 4.5
    cli("speak", checkpoint="builtin", text=SENTENCE, out="said.wav")
    assert 1.8 < soundfile.info("said.wav").duration < 4.5


def test_it_verifies_and_what_is_made_from_it_remembers_that(corpus):
    cli("verify", checkpoint="builtin")
    cli("finetune", {"trainer.steps": 1, "trainer.previews": 0}, checkpoint="builtin", corpus=corpus, out="tuned")
    # The adapter finds its base by name, so it opens wherever the package is installed.
    cli("merge", checkpoint="tuned/adapter", out="merged")
    assert read_metadata(Path("merged"))["preset"] == read_metadata(Path("tuned/final"))["preset"] == "builtin"
    assert str(builtin_folder()) not in "".join(path.read_text() for path in Path("tuned/adapter").glob("*.json"))


def test_builtin_gets_the_small_judges_and_a_named_judge_stays():
    def recognisers(checkpoint, **keys):
        stages = {
            one.name: one.config for one in planned_stages("voice", {"source": "in", "checkpoint": checkpoint} | keys)
        }
        listeners = (stages["corpus"].check, stages["finetune"].listen.judges, stages["eval"].judges)
        return [one.recogniser for one in listeners]

    assert recognisers("builtin") == ["facebook/wav2vec2-base-960h"] * 2 + ["openai/whisper-base"]
    assert recognisers("nineninesix/gepard-1.0")[1:] == ["openai/whisper-large-v3-turbo"] * 2
    assert recognisers("builtin", **{"eval.judges.recogniser": "openai/whisper-tiny"}) == ["openai/whisper-tiny"] * 3


@pytest.mark.full
def test_whisper_understands_it():
    from gepard_train.audio.recogniser import Recogniser

    texts = [SENTENCE, "We can meet again on Friday morning.", "The train was late because of the snow."]
    spoken = gepard_train.load("builtin").generate(texts, seed=0)
    heard = Recogniser("openai/whisper-base").transcribe([one.audio for one in spoken])
    errors = [word_errors(*pair) for pair in zip(texts, heard, strict=True)]
    assert sum(map(min, errors)) < 0.4 * sum(one.words for one in errors), heard


@pytest.mark.full
def test_its_recipe_runs_when_shortened():
    need("piper")
    pretrain = {"trainer": {"previews": 0, "validation_size": 2}}
    result = gepard_train.run("builtin", shards=1, uses=1, steps=2, pretrain=pretrain, out="job")
    rebuilt, shipped = (find_checkpoint(name) for name in (str(result.out / "final"), "builtin"))
    # The longest text follows from the corpus, which is smaller here.
    assert replace(rebuilt.config, longest_text=shipped.config.longest_text) == shipped.config
    tokenizers = [json.loads((one.folder / "tokenizer.json").read_text()) for one in (rebuilt, shipped)]
    assert tokenizers[0] == tokenizers[1]


@pytest.mark.full
def test_a_shortened_run_on_kathleen_goes_from_her_recordings_to_a_verified_export(speech):
    source = kathleen(speech, Path("kathleen.csv"), minutes=1.5, swap_every=12)
    keys = {
        "enrol": {"trainer": {"steps": 4}, "listen": {"limit": 2}},
        "finetune": {"trainer": {"steps": 100, "previews": 0}, "distil": {"steps": 12}, "listen": {"limit": 8}},
        "eval": {"limit": 2, "edges": "none", "short": "none", "players": 1, "judges": {"quality": False}},
    }
    gepard_train.run("voice", source=source, checkpoint="builtin", out="job", skip="doctor", **keys)
    set_aside = {row["line"] for row in json.loads(Path("job/corpus/report.json").read_text())["rejected_rows"]}
    assert {1, 13, 25} <= set_aside and len(set_aside) <= 4
    similarities = [line["similarity"] for line in metrics(Path("job/finetune")) if "similarity" in line]
    assert similarities[-1] > similarities[0] + 0.02
    assert Path("job/final/model.safetensors").is_file() and soundfile.info("job/samples/1-after.wav").duration > 1
