"""Train: a recipe and a base go in, and the screen follows the run's own files."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

import gradio as gr

from gepard_train import files
from gepard_train.corpus.proofreading import totals_of
from gepard_train.corpus.store import Corpus
from gepard_train.evaluation.config import FORMAT_VERSION, PAGE_FILE, RESULTS_FILE
from gepard_train.methods.config import FinetuneConfig
from gepard_train.model.sources import RUN_FILE
from gepard_train.studio import jobs
from gepard_train.studio.recipe_call import RecipeCall, recipe_names
from gepard_train.studio.screens.common import (
    base_choices,
    base_picker,
    fresh,
    further_keys,
    or_notice,
    panel,
    signal,
    view,
    wire,
)
from gepard_train.studio.workspace import Workspace
from gepard_train.training.history import read_history
from gepard_train.training.metrics import read_metrics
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


class TrainScreen:
    def __init__(self, workspace: Workspace, name: gr.Textbox) -> None:
        self._workspace = workspace
        with gr.Row():
            recipe = gr.Dropdown(
                recipe_names(), label="Recipe", info="voice is the usual job.", allow_custom_value=True
            )
            base = base_picker("The model to start from.")
            is_quick = gr.Checkbox(label="Quick evaluation", info="60 texts, not 400. It sees only large changes.")
            polishes = gr.Checkbox(label="Polish", info="For fewer wrong words. It takes several times as long.")
        further = further_keys("finetune.trainer.steps=500 finetune.trainer.tensorboard=true")
        self.plan = panel("plan")
        with gr.Row():
            self.start = gr.Button("Start", variant="primary", scale=3)
            self.time = gr.Button("Time it first", scale=1)
            self.stop = gr.Button("Stop", scale=1, interactive=False)
        self.panels = {
            panel("train-job"): self._job,
            panel("result"): self._result,
            panel("progress"): self._progress,
            panel("samples"): self._samples,
        }
        with gr.Accordion("What the job printed", open=False):
            self.panels[panel("log")] = self._log
        self.settings = [recipe, base, is_quick, polishes, further]

        changes = [recipe.change, base.change, is_quick.change, polishes.change, further.blur, further.submit]
        wire(changes, self.draw_plan, [name, *self.settings], [self.plan], trigger_mode="always_last")
        self.started = signal()
        wire([self.start.click], self._start, [name, *self.settings], [self.started])
        wire([self.time.click], lambda *values: self._call(*values).time(), [name, *self.settings], [])
        wire([self.stop.click], self._stop, [name], [])

    def load_settings(self, name: str) -> tuple[Any, ...]:
        last = RecipeCall.last_of(self._workspace.voice(name))
        base = gr.Dropdown(value=last.base, choices=base_choices(self._workspace, last.voice.folder))
        return last.recipe, base, last.is_quick, last.polishes, last.further_text

    def _call(
        self, name: str, recipe: str | None, base: str | None, is_quick: bool, polishes: bool, further: str
    ) -> RecipeCall:
        last = RecipeCall.last_of(self._workspace.voice(name))
        return replace(
            last.with_typed(base, further), recipe=recipe or last.recipe, is_quick=is_quick, polishes=polishes
        )

    def _start(self, *values: Any) -> str:
        self._call(*values).start()
        return fresh()

    def _stop(self, name: str) -> None:
        jobs.stop(self._workspace.voice(name).folder)
        gr.Info("It will stop once it has saved its work.", title="Stopping")

    def draw_plan(self, *values: Any) -> str:
        return or_notice(self._plan, *values)

    def _plan(self, *values: Any) -> str:
        call = self._call(*values)
        stages = call.stages()
        tuning = next((stage for stage in stages if stage.kind.name == "finetune"), None)
        expected = totals = None
        if call.voice.has_corpus:
            totals = totals_of(call.voice.proofreading().clips)
        if call.voice.has_corpus and tuning:
            expected = estimate(tuning.config, Corpus(call.voice.corpus), self._workspace.runs())
        return view(
            "plan.html",
            description=call.definition.description().partition("\n")[0].replace("$out", str(call.voice.folder)),
            stages=[stage.name for stage in stages],
            totals=totals,
            estimate=expected,
            has_run=bool(call.voice.runs()),
            arguments=call.arguments(),
        )

    def _job(self, name: str) -> str:
        job = jobs.last_job(self._workspace.voice(name).folder)
        return view("job.html", job=job) if job and (job.is_running or not job.only_prepares) else ""

    def _result(self, name: str) -> str:
        voice = self._workspace.voice(name)
        job = jobs.last_job(voice.folder)
        # While a job is at work, what is there is the result of the one before it.
        return view("result.html", result=None if job and job.is_running else voice.handed_over())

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
        folder = self._workspace.voice(name).folder
        records = read_metrics(run)
        job = jobs.last_job(folder)
        results = folder / "eval" / RESULTS_FILE
        # An evaluation that is older than the run's last step is of the run before it.
        is_evaluated = results.is_file() and all(
            path.stat().st_mtime <= results.stat().st_mtime for path in run.glob("final")
        )
        return view(
            "progress.html",
            run=self._workspace.label(run),
            last=next((record for record in reversed(records) if "epoch" in record), None),
            steps=job and job.steps_of(run.name),
            heard=read_history(run).steps,
            account=summary_of(run, records),
            page=self._link(run / "report.html"),
            evaluation=files.read_stamped(results, FORMAT_VERSION)
            if is_evaluated and (run / "final").is_dir()
            else None,
            evaluation_page=self._link(folder / "eval" / PAGE_FILE),
        )

    def _samples(self, name: str) -> str:
        if (run := self._newest_run(name)) is None:
            return ""
        spoken = saved_previews(run)
        steps = sorted({*list(spoken)[-_SHOWN_STEPS:], *({0} & spoken.keys())}, reverse=True)
        account = summary_of(run, [])
        rows = [
            (step, account.standing(step), [(text, self._workspace.url(path)) for text, path in spoken[step]])
            for step in steps
        ]
        return view("samples.html", rows=rows)
