"""Has each model of an evaluation speak, and the judges hear it, with a journal from which the same command resumes."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gepard_train import console, files
from gepard_train.audio.codecs import Codec
from gepard_train.audio.reading import read_recording
from gepard_train.corpus.store import Corpus
from gepard_train.devices import choose_device, release_memory
from gepard_train.evaluation.cases import SHORT, CaseSet
from gepard_train.evaluation.config import EvalConfig
from gepard_train.evaluation.short_phrases import onset_entropies
from gepard_train.model.sources import Source
from gepard_train.scoring import listening, table
from gepard_train.scoring.panel import Panel, Score, Scored
from gepard_train.scoring.terms import heard_terms, term_recordings, with_terms
from gepard_train.synthesis.api import Synthesiser, load
from gepard_train.synthesis.config import Sampling
from gepard_train.synthesis.samples import Prompt, Sample, generate
from gepard_train.text.terms import read_terms

FORMAT_VERSION = 1
BySet = dict[str, list[Scored]]
CANDIDATE = "candidate"


class Journal:
    """JSON Lines beside the evaluation's folder. The first line names the evaluation, and each other has one result."""

    def __init__(self, out: Path, inputs: dict[str, Any]) -> None:
        self._path = files.beside(out, "progress.jsonl")
        self._entries: dict[str, Any] = {}
        header = json.dumps({"format_version": FORMAT_VERSION, "inputs": inputs}, sort_keys=True)
        lines = self._path.read_text(encoding="ascii", errors="replace").splitlines() if self._path.is_file() else []
        kept = [header]
        for line in lines[1:] if lines[:1] == kept else ():
            try:
                self._entries.update(json.loads(line))
                kept.append(line)
            except (ValueError, TypeError):  # A kill can leave half a line.
                continue
        files.write_text(self._path, "\n".join(kept) + "\n")

    def __len__(self) -> int:
        return len(self._entries)

    @staticmethod
    def _name(key: tuple[object, ...]) -> str:
        return hashlib.sha256(ascii(key).encode()).hexdigest()[:24]

    def get(self, key: tuple[object, ...]) -> Any:
        """What an earlier command found, or None."""
        return self._entries.get(self._name(key))

    def add(self, key: tuple[object, ...], value: Any) -> None:
        with self._path.open("a", encoding="ascii") as file:
            file.write(json.dumps({self._name(key): value}) + "\n")

    def discard(self) -> None:
        self._path.unlink(missing_ok=True)


def _digest(codes: np.ndarray) -> str:
    return hashlib.sha256(codes.astype(np.uint8).tobytes()).hexdigest()


class Session:
    def __init__(
        self,
        config: EvalConfig,
        sets: list[CaseSet],
        corpus: Corpus | None,
        codec: Codec,
        language: str,
        journal: Journal,
    ) -> None:
        self._journal = journal
        self._config = config
        self._language = language
        has_voices = any(case.voice for one in sets for case in one.cases)
        judges = config.judges if has_voices else config.judges.model_copy(update={"speaker": None})
        device = choose_device(config.device)
        self._panel = Panel(judges, language, codec, device, config.judges.quality, functions=config.measures)
        self._known: dict[tuple[object, ...], Score] = {}
        given = read_terms(config.terms, "terms") if config.terms else {}
        recordings = term_recordings(given, corpus, language)
        self.term_recordings = {term: clips[0] for term, clips in recordings.items() if clips}
        self.terms = heard_terms(given, recordings, self._panel)
        self.sets = [replace(one, cases=with_terms(one.cases, self.terms, language)) for one in sets]
        # The first set is the user's own held-out text, if there is any. Sound and pace are measured on it.
        self.main = self.sets[0]
        self.entropies: dict[Sample, np.ndarray] = {}

    def _key(self, sample: Sample, rate_quality: bool) -> tuple[object, ...]:
        prompt = sample.prompt
        voice = prompt.voice and (prompt.voice.name, _digest(prompt.voice.codes))
        audio = sample.recording or _digest(sample.codes)
        return (audio, prompt.text, len(prompt.terms), voice, rate_quality, self._panel.language)

    def _score(self, name: str, samples: Sequence[Sample], rate_quality: bool) -> list[Scored]:
        """Nothing is heard twice. A baked voice, for one, says just what its reference makes the model say."""
        keys = [self._key(sample, rate_quality) for sample in samples]
        self._known |= {key: table.score_of(stored) for key in keys if (stored := self._journal.get(key))}
        new = {key: sample for key, sample in zip(keys, samples, strict=True) if key not in self._known}
        if new:
            new_keys = list(new)
            with console.progress(f"{name}: listening", len(new), "clips") as bar:
                for number, found in self._panel.hear(list(new.values()), rate_quality):
                    self._known[new_keys[number]] = found
                    self._journal.add(new_keys[number], table.score_row(found))
                    bar.update()
        expected = self._config.duration.expected
        return [
            Scored(sample, self._known[key], expected(sample.prompt.text), self._panel.language)
            for key, sample in zip(keys, samples, strict=True)
        ]

    def _generate(self, name: str, model: Synthesiser, prompts: Sequence[Prompt]) -> list[Sample]:
        samples: list[Sample] = []
        while len(samples) < len(prompts) and (stored := self._journal.get((name, len(samples)))):
            tokens, stopped, text_tokens = stored
            samples.append(Sample(prompts[len(samples)], table.unpacked(tokens), stopped, text_tokens))
        with console.progress(f"{name}: speaking", len(prompts), "clips", len(samples)) as bar:
            for sample in generate(model, prompts[len(samples) :], self._config.batch_size):
                stored = [table.packed(sample.codes).tolist(), sample.stopped, sample.text_tokens]
                self._journal.add((name, len(samples)), stored)
                samples.append(sample)
                bar.update()
        return samples

    def speak(self, role: str, source: Source, sampling: Sampling, sets: list[CaseSet], clones: bool = True) -> BySet:
        """One model at a time is in memory."""
        model = load(source.folder, self._config.device)
        clones = clones and source.config.slots > 0
        # An enrolled voice is the candidate's. What it is measured against is cloning.
        options = {"sampling": sampling, "clones": clones, "uses_enrolment": role == CANDIDATE}
        found = {}
        for one in sets:
            name = f"{role}, {one.name}"
            tag = source.english_tag if one.is_shipped else None
            prompts = [replace(case, language=tag, **options) for case in one.cases]  # type: ignore[arg-type]
            samples = self._generate(name, model, prompts)
            if one.name == SHORT:
                self.entropies |= onset_entropies(model, samples)
            self._panel.listen_for("en" if one.is_shipped else self._language)
            found[one.name] = self._score(name, samples, rate_quality=one is self.main)
        del model
        release_memory()
        return found

    def other_speakers(self) -> float | None:
        return listening.other_speakers(self._panel, (case.voice for case in self.main.cases))

    def real_speech(self, cases: CaseSet) -> tuple[list[Scored], list[Scored]]:
        """Through the codec, which is the best that any model can do, and as recorded."""
        self._panel.listen_for(self._language)
        encoded = []
        recorded = []
        # A phrase is among the cases once for each time that a model says it.
        for case in {(case.text, id(case.real_speech)): case for case in cases.cases}.values():
            if isinstance(case.real_speech, Path):
                encoded.append(Sample(case, self._panel.codec.encode(read_recording(case.real_speech).samples)))
                recorded.append(replace(encoded[-1], recording=case.real_speech))
            elif case.real_speech is not None:
                encoded.append(Sample(case, case.real_speech))
        ceiling = self._score("the codec's ceiling", encoded, cases is self.main)
        return ceiling, self._score("the recordings", recorded, cases is self.main) if len(recorded) == len(
            encoded
        ) else []
