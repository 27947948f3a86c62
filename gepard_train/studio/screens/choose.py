"""Choose: models say the same text, by name or blind, and the winner is exported."""

import random
import uuid
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

import gradio as gr

from gepard_train.errors import require
from gepard_train.studio import calls
from gepard_train.studio.contenders import Contender, add_vote, contenders, export, tally
from gepard_train.studio.screens.common import notice, panel, view, wire
from gepard_train.studio.workspace import Workspace
from gepard_train.synthesis.inputs import checked_text

_MOST_AT_ONCE = 6
_MOST_CHARACTERS = 2_000
_NO_WINNER = "I cannot tell"
# Each loads a model, and two at once may not fit.
_ONE_AT_A_TIME = {"concurrency_id": "models", "concurrency_limit": 1}


@dataclass(frozen=True)
class _Round:
    text: str
    heard: list[Contender]  # In the order of the players.
    urls: list[str]
    commands: list[list[str]]

    def players(self, is_blind: bool, winner: Contender | None = None) -> str:
        rows = zip(ascii_uppercase, self.heard, self.urls, strict=False)
        commands = list(map(calls.shown, self.commands))
        return view("round.html", rows=list(rows), commands=commands, is_blind=is_blind, winner=winner)


class ChooseScreen:
    def __init__(self, workspace: Workspace, name: gr.Textbox, device: str) -> None:
        self._workspace = workspace
        self._device = device
        # It stays on the server, so that nothing in the page gives a blind round away.
        blind_round = gr.State(None)
        hint = panel("choose-hint")
        chosen = gr.CheckboxGroup(label="Models to hear", elem_id="models")
        text = gr.Textbox("Thanks for calling. How can I help you today?", label="Text to say", lines=2)
        with gr.Row():
            speak = gr.Button("Hear them side by side", variant="primary")
            speak_blind = gr.Button("Hear them blind")
        players = panel("round")
        vote = gr.Radio(label="Which is best?", visible=False, elem_id="vote")
        standings = panel("tally")
        gr.Markdown("### Export")
        with gr.Row():
            winner = gr.Dropdown(label="Model to export", scale=3, min_width=280)
            export_name = gr.Textbox(label="Name of the export", max_lines=1)
        exporting = gr.Button("Export and verify", variant="primary")
        exported = panel("export")
        self.chosen = chosen
        self.outputs = [hint, chosen, standings, winner, export_name]

        heard = [blind_round, players, vote]
        busy = {"show_progress": "full", **_ONE_AT_A_TIME}
        for button, is_blind in ((speak, False), (speak_blind, True)):
            wire(
                [button.click],
                self._speak,
                [name, chosen, text, gr.State(is_blind)],
                heard,
                show_progress_on=text,
                **busy,
            )
        wire([vote.input], self._vote, [name, blind_round, vote], [*heard, standings, winner])
        wire([exporting.click], self._export, [name, winner, export_name], [exported], show_progress_on=winner, **busy)

    def _contenders(self, name: str) -> dict[str, Contender]:
        voice = self._workspace.voice(name) if name else None
        return {one.label: one for one in contenders(self._workspace, voice)}

    def _standings(self, name: str) -> tuple[str, gr.Dropdown]:
        """The export starts at the tally's leader, or else at the recipe's result."""
        known = self._contenders(name)
        standings = tally(self._workspace.folder, list(known.values()))
        own = [
            one.contender
            for one in standings
            if one.wins and (one.contender.clones or one.contender.label.startswith(f"{name}/"))
        ]
        likeliest = [*own, *(one for one in known.values() if not one.clones), *known.values()]
        leader = gr.Dropdown(choices=list(known), value=likeliest[0].label if likeliest else None)
        return view("tally.html", standings=standings), leader

    def load(self, name: str, chosen: list[str] | None) -> tuple[Any, ...]:
        known = self._contenders(name)
        kept = [label for label in chosen or () if label in known]
        has_trained = any(not one.clones for one in known.values())
        hint = "" if has_trained else notice("No model has been trained yet. Steps appear here as training saves them.")
        picker = gr.CheckboxGroup(choices=list(known), value=kept if len(kept) > 1 else list(known)[:2])
        return hint, picker, *self._standings(name), name

    def _pick(self, name: str, labels: list[str]) -> list[Contender]:
        known = self._contenders(name)
        for label in labels:
            require(label in known, f"'{label}' is gone: training keeps only some steps. Open this screen again.")
        return [known[label] for label in labels]

    def _speak(self, name: str, labels: list[str], text: str, is_blind: bool) -> tuple[Any, ...]:
        require(len(labels) > is_blind, "Tick at least two models." if is_blind else "Tick a model to hear.")
        require(len(labels) <= _MOST_AT_ONCE, f"Tick at most {_MOST_AT_ONCE} models.")
        checked_text(text, _MOST_CHARACTERS)
        heard = self._pick(name, labels)
        if is_blind:
            random.shuffle(heard)
        # A new seed each time, so that a tally is over many samples and not over one.
        seed = random.randrange(10_000)
        commands = [one.speaking(text, seed) for one in heard]
        paths = [self._workspace.scratch / f"{uuid.uuid4().hex}.wav" for _ in heard]
        for arguments, path in zip(commands, paths, strict=True):
            calls.call([*arguments, f"device={self._device}", f"out={path}"])
        spoken = _Round(text, heard, list(map(self._workspace.url, paths)), commands)
        choices = [*ascii_uppercase[: len(heard)], _NO_WINNER]
        ballot = gr.Radio(choices=choices, value=None, visible=is_blind)
        return spoken if is_blind else None, spoken.players(is_blind), ballot

    def _vote(self, name: str, spoken: _Round | None, letter: str) -> tuple[Any, ...]:
        require(spoken, "That round is over. Press 'Hear them blind' for another.")
        assert spoken is not None
        winner = None if letter == _NO_WINNER else spoken.heard[ascii_uppercase.index(letter)]
        add_vote(self._workspace.folder, spoken.text, spoken.heard, winner)
        return None, spoken.players(False, winner), gr.Radio(value=None, visible=False), *self._standings(name)

    def _export(self, name: str, label: str | None, export_name: str) -> str:
        require(label, "Choose a model to export.")
        (winner,) = self._pick(name, [str(label)])
        done = export(self._workspace, winner, export_name)
        return view("export.html", export=done, url=self._workspace.url(done.archive))
