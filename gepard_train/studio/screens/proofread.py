"""Proofread: one clip at a time, the most doubtful first."""

import json
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import gradio as gr
import numpy as np

from gepard_train.audio.writing import wav_bytes
from gepard_train.corpus.proofreading import Proofreading, place_of_text, totals_of
from gepard_train.corpus.readers.clip import clean
from gepard_train.errors import GepardError
from gepard_train.pages.render import data_url
from gepard_train.studio.screens.common import notice, panel, view, wire
from gepard_train.studio.workspace import Workspace
from gepard_train.text.wer import marked_words

_WAVEFORM_BARS = 300
# One at a time and in order, since leaving a field and pressing a button both save.
_IN_ORDER = {"concurrency_id": "proofreading", "concurrency_limit": 1}


def _peaks(samples: np.ndarray) -> list[float]:
    peaks = np.array([np.abs(part).max(initial=0) for part in np.array_split(samples, _WAVEFORM_BARS)])
    return (peaks / max(float(peaks.max()), 1e-3)).tolist()


def _player(proofreading: Proofreading, place: int) -> str:
    try:
        samples = proofreading.audio(place)
    except GepardError as error:
        return notice(str(error), "worse")
    return view("player.html", url=data_url("audio/wav", wav_bytes(samples)), peaks=_peaks(samples))


def _heading(proofreading: Proofreading, place: int) -> str:
    clips = proofreading.clips
    return view("clip.html", clip=clips[place], number=place + 1, count=len(clips), totals=totals_of(clips))


def _heard(proofreading: Proofreading, place: int) -> str:
    clip = proofreading.clips[place]
    heard = clip.listed.heard
    words = heard and marked_words(clip.text, heard, proofreading.language)
    return view("heard.html", clip=clip, words=words, place=place_of_text(proofreading.corpus, clip.listed))


@dataclass(frozen=True)
class _Position:
    name: str  # Of the voice.
    proofreading: Proofreading
    place: int
    seen: tuple[str, str] = ("", "")  # The text and the speaker that the tab was given.

    def moved(self, by: int) -> "_Position":
        return replace(self, place=min(max(self.place + by, 0), len(self.proofreading.clips) - 1))

    @property
    def saved(self) -> tuple[str, str]:
        clip = self.proofreading.clips[self.place]
        return clip.text, clip.speaker or ""

    def wanted(self, *typed: str) -> tuple[str, ...]:
        """A field that the user has left alone must not undo what another tab has saved since."""
        fields = zip(map(clean, typed), self.seen, self.saved, strict=True)
        return tuple(saved if value == seen else value for value, seen, saved in fields)

    def differs_from(self, text: str, speaker: str) -> bool:
        return self.wanted(text, speaker) != self.saved

    def keep(self, text: str, speaker: str) -> None:
        self.proofreading.keep(self.place, *self.wanted(text, speaker))

    def address(self, seen: tuple[str, str]) -> str:
        listed = self.proofreading.clips[self.place].listed
        return json.dumps([self.name, seen, listed.source, listed.id, self.place])

    def shown(self) -> tuple[Any, ...]:
        """The values of the screen's `outputs`."""
        panels = (draw(self.proofreading, self.place) for draw in (_heading, _player, _heard))
        return self.address(self.saved), *panels, *self.saved


class ProofreadScreen:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        # The browser holds which clip it shows. After a restart or a rebuild, an edit then still reaches that clip.
        shown = gr.Textbox(visible="hidden")
        heading = panel("clip")
        with gr.Column() as editor:
            player = panel("player")
            heard = panel("heard")
            with gr.Row():
                text = gr.Textbox(
                    label="Transcript", elem_id="transcript", lines=2, max_lines=8, scale=4, min_width=280
                )
                speaker = gr.Textbox(label="Speaker", elem_id="speaker", max_lines=1, scale=1)
            with gr.Row():
                keep = gr.Button("Save and go on", variant="primary", elem_id="keep", scale=2, min_width=150)
                drop = gr.Button("Drop", variant="stop", elem_id="drop", min_width=80)
                undo = gr.Button("Undo", elem_id="undo", min_width=80)
                back = gr.Button("Previous", elem_id="back", min_width=80)
                forward = gr.Button("Next", elem_id="forward", min_width=80)
            search = gr.Textbox(
                label="Find a clip", placeholder="Words, a name or a speaker, then Enter", max_lines=1, elem_id="search"
            )
            footer = panel("edits")
        self.outputs = [shown, heading, player, heard, text, speaker]
        self.whole = [*self.outputs, editor, footer]

        fields = [shown, text, speaker]
        for trigger, handler, inputs in (
            (keep.click, self._keep, fields),
            (drop.click, self._drop, [shown]),
            (undo.click, self._undo, fields),
            (back.click, partial(self._move, -1), fields),
            (forward.click, partial(self._move, 1), fields),
        ):
            wire([trigger], handler, inputs, self.outputs, **_IN_ORDER).then(None, js="() => studio.begin()")
        wire([search.submit], self._find, [shown, search], self.outputs, **_IN_ORDER)
        wire([text.blur, speaker.blur], self._leave_field, fields, [shown, heading, heard], **_IN_ORDER)

    def _at(self, shown: str) -> _Position:
        name, seen, *clip = json.loads(shown)
        proofreading = self._workspace.voice(name).proofreading()
        return _Position(name, proofreading, proofreading.place_of(*clip), tuple(seen))

    def load(self, name: str) -> tuple[Any, ...]:
        """At the first clip that no one has looked at."""
        try:
            proofreading = self._workspace.voice(name).proofreading()
            place = next((place for place, clip in enumerate(proofreading.clips) if clip.edit is None), 0)
        except GepardError as error:
            return "", notice(str(error)), "", "", "", "", gr.Column(visible=False), ""
        footer = view("edits.html", path=proofreading.path)
        return *_Position(name, proofreading, place).shown(), gr.Column(visible=True), footer

    def _save_changes(self, shown: str, text: str, speaker: str) -> _Position:
        at = self._at(shown)
        if at.differs_from(text, speaker):
            at.keep(text, speaker)
        return at

    def _leave_field(self, shown: str, text: str, speaker: str) -> Any:
        # A move to the next clip shifts the focus too. Drawing this one again would put it over that one.
        at = self._at(shown)
        # Saving would also bring back a clip that has just been dropped.
        if not at.differs_from(text, speaker) or at.proofreading.clips[at.place].is_dropped:
            return gr.skip()
        at.keep(text, speaker)
        return (
            at.address((clean(text), clean(speaker))),
            _heading(at.proofreading, at.place),
            _heard(at.proofreading, at.place),
        )

    def _move(self, by: int, shown: str, text: str, speaker: str) -> tuple[Any, ...]:
        return self._save_changes(shown, text, speaker).moved(by).shown()

    def _keep(self, shown: str, text: str, speaker: str) -> tuple[Any, ...]:
        at = self._at(shown)
        at.keep(text, speaker)
        return at.moved(1).shown()

    def _drop(self, shown: str) -> tuple[Any, ...]:
        at = self._at(shown)
        at.proofreading.drop(at.place)
        return at.moved(1).shown()

    def _undo(self, shown: str, text: str, speaker: str) -> tuple[Any, ...]:
        at = self._at(shown)
        # Typing that is not saved yet is the last change, and drawing the clip again takes it back.
        undone = None if at.differs_from(text, speaker) else at.proofreading.undo()
        return (at if undone is None else replace(at, place=undone)).shown()

    def _find(self, shown: str, words: str) -> tuple[Any, ...]:
        at = self._at(shown)
        return replace(at, place=at.proofreading.find(words, at.place)).shown()
