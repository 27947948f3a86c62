"""Brings what earlier releases stored up to today's form, as it is read. No other module knows the old forms."""

import re
from pathlib import Path
from typing import Any

from gepard_train.settings import flattened

# A result that was stored before one of these keys existed was made as if the key had this value.
_IF_UNRECORDED: dict[str, Any] = {
    **dict.fromkeys(
        ("filter", "lora.layers", "pattern", "keep_voice", "lexicon", "edits", "min_quality", "check.terms")
    ),
    **{key: [] for key in ("compare", "measures", "rewards")},
    "strength": 1.0,
    "loss.temperature": 1.0,
    "sampling.stop_threshold": 0.5,
    "normalise": False,
    "chosen_weight": 0.0,
    "same_speakers": False,
    "audio": False,
}
# Keys that changed a run's updates and exist no more, each with the value at which it did nothing.
_RETIRED = {"kl.cfg_scale": 1.0, "reward.likelihood": 0.0}
HELD_CORPUS = "replay"


def recorded_keys(stored: dict[str, Any]) -> dict[str, Any]:
    """The dotted keys that a stored result was made with."""
    return _IF_UNRECORDED | flattened(stored)


def run_record(stored: dict[str, Any]) -> dict[str, Any]:
    """`run.json`, with its config as dotted keys."""
    keys = flattened(stored.get("config", {}))
    if stored["format_version"] > 1:
        return stored | {"config": keys, "retired": []}
    switched_off = ("listen.enabled", "distil.enabled", "data.textless_share")
    keys = dict.fromkeys(switched_off, 0) | recorded_keys(keys)
    retired = [key for key, neutral in _RETIRED.items() if keys.get(key, neutral) != neutral]
    return stored | {"config": keys, "retired": retired, "began_with": "0.1.0"}


def held_corpus(run: Path, record: dict[str, Any] | None) -> Path | None:
    """Release 0.1 could make a corpus inside the run, spoken from the default voice's reference. It goes on with it."""
    began_with_it = record is not None and record["began_with"] == "0.1.0"
    return run / HELD_CORPUS if began_with_it and (run / HELD_CORPUS).is_dir() else None


def listening_record(stored: dict[str, Any]) -> dict[str, Any]:
    """`listening.json`. Version 1 kept no figures of single texts, so its steps compare by its fixed margin."""
    if stored["format_version"] > 1:
        return stored
    goal = {"aims": ["wer"] if stored.get("worth") else ["similarity", "wer"], "margin": stored["margin"]}
    return stored | {"goal": goal, "is_guided": False, "verdict": None}


def rounds_record(stored: dict[str, Any]) -> dict[str, Any]:
    """`rounds.json`. Version 1 was heard by the reward's judges. It lacks single texts, and so compares by a margin."""
    earlier = {"heard_by": stored["identity"].get("judges", {})} if stored["format_version"] == 1 else {}
    return stored | earlier | {"format_version": 2}


def rollouts_normalised(plan: dict[str, Any], gepard_config: dict[str, Any]) -> Any:
    """How the prompts of `dpo.json` were read; None is as today. Version 1 normalised only if the checkpoint asked."""
    return None if plan["format_version"] > 1 else gepard_config.get("gepard_train", {}).get("normalise", False)


def score_rows(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Of a chunk of DPO's rollouts. Before version 3 of the table, every one was heard, in order."""
    return [{"place": place} | row for place, row in enumerate(rows)]


def stage_keys(stored: dict[str, Any], run: dict[str, Any] | None) -> dict[str, Any]:
    """Of a recipe's stage. One that was finished with version 1's defaults stands, though those have changed."""
    keys = recorded_keys(stored["keys"])
    if stored["format_version"] > 1:
        return keys
    if run:  # Version 1 recorded a small model's keys before it sized them.
        keys = {key: run["config"].get(key, value) for key, value in keys.items()}
    old_defaults = (("normalise", False), ("speaker", "voice"), ("margin", 0.02))
    return {key: value for key, value in keys.items() if (key.rpartition(".")[2], value) not in old_defaults}


def stage_places(stored: dict[str, Any], name: str) -> list[str]:
    """Where a finished stage's result was. The first records lack that, so it is found in what the stage printed."""
    return list(stored.get("places") or re.findall(rf"[^\s=']+/{re.escape(name)}(?![\w-])", stored["printed"]))


def training_metadata(stored: dict[str, Any]) -> dict[str, Any]:
    metadata = dict(stored)
    if metadata.pop("from_builtin", None) is True:
        metadata["preset"] = "builtin"
    return metadata


def longest_text(metadata: dict[str, Any]) -> int | None:
    """Where a checkpoint does not record it. builtin's config is part of its fingerprint, so it cannot gain a key."""
    return 126 if metadata.get("preset") == "builtin" else None
