"""Runs inside vLLM's environment: our requests through the vllm engine, and through our own loop beside it."""

import json
import sys
from collections import Counter

import numpy as np

import gepard_train
from gepard_train import GepardError, fsq
from gepard_train.model.sources import find_checkpoint
from gepard_train.serving.on_vllm.engine import VllmEngine
from gepard_train.synthesis.config import Sampling
from gepard_train.synthesis.request import Request

CONCURRENT, CAP = 14, 48
HANDLES = CONCURRENT * CAP
TEXTS = ["Yes.", "Café número 7, please.", "Your order is on its way, and should arrive on Thursday.", "One two three"]


def requests(voice, count, first=0, **sampling):
    return [
        Request(
            voice.prompt(TEXTS[number % len(TEXTS)]),
            voice.prefix(np.random.default_rng(number).integers(0, fsq.LEVELS, (20, 32)) if number else None),
            Sampling(**sampling),
            CAP - number % 5,
            np.random.default_rng(number),
        )
        for number in range(first, first + count)
    ]


def watch(scheduler, seen):
    """Counts what vLLM's scheduler does, and changes none of it."""
    schedule = scheduler.schedule

    def counted(*args, **kwargs):
        plan = schedule(*args, **kwargs)
        seen["preemptions"] += len(plan.preempted_req_ids or ())
        for name in plan.num_scheduled_tokens:
            request = scheduler.requests[name]
            is_partial = request.num_computed_tokens < request.num_tokens
            seen["partial resumes" if request.num_output_tokens else "partial prefills"] += is_partial
        seen["largest batch"] = max(seen["largest batch"], len(plan.num_scheduled_tokens))
        return plan

    scheduler.schedule = counted


def through(engine, batch, seen, cancel_every=0):
    waiting, steps, cancelled = list(batch), 0, set()
    while waiting or len(engine):
        while waiting and len(engine) < CONCURRENT and engine.has_room(waiting[0]):
            engine.add(waiting.pop(0))
        seen["most at once"] = max(seen["most at once"], len(engine))
        stepped, steps = engine.step(), steps + 1
        if cancel_every and steps % cancel_every == 0 and stepped and not stepped[0].is_finished:
            engine.cancel(stepped[0])
            cancelled.add(stepped[0])
    return cancelled


def compared(engine, voice, count, cancel_every=0, **options):
    ours, theirs, seen = requests(voice, count, **options), requests(voice, count, **options), Counter()
    list(voice.decode_loop().run(ours))
    cancelled = through(engine, theirs[::-1], seen, cancel_every)
    pairs = [(one, other) for one, other in zip(ours, theirs, strict=True) if other not in cancelled]
    return theirs, {
        "different": sum(not np.array_equal(a.codes, b.codes) or a.stopped != b.stopped for a, b in pairs),
        "frames": sum(len(other.frames) for _, other in pairs),
        "stopped": sum(other.stopped for _, other in pairs),
        "capped": sum(not other.stopped for _, other in pairs),
        "cancelled": len(cancelled),
        "distinct": len({other.codes.tobytes() for _, other in pairs}),
        "free handles": engine.pool.free,
        **seen,
    }


def main(checkpoint, arguments, out):
    voice = gepard_train.load(checkpoint, "cpu")
    engine, seen = VllmEngine(find_checkpoint(checkpoint), CONCURRENT, HANDLES, json.loads(arguments)), Counter()
    watch(engine.llm.engine_core.engine_core.scheduler, seen)
    report = {"handles": HANDLES, "greedy": compared(engine, voice, 240, temperature=0)[1], "vllm": dict(seen)}
    options = {"temperature": 0.7, "top_k": 5, "repetition_penalty": 1.2}
    seen.clear()
    batch, report["sampled"] = compared(engine, voice, 42, cancel_every=25, **options)
    report["vllm while sampling"] = dict(seen)
    number = max(range(len(batch)), key=lambda number: batch[number].is_finished * len(batch[number].frames))
    again, reseeded = (requests(voice, 1, number, **options)[0] for _ in range(2))
    reseeded.rng = np.random.default_rng(1_000)
    through(engine, [again, reseeded], seen)
    report["repeats"] = [np.array_equal(one.codes, batch[number].codes) for one in (again, reseeded)]
    (broken,) = requests(voice, 1)
    broken.prefix = broken.prefix * np.nan
    try:
        through(engine, [broken], seen)
    except GepardError as error:
        engine.reset()
        report["fault"] = str(error)
    report["after the fault"] = compared(engine, voice, 3, temperature=0)[1]
    with open(out, "w") as file:
        json.dump(report, file)


if __name__ == "__main__":
    main(*sys.argv[1:])
