"""Does DPO make short prompts reliable in a single pass? The settings were chosen on the development fragments."""

import json
from collections import Counter
from dataclasses import replace
from itertools import cycle

import pytest
import torch
from helpers import cli

import gepard_train
from gepard_train.audio.codecs import BUILTIN_ID, load_codec
from gepard_train.demo import phrases
from gepard_train.demo.piper import VOICES, PiperSpeaker
from gepard_train.demo.recordings import dpo_prompts
from gepard_train.evaluation.cases import Case
from gepard_train.evaluation.comparisons import Check, compare
from gepard_train.scoring.config import Duration, Judges
from gepard_train.scoring.measures import FAILURES, WER, total
from gepard_train.scoring.panel import Panel
from gepard_train.scoring.scores import generate_and_score, score
from gepard_train.synthesis.config import Sampling
from gepard_train.synthesis.samples import Sample
from gepard_train.synthesis.voices import voice_of_file

pytestmark = pytest.mark.acceptance
PROMPTS = 200
DPO = {
    "rounds": 3,
    "shards": 2,
    "judges.recogniser": "facebook/wav2vec2-base-960h",
    "judges.speaker": "null",
    "validation.voice_share": 0,
    "validation.repeats": 2,
    "validation.hold_out": False,
    "sample.voices_per_text": 2,
    "sample.rollouts": 6,
    "sample.temperature": 0.6,
    "sample.min_cap": 60,
    "pairs.per_group": 4,
    "pairs.min_gap": 0.4,
    "lora.targets": "q_proj,k_proj,v_proj,o_proj,gate_proj,up_proj,down_proj",
    "trainer.batch_size": 8,
    "trainer.epochs": 3,
    "trainer.learning_rate": 2e-4,
    "trainer.rates.stop_head": 1,
    "trainer.warmup_steps": 10,
    "trainer.precision": "fp32",
    "trainer.previews": 0,
}


def references(speech, split):
    """Each AN4 speaker's longest clip."""
    rows = sorted(
        map(json.loads, (speech / f"an4/{split}.jsonl").read_text().splitlines()), key=lambda r: r["duration"]
    )
    return [
        speech / "an4" / path for _, path in sorted({row["speaker"]: row["audio_filepath"] for row in rows}.items())
    ]


def improved(demo_run, speech):
    """The model after the rounds, and the references that they trained on."""
    folder, voices = demo_run / "three-rounds", sorted((demo_run / "recordings/references").iterdir())
    voices += references(speech, "train")[::9]
    folder.mkdir(exist_ok=True)
    (folder / "prompts.txt").write_text("\n".join(dpo_prompts(PROMPTS)))
    (folder / "validation.txt").write_text(
        "\n".join(phrases.fragments("development") + phrases.held_out_development()[:10] + dpo_prompts(PROMPTS)[:170:3])
    )
    lists = {"prompts": folder / "prompts.txt", "validation.prompts": folder / "validation.txt"}
    cli(
        "dpo",
        DPO | lists,
        checkpoint=demo_run / "finetune/final",
        voices=f"[{','.join(map(str, voices))}]",
        out=folder / "dpo",
    )
    return folder / "dpo/final", voices


def ceiling(panel, codec, prompts):
    """The voices that the model learnt from, through the codec: what fails here is the codec's or the judge's fault."""
    takes = {}
    for name in VOICES:
        speaker = PiperSpeaker(name)
        samples = [Sample(Case(text), codec.encode(speaker.say(text))) for text in prompts]
        takes[name] = score(samples, panel, Duration())
    return takes


def test_dpo_halves_the_failures_and_matches_guidance(demo_run, speech):
    final, trained_voices = improved(demo_run, speech)
    codec, new_prompts = load_codec(BUILTIN_ID), phrases.fragments("test")
    seen, unseen = (
        [voice_of_file(path, codec) for path in paths] for paths in (trained_voices, references(speech, "test"))
    )
    trained_prompts = [text for text in dpo_prompts(PROMPTS) if len(text.split()) <= 2]
    prompts, turns = trained_prompts + new_prompts, (cycle(seen), cycle(unseen))
    short = [Case(text, next(voices)) for text in prompts for voices in turns]
    long = [Case(text, next(turns[number % 2])) for number, text in enumerate(phrases.held_out_test())]
    panel = Panel(Judges(recogniser="openai/whisper-base", speaker=None), "en", codec, torch.device("cpu"))
    lora = gepard_train.load(demo_run / "finetune/final")
    speakers = {
        "LoRA": (lora, Sampling()),
        "DPO": (gepard_train.load(final), Sampling()),
        "two-pass": (lora, Sampling(cfg_scale=3)),
        "pretrained": (gepard_train.load(demo_run / "pretrain/final"), Sampling()),
    }

    def heard(name, cases):
        model, sampling = speakers[name]
        seeded = [replace(case, sampling=sampling, seed=(*(2**32 - 1,) * 3, 0, n)) for n, case in enumerate(cases)]
        return generate_and_score(name, model, seeded, panel)

    parts = {
        "all": lambda case: True,
        "unseen prompts": lambda case: case.text in new_prompts,
        "unseen voices": lambda case: case.voice in unseen,
        "both unseen": lambda case: case.text in new_prompts and case.voice in unseen,
    }
    for name, own in ceiling(panel, codec, trained_prompts[::3]).items():
        print(f"Clean, Piper's {name} through the codec: {1 - total(FAILURES, own):.1%}")
    takes = {}
    for speaker in speakers:
        own = takes[speaker] = heard(speaker, short)
        rates = {
            name: 1 - total(FAILURES, [one for one in own if has(one.sample.prompt)]) for name, has in parts.items()
        }
        print(
            f"Clean, {speaker}:",
            {name: f"{rate:.1%}" for name, rate in rates.items()},
            Counter(one.outcome for one in own),
            flush=True,
        )
    found = {}
    for rival, part in [("two-pass", "all"), *(("LoRA", part) for part in parts)]:
        sides = ([one for one in takes[name] if parts[part](one.sample.prompt)] for name in ("DPO", rival))
        found[rival, part] = one = compare(Check(f"{rival} to DPO, {part}", [], *sides), FAILURES)
        print(one, one.count, one.interval)
    sentences = compare(Check("sentences", [], *(heard(name, long) for name in ("DPO", "LoRA"))), WER)
    print(sentences, sentences.interval)
    # "No worse" is an upper bound on the change, which a wide interval fails.
    assert len(short) >= 400 and found["two-pass", "all"].interval[1] < 0.02 and sentences.interval[1] < 0.05
    assert found["LoRA", "all"].candidate <= found["LoRA", "all"].baseline / 2
