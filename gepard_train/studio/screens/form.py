"""The fields of a voice's `run` command. Preparing and training both send all of them, so neither undoes the other."""

from dataclasses import replace
from typing import Any

import gradio as gr

from gepard_train.model.sources import BUILTIN
from gepard_train.studio.recipe_call import PUBLISHED, PURPOSES, RecipeCall
from gepard_train.studio.screens.common import in_browser, view
from gepard_train.studio.workspace import Workspace


def _field_of(recipe: str, label: str, info: str, example: str) -> gr.Textbox:
    """It takes several lines if its example has them."""
    lines, most = (3, 8) if "\n" in example else (1, 1)
    classes = ["only", f"for-{recipe}"]
    return gr.Textbox(
        label=label, info=info, placeholder=example, lines=lines, max_lines=most, elem_classes=classes, render=False
    )


class SharedFields:
    """Those that both Data and Train show. Each has its own copy, since a field can stand in only one place."""

    def __init__(self) -> None:
        self.recipe = gr.Radio(_choices("voice"), label="What to teach the model", render=False)
        self.prompts = _field_of(
            "short-phrases", "Phrases to practise", "One on each line. You may leave it empty.", "Got it.\nOne moment."
        )
        self.terms = _field_of(
            "vocabulary",
            "Terms",
            "One on each line, spelt as in the transcripts. A respelling may follow, after = or a tab.",
            "Kubernetes\nSiobhan = shiv awn",
        )
        self.language = _field_of("new-language", "Language", "Its tag, such as de for German.", "")
        # It is blank until the voice's settings have arrived.
        self.base = gr.Dropdown(
            [BUILTIN, PUBLISHED],
            value=None,
            label="Base model",
            info="builtin is a very small model that trains on a CPU. The published one wants a GPU.",
            allow_custom_value=True,
            min_width=240,
            render=False,
        )
        self.further = gr.Textbox(
            label="Further keys",
            info="Keys of the recipe, as in a shell. Data and Train share them.",
            placeholder="corpus.audio.trim_silence=true finetune.trainer.steps=500",
            render=False,
        )
        self.all: list[Any] = [self.recipe, self.prompts, self.terms, self.language, self.base, self.further]

    def render_purpose(self) -> None:
        """studio.css shows only the chosen job's words and field."""
        with gr.Column(elem_classes="purpose"):
            for field in (self.recipe, self.prompts, self.terms, self.language):
                field.render()
            gr.HTML(view("purposes.html", purposes=PURPOSES), apply_default_css=False, elem_classes="panel")

    def render_advanced(self) -> None:
        with gr.Accordion("Advanced", open=False):
            self.further.render()


def _choices(recipe: str) -> list[tuple[str, str]]:
    """A voice that a shell began may have another recipe."""
    usual = [(purpose.title, name) for name, purpose in PURPOSES.items()]
    return usual if recipe in PURPOSES else [*usual, (f"The recipe {recipe}", recipe)]


class RecipeForm:
    def __init__(self, workspace: Workspace, name: gr.Textbox) -> None:
        self._workspace = workspace
        self._name = name
        self.of_data, self.of_train = SharedFields(), SharedFields()
        self.folders = gr.Textbox(
            label="Folder of recordings",
            info="A path on the machine that runs the studio. One recording, a manifest or an archive will do too. "
            "Shift+Enter starts a line for another. They are only read.",
            placeholder="my-recordings",
            max_lines=5,
            render=False,
        )
        self.is_one_person = gr.Checkbox(
            True,
            label="It is all one person",
            info="Otherwise the speakers are told by folder, column or voice.",
            render=False,
        )
        self.is_quick = gr.Checkbox(
            label="Quick evaluation", info="60 texts, not 400. It sees only large changes.", render=False
        )
        self.polishes = gr.Checkbox(
            label="Polish", info="For fewer wrong words. It takes several times as long.", render=False
        )
        self._single = [self.folders, self.is_one_person, self.is_quick, self.polishes]
        self.outputs = [*self._single, *self.of_data.all, *self.of_train.all]

    def keep_copies_alike(self) -> None:
        """Call it once both screens are laid out. Gradio's `input` misses pasted text, so leaving a field counts."""
        for pair in zip(self.of_data.all, self.of_train.all, strict=True):
            for edited, other in (pair, pair[::-1]):
                trigger = edited.blur if isinstance(edited, gr.Textbox) else edited.input
                in_browser(trigger, "value => value", [edited], [other])

    def load(self, name: str) -> tuple[Any, ...]:
        """The values of `outputs`."""
        last = RecipeCall.last_of(self._workspace.voice(name))
        # A voice's own models are replaced when it is trained again, so they cannot be its base.
        others = [str(path) for path in self._workspace.checkpoints() if not path.is_relative_to(last.voice.folder)]

        def shared() -> tuple[Any, ...]:
            return (
                gr.Radio(value=last.recipe, choices=_choices(last.recipe)),
                *(last.typed_input if key == last.input_key else "" for key in ("prompts", "terms", "language")),
                gr.Dropdown(value=last.base, choices=[BUILTIN, PUBLISHED, *others]),
                last.further_text,
            )

        return "\n".join(last.folders), last.is_one_person, last.is_quick, last.polishes, *shared(), *shared()

    def inputs(self, shared: SharedFields) -> list[Any]:
        """What `call` takes."""
        return [self._name, *self._single, *shared.all]

    def call(self, *values: Any) -> RecipeCall:
        name, folders, is_one_person, is_quick, polishes, recipe, prompts, terms, language, base, further = values
        last = RecipeCall.last_of(self._workspace.voice(name))
        # File managers copy a path with quotes around it.
        paths = [path for line in folders.splitlines() if (path := line.strip().strip('"'))]
        call = replace(last, recipe=recipe or last.recipe, folders=paths, is_quick=is_quick, polishes=polishes)
        call = call.with_typed(base, further)
        typed = {"prompts": prompts, "terms": terms, "language": language}
        return call.with_input(typed.get(call.input_key or "", "")).of_one_person(is_one_person)
