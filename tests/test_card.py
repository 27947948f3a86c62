"""What an upload would hold, seen through dry runs."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from editing import ABSENT, golden_copy, set_key
from helpers import cli, make_corpus, refusal, tokenised_rows, vowel, write_audio
from hypothesis import given
from hypothesis import strategies as st
from local_hub import TOKEN
from markdown_it import MarkdownIt

from gepard_train.corpus.store import Corpus
from gepard_train.export import payload
from gepard_train.export.card import as_text
from gepard_train.model.sources import find_checkpoint
from gepard_train.scrubbing import scrubbed, scrubbed_text

DRY = {"repo": "someone/voice", "dry_run": True}
ROW = {"check": "prompts", "measure": "WER", "unit": "share", "count": 80, "candidate": 0.051, "baseline": 0.12}
ROW |= {"low": -0.1, "high": -0.02, "outcome": "better"}


@pytest.fixture(autouse=True)
def _nothing_is_sent(monkeypatch):
    monkeypatch.setattr("gepard_train.export.upload.upload", lambda *_: pytest.fail("A dry run began to upload."))


@pytest.fixture
def card(capsys):
    def printed(**keys):
        capsys.readouterr()
        cli("upload", DRY, **keys)
        return capsys.readouterr().out

    return printed


def write_results(checkpoint):
    judges = {"recogniser": "openai/whisper-base", "speaker": "/models/wavlm", "language": None}
    results = {"format_version": 1, "fingerprint": find_checkpoint(checkpoint).fingerprint, "judges": judges}
    Path("results.json").write_text(json.dumps(results | {"verdict": "Better: WER.", "comparisons": [ROW]}))


def test_the_card_tells_lineage_data_results_and_licences(card, corpus, pretrained, tmp_path):
    cli("finetune", {"trainer.steps": 2, "trainer.previews": 0}, checkpoint=pretrained, corpus=corpus, out="run")
    write_results("run")
    text = card(checkpoint=tmp_path / "run", evaluation=tmp_path, license="cc-by-4.0")
    assert next(yaml.safe_load_all(text))["license"] == "cc-by-4.0"
    assert "| Pretraining | random weights | 80 | clips: 96," in text and "| Fine-tuning | local checkpoint " in text
    assert "| prompts | WER | 80 | 5.1% | 12.0% | \\-10.0% to -2.0% | better |" in text and "speaker: wavlm" in text
    assert "built-in one, under Apache-2.0" in text and str(tmp_path.parent) not in text


def test_results_must_be_of_these_weights(card, pretrained):
    write_results(pretrained)
    cli("merge", checkpoint=pretrained, dtype="bfloat16", out="cast")
    assert "before the export to bfloat16" in card(checkpoint="cast", evaluation="results.json")
    cli("merge", checkpoint=pretrained, voice=write_audio(Path("a.wav"), vowel(0)), out="baked")
    assert "default voice was changed" in refusal("upload", DRY, checkpoint="baked", evaluation=".")
    assert "other weights" in refusal("upload", DRY, checkpoint=golden_copy(), evaluation=".")
    set_key(Path("results.json"), "comparisons", [{"check": "prompts"}])
    assert "comparisons.0.measure" in refusal("upload", DRY, checkpoint=pretrained, evaluation=".")


def test_no_token_or_path_leaves_in_anyones_metadata(card):
    folder = golden_copy()
    environment = {"hostname": "kept-secret", "argv": f"train.py --out=/kept-secret/run --key {TOKEN}", "torch": "2.13"}
    config = {"hf_token": "kept-secret", "data": ["C:\\kept-secret\\corpus"], "log": "https://me:kept-secret@a.test/x"}
    metadata = {
        "stage": "sft",
        "finetuned_from": "nineninesix/gepard-1.0",
        "environment": environment,
        "config": config,
    }
    (folder / "training_metadata.json").write_text(json.dumps(metadata))
    set_key(folder / "config.json", "_name_or_path", "~/kept-secret/backbone")
    set_key(folder / "gepard_config.json", "codec.codec_id", "/kept-secret/nano.nemo")
    sent = payload.checkpoint_files(folder)
    text = card(checkpoint=folder)
    everything = text.encode() + b"".join(c if isinstance(c, bytes) else c.read_bytes() for c in sent.values())
    assert b"kept-secret" not in everything and TOKEN.encode() not in everything
    assert json.loads(sent["training_metadata.json"])["environment"]["torch"] == "2.13"
    assert next(yaml.safe_load_all(text))["base_model"] == ["nineninesix/gepard-1.0"] and "its own licence" in text


def test_a_card_of_ones_own_is_checked_too(card):
    folder, own = golden_copy(), Path("card.md")
    own.write_text("# Mine\n", encoding="utf-8-sig")
    assert card(checkpoint=folder, card=own) == "# Mine\n"
    own.write_text("")
    assert "empty" in refusal("upload", DRY, checkpoint=folder, card=own)
    for leak, message in ((TOKEN, "access token"), (f"{folder.absolute()}/x", "local path")):
        own.write_text(f"See {leak}.")
        assert message in refusal("upload", DRY, checkpoint=folder, card=own)


def test_what_should_not_go_up_is_refused(pretrained, corpus):
    folder = golden_copy()
    assert "owner/name" in refusal("upload", DRY | {"repo": "voice"}, checkpoint=folder)
    assert "not both" in refusal("upload", DRY, checkpoint=folder, corpus=corpus)
    assert "not a run" in refusal("upload", DRY, checkpoint=folder, snapshot=True)
    assert "[merged]" in refusal("upload", DRY, checkpoint=pretrained / "checkpoint-80")
    set_key(folder / "config.json", "partial_rotary_factor", ABSENT)
    assert "[rotary-factor]" in refusal("upload", DRY, checkpoint=folder)
    rows = [row | {"id": f"/home/me/{number}.wav"} for number, row in enumerate(tokenised_rows(3))]
    assert "local paths for ids" in refusal("upload", DRY, corpus=make_corpus(Path("paths"), rows))


def test_a_corpus_goes_without_its_report_and_with_its_names_as_text(card, corpus):
    folder = Path(shutil.copytree(corpus, "corpus"))
    source = Corpus(folder).sources[0] | {"name": "<b>a|b</b> [x](y)", "language": "no"}
    set_key(folder / "corpus.json", "sources", [source])
    text = card(corpus=folder)
    assert "<td>&lt;b&gt;a|b&lt;/b&gt; [x](y)</td>" in MarkdownIt().enable("table").render(text)
    assert next(yaml.safe_load_all(text))["language"] == ["no"]
    assert "report.json" not in payload.corpus_files(Corpus(folder))


@given(st.text("ab1 \n\\`*_[]()<>|&;#!-+=.:/~", max_size=12))
def test_any_text_stays_text(text):
    tokens = MarkdownIt().parse(as_text(text))
    assert {token.type for token in tokens} <= {"paragraph_open", "inline", "paragraph_close"}
    shown = "".join(child.content for token in tokens for child in token.children or () if child.type == "text")
    assert shown == " ".join(scrubbed_text(text).split())


@pytest.mark.parametrize(
    "value", ["owner/model@v1", "https://a.test/b/c", "and/or so", "1 / 2", {"target_text_tokens": 16}, 0.5, None]
)
def test_scrubbing_leaves_the_rest_alone(value):
    assert scrubbed(value) == value
