"""The page: the choice of a voice, the four screens, and what keeps them up to date.

A page is of one voice, which its address names. Choosing another loads the page anew, so nothing is carried over.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import deepcopy
from typing import Any

import gradio as gr

from gepard_train.errors import GepardError
from gepard_train.studio import intake, jobs
from gepard_train.studio.config import StudioConfig
from gepard_train.studio.screens.choose import ChooseScreen
from gepard_train.studio.screens.common import in_browser, notice, or_notice, panel, signal, warn, wire
from gepard_train.studio.screens.data import DataScreen
from gepard_train.studio.screens.form import RecipeForm
from gepard_train.studio.screens.proofread import ProofreadScreen
from gepard_train.studio.screens.train import TrainScreen
from gepard_train.studio.workspace import Voice, Workspace

_SECONDS_BETWEEN_LOOKS = 2
_SCREENS = ("Data", "Proofread", "Train", "Choose")
_WELCOME = "Welcome. Type a name for the voice that you want to make, and press Create. Then follow the four steps."


def _voice_bar(workspace: Workspace, app: gr.Blocks) -> tuple[gr.Textbox, gr.Dropdown]:
    """Returns the field that holds the voice's name, and the list of voices."""
    with gr.Row(elem_id="voices", equal_height=True):
        gr.Markdown("# Gepard studio", elem_id="title")
        picker = gr.Dropdown(label="Voice", min_width=110, filterable=False)
        new = gr.Textbox(label="New voice", placeholder="Name", max_lines=1, min_width=110)
        create = gr.Button("Create", scale=0, min_width=90)
    welcome = panel("welcome")
    name, created = signal(), signal()

    def open_voice(wanted: str) -> tuple[Any, ...]:
        names = workspace.names()
        if wanted and wanted not in names:
            warn(f"There is no voice '{wanted}' here.")
        chosen = wanted if wanted in names else next(iter(names), "")
        return gr.Dropdown(choices=sorted(names), value=chosen or None), chosen, "" if names else notice(_WELCOME)

    wire([app.load], open_voice, [name], [picker, name, welcome], js="() => studio.asked('voice')")
    in_browser(name.change, "name => studio.note('voice', name)", [name])
    in_browser(picker.input, "name => studio.open(name)", [picker])
    wire([create.click, new.submit], workspace.create, [new], [created])
    in_browser(created.change, "name => studio.open(name, 'Data')", [created])
    return name, picker


def _controls(voice: Voice | None) -> list[dict[str, Any]]:
    """Updates for removing uploads, for Prepare and its Stop, and for Start, Start again, Time it and their Stop."""
    job = voice and jobs.last_job(voice.folder)
    uploads = intake.uploaded_names(voice) if voice else []
    is_running = bool(job and job.is_running)
    is_unfinished = bool(voice and not is_running and voice.has_an_unfinished_run)
    was_cut_off = job and job.state in (jobs.STOPPED, jobs.FAILED) and not (job.only_prepares or job.only_times)
    return [
        gr.update(visible=bool(uploads)),
        gr.update(choices=uploads),
        gr.update(interactive=not is_running),
        gr.update(interactive=is_running),
        gr.update(interactive=not is_running, value="Resume" if is_unfinished or was_cut_off else "Start"),
        gr.update(visible=is_unfinished),
        gr.update(interactive=not is_running),
        gr.update(interactive=is_running),
    ]


def _follow_the_files(
    workspace: Workspace,
    triggers: list[Any],
    name: gr.Textbox,
    panels: Mapping[gr.HTML, Callable[[str], str]],
    controls: list[Any],
) -> None:
    """Jobs, shells and other tabs write files, and the page looks. It sends only what changed, so no player restarts.

    `controls` are the list of voices, and then those of `_controls`.
    """
    sent = gr.State([])

    def look(chosen: str, before: list[Any]) -> list[Any]:
        now: list[Any] = [or_notice(draw, chosen) if chosen else "" for draw in panels.values()]
        updates = _controls(None)
        with suppress(GepardError):  # The panels say what is wrong. A message would pop up at every look.
            updates = _controls(workspace.voice(chosen))
        now += [gr.update(choices=sorted(workspace.names())), *updates]
        # Gradio takes its updates apart, so what is remembered is a copy.
        return [
            deepcopy(now),
            *(gr.skip() if before and before[place] == value else value for place, value in enumerate(now)),
        ]

    wire([gr.Timer(_SECONDS_BETWEEN_LOOKS).tick, *triggers], look, [name, sent], [sent, *panels, *controls])


def build_app(workspace: Workspace, config: StudioConfig) -> gr.Blocks:
    with gr.Blocks(title="Gepard studio", analytics_enabled=False) as app:
        name, picker = _voice_bar(workspace, app)
        form = RecipeForm(workspace, name)
        changed = signal()
        with gr.Tabs(elem_id="screens") as screens:
            with gr.Tab("Data", id="Data") as data_tab:
                data = DataScreen(workspace, name, form, changed, config.max_upload_mb)
            with gr.Tab("Proofread", id="Proofread") as proofread_tab:
                proofread = ProofreadScreen(workspace)
            with gr.Tab("Train", id="Train") as train_tab:
                train = TrainScreen(workspace, name, form, changed)
            with gr.Tab("Choose", id="Choose") as choose_tab:
                choose = ChooseScreen(workspace, name, changed, config.device)
        form.keep_copies_alike()

        def open_screen(wanted: str) -> Any:
            return gr.Tabs(selected=wanted) if wanted in _SCREENS[1:] else gr.skip()

        wire([app.load], open_screen, [changed], [screens], js="() => studio.asked('screen')")
        for tab in (data_tab, proofread_tab, train_tab, choose_tab):
            in_browser(tab.select, f"() => studio.show('{tab.id}')")

        wire([name.change], form.load, [name], form.outputs)
        wire([name.change], data.recorder.load, [name], data.recorder.outputs)
        proofreading = wire([name.change, proofread_tab.select], proofread.load, [name], proofread.whole)
        in_browser(proofreading.then, "() => studio.begin(false)")
        wire([name.change, choose_tab.select], choose.load, choose.inputs, choose.outputs)
        wire([train_tab.select, *train.edits], train.draw_plan, train.inputs, [train.plan], trigger_mode="always_last")
        buttons = [data.prepare, data.stop, train.start, train.start_again, train.time, train.stop]
        panels = data.panels | train.panels | choose.panels
        _follow_the_files(workspace, [name.change, changed.change], name, panels, [picker, *data.removal, *buttons])
    return app
