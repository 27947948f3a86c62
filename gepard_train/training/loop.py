"""The one training loop: for every method, on any number of devices.

`train` calls `Training.run`, which calls `step`. That gets its losses from the objective's `micro_batches`, through
`_gradients`. The two calls in between only try again: after an overflow in fp16, or when memory runs out.
"""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from statistics import fmean
from threading import Event
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from gepard_train import console
from gepard_train.devices import is_out_of_memory, memory_errors, release_memory
from gepard_train.errors import Interrupted, require, some
from gepard_train.model.config import read_config
from gepard_train.model.sources import RUN_FILE, saved_steps, step_of
from gepard_train.model.tokenizer import TextTokenizer
from gepard_train.training import checkpoints, dry_run, speed
from gepard_train.training.history import read_history
from gepard_train.training.job import Job, MicroBatch
from gepard_train.training.monitor import Monitor, watched_text_rows
from gepard_train.training.optimiser import Optimiser
from gepard_train.training.plan import make_plan
from gepard_train.training.ranks import Ranks
from gepard_train.training.run_folder import check_run, identity_of, record_run, training_metadata
from gepard_train.training.validation import Validator

_FEWEST_REHEARSED_STEPS = 3
_MOST_REHEARSED_STEPS = 40
_REHEARSED_SECONDS = 30
Outcome = TypeVar("Outcome")


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """A second Ctrl-C leaves at once."""
    asked, pressed = threading.Event(), threading.Event()

    def handle(number: int, _: Any) -> None:
        if number == signal.SIGINT:
            if pressed.is_set():
                raise KeyboardInterrupt
            pressed.set()
        asked.set()

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield asked
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def train(job: Job, ranks: Ranks) -> None:
    """Leaves the last step's checkpoint in `job.out`, resuming from an earlier one if it is there."""
    with memory_errors(
        f"Lower trainer.frame_budget (now {job.trainer.frame_budget}), or set trainer.activation_checkpointing=true "
        "or trainer.previews=0; none of them changes the result. Failing those, lower "
        + ("sample.batch_size" if job.stage == "grpo" else "trainer.batch_size")
    ):
        training = Training(job, ranks)
        if job.is_dry_run:
            training.rehearse()
        else:
            training.run()


def _gave_up(job: Job, resumed_step: int) -> bool:
    """Whether the run stopped early, and will do so again before its next step."""
    history = read_history(job.out)
    history.steps = [one for one in history.steps if one.step <= resumed_step]
    return history.keeps_getting_worse(job.patience)


class Training:
    def __init__(self, job: Job, ranks: Ranks) -> None:
        self.job = job
        self.ranks = ranks
        model = job.model
        identity = identity_of(job)
        require(ranks.from_first(identity) == identity, f"Rank {ranks.rank} sees other data or weights than rank 0.")
        opened = (check_run(job), checkpoints.newest_sound(job.out)) if ranks.is_first else ("", None)
        self.run_id, saved = ranks.from_first(opened)
        require(
            all(ranks.gathered((job.out / RUN_FILE).is_file())),
            f"Not every rank sees the files in out={job.out}. Put it on a file system that all machines share.",
        )
        if saved:  # The run's own tokenizer, whatever training one would give today.
            # How its text is read follows from the corpus.
            model.config = replace(read_config(saved), normalise=model.config.normalise)
            model.tokenizer = TextTokenizer.read(saved)
        self.objective = job.objective
        speed.keep_used_text_rows(job, ranks, saved)
        resumed_step = step_of(saved) if saved else 0
        self.plan = make_plan(job, ranks, resumed_step)
        is_finished = resumed_step == self.plan.steps or _gave_up(job, resumed_step)
        if ranks.is_first:
            record_run(job, self.run_id, is_finished)
        console.say(self.plan.description + (f"\nResuming: from {saved}" if saved else ""))
        self.validator = Validator(job, ranks, resumed_step, is_finished)
        speed.speed_up(job, ranks, self.plan.compiled)
        ranks.place(model)
        self.first_text_rows = watched_text_rows(job).clone()
        self.optimiser = Optimiser(job, ranks, self.plan.steps, checkpoints.uses_muon(job, saved))
        # Before a resumed run's weights are restored, the model is still the one that it started from.
        self._at_the_start = self.validator.run(0, {}) if self.validator.has_yet_to_hear(0) else None
        if job.listener is None and not saved:
            self.validator.preview_the_start()
        self.progress = checkpoints.restore(saved, job, self.optimiser, ranks) if saved else checkpoints.Progress()

    def run(self) -> None:
        job, plan, progress = self.job, self.plan, self.progress
        with ExitStack() as stack:
            monitor = None
            if self.ranks.is_first:
                monitor = Monitor(job, plan, self.ranks, self.run_id, progress.step, self.first_text_rows)
                stack.push(lambda kind, *_, close=monitor.close: close(has_failed=kind is not None))
            self._catch_up_on_listening(monitor)
            asked_to_stop = stack.enter_context(stop_requests())
            skipped_in_a_row = 0
            owes_save = False
            gives_up = self.validator.gives_up()
            while progress.step < plan.steps and not gives_up:
                # 1. One update.
                started = time.perf_counter()
                record = self.step(asked_to_stop)
                seconds = time.perf_counter() - started
                must_stop = record.pop("stop")
                skipped_in_a_row = skipped_in_a_row + 1 if "skipped_clips" in record else 0
                is_last = progress.step == plan.steps

                # 2. Validate. A step that is heard is also saved, since it may turn out to be the best.
                validates = not must_stop and (is_last or progress.step % plan.validate_every == 0)
                owes_save |= progress.step % job.trainer.save_every == 0 or (validates and job.listener is not None)
                # Weights that may be wrecked are not saved: a run with a lower rate would resume from them.
                is_sound = not skipped_in_a_row and not self._may_be_diverging(record)
                saves = is_last or must_stop or (owes_save and is_sound)
                progress.validation_loss = None
                if not must_stop and (validates or saves or progress.step == 1):
                    record |= self._validation_loss()
                fault = self._fault(record, skipped_in_a_row, is_last)
                if validates and not fault:
                    record |= self.validator.run(progress.step, record) | {"validated": True}
                    gives_up = self.validator.gives_up()
                if monitor:
                    monitor.record(record, seconds)
                require(not fault, str(fault))

                # 3. Save.
                if saves:
                    self._save(record["epoch"], rotates=not skipped_in_a_row)
                    owes_save = False
                if must_stop and (not is_last or job.listener):  # The last step has yet to be heard.
                    self.ranks.barrier()
                    raise Interrupted(f"Stopped at step {progress.step}. The same command resumes the run.")
            if progress.step < plan.steps:
                console.say(
                    f"Stopped early at step {progress.step:,}: the speech keeps getting worse. To go on "
                    "regardless, add listen.patience=null."
                )

    def rehearse(self) -> None:
        """Takes a few steps, validates and saves once, and notes how long all the rest would take."""
        job, plan = self.job, self.plan
        seconds: list[float] = []
        while len(seconds) < min(plan.steps, _MOST_REHEARSED_STEPS):
            seconds.append(dry_run.timed(partial(self.step, Event())))
            if self.ranks.from_first(len(seconds) >= _FEWEST_REHEARSED_STEPS and sum(seconds) > _REHEARSED_SECONDS):
                break
        # The first steps compile kernels and claim memory.
        pace = fmean(seconds[max(len(seconds) // 4, len(seconds) > 1) :])
        measuring = dry_run.timed(self._validation_loss)
        speaking = dry_run.timed(partial(self.validator.run, self.progress.step, {}))
        saving = dry_run.timed(partial(self._save, 0.0, rotates=False))

        validations = -(-plan.steps // plan.validate_every)
        saves = max(-(-plan.steps // job.trainer.save_every), validations if job.listener else 1)
        rest = (plan.steps - len(seconds)) * pace + (validations - 1) * speaking + (saves - 1) * saving
        if self.ranks.is_first:
            dry_run.leave_out(
                job.out,
                rest + max(validations, saves) * measuring,
                steps=plan.steps,
                seconds_a_step=pace,
                disk_bytes=plan.disk_bytes,
                memory_bytes=dry_run.peak_memory() * self.ranks.count,
                gpu_memory_bytes=dry_run.peak_gpu_memory(self.ranks.device),
            )

    def _catch_up_on_listening(self, monitor: Monitor | None) -> None:
        """The start, and the last step of a run that finished before it was asked to listen."""
        heard = {0: self._at_the_start}
        if self.progress.step == self.plan.steps and self.validator.has_yet_to_hear(self.progress.step):
            heard[self.progress.step] = self.validator.run(self.progress.step, {})
        for step, figures in heard.items():
            if monitor and figures:
                monitor.log_outside_a_step({"step": step} | figures)

    def _save(self, epoch: float, rotates: bool) -> None:
        job, progress = self.job, self.progress
        metadata = training_metadata(job, progress.step, epoch, progress.validation_loss)
        checkpoints.save(job, self.optimiser, self.ranks, progress, metadata)
        if self.ranks.is_first and rotates:
            # Also when this command does not listen, so that it never deletes the step that an earlier one chose.
            chosen = read_history(job.out).most_promising([step_of(folder) for folder in saved_steps(job.out)])
            checkpoints.rotate(job.out, job.trainer.keep, chosen.step if chosen else None)

    def step(self, asked_to_stop: Event) -> dict[str, Any]:
        progress, step = self.progress, self.progress.step
        record, norm = self._scaled_gradients(asked_to_stop)
        if math.isfinite(norm) and math.isfinite(record["loss"]):
            self.optimiser.update(step, norm)
            progress.trend.add(step, record[self.objective.watched_loss], self.job.trainer.batch_size)
        else:
            progress.skipped += 1
            record["skipped_clips"] = self.objective.names(step)
            console.say(f"Step {step + 1} was not finite, and is skipped. It held {some(record['skipped_clips'])}.")
            if self.ranks.dtype == torch.float16:
                console.say_once("fp16 may have overflowed. If steps keep failing, add trainer.precision=fp32.")
        self.optimiser.forget_gradients()
        progress.step += 1
        position = {"step": progress.step, "epoch": progress.step / self.objective.steps_per_epoch}
        return (
            position
            | record
            | {"gradient_norm": norm, "learning_rate": self.optimiser.rate(step), "skipped": progress.skipped}
        )

    def _scaled_gradients(self, asked_to_stop: Event) -> tuple[dict[str, Any], float]:
        """In fp16, a step whose gradients overflow is taken again at half the scale, so that no batch is lost."""
        scaling = self.progress.scaling
        if self.ranks.dtype != torch.float16:
            return self._within_memory(partial(self._gradients, asked_to_stop, self.progress.step))
        for scale in scaling.attempts():
            self.ranks.loss_scale = scale
            record, norm = self._within_memory(partial(self._gradients, asked_to_stop, self.progress.step))
            if math.isfinite(norm):
                scaling.worked_at(scale)
                break
        return record | {"loss_scale": scale}, norm

    def _within_memory(self, work: Callable[[], Outcome]) -> Outcome:
        """Several ranks do not try again: the others would be left waiting in a collective."""
        while True:
            try:
                return work()
            except RuntimeError as error:
                if (
                    not is_out_of_memory(error)
                    or self.ranks.count > 1
                    or not speed.use_less_memory(self.job, self.ranks)
                ):
                    raise
            # Only here has the error let go of the tensors in its frames.
            self.optimiser.forget_gradients()
            release_memory()

    def _gradients(self, asked_to_stop: Event, step: int) -> tuple[dict[str, Any], float]:
        """Leaves the step's gradients in the model. Returns its figures, and their norm."""
        ranks = self.ranks
        torch.manual_seed(int(np.random.SeedSequence([self.job.trainer.seed, step, ranks.rank]).generate_state(1)[0]))
        self.optimiser.forget_gradients()
        self.job.model.train()
        # A frozen Q-Former gives the prefixes that serving will see, without dropout.
        self.job.model.voice.train(self.job.model.voice.trains_compressor)
        sums = self._summed(self.objective.micro_batches(step))
        self.optimiser.unscale(ranks.loss_scale)
        squares = {f"gradient_norm/{group}": square for group, square in self.optimiser.squared_norms().items()}
        record = ranks.totals(sums | squares | {"stop": torch.tensor(float(asked_to_stop.is_set()))})
        norm = math.sqrt(sum(record[name] for name in squares))
        return record | {name: math.sqrt(record[name]) for name in squares}, norm

    def _summed(self, micro_batches: Iterable[MicroBatch]) -> dict[str, Tensor]:
        sums: dict[str, Tensor] = {}
        for part in micro_batches:
            if part.loss.requires_grad:
                self.ranks.backward(part.loss)
            counts = {"positions": torch.tensor(float(part.positions)), "frames": torch.tensor(float(part.frames))}
            for name, value in ({"loss": part.loss} | part.metrics | counts).items():
                sums[name] = sums[name] + value.detach() if name in sums else value.detach()
        return sums

    @torch.no_grad()
    def _validation_loss(self) -> dict[str, Any]:
        self.job.model.eval()
        if not self.objective.has_validation:
            return {}
        totals = self.ranks.totals(self._within_memory(lambda: self._summed(self.objective.micro_batches(None))))
        self.ranks.reshard(self.job.model)
        self.progress.validation_loss = totals["loss"]
        return {f"validation_{n}": v for n, v in totals.items() if n not in ("positions", "frames", "channel_loss")}

    def _may_be_diverging(self, record: dict[str, Any]) -> bool:
        """The trend is a moving mean, so it shows a jump some steps later than this step's own loss does."""
        rise = self.progress.trend.rise_to(record[self.objective.watched_loss])
        return rise > self.objective.diverged_at

    def _has_diverged(self) -> bool:
        """A run of hard batches lifts the trend too. So a batch from before the rise is measured again, to be sure."""
        trend, limit = self.progress.trend, self.objective.diverged_at
        if trend.rise_to(trend.mean) <= limit or trend.probe_step is None or not trend.first:
            return False
        again, _ = self._within_memory(partial(self._gradients, Event(), trend.probe_step))
        self.optimiser.forget_gradients()
        if (again[self.objective.watched_loss] - trend.probe_loss) / trend.first <= limit:
            trend.lowest = trend.mean
            return False
        return True

    def _fault(self, record: dict[str, Any], skipped_in_a_row: int, is_last: bool) -> str | None:
        """Why the run cannot go on, if it cannot."""
        trainer, trend, step = self.job.trainer, self.progress.trend, record["step"]
        fix = "Lower trainer.learning_rate and give the command again: it resumes from the last sound checkpoint."
        never_trained = is_last and self.progress.skipped == self.progress.step
        if skipped_in_a_row >= trainer.max_skipped or never_trained:
            return (
                f"{skipped_in_a_row} steps in a row were not finite, up to step {step}; metrics.jsonl names their "
                f"clips. {fix}"
            )
        if not math.isfinite(record.get("validation_loss", 0)):
            return f"The validation loss is not finite at step {step}. {fix}"
        if self._has_diverged():
            return (
                f"The run has diverged: by step {step} its loss rose from {trend.lowest:.3g} to {trend.mean:.3g}. "
                f"Give the command again with a trainer.learning_rate well under {trainer.learning_rate:g}, such as a "
                "tenth of it, and another out= if it fails again. To ride out a spike instead, add "
                "trainer.stop_on_divergence=false."
            )
        return None
