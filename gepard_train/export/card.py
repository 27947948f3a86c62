"""The README of a repo, from what the checkpoint or corpus records."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from gepard_train import fsq, hub
from gepard_train.audio.codecs import BUILTIN_ID
from gepard_train.corpus.store import Corpus
from gepard_train.export import verify
from gepard_train.export.contents import Contents
from gepard_train.model.config import lineage_of, trained_languages
from gepard_train.prompt import primary_language
from gepard_train.scrubbing import scrubbed_text

CARD_FILE = "README.md"
_STAGES = {"pretrain": "Pretraining", "sft": "Fine-tuning", "dpo": "DPO", "grpo": "GRPO"}


class _Raw(str):
    """Ours, or checked against a pattern."""


def as_text(value: object) -> str:
    """Markdown that shows `value` as it is, on one line."""
    if isinstance(value, _Raw):
        return value
    text = " ".join(scrubbed_text(str(value)).split())
    return re.sub(r"[\\`*_\[\]<>|&$~#!]|(?<=\w):(?=//)|^[-+=]|(?<=\d)[.)](?= |$)", r"\\\g<0>", text)


def _card(template: str, front: dict[str, Any], codec_id: str, **context: Any) -> str:
    loader = FileSystemLoader(Path(__file__).with_name("templates"))
    environment = Environment(
        loader=loader, finalize=as_text, undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    environment.filters["raw"] = _Raw
    codec = {"codec": codec_id, "codec_is_builtin": codec_id == BUILTIN_ID, "codec_repo": _repo_of(codec_id)}
    body = environment.get_template(template).render(**codec, **context)
    return f"---\n{yaml.safe_dump({key: v for key, v in front.items() if v}, sort_keys=False)}---\n\n{body}"


def _repo_of(name: object) -> str | None:
    is_repo = isinstance(name, str) and hub.HUB_NAME.fullmatch(name) and not name.endswith(".nemo")
    return hub.split_revision(str(name))[0] if is_repo else None


def _languages(tags: Iterable[object]) -> list[str]:
    """The Hub accepts only ISO 639 codes."""
    codes = {primary_language(tag) for tag in tags if isinstance(tag, str)}
    return sorted(code for code in codes if re.fullmatch("[a-z]{2,3}", code))


def _number(value: object, style: str = ",") -> str:
    return format(value, style) if isinstance(value, int | float) else ""


def _data(stage: dict[str, Any]) -> dict[str, Any]:
    return stage["data"] if isinstance(stage.get("data"), dict) else {}


def _summary(data: dict[str, Any]) -> str:
    return ", ".join(f"{name}: {_number(value)}" for name, value in data.items() if value and _number(value))


def _stage(stage: dict[str, Any], base_model: object) -> dict[str, object]:
    return {
        "name": _STAGES.get(str(stage.get("stage")), stage.get("stage")),
        "parent": stage.get("finetuned_from") or base_model or "random weights",
        "steps": _number(stage.get("global_step")),
        "data": _summary(_data(stage)),
        "loss": _number(stage.get("validation_loss"), ".3f"),
    }


def of_model(
    repo: str, found: Contents, metadata: dict[str, Any], evaluation: dict[str, Any] | None, licence: str | None
) -> str:
    stages, base_model = lineage_of(metadata), metadata.get("base_model")
    names = (base_model, *(stage.get("finetuned_from") for stage in stages))
    parents = [parent for parent in dict.fromkeys(map(_repo_of, names)) if parent and parent != repo]
    tags = trained_languages(verify.language(found), metadata)
    front = {"pipeline_tag": "text-to-speech", "tags": ["gepard"], "license": licence, "language": _languages(tags)}
    voice = metadata.get("voice")
    return _card(
        "model.md",
        front | {"base_model": parents[-1:]},
        found.gepard["codec"]["codec_id"],
        repo=repo,
        slots=found.slots,
        voice=voice if isinstance(voice, dict) and "name" in voice else None,
        command=verify.serving_command(found, repo),
        cautions=verify.cautions(found),
        stages=[_stage(stage, base_model) for stage in stages],
        evaluation=evaluation,
        licence=licence,
        parents=parents,
    )


def of_corpus(repo: str, corpus: Corpus, licence: str | None) -> str:
    hours = round(corpus.description["frames"] / fsq.FRAME_RATE / 3_600, 3)
    front = {
        "task_categories": ["text-to-speech"],
        "tags": ["gepard"],
        "license": licence,
        "language": _languages(source["language"] for source in corpus.sources),
        "configs": [{"config_name": "default", "data_files": [{"split": "train", "path": "data-*.arrow"}]}],
    }
    summary = _summary({"clips": len(corpus), "hours": hours, "speakers": corpus.description["speakers"]})
    return _card(
        "corpus.md", front, corpus.codec_id, repo=repo, summary=summary, sources=corpus.sources, licence=licence
    )
