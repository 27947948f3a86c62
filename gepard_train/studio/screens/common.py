"""What the screens share: filling a template, and wiring a control so that an error is a plain message."""

import html
import traceback
import uuid
from collections.abc import Callable, Sequence
from functools import wraps
from pathlib import Path
from typing import Any

import gradio as gr

from gepard_train import console
from gepard_train.errors import GepardError, first_line, os_errors
from gepard_train.pages.render import environment
from gepard_train.studio import calls
from gepard_train.studio.jobs import FAILED, Job
from gepard_train.studio.recipe_call import RecipeCall
from gepard_train.studio.workspace import Voice

_TEMPLATES = Path(__file__).parent.with_name("templates")
_SECONDS_TO_READ = 20


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3_600:.1f} h"


def view(template: str, **context: Any) -> str:
    """Users' text reaches the page only through here, or as the value of a field. Both keep it text."""
    macros = environment(_TEMPLATES).get_template("screens.html", globals={"shown": calls.shown, "duration": _duration})
    return str(getattr(macros.module, template.removesuffix(".html"))(**context))


def notice(text: str, tone: str = "") -> str:
    return view("notice.html", text=text, tone=tone)


def job_view(voice: Voice, job: Job) -> str:
    stage = job.stage["name"] if job.stage else None
    error = RecipeCall.last_of(voice).reworded(job.error, stage) if job.state == FAILED else None
    return view("job.html", job=job, error=error)


def _message(error: Exception) -> str:
    if isinstance(error, GepardError):
        return str(error)
    console.say("".join(traceback.format_exception(error)))
    return f"That did not work ({first_line(error)}). The studio's terminal has the details."


def or_notice(draw: Callable[..., str], *arguments: Any) -> str:
    """For what is drawn unasked: a problem takes its place, and does not pop up."""
    try:
        with os_errors():
            return draw(*arguments)
    except Exception as error:
        return notice(_message(error), "" if isinstance(error, GepardError) else "worse")


def warn(message: str) -> None:
    gr.Warning(html.escape(message), duration=_SECONDS_TO_READ)  # Gradio takes it as HTML.


def wire(
    triggers: Sequence[Any], handler: Callable[..., Any], inputs: Sequence[Any], outputs: Sequence[Any], **options: Any
) -> Any:
    """If the handler fails, the page stays as it is, with all that the user has typed."""

    @wraps(handler)
    def guarded(*values: Any) -> Any:
        try:
            with os_errors():
                return handler(*values)
        except Exception as error:
            warn(_message(error))
            return gr.skip()

    options = {"show_progress": "hidden", "api_visibility": "private"} | options
    return gr.on(list(triggers), guarded, list(inputs), list(outputs), **options)


def in_browser(trigger: Any, script: str, inputs: Sequence[Any] = (), outputs: Sequence[Any] = ()) -> None:
    """`script` is a function in JavaScript. The studio is not asked."""
    trigger(None, list(inputs), list(outputs), js=script, trigger_mode="always_last", show_progress="hidden")


def panel(name: str) -> gr.HTML:
    return gr.HTML(elem_id=name, elem_classes="panel", apply_default_css=False, js_on_load=None)


def signal() -> gr.Textbox:
    """A handler that succeeds puts `fresh()` into it, and other parts of the page answer its change."""
    return gr.Textbox(visible="hidden")


def fresh() -> str:
    return uuid.uuid4().hex
