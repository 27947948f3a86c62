"""Whether another form of a model, an export or vLLM's, computes what ours does."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gepard_train import fsq
from gepard_train.errors import require
from gepard_train.model.gepard import Gepard, by_channel
from gepard_train.model.sequence import Row, pack
from gepard_train.synthesis.api import Synthesiser
from gepard_train.synthesis.config import Sampling
from gepard_train.synthesis.samples import Prompt, generate

# Model-written. Short and long, since repetition treats them differently.
TEXTS = (
    "Yes.",
    "No, thanks.",
    "Please hold.",
    "Your code is one two three.",
    "Your order will be ready on Monday.",
    "Thank you for waiting; I have found the booking, and I can move it to the afternoon of the 14th if you like.",
)
# Two fp32 implementations add in different orders, and so may break a tie this close differently.
TIE = 1e-3


def sampled_rows(model: Gepard, frames: int = 12) -> list[Row]:
    """Its own speech: on random codes a model is unsure of everything, and differences hide."""
    voice = Synthesiser(model)
    prompts = [
        Prompt(text, seed=(number,), sampling=Sampling(max_frames=frames)) for number, text in enumerate(TEXTS[::2])
    ]
    return [Row(voice.prompt(sample.prompt.text), sample.codes) for sample in generate(voice, prompts)]


@torch.no_grad()
def logits_on(model: Gepard, rows: Sequence[Row]) -> Tensor:
    """[outputs, 217], with the stop logit last, in the default voice."""
    logits = model.decoder(pack(rows, model.config.slots, model.device), model.voice([None] * len(rows)).prefixes)
    return torch.cat([logits.codes, logits.stop[:, None]], 1)


def _first_wrong_frame(model: Gepard, row: Row, stopped: bool) -> int | None:
    """Where a greedy decoder could not have done this, even with the ties its way."""
    logits, codes = logits_on(model, [row]), torch.from_numpy(row.codes).long()
    choices, stops = by_channel(logits[:-1, :-1]), logits[:, -1]
    is_wrong = (choices.amax(-1) - choices.gather(-1, codes[..., None])[..., 0]).amax(-1) > TIE
    is_wrong[1:] |= stops[1:-1] > TIE
    if is_wrong.any():
        return int(is_wrong.nonzero()[0])
    return len(codes) if stopped and stops[-1] < -TIE else None


def count_equal(model: Gepard, texts: Sequence[str], spoken: Sequence[dict[str, Any]], max_frames: int) -> int:
    """How many of an engine's greedy utterances are exactly ours. Any that differs by more than a tie is an error."""
    voice, equal = Synthesiser(model), 0
    for ours, theirs in zip(voice.generate(list(texts), temperature=0, max_frames=max_frames), spoken, strict=True):
        codes, stopped = np.array(theirs["codes"], int), theirs["stopped"]
        if codes.tolist() == ours.codes.tolist() and stopped == ours.stopped:
            equal += 1
            continue
        wrong = _first_wrong_frame(model, Row(voice.prompt(ours.text), codes), stopped) if fsq.are_codes(codes) else 0
        require(
            wrong is None and (stopped or len(codes) == max_frames),
            f"[engine] vLLM-Omni speaks {ours.text!r} otherwise than gepard-train does, from frame "
            f"{len(codes) if wrong is None else wrong} on. Do not serve it so; check that the engine is version 0.30.",
        )
    return equal
