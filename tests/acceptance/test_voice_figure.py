"""Does `recipe=voice` beat cloning on a real person? No setting was chosen on her held-out sentences."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, cli

pytestmark = pytest.mark.acceptance
VOICE = {
    "finetune.lora.rank": 64,
    "finetune.lora.alpha": 128,
    "finetune.lora.targets": "q_proj,k_proj,v_proj,o_proj,gate_proj,up_proj,down_proj",
    "finetune.repetition.enabled": False,
    "finetune.data.reference_min_seconds": 1.5,
    "finetune.data.reference_max_seconds": 3,
    "finetune.data.code_jitter": 0.5,
    "finetune.trainer.batch_size": 16,
    "finetune.trainer.epochs": 8,
    "finetune.trainer.optimiser": "muon",
    "finetune.trainer.learning_rate": 3e-3,
    "finetune.trainer.warmup_steps": 30,
    "eval.judges.recogniser": "openai/whisper-base",
    "eval.judges.speaker": "resemblyzer",
    "eval.general": "none",
    "eval.edges": "none",
    "eval.short": "none",
}


def test_a_fine_tune_is_closer_to_her_voice_than_cloning_and_no_harder_to_understand(speech):
    out = Path(os.environ.get("GEPARD_VOICE_RUN", ".")).resolve()
    if not (out / "words.parquet").is_file():
        subprocess.run([sys.executable, ROOT / "scripts/build_word_corpus.py", out / "words.parquet"], check=True)
    reader = Path(__file__).with_name("reader.yaml")
    cli("run", recipe=reader, words=out / "words.parquet", speech=speech, out=out / "reader")
    base = out / "reader/pretrain/final"
    cli("run", VOICE, recipe="voice", source=speech / "kathleen", checkpoint=base, out=out / "voice")
    comparisons = json.loads((out / "voice/eval/results.json").read_text())["comparisons"]
    found = {one["measure"]: one for one in comparisons if one["check"] == "against cloning"}
    print(*found.values(), sep="\n")
    # The intervals are of the fine-tune's figure less cloning's.
    assert found["speaker similarity"]["low"] > 0 and found["WER"]["low"] <= 0
