import json

import pytest

pytestmark = pytest.mark.acceptance


def test_the_demo_speaks(demo):
    folder, output, peak = demo
    print(output, f"Peak memory: {peak:.2f} GB")
    samples = folder / "samples"
    result = json.loads((samples / "results.json").read_text())
    assert result["wer"] <= 0.10 and f"WER {result['wer']:.1%}" in output and peak < 6
    assert len([text for text in samples.glob("*.txt") if text.with_suffix(".wav").is_file()]) >= 40
    assert all((folder / name / "model.safetensors").is_file() for name in ("final", "finetune/final"))
    assert json.loads((folder / "eval/results.json").read_text())["verdict"] in output
