"""Do DPO and GRPO make short prompts reliable in a single pass? No setting was chosen on the test fragments."""

import time
from collections import Counter
from functools import cache
from itertools import cycle

import pytest
from helpers import cli
from judging import Judge, references, spoken

import gepard_train
from gepard_train import files
from gepard_train.demo import phrases
from gepard_train.demo.piper import VOICES, PiperSpeaker
from gepard_train.demo.recordings import dpo_prompts
from gepard_train.evaluation.cases import Case
from gepard_train.evaluation.verdict import Check, compare
from gepard_train.scoring.measures import FAILURES, WER, total
from gepard_train.synthesis.config import Sampling
from gepard_train.synthesis.samples import Sample
from gepard_train.synthesis.voices import voice_of_file

pytestmark = pytest.mark.acceptance
PROMPTS = 200
DPO = {
    "rounds": 6,
    "judges.recogniser": "facebook/wav2vec2-base-960h",
    "judges.speaker": "null",
    "listen.judges.recogniser": "facebook/wav2vec2-base-960h",
    "listen.judges.speaker": "null",
    "validation.voice_share": 0,
    "validation.repeats": 2,
    "validation.hold_out": False,
    "sample.voices_per_text": 2,
    "sample.rollouts": 6,
    "sample.temperature": 0.6,
    "sample.min_cap": 60,
    "pairs.per_group": 4,
    "pairs.min_gap": 0.4,
    "chosen_weight": 0.2,
    "lora.targets": "q_proj,k_proj,v_proj,o_proj,gate_proj,up_proj,down_proj",
    "trainer.batch_size": 8,
    "trainer.epochs": 3,
    "trainer.learning_rate": 2e-4,
    "trainer.rates.stop_head": 1,
    "trainer.warmup_steps": 10,
    "trainer.previews": 0,
}
GRPO = {key: DPO[key] for key in ("judges.recogniser", "lora.targets", "trainer.previews")} | {
    "reward.similarity": 0,
    "reward.quality": 0,
    "sample.rollouts": 6,
    "kl.weight": 0.1,
    "listen.enabled": False,
    "trainer.batch_size": 8,
    "trainer.steps": 235,
    "trainer.learning_rate": 1e-3,
    "trainer.save_every": 20,
}


def trained_voices(demo_run, speech):
    return sorted((demo_run / "recordings/references").iterdir()) + references(speech, "train")[::9]


def trained_prompts():
    return [text for text in dpo_prompts(PROMPTS) if len(text.split()) <= 2]


def improved(command, demo_run, speech):
    """The model after `dpo` or `grpo`, and the core-minutes that it took."""
    folder = demo_run / "short-phrases"
    folder.mkdir(exist_ok=True)
    (folder / "prompts.txt").write_text("\n".join(dpo_prompts(PROMPTS)))
    validation = phrases.fragments("development") + phrases.held_out_development()[:10] + dpo_prompts(PROMPTS)[:170:3]
    (folder / "validation.txt").write_text("\n".join(validation))
    keys = GRPO if command == "grpo" else DPO | {"validation.prompts": folder / "validation.txt"}
    keys = keys | {
        "prompts": folder / "prompts.txt",
        "voices": f"[{','.join(map(str, trained_voices(demo_run, speech)))}]",
    }
    if not (cost := folder / f"{command}.json").is_file():
        started = time.process_time()
        cli(command, keys, checkpoint=demo_run / "finetune/final", out=folder / command)
        files.write_json(cost, {"core_minutes": (time.process_time() - started) / 60})
    return folder / command / "final", files.read_json(cost)["core_minutes"]


@pytest.fixture(scope="module")
def heard(demo_run, speech):
    """A function from a system's name, and "short" or "sentences", to its scored clips."""
    judge = Judge(demo_run)
    seen, unseen = (
        [voice_of_file(path, judge.codec) for path in paths]
        for paths in (trained_voices(demo_run, speech), references(speech, "test"))
    )
    turns = (cycle(seen), cycle(unseen))
    prompts = trained_prompts() + phrases.fragments("test")
    cases = {"short": [Case(text, next(voices)) for text in prompts for voices in turns]}
    cases["sentences"] = [Case(text, next(turns[n % 2])) for n, text in enumerate(phrases.held_out_test())]
    assert len(cases["short"]) == 440

    @cache
    def takes(system, kind):
        path = improved(system, demo_run, speech)[0] if system in ("dpo", "grpo") else demo_run / "finetune/final"
        sampling = Sampling(cfg_scale=3 if system == "two-pass" else 1)
        found = judge(spoken(gepard_train.load(path), cases[kind], sampling))
        if kind == "short":
            new = [one for one in found if one.text in phrases.fragments("test")]
            parts = {"all": found, "unseen prompts": new, "unseen voices": found[1::2], "both": new[1::2]}
            clean = {name: f"{1 - total(FAILURES, part):.1%}" for name, part in parts.items()}
            print(f"Clean, {system}:", clean, Counter(one.outcome for one in found), flush=True)
        return found

    return takes


def compared(heard, system, rival, kind):
    found = compare(
        Check(f"{rival} to {system}", [], heard(system, kind), heard(rival, kind)),
        WER if kind == "sentences" else FAILURES,
    )
    print(found, found.interval, flush=True)
    return found


def test_at_equal_cost_one_of_them_halves_the_failures(heard, demo_run, speech):
    minutes = {command: improved(command, demo_run, speech)[1] for command in ("dpo", "grpo")}
    print("Core-minutes:", minutes)
    found = [compared(heard, command, "lora", "short") for command in minutes]
    compared(heard, "grpo", "dpo", "short")
    assert minutes["grpo"] == pytest.approx(minutes["dpo"], rel=0.15)
    assert any(one.candidate <= one.baseline / 2 for one in found)


@pytest.mark.parametrize("command", ["dpo", "grpo"])
def test_sentences_are_no_worse_and_one_pass_matches_guidance(heard, command):
    # "No worse" is an upper bound on the change, which a wide interval fails.
    assert compared(heard, command, "lora", "sentences").interval[1] < 0.05
    assert compared(heard, command, "two-pass", "short").interval[1] < 0.02


@pytest.mark.parametrize("name", VOICES)
def test_the_codec_and_the_judge_leave_room_for_that(name, demo_run):
    """The voices that the model learnt from, through the codec: what fails here is not the model's fault."""
    judge, speaker = Judge(demo_run), PiperSpeaker(name)
    scored = judge([Sample(Case(text), judge.codec.encode(speaker.say(text))) for text in trained_prompts()[::3]])
    print(f"Clean, Piper's {name} through the codec: {1 - total(FAILURES, scored):.1%}")
    assert total(FAILURES, scored) < 0.17
