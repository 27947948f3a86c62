"""Choose: models say the same text, by name or blind, and the winner is exported."""

import random
import uuid
from dataclasses import dataclass
from itertools import combinations
from string import ascii_uppercase
from typing import Any

import gradio as gr

from gepard_train.errors import require
from gepard_train.studio import calls
from gepard_train.studio.contenders import Contender, add_vote, contenders, downloads, export, leader, tally
from gepard_train.studio.screens.common import fresh, notice, panel, view, wire
from gepard_train.studio.workspace import Workspace
from gepard_train.synthesis.inputs import checked_text

_MOST_AT_ONCE = 6
_MOST_CHARACTERS = 2_000
_NO_WINNER = "I cannot tell"
_UNTRAINED = "No model has been trained for this voice yet. Its steps appear here as training saves them."
_CUT_OFF = "did not stop by itself"  # As `speak` says it.
# Each loads a model, and two at once may not fit.
_ONE_AT_A_TIME = {"concurrency_id": "models", "concurrency_limit": 1}


@dataclass(frozen=True)
class _Round:
    text: str
    heard: list[Contender]  # In the order of the players.
    urls: list[str]
    commands: list[list[str]]
    were_cut_off: list[bool]

    def players(self, is_blind: bool, winner: Contender | None = None) -> str:
        rows = zip(ascii_uppercase, self.heard, self.urls, self.were_cut_off, strict=False)
        commands = list(map(calls.shown, self.commands))
        return view("round.html", rows=list(rows), commands=commands, is_blind=is_blind, winner=winner)


class ChooseScreen:
    def __init__(self, workspace: Workspace, name: gr.Textbox, changed: gr.Textbox, device: str) -> None:
        self._workspace = workspace
        self._device = device
        # It stays on the server, so that nothing in the page gives a blind round away.
        blind_round = gr.State(None)
        # Until the user has chosen, the ticks and the export follow what training and the tally bring.
        has_ticked, has_picked = gr.State(False), gr.State(False)
        hint = panel("choose-hint")
        chosen = gr.CheckboxGroup(label="Models to hear", elem_id="models")
        text = gr.Textbox(
            "Thanks for calling. How can I help you today?", label="Text to say", max_lines=6, elem_id="text"
        )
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
        self.panels = {panel("downloads"): self._downloads}
        self.inputs = [name, chosen, has_ticked, winner, has_picked]
        self.outputs = [hint, chosen, standings, winner]
        wire([name.change], lambda voice: voice, [name], [export_name])
        wire([chosen.input], lambda: True, [], [has_ticked])
        wire([winner.select], lambda: True, [], [has_picked])

        heard = [blind_round, players, vote]
        busy = {"show_progress": "full", **_ONE_AT_A_TIME}
        for triggers, is_blind in (([speak.click, text.submit], False), ([speak_blind.click], True)):
            wire(
                triggers,
                self._speak,
                [name, chosen, text, gr.State(is_blind)],
                heard,
                show_progress_on=text,
                **busy,
            )
        wire([vote.input], self._vote, [name, blind_round, vote, winner, has_picked], [*heard, standings, winner])
        wire(
            [exporting.click, export_name.submit],
            self._export,
            [name, winner, export_name],
            [exported, changed],
            show_progress_on=winner,
            **busy,
        )

    def _contenders(self, name: str) -> dict[str, Contender]:
        return {one.label: one for one in contenders(self._workspace, self._workspace.voice(name))} if name else {}

    def _standings(self, name: str, picked: str | None) -> tuple[str, gr.Dropdown]:
        """Unless the user has picked one, the export is the tally's leader, or else the recipe's result."""
        known = self._contenders(name)
        standings = tally(self._workspace.folder, name, list(known.values()))
        first = leader(standings)
        likeliest = [*filter(None, [first]), *(one for one in known.values() if not one.clones), *known.values()]
        label = picked if picked in known else next((one.label for one in likeliest if one.is_own), None)
        return view("tally.html", standings=standings, leader=first), gr.Dropdown(choices=list(known), value=label)

    def load(
        self, name: str, ticked: list[str] | None, has_ticked: bool, winner: str | None, has_picked: bool
    ) -> tuple[Any, ...]:
        known = self._contenders(name)
        own = [label for label, one in known.items() if one.is_own]
        has_trained = any(not known[label].clones for label in own)
        hint = "" if has_trained else notice(_UNTRAINED)
        ticked = [label for label in ticked or () if label in known] if has_ticked else own[:2]
        picker = gr.CheckboxGroup(choices=list(known), value=ticked)
        return hint, picker, *self._standings(name, winner if has_picked else None)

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
            for first, second in combinations(heard, 2):
                require(
                    not first.is_a_copy_of(second),
                    f"'{first.label}' and '{second.label}' are the same model. Untick one of them.",
                )
            random.shuffle(heard)
        # A new seed each time, so that a tally is over many samples and not over one.
        seed = random.randrange(10_000)
        commands = [one.speaking(text, seed) for one in heard]
        paths = [self._workspace.scratch / f"{uuid.uuid4().hex}.wav" for _ in heard]
        were_cut_off = [
            _CUT_OFF in calls.printed_by([*arguments, f"device={self._device}", f"out={path}"])
            for arguments, path in zip(commands, paths, strict=True)
        ]
        spoken = _Round(text, heard, list(map(self._workspace.url, paths)), commands, were_cut_off)
        choices = [*ascii_uppercase[: len(heard)], _NO_WINNER]
        ballot = gr.Radio(choices=choices, value=None, visible=is_blind)
        return spoken if is_blind else None, spoken.players(is_blind), ballot

    def _vote(
        self, name: str, spoken: _Round | None, letter: str, picked: str | None, has_picked: bool
    ) -> tuple[Any, ...]:
        require(spoken, "That round is over. Press 'Hear them blind' for another.")
        assert spoken is not None
        winner = None if letter == _NO_WINNER else spoken.heard[ascii_uppercase.index(letter)]
        add_vote(self._workspace.folder, name, spoken.text, spoken.heard, winner)
        standings = self._standings(name, picked if has_picked else None)
        return None, spoken.players(False, winner), gr.Radio(value=None, visible=False), *standings

    def _export(self, name: str, label: str | None, export_name: str) -> tuple[str, str]:
        require(label, "Choose a model to export.")
        (winner,) = self._pick(name, [str(label)])
        done = export(self._workspace, self._workspace.voice(name), winner, export_name)
        return view("export.html", export=done, label=label), fresh()

    def _downloads(self, name: str) -> str:
        archives = downloads(self._workspace.voice(name))
        return view("downloads.html", links={path.name: self._workspace.url(path) for path in archives})
