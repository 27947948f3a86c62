"""Is a dry run within 30% of the real job's time and memory?"""

import json
import sys
import time

import pytest
from helpers import cli, kathleen, peak_memory
from test_full_size import folder  # noqa: F401

pytestmark = pytest.mark.acceptance
SCRIPT = "import gepard_train, json, sys; print(json.dumps(gepard_train.finetune(**json.loads(sys.argv[1])).figures))"


def assert_foretold(**keys):
    def finetune(**more):
        output, peak = peak_memory([sys.executable, "-c", SCRIPT, json.dumps(keys | more, default=str)])
        return json.loads(output.splitlines()[-1]), peak

    foretold, _ = finetune(out="run", dry_run=True)
    started = time.monotonic()
    _, peak = finetune(out="run")
    seconds = time.monotonic() - started
    print(f"Foretold: {foretold}. Taken: {seconds:.0f} s and {peak:.2f} GB.")
    assert foretold["seconds"] == pytest.approx(seconds, rel=0.3)
    assert foretold["memory_bytes"] / 1e9 == pytest.approx(peak, rel=0.3)


def test_for_the_built_in_model(speech, tmp_path):
    cli("dataset", source=kathleen(speech, tmp_path / "her.csv", 8), codec_of="builtin", speaker="her", out="corpus")
    assert_foretold(checkpoint="builtin", corpus="corpus", listen=True)


def test_for_the_full_size(folder):  # noqa: F811
    trainer = {"steps": 24, "batch_size": 2, "previews": 0}
    assert_foretold(checkpoint=folder / "checkpoint", corpus=folder / "corpus", trainer=trainer, listen=False)
