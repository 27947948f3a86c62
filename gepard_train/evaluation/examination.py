"""The checks of `doctor checkpoint=`. Each tries one part, and says what it found and what a fault likely means.

A recipe stops at a fault, so the limits tell working from broken, and not good from bad. That is for `eval`.
"""

import hashlib
import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from gepard_train import files
from gepard_train.audio.codecs import FILE_VARIABLE, short_name
from gepard_train.devices import check_fast_enough, choose_device, described, release_memory
from gepard_train.errors import some
from gepard_train.evaluation import wiring
from gepard_train.evaluation.machine import Finding
from gepard_train.files import shipped
from gepard_train.model.config import BACKBONE_FILE, GEPARD_FILE, lineage_of, read_metadata
from gepard_train.model.sources import Source
from gepard_train.prompt import primary_language
from gepard_train.scoring.config import Duration, Judges
from gepard_train.scoring.panel import Panel, Scored, score
from gepard_train.synthesis.api import Synthesiser, load
from gepard_train.synthesis.config import MAX_FRAMES, Sampling
from gepard_train.synthesis.samples import Prompt, Sample, generate
from gepard_train.synthesis.texts import read_prompts
from gepard_train.synthesis.voices import ReferenceVoice, voice_of_file

# A model that slurs gets a third of the words wrong, and a broken one nearly all.
_MOST_WRONG_WORDS = 0.5
# Gepard is trained with the first. transformers takes the second where a config names none.
_ROTARY_FACTORS = (1.0, 0.25)
_CLEARLY_LOWER_LOSS = 0.97
_GUIDANCE_SCALE = 2.0
_GET_IT_AGAIN = "Download or copy the checkpoint again."


class Recording(NamedTuple):
    text: str
    speaker: str
    voice: ReferenceVoice


def _wrong_words(scored: Sequence[Scored]) -> float:
    """One clip that runs on must not count for more than one that says nothing."""
    return fmean(min(one.errors.rate, 1) for one in scored)


def _figures(scored: Sequence[Scored]) -> dict[str, Any]:
    clips = [{"text": one.text, "heard": one.score.heard, "stopped": one.sample.stopped} for one in scored]
    return {"wer": _wrong_words(scored), "clips": clips}


def _vocabulary_digest(folder: Path) -> str | None:
    """Of the tokenizer's file without its ids, so that a tokenizer whose ids are wrong is still recognised."""
    if not (folder / "tokenizer.json").is_file():
        return None
    content = files.read_json(folder / "tokenizer.json")
    tokens = sorted(map(str, content["model"].get("vocab", ())))
    return hashlib.sha256(json.dumps([tokens, content.get("normalizer")], sort_keys=True).encode()).hexdigest()[:16]


class Examination:
    """The methods that return a `Finding` are the checks. `files` and `libraries` load what the others use."""

    MANIFEST = shipped("data", "doctor", "recordings.txt")
    _voice: Synthesiser
    _panel: Panel

    def __init__(self, source: Source, judges: Judges, texts: Sequence[str] | None, device: str) -> None:
        self._source, self._judges, self._own_texts, self._device = source, judges, texts, device

    def files(self) -> Finding:
        check_fast_enough(self._device, self._source.config.layer_parameters, "device=cpu")
        self._voice = load(self._source.folder, self._device)
        count = sum(parameter.numel() for parameter in self._voice.model.parameters())
        place = described(choose_device(self._device), self._voice.dtype)
        return Finding(f"its {count:,} parameters load, on {place}", figures={"parameters": count})

    def tokenizer(self) -> Finding:
        model = self._voice.model
        length = model.config.special_tokens.tokeniser_length
        for known in files.read_json(shipped("data", "doctor", "token_ids.json"))["tokenizers"]:
            if known["length"] != length:
                continue
            if "digest" in known and known["digest"] != _vocabulary_digest(self._source.folder):
                continue
            for text, ids in known["ids"].items():
                if (found := model.tokenizer.encode([text])[0]) != ids:
                    return Finding(
                        f"it gives {found} for {text!r}, where {known['name']} gives {ids}",
                        f"tokenizer.json was changed, or this version of transformers misreads it. {_GET_IT_AGAIN} "
                        "Failing that, install the versions in constraints.txt.",
                    )
            return Finding(f"it gives the known ids of {known['name']} for {len(known['ids'])} texts")
        return Finding("no ids are known for it, so only the speech can show a fault", is_checked=False)

    def libraries(self) -> Finding:
        self._judges.check_offline()
        self._judges.look_up()
        self._panel = Panel(self._judges, "en", self._voice.codec, self._voice.model.device)
        return Finding(f"the codec {short_name(self._source.config.codec_id)} and the judges load")

    @cached_property
    def recordings(self) -> list[Recording]:
        """Two of a woman, and then two of a man."""
        rows = [line.split("|") for line in self.MANIFEST.read_text(encoding="utf-8").splitlines()]
        folder, codec = self.MANIFEST.parent, self._voice.codec
        return [Recording(text, name.partition("-")[0], voice_of_file(folder / name, codec)) for name, text in rows]

    def _heard(self, samples: Sequence[Sample], language: str = "en") -> list[Scored]:
        self._panel.listen_for(language)
        return score(samples, self._panel, Duration())

    def recogniser(self) -> Finding:
        clips = self.recordings[::2]
        scored = self._heard([Sample(Prompt(one.text), one.voice.codes, recording=one.voice.file) for one in clips])
        fix = (
            "It does not know English, its files are damaged, or it miscalculates on this device. Try device=cpu, or "
            "another judges.recogniser."
        )
        wrong = _wrong_words(scored)
        text = f"{self._judges.recogniser} gets {wrong:.0%} of the words of clear recordings wrong"
        return Finding(text, fix if wrong > _MOST_WRONG_WORDS else None, _figures(scored))

    def _cosines(self, audio: np.ndarray, speaker: str, others: Sequence[Recording]) -> tuple[float, float]:
        """With the recordings of that speaker, and with the rest."""
        cosines = np.array(self._panel.similarities(audio, [one.voice for one in others]))
        is_own = np.array([one.speaker == speaker for one in others])
        return float(cosines[is_own].mean()), float(cosines[~is_own].mean())

    def speakers(self) -> Finding:
        if not self._panel.compares_voices:
            return Finding("judges.speaker is null", is_checked=False)
        firsts, seconds = self.recordings[::2], self.recordings[1::2]
        pairs = [self._cosines(one.voice.audio(self._voice.codec)[0], one.speaker, seconds) for one in firsts]
        same, other = map(fmean, zip(*pairs, strict=True))
        fix = "It cannot tell a woman from a man, so its weights are damaged. Download it again, or name another."
        return Finding(
            f"{self._judges.speaker} gives {same:.2f} within a speaker, and {other:.2f} between two",
            None if all(own > rest for own, rest in pairs) else fix,
            {"same_speaker": same, "other_speaker": other},
        )

    def codec(self) -> Finding:
        scored = self._heard([Sample(Prompt(one.text), one.voice.codes) for one in self.recordings[::2]])
        fix = (
            f"The codec has other weights than it should. Download it again, or unset {FILE_VARIABLE} if it names "
            "another file. For the built-in codec, install gepard-train again."
        )
        wrong = _wrong_words(scored)
        text = f"{wrong:.0%} of a recording's words are lost in encoding and decoding it"
        return Finding(text, fix if wrong > _MOST_WRONG_WORDS else None, _figures(scored))

    @cached_property
    def transcripts_and_codes(self) -> tuple[list[str], list[np.ndarray]]:
        return [one.text for one in self.recordings], [one.voice.codes for one in self.recordings]

    @cached_property
    def predictions(self) -> wiring.Predictions:
        return wiring.Predictions(self._voice, *self.transcripts_and_codes)

    def heads(self) -> Finding:
        if swapped := self.predictions.swapped_heads():
            return Finding(
                some(f"head {head} predicts channel {channel}" for head, channel in swapped.items()),
                "The heads are swapped, as when a converter sorts codebook_heads.N as text and not by number. "
                + _GET_IT_AGAIN,
            )
        return Finding("none predicts another's channel")

    def rotary(self) -> Finding:
        own, loss = self._source.config.backbone["partial_rotary_factor"], self.predictions.calibrated_loss
        rivals = {
            factor: wiring.with_rotary_factor(self._voice, factor, *self.transcripts_and_codes)
            for factor in _ROTARY_FACTORS
            if factor != own
        }
        factor, rival = min(rivals.items(), key=lambda pair: pair[1].calibrated_loss)
        is_wrong = rival.calibrated_loss < _CLEARLY_LOWER_LOSS * loss and rival.loss < wiring.GUESSING
        fix = (
            f"It was not trained with this rotary factor. Write {factor} for every partial_rotary_factor in "
            f"{BACKBONE_FILE} and {GEPARD_FILE}."
        )
        return Finding(
            f"its loss is {loss:.1f} with its factor of {own}, and {rival.calibrated_loss:.1f} with {factor}",
            fix if is_wrong else None,
            {"loss": loss, "loss_with_another_factor": rival.calibrated_loss},
        )

    @cached_property
    def _language(self) -> str:
        return self._judges.language or self._source.config.language or "en"

    @cached_property
    def _texts(self) -> Sequence[str]:
        ships = primary_language(self._language) == "en"
        return self._own_texts or (read_prompts(shipped("data", "doctor", "texts.txt"), "texts") if ships else [])

    def _spoken(self, voices: Sequence[ReferenceVoice | None], sampling: Sampling = Sampling()) -> list[Scored]:
        prompts = [Prompt(text, voices[n % len(voices)], (n,), sampling) for n, text in enumerate(self._texts)]
        return self._heard(list(generate(self._voice, prompts)), self._language)

    def _cause_of_garbage(self, never_stops: bool) -> str:
        texts, codes = self.transcripts_and_codes
        loss, textless = self.predictions.loss, wiring.Predictions(self._voice, [""] * len(texts), codes).loss
        if min(loss, textless) > _CLEARLY_LOWER_LOSS * wiring.GUESSING:
            return (
                f"It predicts the codec's frames no better than guessing (a loss of {loss:.0f}, against "
                f"{wiring.GUESSING:.0f}). So it was trained with a codec of other weights, or its own are untrained or "
                f"damaged. Check codec.codec_id in {GEPARD_FILE}, and {FILE_VARIABLE}. {_GET_IT_AGAIN}"
            )
        if loss > textless:
            return (
                "It predicts a recording worse with its text than without. So its tokenizer is "
                "not the one that it was trained with, or it does not know English. Restore the tokenizer's files, or "
                "give sentences that it should know as texts=, with judges.language=."
            )
        if never_stops:
            return f"Its stop head is damaged, or belongs to other weights. {_GET_IT_AGAIN}"
        return (
            "It follows real recordings, but not its own speech. It may be too little trained, or miscalculate on this "
            "device: try device=cpu. If it knows only some words, give sentences of those as texts=."
        )

    def speech(self) -> Finding:
        if not self._texts:
            return Finding(f"no texts ship in '{self._language}', so give some as texts=", is_checked=False)
        scored = self._spoken([None])
        wrong, endless = _wrong_words(scored), sum(not one.sample.stopped for one in scored)
        text = f"{wrong:.0%} of the words are wrong in its default voice, and {endless} of {len(scored)} texts run on"
        never_stops = 2 * endless > len(scored)
        works = wrong <= _MOST_WRONG_WORDS and not never_stops
        return Finding(text, None if works else self._cause_of_garbage(never_stops), _figures(scored))

    def _was_tuned_on_one_voice(self) -> bool:
        stages = lineage_of(read_metadata(self._source.folder))
        return any(stage.get("stage") == "sft" and stage.get("data", {}).get("speakers") in (0, 1) for stage in stages)

    def cloning(self) -> Finding:
        if not self._source.config.slots:
            return Finding("it was trained without cloning", is_checked=False)
        references, others = self.recordings[::2], self.recordings[1::2]
        scored = self._spoken([one.voice for one in references])
        figures, wrong = _figures(scored), _wrong_words(scored)
        text, works = f"{wrong:.0%} of the words are wrong in cloned voices", wrong <= _MOST_WRONG_WORDS
        if self._panel.compares_voices:
            speaker_of = {one.voice: one.speaker for one in references}
            pairs = [
                self._cosines(self._voice.codec.decode(one.sample.codes), speaker_of[voice], others)
                for one in scored
                if (voice := one.sample.prompt.voice)
            ]
            same, other = map(fmean, zip(*pairs, strict=True))
            text += f", whose similarity is {same:.2f} to their own speaker and {other:.2f} to the other"
            figures |= {"same_speaker": same, "other_speaker": other}
            works = works and same > other
        if not works and self._was_tuned_on_one_voice():
            return Finding(f"{text}; a fine-tune on one voice need not clone others", None, figures, is_checked=False)
        fix = f"Its Q-Former (ref_compressor) is damaged, or belongs to other weights. {_GET_IT_AGAIN}"
        return Finding(text, None if works else fix, figures)

    def guidance(self) -> Finding:
        """No result is a fault. Distillation listens for itself, and takes only guidance that helps."""
        first, whole = (
            _wrong_words(self._spoken([None], Sampling(cfg_scale=_GUIDANCE_SCALE, cfg_frames=frames)))
            for frames in (Sampling().cfg_frames, MAX_FRAMES)
        )
        return Finding(
            f"at a scale of {_GUIDANCE_SCALE:g}, {first:.0%} of the words are wrong when the first frames are guided, "
            f"and {whole:.0%} when all are",
            figures={"wer_first_frames": first, "wer_all_frames": whole},
        )

    def unload(self) -> None:
        """Makes room for training. The recordings and the predictions stay."""
        del self._voice, self._panel
        release_memory()
