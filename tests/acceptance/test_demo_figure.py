import json
from pathlib import Path

import pytest
from helpers import COMMAND, peak_memory

pytestmark = pytest.mark.acceptance


def test_the_demo_speaks():
    output, peak = peak_memory([*COMMAND, "run", "recipe=demo"])
    print(output, f"Peak memory: {peak:.2f} GB")
    samples = Path("runs/demo/samples")
    result = json.loads((samples / "results.json").read_text())
    assert result["wer"] <= 0.10 and f"WER {result['wer']:.1%}" in output and peak < 6
    assert len([text for text in samples.glob("*.txt") if text.with_suffix(".wav").is_file()]) >= 40
    assert all(Path("runs/demo", name, "model.safetensors").is_file() for name in ("final", "finetune/final"))
