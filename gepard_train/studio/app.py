"""The page: the choice of a voice, the four screens, and what keeps them up to date."""

from contextlib import suppress
from copy import deepcopy
from typing import Any

import gradio as gr

from gepard_train.errors import GepardError
from gepard_train.studio import jobs
from gepard_train.studio.config import StudioConfig
from gepard_train.studio.screens.choose import ChooseScreen
from gepard_train.studio.screens.common import notice, or_notice, panel, wire
from gepard_train.studio.screens.data import DataScreen
from gepard_train.studio.screens.proofread import ProofreadScreen
from gepard_train.studio.screens.train import TrainScreen
from gepard_train.studio.workspace import Workspace

_SECONDS_BETWEEN_LOOKS = 2
_WELCOME = "Welcome. Type a name for the voice that you want to make, and press Create. Then follow the four steps."


def _voice_bar(workspace: Workspace, app: gr.Blocks) -> gr.Textbox:
    """Returns the field that holds the chosen voice's name."""
    with gr.Row(elem_id="voices", equal_height=True):
        gr.Markdown("# Gepard studio", elem_id="title")
        picker = gr.Dropdown(label="Voice", min_width=110)
        new = gr.Textbox(label="New voice", placeholder="Its name", max_lines=1, min_width=110)
        create = gr.Button("Create", scale=0, min_width=90)
    welcome = panel("welcome")
    name = gr.Textbox(visible="hidden")

    def choose(wanted: str | None = None) -> tuple[Any, ...]:
        names = workspace.names()
        chosen = wanted or next(iter(names), "")
        return gr.Dropdown(choices=names, value=chosen or None), chosen, "", "" if names else notice(_WELCOME)

    outputs = [picker, name, new, welcome]
    wire([app.load], lambda: choose(), [], outputs)
    wire([picker.input], choose, [picker], outputs)
    wire([create.click, new.submit], lambda typed: choose(workspace.create(typed)), [new], outputs)
    return name


def _buttons(job: jobs.Job | None) -> list[dict[str, Any]]:
    """Updates for Prepare, its Stop, Start, Time it, and their Stop."""
    is_running = bool(job and job.is_running)
    resumes = job and job.state in (jobs.STOPPED, jobs.FAILED) and not (job.only_prepares or job.only_times)
    start = gr.update(interactive=not is_running, value="Resume" if resumes else "Start")
    return [
        gr.update(interactive=not is_running),
        gr.update(interactive=is_running),
        start,
        gr.update(interactive=not is_running),
        gr.update(interactive=is_running),
    ]


def _follow_the_files(workspace: Workspace, name: gr.Textbox, data: DataScreen, train: TrainScreen) -> None:
    """Jobs and shells write files, and the page looks at them. It sends only what changed, so no player restarts."""
    panels = data.panels | train.panels
    sent = gr.State([])

    def look(chosen: str, before: list[Any]) -> list[Any]:
        now: list[Any] = [or_notice(draw, chosen) if chosen else "" for draw in panels.values()]
        job = None
        with suppress(GepardError):  # The panels say what is wrong. A message would pop up at every look.
            job = jobs.last_job(workspace.voice(chosen).folder)
        now += _buttons(job)
        # Gradio takes its updates apart, so what is remembered is a copy.
        return [
            deepcopy(now),
            *(gr.skip() if before and before[place] == value else value for place, value in enumerate(now)),
        ]

    timer = gr.Timer(_SECONDS_BETWEEN_LOOKS)
    buttons = [data.prepare, data.stop, train.start, train.time, train.stop]
    wire([timer.tick, name.change], look, [name, sent], [sent, *panels, *buttons])


def build_app(workspace: Workspace, config: StudioConfig) -> gr.Blocks:
    with gr.Blocks(title="Gepard studio", analytics_enabled=False) as app:
        name = _voice_bar(workspace, app)
        with gr.Tabs(elem_id="screens"):
            with gr.Tab("Data"):
                data = DataScreen(workspace, name, config.max_upload_mb)
            with gr.Tab("Proofread") as proofread_tab:
                proofread = ProofreadScreen(workspace)
            with gr.Tab("Train") as train_tab:
                train = TrainScreen(workspace, name)
            with gr.Tab("Choose") as choose_tab:
                choose = ChooseScreen(workspace, name, config.device)

        def settings(chosen: str) -> Any:
            return (*data.load_settings(chosen), *train.load_settings(chosen)) if chosen else gr.skip()

        wire([name.change], data.recorder.load, [name], data.recorder.outputs)
        wire([name.change], data.load_uploads, [name], data.upload_outputs)
        wire([name.change, proofread_tab.select], proofread.load, [name], proofread.whole)
        wire([name.change, choose_tab.select], choose.load, [name, choose.chosen], choose.outputs)
        wire([name.change, train_tab.select], train.draw_plan, [name, *train.settings], [train.plan])
        # Both screens set keys of one command, so each shows what the other has started.
        wire([name.change, data.started.change, train.started.change], settings, [name], data.settings + train.settings)
        _follow_the_files(workspace, name, data, train)
    return app
