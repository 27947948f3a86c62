"""`eval` from end to end, on a model that has really learnt the toy language."""

import json
from pathlib import Path

import pytest
from helpers import (
    GOLDEN,
    WORDS,
    altered,
    cli,
    refusal,
    vowel,
    with_noise,
    without_stopping,
    write_audio,
)
from toy_speech import ToyCodec, spoken, toy_corpus, use_toy_judges

from gepard_train.scoring import table


@pytest.fixture
def keys(toy, monkeypatch):
    use_toy_judges(monkeypatch)
    sets = {"general": "none", "edges": "none", "short": toy / "short.txt", "repeats": 2, "limit": 30, "players": 1}
    models = {"checkpoint": toy / "run", "baseline": toy / "run", "corpus": toy / "corpus", "out": "out"}
    return sets | models | {"judges.quality": False, "sampling.max_frames": 24}


def evaluated(keys, **more):
    cli("eval", keys, **more)
    results = json.loads(Path(str((keys | more)["out"]), "results.json").read_text(encoding="utf-8"))
    return results, {(one["check"], one["measure"]): one for one in results["comparisons"]}


def test_a_checkpoint_is_no_different_from_itself_or_from_its_near_copy(keys, toy):
    results, found = evaluated(keys, fail_on_regression=True)
    assert results["outcome"] == "no clear difference" and results["notes"][0].startswith("Warning: ")
    assert "'short phrases'" in results["notes"][0] and results["cloning"] is None
    wer, voice = found["held-out text", "WER"], found["voice and sound", "speaker similarity"]
    assert wer["candidate"] == wer["baseline"] < 0.3 and wer["ceiling"] == 0 and voice["candidate"] > 0.9
    assert sum(results["short_phrases"]["candidate"]["outcomes"].values()) == 16
    near = altered(toy / "run", "near", with_noise(0.01))
    results, _ = evaluated(keys, checkpoint=near, out="other")
    assert results["outcome"] == "no clear difference" and "already as good" in results["cloning"]


def test_a_disabled_stop_head_is_caught_and_fails_the_command(keys, toy):
    keys |= {"checkpoint": altered(toy / "run", "broken", without_stopping)}
    results, found = evaluated(keys)
    assert results["verdict"].startswith("Worse: ") and found["held-out text", "clips that never stop"]["low"] > 0.9
    assert results["short_phrases"]["candidate"]["outcomes"]["capped"] == 16
    assert "is worse than the baseline" in refusal("eval", keys, fail_on_regression=True)


def test_noise_in_the_weights_is_worse_and_its_removal_better(keys, toy):
    noisy = altered(toy / "run", "noisy", with_noise(0.7))
    results, found = evaluated(keys, checkpoint=noisy)
    assert results["outcome"] == found["held-out text", "WER"]["outcome"] == "worse"
    assert evaluated(keys, baseline=noisy, out="other")[0]["verdict"].startswith("Better: WER")


def test_rushed_speech_is_caught_against_the_model_that_it_came_from(keys, toy, tmp_path):
    hurried = toy_corpus(tmp_path / "hurried", 500, frames=(0, 2))
    trainer = {"trainer.steps": 120, "trainer.batch_size": 16, "trainer.learning_rate": 0.005, "trainer.previews": 0}
    more = {"trainer.precision": "fp32", "repetition.enabled": False, "method": "full"}
    cli("finetune", trainer | more, checkpoint=toy / "run", corpus=hurried, out="fast")
    del keys["baseline"]
    results, found = evaluated(keys, checkpoint="fast")
    rate = found["voice and sound", "speaking rate"]
    assert results["outcome"] == rate["outcome"] == "worse" and rate["candidate"] > 1.3 * rate["ceiling"]
    # The same change is the right one for a speaker who talks that fast.
    assert (
        evaluated(keys, checkpoint="fast", corpus=hurried, out="own")[1][rate["check"], rate["measure"]]["outcome"]
        == "better"
    )


def test_a_baked_voice_is_compared_with_cloning(keys, toy, tmp_path):
    theirs = toy_corpus(tmp_path / "theirs", 200, speakers=[5], held_out=0.25)
    trainer = {"trainer.steps": 60, "trainer.batch_size": 16, "trainer.learning_rate": 0.005, "trainer.previews": 0}
    more = {"trainer.precision": "fp32", "repetition.enabled": False, "method": "full"}
    cli("finetune", trainer | more, checkpoint=toy / "run", corpus=theirs, out="voice")
    results, found = evaluated(keys, checkpoint="voice", corpus=theirs)
    assert found["against cloning", "speaker similarity"]["low"] > 0.5 and "beats zero-shot" in results["cloning"]
    # Other people are cloned, and not compared with the baked voice.
    _, found = evaluated(keys, checkpoint="voice", out="others")
    assert found["against cloning", "WER"]["candidate"] == found["held-out text", "WER"]["candidate"]


def test_a_list_with_recordings_gives_the_ceiling_and_warns_of_training_text(keys, toy):
    lines = []
    for number, words in enumerate([["two"], ["yes", "no"], ["ready", "code"]]):
        for name, codes in (("prompt", spoken(WORDS, 1)), (number, spoken(words, 1))):
            write_audio(Path(f"set/wavs/{name}.wav"), ToyCodec().decode(codes))
        lines.append(f"n{number}|Its text|wavs/prompt.wav|{' '.join(words).title()}!|wavs/{number}.wav")
    Path("set/meta.lst").write_text("\n".join(lines))
    del keys["corpus"]
    results, found = evaluated(keys, texts="set/meta.lst", short="none", baseline="none")
    assert "2 of the 3 texts" in results["notes"][0] and results["verdict"].startswith("No baseline")
    assert found["held-out text", "WER"]["ceiling"] == found["held-out text", "WER"]["recordings"] == 0
    assert {clip["voice"] for clip in results["clips"]} == {"wavs/prompt"}
    write_audio(Path("set/wavs/prompt.wav"), ToyCodec().decode(spoken(WORDS, 2)))
    assert "texts was" in refusal("eval", keys, texts="set/meta.lst", short="none", baseline="none")


def test_results_are_reused_and_never_replaced_unasked(keys, monkeypatch):
    keys |= {"limit": 3, "baseline": "none"}
    first, _ = evaluated(keys)
    Path("out/mine.txt").write_text("notes")
    with monkeypatch.context() as patch:
        patch.setattr("gepard_train.evaluation.checks.gather", None)
        assert evaluated(keys)[0] == first
    assert "seed was 0 and is now 1" in refusal("eval", keys, seed=1)
    assert evaluated(keys, seed=1, overwrite=True)[0] != first and Path("out/mine.txt").read_text() == "notes"
    assert "holds other files" in refusal("eval", keys, out=keys["corpus"], overwrite=True)


def test_mistakes_are_refused_before_anything_is_spoken(keys):
    Path("hindi.txt").write_text("नमस्ते दुनिया\nआप कैसे हैं, सब ठीक है\nबहुत बहुत धन्यवाद आपका\n", encoding="utf-8")
    assert "judges.language=" in refusal("eval", keys, texts="hindi.txt", short="none")
    Path("spanish.txt").write_text("El tren de la tarde sale a las seis.\nGracias por la espera.\n")
    assert "do not look English" in refusal("eval", keys, texts="spanish.txt")
    assert "Codec mismatch" in refusal("eval", keys, baseline=GOLDEN / "checkpoint")
    assert "texts=nowhere.txt does not exist" in refusal("eval", keys, texts="nowhere.txt")
    assert "nothing to speak" in refusal("eval", keys, corpus="null", short="none")
    assert not Path("out").exists()
    results, _ = evaluated(keys | {"judges.language": "hi", "short": "null"}, texts="hindi.txt", baseline="none")
    assert "नमस्ते" in {clip["text"] for clip in results["clips"] if clip["check"] == "short phrases"}


def test_several_checkpoints_or_every_step_stand_in_one_table(keys, toy, capsys):
    noisy = altered(toy / "run", "noisy", with_noise(0.7))
    results, _ = evaluated(keys, compare=f"[{noisy},steps]", short="none")
    rows = {Path(row["checkpoint"]).name: row for row in results["ranking"]}
    assert list(rows) == ["final", "noisy", "checkpoint-400"] and rows["noisy"]["wer_change"][0] > 0
    assert rows["checkpoint-400"]["wer"] == rows["final"]["wer"] and "checkpoint-400" in capsys.readouterr().out
    stored = table.read(Path("out/samples.parquet"))
    assert [row["heard"] for row in stored] == [clip["heard"] for clip in results["clips"]]
    assert "compare was" in refusal("eval", keys, short="none")


def test_speech_that_ends_early_is_worse_for_being_cut_short(keys, toy):
    hasty = altered(toy / "run", "hasty", lambda tensors: tensors["stop_head.bias"].add_(1e3))
    _, found = evaluated(keys, checkpoint=hasty, short="none")
    cut = found["held-out text", "clips cut short"]
    assert cut["outcome"] == "worse" and cut["baseline"] < 0.2 and "<del" in Path("out/report.html").read_text()


def test_a_benchmark_s_names_are_kept_and_its_audio_can_be_written(keys):
    write_audio(Path("ref.wav"), vowel(0))
    Path("list.lst").write_text("first|one|ref.wav|yes no.\nsecond|one|ref.wav|two three.\n")
    results, _ = evaluated(keys, texts="list.lst", short="none", audio=True)
    named = {clip["name"]: clip["text"] for clip in results["clips"] if clip["check"] == "held-out text"}
    assert named == {"first": "yes no.", "second": "two three."}
    written = sorted(str(path.relative_to("out/audio")) for path in Path("out/audio").rglob("*.wav"))
    assert written == [f"{model}/{name}.wav" for model in ("baseline", "candidate") for name in named]


def test_each_term_has_a_row_with_its_players(keys):
    Path("terms.txt").write_text("order\nthanks\tthree\n")
    results, _ = evaluated(keys, terms="terms.txt", short="none", goal="terms", players=1)
    order, thanks = results["terms"]
    assert order["recordings"] == [10, 10] and thanks["recordings"] == [0, 0] and order["candidate"][1] == 5
    assert "the job's goal (terms)" in results["verdict"] and "right in 10 of 10" in Path("out/report.html").read_text()
