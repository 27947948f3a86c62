"""Train: a job and a base go in, and the screen follows the run's own files."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import gradio as gr

from gepard_train import files
from gepard_train.corpus.store import Corpus
from gepard_train.evaluation.config import FORMAT_VERSION, PAGE_FILE, RESULTS_FILE
from gepard_train.methods.config import FinetuneConfig
from gepard_train.model.sources import DISTIL_FOLDER, RUN_FILE
from gepard_train.studio import jobs
from gepard_train.studio.recipe_call import PURPOSES, RecipeCall
from gepard_train.studio.screens.common import fresh, job_view, or_notice, panel, view, wire
from gepard_train.studio.screens.form import RecipeForm
from gepard_train.studio.workspace import Workspace
from gepard_train.training.history import read_history
from gepard_train.training.metrics import METRICS_FILE, read_metrics
from gepard_train.training.page import summary_of
from gepard_train.training.validation import saved_previews

_SHOWN_STEPS = 6


@dataclass(frozen=True)
class Estimate:
    steps: int
    batch_size: int
    seconds: float | None  # Of the steps alone. None unless a like run has shown this machine's pace.


def _frames_per_second(config: FinetuneConfig, runs: Iterable[Path]) -> float | None:
    """Of the newest run with the same base and method."""
    for run in sorted(runs, key=lambda run: -(run / RUN_FILE).stat().st_mtime):
        earlier = files.read_json(run / RUN_FILE).get("config", {})
        is_alike = (earlier.get("checkpoint"), earlier.get("method")) == (config.checkpoint, config.method)
        if is_alike and (rates := [one["frames_per_second"] for one in read_metrics(run) if "epoch" in one]):
            return float(median(rates))
    return None


def estimate(config: FinetuneConfig, corpus: Corpus, earlier_runs: Iterable[Path]) -> Estimate:
    """About how long a fine-tune's first phase will be, without loading the model."""
    clips = max(len(corpus.training_rows), 1)
    trainer = config.trainer.sized_for(clips)
    steps_per_epoch = math.ceil(clips / trainer.batch_size)
    steps = trainer.steps or max(round(trainer.epochs * steps_per_epoch), 1)
    frames = steps * trainer.batch_size * float(corpus.index["frames"].mean())
    rate = _frames_per_second(config, earlier_runs)
    return Estimate(steps, trainer.batch_size, frames / rate if rate else None)


def _first_phase(run: Path) -> Path | None:
    """The fine-tune that `run` distils, if it is a second phase."""
    return run.parent if run.name == DISTIL_FOLDER and (run.parent / RUN_FILE).is_file() else None


class TrainScreen:
    def __init__(self, workspace: Workspace, name: gr.Textbox, form: RecipeForm, changed: gr.Textbox) -> None:
        self._workspace = workspace
        self._form = form
        shared = form.of_train
        shared.render_purpose()
        with gr.Row():
            for field in (shared.base, form.is_quick, form.polishes):
                field.render()
        shared.render_advanced()
        self.plan = panel("plan")
        with gr.Row():
            self.start = gr.Button("Start", variant="primary", scale=3, min_width=280)
            self.start_again = gr.Button("Start again", scale=1, min_width=130, visible=False)
            self.time = gr.Button("Time it first", scale=1, min_width=130)
            self.stop = gr.Button("Stop", scale=1, min_width=100, interactive=False)
        self.panels = {
            panel("train-job"): self._job,
            panel("result"): self._result,
            panel("progress"): self._progress,
            panel("samples"): self._samples,
        }
        with gr.Accordion("What the job printed", open=False):
            self.panels[panel("log")] = self._log
        self.inputs = form.inputs(shared)
        # What makes the plan out of date.
        self.edits = [field.change for field in (shared.recipe, shared.base, form.is_quick, form.polishes)]
        self.edits += [field.blur for field in (shared.prompts, shared.terms, shared.language, shared.further)]
        self.edits += [shared.language.submit, shared.further.submit]

        wire([self.start.click], self._start, self.inputs, [changed])
        wire([self.start_again.click], partial(self._start, again=True), self.inputs, [changed])
        wire([self.time.click], lambda *values: form.call(*values).time(), self.inputs, [])
        wire([self.stop.click], self._stop, [name], [])

    def _start(self, *values: Any, again: bool = False) -> str:
        self._form.call(*values).start(again=again)
        return fresh()

    def _stop(self, name: str) -> None:
        jobs.stop(self._workspace.voice(name).folder)
        gr.Info("It will stop once it has saved its work.", title="Stopping")

    def draw_plan(self, *values: Any) -> str:
        return or_notice(self._plan, *values)

    def _plan(self, *values: Any) -> str:
        call = self._form.call(*values)
        stages = call.stages()
        tuning = next((stage for stage in stages if stage.kind.name == "finetune"), None)
        description = call.definition.description().partition("\n")[0].replace("$out", str(call.voice.folder))
        expected = totals = None
        if call.voice.has_corpus:
            totals = call.voice.totals()
        if call.voice.has_corpus and tuning:
            expected = estimate(tuning.config, Corpus(call.voice.corpus), self._workspace.runs())
        return view(
            "plan.html",
            description=None if call.recipe in PURPOSES else description,
            is_for_a_voice=call.recipe == "voice",
            stages=[stage.name for stage in stages],
            totals=totals,
            estimate=expected,
            has_run=bool(call.voice.runs()),
            arguments=call.arguments(),
        )

    def _job(self, name: str) -> str:
        voice = self._workspace.voice(name)
        job = jobs.last_job(voice.folder)
        return job_view(voice, job) if job and (job.is_running or not job.only_prepares) else ""

    def _result(self, name: str) -> str:
        voice = self._workspace.voice(name)
        job = jobs.last_job(voice.folder)
        # Until a job has finished, what is there is the result of the one before it.
        if (job and job.is_running) or voice.has_an_unfinished_run or not (result := voice.handed_over()):
            return ""
        remarks = [RecipeCall.last_of(voice).reworded(line, None) for line in result.remarks]
        return view("result.html", result=result, remarks=remarks)

    def _log(self, name: str) -> str:
        job = jobs.last_job(self._workspace.voice(name).folder)
        return view("log.html", lines=job.printed if job else [])

    def _newest_run(self, name: str) -> Path | None:
        return next(reversed(self._workspace.voice(name).runs()), None)

    def _link(self, page: Path) -> str | None:
        return self._workspace.url(page) if page.is_file() else None

    def _progress(self, name: str) -> str:
        if (run := self._newest_run(name)) is None:
            return ""
        voice = self._workspace.voice(name)
        records = read_metrics(run)
        job = jobs.last_job(voice.folder)
        # The choice among both phases' steps is recorded with the first.
        first_phase = _first_phase(run)
        decided = first_phase if first_phase and read_history(first_phase).verdict else run
        results = voice.folder / "eval" / RESULTS_FILE
        # An evaluation that is older than the run's last step is of the run before it.
        is_evaluated = records and results.is_file() and (run / METRICS_FILE).stat().st_mtime <= results.stat().st_mtime
        phase = summary_of(run, records)
        return view(
            "progress.html",
            stage=voice.stage_of(run).name,
            is_second_phase=bool(first_phase),
            is_guided=read_history(run).is_guided,
            last=next((record for record in reversed(records) if "epoch" in record), None),
            steps=job and job.steps_of(voice.stage_of(run).name),
            is_running=bool(job and job.is_running),
            phase=phase,
            account=phase if decided == run else summary_of(decided, []),
            page=self._link(decided / "report.html"),
            evaluation=files.read_stamped(results, FORMAT_VERSION) if is_evaluated else None,
            evaluation_page=self._link(voice.folder / "eval" / PAGE_FILE),
        )

    def _samples(self, name: str) -> str:
        if (run := self._newest_run(name)) is None:
            return ""
        spoken = saved_previews(run)
        steps = sorted({*list(spoken)[-_SHOWN_STEPS:], *({0} & spoken.keys())}, reverse=True)
        url = self._workspace.url
        players = {step: [(text, path.name, url(path)) for text, path in spoken[step]] for step in steps}
        return view("heard_steps.html", spoken=players, summary=summary_of(run, read_metrics(run)))
