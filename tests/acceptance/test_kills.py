import random
import time
from pathlib import Path

import pytest
from helpers import MICRO, REPEATS_WITHIN, largest_difference, metrics, process, start, wait_for

from gepard_train.model.sources import saved_steps, step_of

pytestmark = pytest.mark.acceptance


def test_twenty_kills_change_nothing(corpus):
    keys = MICRO | {"trainer.steps": 150, "trainer.save_every": 2, "model.compressor.dropout": 0.1, "corpus": corpus}
    assert process("pretrain", keys, out="straight").returncode == 0
    rng, scratch, during_saves = random.Random(0), Path("killed/.checkpoint.partial"), 0

    def newest():
        return max(map(step_of, saved_steps(Path("killed"))), default=0)

    for kill in range(20):
        reached, running = newest(), start("pretrain", keys, out="killed")
        wait_for(lambda reached=reached: newest() > reached, running)
        time.sleep(rng.uniform(0, 0.15))
        if kill % 2:
            wait_for(scratch.exists, running)
        running.kill()
        running.communicate()
        during_saves += scratch.exists()
    print(f"{during_saves} of 20 kills fell during a save; the last at step {newest()}")
    assert during_saves >= 3 and newest() > 22 and process("pretrain", keys, out="killed").returncode == 0
    assert largest_difference("straight", "killed") <= REPEATS_WITHIN
    assert [line["loss"] for line in metrics(Path("killed"))] == pytest.approx(
        [line["loss"] for line in metrics(Path("straight"))], rel=REPEATS_WITHIN, abs=0
    )
