"""Recording a script, one prompt at a time. It is a part of the Data screen."""

from functools import partial
from pathlib import Path

import gradio as gr

from gepard_train.errors import require
from gepard_train.studio import intake
from gepard_train.studio.screens.common import panel, view, wire
from gepard_train.studio.workspace import Voice, Workspace

Shown = tuple[str, str, None]


class Recorder:
    def __init__(self, workspace: Workspace, name: gr.Textbox) -> None:
        self._workspace = workspace
        # The browser holds the text, so that a take is saved with what was read, whatever has happened here since.
        prompt = gr.Textbox(visible="hidden")
        card = panel("prompt")
        take = gr.Audio(sources=["microphone"], type="filepath", label="Your take", elem_id="take", buttons=[])
        with gr.Row():
            back = gr.Button("Previous", min_width=90)
            save = gr.Button("Save", variant="primary", min_width=90)
            skip = gr.Button("Skip", min_width=90)
        script = gr.UploadButton("Use your own script: a text file with one prompt a line", size="sm")
        self.outputs = [prompt, card, take]

        wire([back.click], partial(self._move, -1), [name, prompt], self.outputs)
        wire([skip.click], partial(self._move, 1), [name, prompt], self.outputs)
        wire([save.click], self._save, [name, prompt, take], self.outputs)
        wire([script.upload], self._set_script, [name, script], self.outputs)

    def _shown(self, voice: Voice, script: list[str], place: int) -> Shown:
        take = intake.take_of(voice, script[place])
        card = view(
            "prompt.html",
            text=script[place],
            number=place + 1,
            count=len(script),
            recorded=len(list(voice.recorded.glob("*.wav"))),
            take=self._workspace.url(take) if take.is_file() else None,
        )
        return script[place], card, None

    def load(self, name: str, after: str | None = None) -> Shown:
        """The next prompt that has no take."""
        voice = self._workspace.voice(name)
        script = intake.script_of(voice)
        start = script.index(after) if after in script else 0
        places = (*range(start, len(script)), *range(start))
        return self._shown(
            voice, script, next((n for n in places if not intake.take_of(voice, script[n]).is_file()), start)
        )

    def _move(self, by: int, name: str, prompt: str) -> Shown:
        voice = self._workspace.voice(name)
        script = intake.script_of(voice)
        return self._shown(voice, script, (script.index(prompt) + by) % len(script) if prompt in script else 0)

    def _save(self, name: str, prompt: str, take: str | None) -> Shown:
        voice = self._workspace.voice(name)
        require(take, "There is no take to save. Press Record, read the prompt, and press Stop.")
        intake.save_take(voice, prompt, Path(str(take)))
        return self.load(name, prompt)

    def _set_script(self, name: str, upload: str) -> Shown:
        intake.set_script(self._workspace.voice(name), Path(upload))
        return self.load(name)
