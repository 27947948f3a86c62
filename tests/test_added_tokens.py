"""Tags and a new language's phonemes in the spare rows of the text table, and the speakers that a model carries."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import WORDS, cli, largest_difference, make_corpus, missing, refusal, tokenised_rows, weights
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

import gepard_train
from gepard_train.corpus import pronunciations
from gepard_train.errors import GepardError
from gepard_train.methods.guidance import Guidance, Teachers
from gepard_train.model.added_tokens import add_tokens
from gepard_train.model.loading import load_model
from gepard_train.model.sources import find_checkpoint
from gepard_train.serving.config import ServerConfig
from gepard_train.serving.voice_folder import VoiceFolder
from gepard_train.serving.voices import VoiceRegistry
from gepard_train.synthesis.inputs import Speaker
from gepard_train.text.markup import sound_tags

KEYS = {"trainer.steps": 4, "trainer.batch_size": 4, "trainer.previews": 0, "trainer.save_every": 2}
KEYS |= {"trainer.precision": "fp32", "trainer.learning_rate": 0.01, "trainer.warmup_steps": 1}
GERMAN = {"schön": "ʃ ˈøː n", "schon": "ʃ ˈoː n", "straße": "ʃ t ɾ ˈɑː s ə", "was": "v ˈa s", "geht's": "ɡ ˈeː ts"}
TABLE = "model.embed_tokens.weight"


def dictionary():
    # Repeated with other endings, so that no phoneme is too rare for a token.
    return {word + end: (*sound.split(), *end) for word, sound in GERMAN.items() for end in ("", *"bdfklmnpt")}


@pytest.fixture(scope="module")
def tokenizers():
    model = load_model(find_checkpoint("builtin"))
    before = model.tokenizer
    add_tokens(model, ["<laugh>"], "de", dictionary())
    return before, model.tokenizer


def said(tokenizer, text):
    return tokenizer.decode(tokenizer.encode([text])[0])


def test_a_language_s_tag_chooses_its_pronunciations(tokenizers):
    _, after = tokenizers
    assert said(after, "de: Schön, schon! „Straße“") == " de: /ʃ/ˈøː/n, /ʃ/ˈoː/n! /ʃ/t/ɾ/ˈɑː/s/ə"
    assert said(after, "de: Was <laugh> geht’s?") == " de: /v/ˈa/s <laugh> /ɡ/ˈeː/ts?"
    assert said(after, "was de: was").count("/w") == 2
    assert after.lost_signs("Straße", "de") == [] and after.lost_signs("Straße") == ["ß"]


@given(st.text("abdeghnostw äß,.?!'-:4%<>", max_size=40).filter(lambda text: not text.lower().startswith("de: ")))
def test_any_other_text_keeps_its_ids(tokenizers, text):
    before, after = tokenizers
    assert after.encode([text]) == before.encode([text])


def test_the_stock_library_reads_the_new_tokens_and_the_old_markers(tokenizers, tmp_path):
    before, after = tokenizers
    after.save(tmp_path)
    stock, text = Tokenizer.from_file(str(tmp_path / "tokenizer.json")), "de: Schön <laugh>"
    assert stock.encode(text).ids == after.encode([text])[0] and stock.token_to_id("<|start_of_text|>") == 183
    assert max(stock.encode(text).ids) >= len(before)


def test_a_second_language_leaves_the_first_as_it_was():
    model = load_model(find_checkpoint("builtin"))
    add_tokens(model, [], "de", dictionary())
    german = model.tokenizer.encode(["de: Schön was"])
    add_tokens(model, ["[sigh]"], "ru", pronunciations.spelt_out(["да" * 8, "нет" * 8]))
    assert model.tokenizer.encode(["de: Schön was"]) == german
    assert said(model.tokenizer, "ru: Да [sigh]") == " ru: /д/а [sigh]"


def test_too_many_tags_are_refused():
    with pytest.raises(GepardError, match="130 spare rows"):
        add_tokens(load_model(find_checkpoint("builtin")), [f"<tag{n}>" for n in range(131)])


@pytest.mark.full
def test_espeak_gives_each_word_its_own_pronunciation():
    if not shutil.which("espeak-ng"):
        missing("espeak-ng is not installed")
    found = pronunciations.from_espeak(pronunciations.words_of(["Schön, z. B. schon; Computer usw. zwölf"]), "de-AT")
    assert (found["schön"], found["schon"], found["zwölf"][0]) == (("ʃ", "ˈøː", "n"), ("ʃ", "ˈoː", "n"), "ts")
    assert pronunciations.from_espeak(["word"], "zz") is None


def test_only_sounds_are_tags():
    text = "<laugh> a <b> <A123> [clears throat] [link](url) <spell>AB</spell> <break> x < y > z <sigh>."
    assert sound_tags(text) == ["<laugh>", "[clears throat]", "<sigh>"]


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_tag_trains_resumes_and_exports_with_the_speakers(pretrained, method, capsys):
    rows = [row | {"text": f"<laugh> {row['text']}"} for row in tokenised_rows(16, speakers=2)]
    keys = KEYS | {"checkpoint": pretrained, "corpus": make_corpus(Path("corpus"), rows), "method": method}
    cli("finetune", keys, out="run")
    assert "<laugh> becomes a token. 16 clips" in capsys.readouterr().err
    base, tuned = gepard_train.load(pretrained), gepard_train.load("run/final")
    tag = base.model.config.special_tokens.tokeniser_length
    assert tuned.prompt("Yes, <laugh> 2.").count(tag) == 1 and tuned.prompt("yes no.") == base.prompt("yes no.")
    before, after = weights(pretrained)[TABLE], weights("run/final")[TABLE]
    untrained = load_model(find_checkpoint(str(pretrained)))
    add_tokens(untrained, ["<laugh>"])
    start = untrained.decoder.backbone.embed_tokens.weight[tag]
    assert 1e-3 < (after[tag] - start).abs().max() < 0.05
    assert 0.4 < torch.cosine_similarity(start, before[base.model.tokenizer.encode([","])[0][-1]], 0) < 0.9
    assert method == "full" or torch.equal(before[:tag], after[:tag])
    assert json.loads(Path("run/final/training_metadata.json").read_text())["data"]["tags"] == ["<laugh>"]
    cli("verify", checkpoint="run/final")

    # A speaker is the prefix that the trained Q-Former makes of one of their clips, and the export holds no clip.
    references = json.loads(Path("run/checkpoint-4/speakers.json").read_text())["frames"]
    assert sorted(tuned.model.config.speakers) == ["speaker 0", "speaker 1"]
    for name, frames in references.items():
        by_name = tuned.generate("yes.", voice=name, seed=0, max_frames=4).codes
        codes = gepard_train.fsq.from_digits(frames)
        assert torch.equal(by_name, tuned.generate("yes.", codes, seed=0, max_frames=4).codes)
        assert torch.allclose(tuned.reference_prefix(Speaker(name)), tuned.prefix(codes), atol=1e-6)
    assert not Path("run/final/speakers.json").exists()
    with pytest.raises(GepardError, match=r"no speaker 'Ann'\. Its speakers are speaker 0"):
        tuned.generate("yes.", voice="Ann")

    cli("speak", checkpoint="run", text="yes.", voice=name, seed=0, max_frames=4, out="named.wav")
    assert (
        Path("named.wav").read_bytes() == tuned.generate("yes.", codes, seed=0, max_frames=4).save("a.wav").read_bytes()
    )

    shutil.copytree("run", "again", ignore=shutil.ignore_patterns("final", "adapter", "checkpoint-4"))
    cli("finetune", keys, out="again")
    assert largest_difference("run/final", "again/final") == 0
    if method == "lora":
        cli("finetune", keys, tags=False, out="untagged")
        assert gepard_train.load("untagged").prompt("<laugh>") == base.prompt("<laugh>")
        cli("merge", checkpoint="run/adapter", out="merged")
        assert largest_difference("merged", "run/final") == 0
        assert gepard_train.load("merged").model.config.speakers == tuned.model.config.speakers


def test_letters_that_the_tokenizer_lacks_are_refused_or_learnt():
    rows = [row | {"text": f"Straße {WORDS[n % 12]} groß"} for n, row in enumerate(tokenised_rows(12))]
    keys = KEYS | {"checkpoint": "builtin", "trainer.steps": 1, "pronunciations": "letters"}
    assert "cannot read 'ß'" in refusal("finetune", keys, corpus=make_corpus(Path("untagged"), rows), out="no")
    cli("finetune", keys, corpus=make_corpus(Path("tagged"), rows, language="de"), out="run")
    base, tuned = gepard_train.load("builtin"), gepard_train.load("run/final")
    assert tuned.prompt("groß") != tuned.prompt("gro") and len(tuned.generate("Straße", max_frames=2).codes)
    assert tuned.prompt("It is 4.", language="") == base.prompt("It is 4.")


def test_the_base_has_no_say_in_what_it_cannot_say(pretrained):
    model = gepard_train.load(pretrained)
    teachers = Teachers(model.model, np.zeros((3, 32), np.uint8), "", lambda text, tag: "<" in text or tag == "de")
    teacher = teachers.of(model, Guidance(2, 1, 20))
    chosen = [teacher.for_text(*case) for case in (("yes", None), ("<laugh>", None), ("ja", "de"))]
    assert chosen == [teacher, model, model]


def test_the_server_speaks_as_a_carried_speaker(pretrained):
    cli("finetune", KEYS, checkpoint=pretrained, corpus=make_corpus(Path("corpus"), tokenised_rows(12)), out="run")
    model, config = gepard_train.load("run/final"), ServerConfig(checkpoint="run/final")
    registry = VoiceRegistry(model, config, VoiceFolder({}, {}, {}))
    assert [voice.name for voice in registry.all()] == ["default", *(f"speaker {n}" for n in range(4))]
    assert torch.equal(registry.find("speaker 2").prefix, model.reference_prefix(Speaker("speaker 2")))
