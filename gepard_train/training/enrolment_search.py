"""`enrol method=search`: rounds of search for the prefix, each followed by listening."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from gepard_train import console, fsq
from gepard_train.corpus.store import Corpus
from gepard_train.devices import choose_device, memory_errors
from gepard_train.files import shipped
from gepard_train.model.default_voice import DefaultVoice
from gepard_train.model.enrolled_voice import EnrolledVoice
from gepard_train.model.sources import Source
from gepard_train.prompt import primary_language
from gepard_train.scoring import measures
from gepard_train.scoring.panel import Panel
from gepard_train.scoring.scores import generate_and_score
from gepard_train.synthesis.api import load
from gepard_train.synthesis.inputs import MAX_CHARACTERS
from gepard_train.synthesis.texts import read_prompts
from gepard_train.synthesis.voices import ReferenceVoice
from gepard_train.training import rehearsal
from gepard_train.training.choosing import choosing_texts, prompts_in_turn, spoken_language
from gepard_train.training.config import FinetuneConfig, SearchConfig
from gepard_train.training.enrolment import Fit, unfitted_voice
from gepard_train.training.history import StepFigures, is_no_harder, most_similar
from gepard_train.training.prefix_search import PrefixSearch

# About two seconds of speech. A speaker judge makes little of less.
_FEWEST_CHARACTERS = 32
_MOST_RECORDINGS = 100
# A judge's memory grows with the square of a clip's length.
_PIECE_FRAMES = round(30 * fsq.FRAME_RATE)


def _texts(config: SearchConfig, corpus: Corpus, language: str) -> list[str]:
    """Many of them, or the prefix comes to suit their sounds and no others."""
    if config.texts:
        return read_prompts(config.texts, "search.texts")
    if primary_language(language) != "en":
        return [corpus.value(row, "text")[:MAX_CHARACTERS] for row in corpus.training_rows]
    lists = (read_prompts(shipped("data", name), "search.texts") for name in ("grpo_prompts.txt", "dpo_prompts.txt"))
    long_enough = (text for texts in lists for text in texts if len(text) >= _FEWEST_CHARACTERS)
    return [text for text in long_enough if not any(map(str.isdigit, text))]


def _speakers_embedding(corpus: Corpus, panel: Panel) -> np.ndarray:
    rows = np.random.default_rng(0).permutation(corpus.training_rows)[:_MOST_RECORDINGS]
    speech = np.concatenate([corpus.codes(row) for row in rows])
    pieces = np.array_split(speech, -(-len(speech) // _PIECE_FRAMES))
    total = panel.embeddings(pieces).sum(0)
    return total / np.linalg.norm(total)


def _note_other_rounds(run: Path, rounds: int, seconds: float, gpu_memory_bytes: int) -> None:
    figures = {"steps": rounds, "seconds_a_step": seconds, "gpu_memory_bytes": gpu_memory_bytes}
    disk_bytes = sum(path.stat().st_size for path in run.parent.rglob("*"))
    rehearsal.leave_out(run, (rounds - 1) * seconds, disk_bytes=disk_bytes, **figures)


def search(config: FinetuneConfig, settings: SearchConfig, source: Source, start: DefaultVoice) -> Fit:
    corpus = Corpus(config.corpus)
    listen = config.listen
    language = spoken_language(listen, corpus)
    model = load(source.folder, config.trainer.accelerator)
    model.model.requires_grad_(False)
    device = model.model.device if listen.device == "auto" else choose_device(listen.device)
    panel = Panel(listen.judges, language, model.codec, device, precision=config.trainer.precision)
    searcher = PrefixSearch(
        model,
        panel.embeddings,
        _texts(settings, corpus, language),
        _speakers_embedding(corpus, panel),
        settings,
    )
    unfitted = unfitted_voice(source, model.model, start, corpus)
    texts = choosing_texts(listen, corpus)

    def heard(number: int, prefix: Tensor) -> tuple[EnrolledVoice, StepFigures]:
        voice = replace(unfitted, prefix=prefix.cpu().numpy().copy())
        prompts = prompts_in_turn(texts, [ReferenceVoice.of_enrolled(voice)], clones=True)
        found: dict[str, Any] = measures.figures(generate_and_score("listening", model, prompts, panel))
        figures = StepFigures(number, **found)
        console.say(f"Step {number}: {figures}; {figures.run_on:.0%} run on, {figures.cut_short:.0%} cut short.")
        return voice, figures

    prefix = model.prefix(start.codes)
    steps = [heard(0, prefix)]
    with (
        memory_errors("Lower search.frames, or move the judges with listen.device=cpu", resumes=False),
        console.progress("search", settings.rounds * settings.pairs, "pairs") as bar,
    ):
        for number in range(1, 2 if config.dry_run else settings.rounds + 1):
            started = time.perf_counter()
            prefix = searcher.step(prefix, (config.trainer.seed, number), bar.update)
            steps.append(heard(number, prefix))
    if config.dry_run:
        peak = rehearsal.peak_gpu_memory(model.model.device)
        _note_other_rounds(config.out, settings.rounds, time.perf_counter() - started, peak)

    # Step 0 competes too, so the result is never worse than cloning.
    voices, figures = zip(*steps, strict=True)
    best = most_similar(one for one in figures if is_no_harder(one, figures[0], listen.margin))
    return Fit(voices[best.step], best, figures[0])
