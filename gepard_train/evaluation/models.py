"""Which models an evaluation compares, and what they were trained from and on. It imports no torch."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gepard_train import console, files, hub
from gepard_train.corpus.store import CORPUS_FILE, Corpus, text_key
from gepard_train.errors import GepardError, require
from gepard_train.evaluation.config import NONE, STEPS, EvalConfig
from gepard_train.files import shipped
from gepard_train.model.config import read_metadata
from gepard_train.model.sources import (
    BASE_FILE,
    BUILTIN,
    PLAN_FILE,
    ROUNDS_FILE,
    RUN_FILE,
    Source,
    find_checkpoint,
    recorded_source,
    saved_steps,
)
from gepard_train.synthesis.texts import read_prompts
from gepard_train.training.history import read_history, text_hash

_DEEPEST = 16


def _run_config(source: Source) -> dict[str, Any]:
    path = source.folder.parent / RUN_FILE
    return files.read_json(path).get("config", {}) if path.is_file() else {}


def parent_of(source: Source) -> Source | None:
    """None if it has no parent, or if that is no longer where it was. It may download one."""
    if (source.folder / BASE_FILE).is_file():
        return source.base()
    if (rounds := source.folder.parent / ROUNDS_FILE).is_file():
        return recorded_source(files.read_json(rounds)["checkpoint"], rounds.parent)
    recorded = str(read_metadata(source.folder).get("finetuned_from") or "")
    if recorded == BUILTIN or hub.is_hub_name(recorded):
        return find_checkpoint(recorded, "baseline")
    adapter, named = source.folder.parent / "adapter", _run_config(source).get("checkpoint")
    found: Source | None
    try:
        if (adapter / BASE_FILE).is_file():
            found = Source(str(adapter), adapter).base()
        else:
            found = find_checkpoint(Path(named)) if named else None
    except GepardError:
        return None
    return found if found and recorded.endswith(found.fingerprint) else None


def texts_that_chose(source: Source) -> set[str]:
    """The hashes of those that were listened to in order to choose it or a parent. They would flatter it."""
    beside = map(text_hash, read_history(source.folder.parent).texts)
    return {*read_metadata(source.folder).get("listened_to", ()), *beside}


def _local_lineage(source: Source) -> Iterator[Source]:
    current: Source | None = source
    for _ in range(_DEEPEST):
        if current is None or not (_run_config(current) or (current.folder.parent / ROUNDS_FILE).is_file()):
            return
        yield current
        try:
            current = parent_of(current)
        except GepardError:
            return


def _grpo_prompts(source: Source) -> Iterator[list[str]]:
    """Nothing, if their file has gone."""
    with suppress(GepardError):
        yield read_prompts(_run_config(source).get("prompts") or shipped("data", "grpo_prompts.txt"), "prompts")


def _trained_texts(source: Source, given: Corpus | None) -> Iterator[Iterable[str]]:
    corpora = {given.folder.resolve(): given} if given else {}
    for stage in _local_lineage(source):
        if plans := [*stage.folder.parent.glob(PLAN_FILE), *stage.folder.parent.glob(f"round-*/{PLAN_FILE}")]:
            yield (group["text"] for plan in plans for group in files.read_json(plan)["groups"])
        elif read_metadata(stage.folder).get("stage") == "grpo":
            yield from _grpo_prompts(stage)
        elif (folder := Path(_run_config(stage).get("corpus", "")).expanduser().resolve()) not in corpora:
            corpora |= {folder: Corpus(folder)} if (folder / CORPUS_FILE).is_file() else {}
    for corpus in corpora.values():
        yield (text for text, split in corpus.columns("text", "split") if split == "train")


def texts_in_training(texts: Iterable[str], source: Source, corpus: Corpus | None) -> set[str] | None:
    """Those of `texts` that it or its parents trained on, or None if nothing that they trained on can be found."""
    wanted, found, has_looked = {text: text_key(text) for text in texts}, set(), False
    keys = set(wanted.values())
    for trained in _trained_texts(source, corpus):
        has_looked = True
        with console.progress("looking for the texts in training", None, "rows") as bar:
            bar.leave = False
            for text in trained:
                if (key := text_key(text)) in keys:
                    found.add(key)
                bar.update()
    return {text for text, key in wanted.items() if key in found} if has_looked else None


@dataclass(frozen=True)
class Models:
    candidate: Source
    baseline: Source | None
    base: Source | None
    others: tuple[Source, ...] = ()  # For the table of `compare`.


def _others(config: EvalConfig, candidate: Source) -> Iterator[Source]:
    for name in config.compare:
        if name != STEPS:
            yield find_checkpoint(name, "compare")
            continue
        steps = saved_steps(candidate.folder.parent)
        require(steps, f"compare=steps needs a run, and {candidate.name} is not in one. Name the run's folder.")
        yield from (Source(str(step), step) for step in steps)


def find_models(config: EvalConfig) -> Models:
    candidate = find_checkpoint(config.checkpoint)
    if config.baseline is None:
        baseline = parent_of(candidate)
    else:
        baseline = None if config.baseline == NONE else find_checkpoint(config.baseline, "baseline")
    base = find_checkpoint(config.base, "base") if config.base else baseline
    others = tuple(_others(config, candidate))
    for other in filter(None, (baseline, base, *others)):
        require(
            other.config.codec_id == candidate.config.codec_id,
            f"Codec mismatch: {candidate.name} speaks {candidate.config.codec_id}, and {other.name} "
            f"{other.config.codec_id}. Compare models of one codec, or give baseline=none.",
        )
    return Models(candidate, baseline, base, others)
