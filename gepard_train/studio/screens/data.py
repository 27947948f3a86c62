"""Data: a folder, uploads or takes of a script go in, and how much usable speech they hold comes out."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import gradio as gr

from gepard_train.corpus import advice
from gepard_train.corpus.clip_list import built_at
from gepard_train.corpus.page import left_out
from gepard_train.corpus.store import Corpus
from gepard_train.corpus.survey import Survey, survey
from gepard_train.errors import require
from gepard_train.studio import intake, jobs
from gepard_train.studio.recipe_call import PURPOSES, RecipeCall
from gepard_train.studio.screens.common import fresh, job_view, panel, view, wire
from gepard_train.studio.screens.form import RecipeForm
from gepard_train.studio.screens.recorder import Recorder
from gepard_train.studio.workspace import Workspace

_SHOWN_LEFT_OUT = 10


@lru_cache(maxsize=4)
def _survey(corpus: Path, built: tuple[int, ...]) -> Survey:
    return survey(Corpus(corpus))


class DataScreen:
    def __init__(
        self, workspace: Workspace, name: gr.Textbox, form: RecipeForm, changed: gr.Textbox, max_upload_mb: int
    ) -> None:
        self._workspace = workspace
        self._form = form
        form.of_data.render_purpose()
        gr.Markdown("Bring the speech in any of three ways, or in several. Transcripts are optional.")
        with gr.Tabs():
            with gr.Tab("Folder"):
                form.folders.render()
            with gr.Tab("Upload"):
                uploads = gr.File(
                    label=f"Recordings, transcripts or a ZIP, up to {max_upload_mb:,} MB each",
                    file_count="multiple",
                    elem_id="uploads",
                    height=180,
                )
                refused = panel("refused")
                uploaded = panel("uploaded")
                with gr.Row(equal_height=True, visible=False) as removing:
                    unwanted = gr.Dropdown(label="Uploads to remove", multiselect=True, scale=3)
                    remove = gr.Button("Remove", scale=1)
            with gr.Tab("Record"):
                self.recorder = Recorder(workspace, name)
        with gr.Row():
            form.of_data.base.render()
            form.is_one_person.render()
        form.of_data.render_advanced()
        with gr.Row():
            self.prepare = gr.Button("Prepare the clips", variant="primary", scale=3)
            self.stop = gr.Button("Stop", scale=1, interactive=False)
        self.panels = {uploaded: self._uploaded, panel("data-job"): self._job, panel("data-summary"): self._summary}
        self.removal = [removing, unwanted]

        wire([uploads.upload], self._upload, [name, uploads], [uploads, refused, changed])
        wire([remove.click], self._remove, [name, unwanted], [unwanted, refused, changed])
        preparing = [self.prepare.click, form.folders.submit, form.of_data.further.submit, form.of_data.language.submit]
        wire(preparing, self._prepare, form.inputs(form.of_data), [changed])
        wire([self.stop.click], lambda chosen: jobs.stop(workspace.voice(chosen).folder), [name], [])

    def _upload(self, name: str, paths: list[str] | None) -> tuple[Any, ...]:
        refusals = intake.add_uploads(self._workspace.voice(name), [Path(path) for path in paths or ()])
        return None, view("refused.html", refusals=refusals), fresh()

    def _remove(self, name: str, unwanted: list[str] | None) -> tuple[Any, ...]:
        voice = self._workspace.voice(name)
        require(unwanted, "Choose the uploads to remove.")
        jobs.check_idle(voice.folder)
        intake.remove_uploads(voice, unwanted or [])
        return [], "", fresh()

    def _prepare(self, *values: Any) -> str:
        self._form.call(*values).start(only_prepare=True)
        return fresh()

    def _uploaded(self, name: str) -> str:
        return view("uploaded.html", names=intake.uploaded_names(self._workspace.voice(name)))

    def _job(self, name: str) -> str:
        voice = self._workspace.voice(name)
        job = jobs.last_job(voice.folder)
        if job and job.is_running:
            return job_view(voice, job)
        if voice.has_unprepared_changes:
            return view("unprepared.html", has_corpus=voice.has_corpus)
        return job_view(voice, job) if job and job.only_prepares else ""

    def _summary(self, name: str) -> str:
        voice = self._workspace.voice(name)
        if not voice.has_corpus:
            return ""
        found = _survey(voice.corpus, built_at(voice.corpus))
        call, totals = RecipeCall.last_of(voice), voice.totals()
        rows = left_out(found.report, (one.listed for one in voice.proofreading().clips))
        warnings = [note for note in found.report.get("notes", ()) if note.startswith("Warning")]
        # The report's warnings include some of the advice.
        lines = dict.fromkeys(line.removeprefix("Warning: ") for line in (*warnings, *advice.on_content(found)))
        page = voice.folder / "corpus.html"
        return view(
            "summary.html",
            totals=totals,
            is_judged=call.recipe not in PURPOSES or PURPOSES[call.recipe].is_judged_by_minutes,
            shortfall=advice.shortfall(totals.minutes, found.is_tagged),
            enough=advice.ENOUGH_MINUTES,
            advice=list(map(call.reworded, lines)),
            left_out=[row | {"detail": call.reworded(row["detail"])} for row in rows[:_SHOWN_LEFT_OUT]],
            left_out_count=len(rows),
            page=self._workspace.url(page) if page.is_file() else None,
        )
