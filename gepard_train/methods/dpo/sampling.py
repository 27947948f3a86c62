"""The first two stages: plan the groups, sample their rollouts and score them, over any number of processes."""

import os
import signal
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gepard_train import console, files, migrations
from gepard_train.audio.codecs import load_codec
from gepard_train.cores import usable_cores
from gepard_train.corpus.store import Corpus
from gepard_train.devices import announce, choose_device, compute_dtype, gpus, memory_errors, without_fp16
from gepard_train.errors import GepardError, require
from gepard_train.fsq import FRAME_RATE
from gepard_train.methods.dpo.config import DpoConfig, SampleConfig
from gepard_train.methods.dpo.pairs import rewarded
from gepard_train.methods.dpo.workspace import Group, Workspace
from gepard_train.methods.rollouts import PromptSet, read_prompt_set, shipped_prompts
from gepard_train.model.loading import load_to_speak
from gepard_train.model.sources import Source, find_checkpoint
from gepard_train.processes import Child, ChildDied, Send, run_children
from gepard_train.scoring.config import Duration, spoken_words
from gepard_train.scoring.panel import Panel, Scored, score
from gepard_train.settings import Precision, differences
from gepard_train.synthesis.api import Synthesiser
from gepard_train.synthesis.samples import Sample, generate

_FITTED_CLIPS = 20_000
# A corpus of long sentences says little about a single word, which still takes a moment to start and end.
_LEAST_BASE_SECONDS = 0.3
# Given its chunks, its device, and a function to call with each number of rollouts done.
Work = Callable[[list[int], str, Callable[[int], Any]], None]


def fitted_duration(corpus: Corpus) -> Duration:
    rows = np.random.default_rng(0).permutation(len(corpus))[:_FITTED_CLIPS]
    words = np.array([spoken_words(corpus.value(row, "text")) for row in rows], float)
    seconds = corpus.index["frames"][rows] / FRAME_RATE
    unusable = f"fit_duration={corpus.folder}: its clips do not grow longer with their words. Use another corpus."
    require(words.std() > 0, unusable)
    base = max(np.polyfit(words, seconds, 1)[1], _LEAST_BASE_SECONDS)
    per_word = round(float(words @ (seconds - base) / (words @ words)), 3)
    require(per_word > 0, unusable)
    return Duration(base_seconds=round(float(base), 3), seconds_per_word=per_word)


def read_dpo_prompts(config: DpoConfig, source: Source) -> PromptSet:
    sample, duration = config.sample, config.duration
    prompts = read_prompt_set(
        source,
        config.prompts,
        shipped_prompts("dpo"),
        config.voices,
        config.judges.language,
        sample.max_voices,
        sample.seed,
    )
    if config.fit_duration:
        duration = fitted_duration(Corpus(config.fit_duration))
        console.say(f"A text is expected to take {duration.base_seconds} s, and {duration.seconds_per_word} s a word.")
    if source.config.slots and not prompts.voices:
        console.say("No voices= were given, so DPO will improve the default voice alone.")
    return replace(prompts, duration=duration)


def plan_groups(prompts: list[str], voices: int, config: SampleConfig) -> list[Group]:
    rng, groups = np.random.default_rng(config.seed), []
    for number in rng.permutation(len(prompts))[: config.limit]:
        chosen = rng.permutation(voices)[: config.voices_per_text].tolist() or [None]
        groups += [Group(prompts[number], None if rng.random() < config.null_share else voice) for voice in chosen]
    return groups


def prepare(config: DpoConfig, source: Source, prompts: PromptSet) -> Workspace:
    """Plans the groups, or checks that the plan in `out` is the one that these settings give."""
    workspace, voices = Workspace(config.out), [voice.codes for voice in prompts.voices]
    groups = plan_groups(prompts.texts, len(voices), config.sample)
    settings = {"sample": config.sample.model_dump(), "duration": prompts.duration.model_dump()}
    if not workspace.exists:
        workspace.create(source, settings, groups, voices)
        return workspace
    changes = differences(workspace.plan["settings"], settings)
    # The shipped prompts may grow between releases, and a run that began on them must still resume.
    same_prompts = config.prompts is None or groups == workspace.groups
    same_voices = len(voices) == len(workspace.voices) and all(map(np.array_equal, voices, workspace.voices))
    if not changes and not (same_prompts and same_voices):
        changes = ["the prompts or the voices differ"]
    require(
        not changes,
        f"{config.out} holds rollouts of other settings: {'; '.join(changes)}. Restore them, or choose another out=.",
    )
    return workspace


def shard_devices(config: DpoConfig) -> list[str]:
    device = choose_device(config.device)
    spreads = device.type != "cpu" and ":" not in config.device
    present = list(map(str, gpus().usable if spreads else [device]))
    return [present[n % len(present)] for n in range(len(present) if config.shards == "auto" else config.shards)]


def _shard_main(work: Work, chunks: list[int], device: str, threads: int, send: Send) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which ends the shards.
    torch.set_num_threads(threads)
    if device.startswith("cuda"):
        torch.cuda.set_device(device)
    with memory_errors("Lower batch_size or shards"):
        work(chunks, device, send)


def _in_processes(work: Work, chunks: list[int], devices: list[str], advance: Callable[[int], Any]) -> None:
    threads = int(os.environ.get("OMP_NUM_THREADS") or max(usable_cores() // len(devices), 1))
    shards = [
        Child(partial(_shard_main, work, chunks[number :: len(devices)], device, threads))
        for number, device in enumerate(devices)
    ]
    try:
        run_children(shards, advance)
    except ChildDied as died:
        raise GepardError(
            f"A shard ended with status {died.status}. If memory ran out, lower shards. The same command resumes."
        ) from None


def spread(name: str, work: Work, chunks: list[int], devices: list[str], workspace: Workspace) -> None:
    """With several devices, `work` must be picklable. How many there are changes only rounding."""
    size = workspace.plan["settings"]["sample"]["rollouts"]
    total, left = len(workspace.groups) * size, sum(len(workspace.groups_in(chunk)) for chunk in chunks) * size
    workspace.remove_scratch_files()
    with console.progress(name, total, "rollouts", total - left) as bar:
        if len(devices := devices[: len(chunks)]) == 1:
            work(chunks, devices[0], bar.update)
        else:
            _in_processes(work, chunks, devices, bar.update)


def load(checkpoint: Path, device: str, precision: Precision) -> Synthesiser:
    """In the precision that training will use, unless that is fp16."""
    place = torch.device(device)
    dtype = without_fp16(compute_dtype(place, precision))
    announce("The model", place, dtype)
    return Synthesiser(load_to_speak(find_checkpoint(checkpoint), place, dtype), dtype=dtype)


def _sample_chunks(
    config: DpoConfig, source: Source, chunks: list[int], device: str, advance: Callable[[int], Any]
) -> None:
    """One stream through all chunks, so that the batch stays full while a chunk's last rollouts run to their caps."""
    workspace = Workspace(config.out)
    model = load(source.folder, device, config.trainer.precision)
    prompts = (prompt for chunk in chunks for _, prompt in workspace.prompts_in(chunk))
    stream = generate(model, prompts, config.batch_size)
    for chunk in chunks:
        samples = []
        for _ in workspace.prompts_in(chunk):
            samples.append(next(stream))
            advance(1)
        workspace.write_samples(chunk, samples)


def sample(config: DpoConfig, source: Source, workspace: Workspace) -> None:
    if chunks := workspace.missing("rollouts"):
        spread("sampling", partial(_sample_chunks, config, source), chunks, shard_devices(config), workspace)


def _language(config: DpoConfig, source: Source) -> str:
    return config.judges.language or source.config.language or "en"


def _load_panel(config: DpoConfig, source: Source, device: str, compares_voices: bool) -> Panel:
    judges = config.judges if compares_voices else config.judges.model_copy(update={"speaker": None})
    codec, language = load_codec(source.config.codec_id, device), _language(config, source)
    return Panel(
        judges, language, codec, torch.device(device), precision=config.trainer.precision, functions=config.rewards
    )


def likeliest_to_fail(group: Sequence[Sample]) -> set[int]:
    """A rollout that drops or adds words is nearly always the shortest or the longest of its kind."""
    by_length = sorted(range(len(group)), key=lambda place: (not group[place].stopped, len(group[place].codes)))
    single = [place for place in by_length if not group[place].prompt.sampling.is_guided] or by_length
    return {by_length[0], by_length[-1], single[0], single[-1], single[len(single) // 2]}


def _worth_hearing(
    config: DpoConfig, workspace: Workspace, samples: list[Sample], panel: Panel, advance: Callable[[int], Any]
) -> dict[int, Scored]:
    """Scoring is most of a round, and a group with no failure gives no pair. So a few of each are heard first."""
    size = workspace.plan["settings"]["sample"]["rollouts"]
    groups = [range(start, start + size) for start in range(0, len(samples), size)]
    scored: dict[int, Scored] = {}

    def hear(places: list[int]) -> None:
        found = score([samples[place] for place in places], panel, workspace.duration, advance=advance)
        scored.update(zip(places, found, strict=True))

    def has_failed(place: int) -> bool:
        return place in scored and bool(rewarded(0, scored[place], config.reward, config.pairs.max_wer).faults)

    if not config.rewards:  # A user's reward can tell clean rollouts apart.
        hear([group[place] for group in groups for place in likeliest_to_fail(samples[group.start : group.stop])])
        groups = [group for group in groups if any(map(has_failed, group))]
    hear([place for group in groups for place in group if place not in scored])
    advance(len(samples) - len(scored))
    return scored


def _score_chunks(
    config: DpoConfig,
    source: Source,
    panel: Panel | None,
    chunks: list[int],
    device: str,
    advance: Callable[[int], Any],
) -> None:
    workspace = Workspace(config.out)
    panel = panel or _load_panel(config, source, device, bool(workspace.voices))
    for chunk in chunks:
        workspace.write_scores(chunk, _worth_hearing(config, workspace, workspace.samples(chunk), panel, advance))


class Scorer:
    """Making one loads the judges and the codec, so `dpo` makes it before it samples."""

    def __init__(self, config: DpoConfig, source: Source, workspace: Workspace) -> None:
        self._config, self._source, self._workspace, self._devices = config, source, workspace, shard_devices(config)
        self._identity: dict[str, Any] = {
            "judges": config.judges.model_dump() | {"language": _language(config, source)}
        }
        self._identity["rewards"] = [reward.identity for reward in config.rewards]
        if len(workspace.missing("scores")) < len(workspace.chunks):
            changes = differences(migrations.recorded_keys(files.read_json(workspace.judges_file)), self._identity)
            require(
                not changes,
                f"The scores in {workspace.out} come from other judges: {'; '.join(changes)}. Restore that, or "
                f"delete {workspace.judges_file.parent} to score again.",
            )
        self._panel = None
        if workspace.missing("scores"):
            if len(self._devices) == 1:
                self._panel = _load_panel(config, source, self._devices[0], bool(workspace.voices))
            else:  # Only to see that they load: each shard has its own.
                _load_panel(config, source, "cpu", bool(workspace.voices))

    def score(self) -> None:
        workspace = self._workspace
        require(not workspace.missing("rollouts"), f"Sampling in {workspace.out} is unfinished. Run dpo-sample again.")
        if chunks := workspace.missing("scores"):
            files.write_json(workspace.judges_file, self._identity)
            work = partial(_score_chunks, self._config, self._source, self._panel)
            spread("scoring", work, chunks, self._devices, workspace)
