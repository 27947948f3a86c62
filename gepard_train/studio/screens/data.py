"""Data: a folder, uploads or takes of a script go in, and how much usable speech they hold comes out."""

from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import gradio as gr

from gepard_train.corpus import advice
from gepard_train.corpus.clip_list import built_at
from gepard_train.corpus.edits import DROPPED
from gepard_train.corpus.proofreading import totals_of
from gepard_train.corpus.store import Corpus
from gepard_train.corpus.survey import Survey, survey
from gepard_train.studio import intake, jobs
from gepard_train.studio.recipe_call import RecipeCall
from gepard_train.studio.screens.common import (
    base_choices,
    base_picker,
    fresh,
    further_keys,
    panel,
    signal,
    view,
    warn,
    wire,
)
from gepard_train.studio.screens.recorder import Recorder
from gepard_train.studio.workspace import Workspace

_SHOWN_REJECTED = 10


@lru_cache(maxsize=4)
def _survey(corpus: Path, built: tuple[int, ...]) -> Survey:
    return survey(Corpus(corpus))


class DataScreen:
    def __init__(self, workspace: Workspace, name: gr.Textbox, max_upload_mb: int) -> None:
        self._workspace = workspace
        gr.Markdown("Bring one person's speech in any of three ways, or in several. Transcripts are optional.")
        with gr.Tabs():
            with gr.Tab("Folder"):
                folders = gr.Textbox(
                    label="Folder of recordings",
                    info="A path on the machine that runs the studio. One recording, a manifest or an archive will do "
                    "too. Put several on lines of their own. They are only read.",
                    placeholder="my-recordings",
                    max_lines=5,
                )
            with gr.Tab("Upload"):
                uploads = gr.File(
                    label=f"Recordings, transcripts or a ZIP, up to {max_upload_mb:,} MB each",
                    file_count="multiple",
                    elem_id="uploads",
                    height=180,
                )
                uploaded = panel("uploaded")
                with gr.Row(equal_height=True, visible=False) as removing:
                    unwanted = gr.Dropdown(label="Uploads to remove", multiselect=True, scale=3)
                    remove = gr.Button("Remove", scale=1)
            with gr.Tab("Record"):
                self.recorder = Recorder(workspace, name)
        with gr.Row():
            base = base_picker("builtin is a very small model that trains on a CPU. The published one wants a GPU.")
            is_one_person = gr.Checkbox(
                True, label="It is all one person", info="Otherwise the speakers are told by folder, column or voice."
            )
        further = further_keys("corpus.audio.trim_silence=true corpus.keep_voice=1")
        with gr.Row():
            self.prepare = gr.Button("Prepare the clips", variant="primary", scale=3)
            self.stop = gr.Button("Stop", scale=1, interactive=False)
        self.panels = {panel("data-job"): self._job, panel("data-summary"): self._summary}
        self.settings = [folders, base, is_one_person, further]

        self.upload_outputs = [uploads, uploaded, removing, unwanted]
        wire([uploads.upload], self._upload, [name, uploads], self.upload_outputs)
        wire([remove.click], self._remove, [name, unwanted], self.upload_outputs)
        self.started = signal()
        wire([self.prepare.click], self._prepare, [name, *self.settings], [self.started])
        wire([self.stop.click], lambda chosen: jobs.stop(workspace.voice(chosen).folder), [name], [])

    def load_settings(self, name: str) -> tuple[Any, ...]:
        last = RecipeCall.last_of(self._workspace.voice(name))
        base = gr.Dropdown(value=last.base, choices=base_choices(self._workspace, last.voice.folder))
        return "\n".join(last.folders), base, last.is_one_person, last.further_text

    def _upload(self, name: str, paths: list[str] | None) -> tuple[Any, ...]:
        for sentence in intake.add_uploads(self._workspace.voice(name), [Path(path) for path in paths or ()]):
            warn(sentence)
        return self.load_uploads(name)

    def _remove(self, name: str, unwanted: list[str] | None) -> tuple[Any, ...]:
        voice = self._workspace.voice(name)
        jobs.check_idle(voice.folder)
        intake.remove_uploads(voice, unwanted or [])
        return self.load_uploads(name)

    def _prepare(self, name: str, folders: str, base: str | None, is_one_person: bool, further: str) -> str:
        last = RecipeCall.last_of(self._workspace.voice(name))
        # File managers copy a path with quotes around it.
        typed = [path for line in folders.splitlines() if (path := line.strip().strip('"'))]
        replace(last.with_typed(base, further), folders=typed).of_one_person(is_one_person).start(only_prepare=True)
        return fresh()

    def load_uploads(self, name: str) -> tuple[Any, ...]:
        voice = self._workspace.voice(name)
        names = intake.uploaded_names(voice)
        listing = view("uploaded.html", names=names, folder=voice.uploads)
        return None, listing, gr.Row(visible=bool(names)), gr.Dropdown(choices=names, value=[])

    def _job(self, name: str) -> str:
        job = jobs.last_job(self._workspace.voice(name).folder)
        return view("job.html", job=job) if job and (job.only_prepares or job.is_running) else ""

    def _summary(self, name: str) -> str:
        voice = self._workspace.voice(name)
        if not voice.has_corpus:
            return ""
        found = _survey(voice.corpus, built_at(voice.corpus))
        totals = totals_of(voice.proofreading().clips)
        rejected = [row for row in found.report.get("rejected_rows", ()) if row["reason"] != DROPPED]
        page = voice.folder / "corpus.html"
        return view(
            "summary.html",
            totals=totals,
            shortfall=advice.shortfall(totals.minutes, found.is_tagged),
            enough=advice.ENOUGH_MINUTES,
            advice=advice.on_content(found),
            warnings=[note for note in found.report.get("notes", ()) if note.startswith("Warning")],
            rejected=rejected[:_SHOWN_REJECTED],
            rejected_count=len(rejected),
            page=self._workspace.url(page) if page.is_file() else None,
        )
