"""The one training loop: pretraining, LoRA, full fine-tuning and DPO, on any number of devices."""

import math
import time
from collections.abc import Iterable
from contextlib import ExitStack, closing
from threading import Event
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gepard_train import console
from gepard_train.devices import memory_errors
from gepard_train.errors import Interrupted, require, some
from gepard_train.model.config import read_config
from gepard_train.model.sources import RUN_FILE, step_of
from gepard_train.model.tokenizer import TextTokenizer
from gepard_train.training import checkpoints, speed
from gepard_train.training.interrupts import stop_requests
from gepard_train.training.monitor import Monitor, watched_text_rows
from gepard_train.training.objective import Job, Share
from gepard_train.training.optimiser import Optimiser
from gepard_train.training.plan import make_plan
from gepard_train.training.previews import Previews
from gepard_train.training.ranks import Ranks
from gepard_train.training.run_folder import identity_of, open_run, training_metadata


def train(job: Job) -> None:
    """Leaves the last step's checkpoint in `job.out`, resuming from an earlier one if it is there."""
    ranks = Ranks(job.trainer)
    with memory_errors(
        f"Lower trainer.frame_budget (now {job.trainer.frame_budget}), or set trainer.activation_checkpointing=true "
        "or trainer.previews=0; none of them changes the result. Failing those, lower trainer.batch_size"
    ):
        Training(job, ranks).run()
    ranks.close()


class Training:
    def __init__(self, job: Job, ranks: Ranks) -> None:
        self.job, self.ranks, model = job, ranks, job.model
        identity = identity_of(job)
        require(ranks.from_first(identity) == identity, f"Rank {ranks.rank} sees other data or weights than rank 0.")
        opened = (open_run(job), checkpoints.newest_sound(job.out)) if ranks.is_first else ("", None)
        self.run_id, saved = ranks.from_first(opened)
        require(
            all(ranks.gathered((job.out / RUN_FILE).is_file())),
            f"Not every rank sees the files in out={job.out}. Put it on a file system that all machines share.",
        )
        if saved:  # The run's own tokenizer, whatever training one would give today.
            model.config, model.tokenizer = read_config(saved), TextTokenizer.read(saved)
        self.objective = job.objective(model, ranks)
        speed.keep_used_text_rows(job, self.objective, ranks, saved)
        self.plan = make_plan(job, self.objective, ranks, step_of(saved) if saved else 0)
        self.previews = Previews(job, self.objective.prompts(job.trainer.previews), ranks)
        speed.speed_up(job, ranks, self.plan.compiled)
        ranks.place(model)
        self.first_text_rows = watched_text_rows(job).clone()
        self.optimiser = Optimiser(model, job.trainer, ranks, self.plan.steps)
        self.progress = checkpoints.restore(saved, job, self.optimiser, ranks) if saved else checkpoints.Progress()
        console.say(self.plan.description + (f"\nResuming: from {saved}" if saved else ""))

    def run(self) -> None:
        job, plan, progress = self.job, self.plan, self.progress
        with ExitStack() as stack:
            monitor = None
            if self.ranks.is_first:
                monitor = Monitor(job, plan, self.ranks, self.run_id, progress.step, self.first_text_rows)
                stack.enter_context(closing(monitor))
            asked_to_stop = stack.enter_context(stop_requests())
            skipped_in_a_row, owes_save = 0, False
            while progress.step < plan.steps:
                started = time.perf_counter()
                record = self.step(asked_to_stop)
                seconds, must_stop = time.perf_counter() - started, record.pop("stop")
                skipped_in_a_row = skipped_in_a_row + 1 if "skipped_clips" in record else 0
                is_last = progress.step == plan.steps
                # Weights that give non-finite steps must not push sound ones out of the rotation.
                owes_save = owes_save or progress.step % job.trainer.save_every == 0
                is_due = is_last or (owes_save and not skipped_in_a_row)
                progress.validation_loss = None
                if not must_stop and (is_last or progress.step % plan.validate_every == 0):
                    record |= self._validate() | self.previews.speak(progress.step)
                elif not must_stop and (is_due or progress.step == 1):
                    record |= self._validate()
                if monitor:
                    monitor.record(record, seconds)
                self._check_sound(record, skipped_in_a_row, is_last)
                if is_due or must_stop:
                    metadata = training_metadata(job, progress.step, record["epoch"], progress.validation_loss)
                    checkpoints.save(job, self.optimiser, self.ranks, progress, metadata)
                    owes_save = False
                    if self.ranks.is_first and not skipped_in_a_row:
                        checkpoints.rotate(job.out, job.trainer.keep)
                if must_stop and not is_last:
                    self.ranks.barrier()
                    raise Interrupted(f"Stopped at step {progress.step}. The same command resumes the run.")

    def step(self, asked_to_stop: Event) -> dict[str, Any]:
        ranks, progress, step = self.ranks, self.progress, self.progress.step
        torch.manual_seed(int(np.random.SeedSequence([self.job.trainer.seed, step, ranks.rank]).generate_state(1)[0]))
        self.job.model.train()
        # A frozen Q-Former gives the prefixes that serving will see, without dropout.
        self.job.model.voice.train(self.job.model.voice.null_prefix.requires_grad)
        sums = self._summed(self.objective.shares(step))
        squares = {f"gradient_norm/{group}": square for group, square in self.optimiser.squared_norms().items()}
        record = ranks.totals(sums | squares | {"stop": torch.tensor(float(asked_to_stop.is_set()))})
        norm = math.sqrt(sum(record[name] for name in squares))
        record |= {name: math.sqrt(record[name]) for name in squares}
        if math.isfinite(norm) and math.isfinite(record["loss"]):
            self.optimiser.update(step, norm)
        else:
            progress.skipped += 1
            record["skipped_clips"] = self.objective.names(step)
            console.say(f"Step {step + 1} was not finite, and is skipped. It held {some(record['skipped_clips'])}.")
        self.optimiser.forget_gradients()
        progress.step += 1
        position = {"step": progress.step, "epoch": progress.step / self.objective.steps_per_epoch}
        return (
            position
            | record
            | {"gradient_norm": norm, "learning_rate": self.optimiser.rate(step), "skipped": progress.skipped}
        )

    def _summed(self, shares: Iterable[Share]) -> dict[str, Tensor]:
        sums: dict[str, Tensor] = {}
        for share in shares:
            if share.loss.requires_grad:
                self.ranks.backward(share.loss)
            counts = {"positions": torch.tensor(float(share.positions)), "frames": torch.tensor(float(share.frames))}
            for name, value in ({"loss": share.loss} | share.metrics | counts).items():
                sums[name] = sums[name] + value.detach() if name in sums else value.detach()
        return sums

    @torch.no_grad()
    def _validate(self) -> dict[str, Any]:
        self.job.model.eval()
        if not self.objective.has_validation:
            return {}
        totals = self.ranks.totals(self._summed(self.objective.shares(None)))
        self.ranks.reshard(self.job.model)
        self.progress.validation_loss = totals["loss"]
        return {f"validation_{n}": v for n, v in totals.items() if n not in ("positions", "frames", "channel_loss")}

    def _check_sound(self, record: dict[str, Any], skipped_in_a_row: int, is_last: bool) -> None:
        never_trained = is_last and self.progress.skipped == self.progress.step
        fix = "Lower trainer.learning_rate and give the command again: it resumes from the last sound checkpoint."
        require(
            skipped_in_a_row < self.job.trainer.max_skipped and not never_trained,
            f"{skipped_in_a_row} steps in a row were not finite, up to step {record['step']}; metrics.jsonl names "
            f"their clips. {fix}",
        )
        require(
            math.isfinite(record.get("validation_loss", 0)),
            f"The validation loss is not finite at step {record['step']}. {fix}",
        )
