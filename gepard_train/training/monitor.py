"""Watching a run: the progress bar, the diagnostics, the log and the page. None of it changes the result."""

import time
from typing import Any

import torch
from torch.nn import functional as F

from gepard_train import console
from gepard_train.training import page
from gepard_train.training.job import Job
from gepard_train.training.metrics import Metrics
from gepard_train.training.plan import Plan, matrix_rate
from gepard_train.training.ranks import Ranks, local_part

# A tokenizer's first ids are its commonest, and the rows that training moves most.
_WATCHED_ROWS = 4_096
_PAGE_SECONDS = 120


def watched_text_rows(job: Job) -> torch.Tensor:
    return local_part(job.model.decoder.backbone.embed_tokens.weight)[:_WATCHED_ROWS]


class Monitor:
    """Only the first rank has one."""

    def __init__(self, job: Job, plan: Plan, ranks: Ranks, run_id: str, step: int, first_rows: torch.Tensor) -> None:
        self._job, self._plan, self._first_rows = job, plan, first_rows
        self._metrics = Metrics(job, run_id, step)
        self._peak_flops = matrix_rate(ranks.device, ranks.dtype) * ranks.count
        self._bar = console.progress(job.stage, plan.steps, "steps", step)
        self._started = self._page_written = time.monotonic()
        self._first_step = step
        self._shown: dict[str, str] = {}

    def log_outside_a_step(self, record: dict[str, Any]) -> None:
        self._metrics.log(record)

    def record(self, record: dict[str, Any], seconds: float) -> None:
        step, plan = record["step"], self._plan
        record["frames_per_second"] = record["frames"] / seconds
        record["utilisation"] = record.pop("positions") * plan.flops_per_position / seconds / self._peak_flops
        record["seconds_left"] = (time.monotonic() - self._started) / (step - self._first_step) * (plan.steps - step)
        self._shown |= {name: f"{record[name]:.3f}" for name in ("loss", "validation_loss") if name in record}
        self._bar.set_postfix(self._shown | {"frames/s": f"{record['frames_per_second']:,.0f}"}, refresh=False)
        self._bar.update()
        if (
            step % plan.log_every
            and step not in (1, plan.steps)
            and not {"validation_loss", "skipped_clips", "preview_seconds", "validated"} & record.keys()
        ):
            return
        record.pop("validated", None)
        if self._job.model.decoder.backbone.embed_tokens.weight.requires_grad:
            rows = watched_text_rows(self._job)
            record["text_table_cosine"] = F.cosine_similarity(rows.flatten(), self._first_rows.flatten(), 0).item()
        self._metrics.log(record)
        if time.monotonic() - self._page_written > _PAGE_SECONDS:
            page.write_page(self._job.out)
            self._page_written = time.monotonic()

    def close(self, has_failed: bool) -> None:
        self._bar.close()
        self._metrics.close(has_failed)
        page.write_page(self._job.out)
