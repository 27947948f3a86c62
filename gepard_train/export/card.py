"""The README of a repo, from what the checkpoint or corpus records and from its evaluation."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from pydantic import BaseModel, FiniteFloat, ValidationError

from gepard_train import files, fsq, hub
from gepard_train.audio.codecs import BUILTIN_ID
from gepard_train.corpus.store import Corpus
from gepard_train.errors import GepardError, require
from gepard_train.evaluation.config import FORMAT_VERSION, RESULTS_FILE
from gepard_train.export import verify
from gepard_train.export.contents import Contents
from gepard_train.model.config import lineage_of, read_metadata, trained_languages
from gepard_train.model.sources import Source
from gepard_train.prompt import primary_language
from gepard_train.scrubbing import scrubbed, scrubbed_text

CARD_FILE = "README.md"
_STAGES = {"pretrain": "Pretraining", "sft": "Fine-tuning", "distil": "Distillation", "dpo": "DPO", "grpo": "GRPO"}


class _Comparison(BaseModel):
    check: str
    measure: str
    unit: str
    count: int
    candidate: FiniteFloat
    baseline: FiniteFloat | None
    low: FiniteFloat | None
    high: FiniteFloat | None
    outcome: str

    def _shown(self, value: float | None, sign: str = "") -> str:
        if value is None:
            return ""
        return f"{value:{sign}.1%}" if self.unit == "share" else f"{value:{sign}.3f}"

    def row(self) -> dict[str, object]:
        return {
            "check": self.check,
            "measure": self.measure if self.unit == "share" else f"{self.measure} ({self.unit})",
            "count": self.count,
            "candidate": self._shown(self.candidate),
            "baseline": self._shown(self.baseline),
            "interval": " to ".join(self._shown(end, "+") for end in (self.low, self.high) if end is not None),
            "outcome": "" if self.baseline is None else self.outcome,
        }


class _Results(BaseModel):
    fingerprint: str
    verdict: str
    judges: dict[str, Any]
    comparisons: list[_Comparison]
    baseline: str | None = None


def _export_since(fingerprint: str, source: Source, path: Path) -> str | None:
    """The type that the measured weights were then exported in, if these are that export and not they themselves."""
    if fingerprint == source.fingerprint:
        return None
    metadata, fix = read_metadata(source.folder), f"Run `gepard-train eval` on {source.name}, or leave evaluation= out."
    export = metadata.get("export")
    if metadata.get("exported_from") != fingerprint or not isinstance(export, dict):
        raise GepardError(f"{path} holds the results of other weights than {source.name}. {fix}")
    require(not export.get("changed_voice"), f"{path} was measured before the default voice was changed. {fix}")
    require(export.get("strength", 1) == 1, f"{path} was measured at the adapter's full strength. {fix}")
    return str(export.get("dtype"))


def for_card(place: Path, source: Source) -> dict[str, Any]:
    path = place / RESULTS_FILE if place.is_dir() else place
    require(path.is_file(), f"evaluation={place} holds no results. Give the out= of `gepard-train eval`.")
    try:
        results = _Results.model_validate(files.read_stamped(path, FORMAT_VERSION))
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"]))
        raise GepardError(f"{path}: '{where}': {problem['msg']}. Run `gepard-train eval` again.") from error
    judges = {role: name for role, name in scrubbed(results.judges).items() if isinstance(name, str)}
    return {
        "before_export": _export_since(results.fingerprint, source, path),
        "verdict": results.verdict,
        "baseline": results.baseline,
        "judges": ", ".join(f"{role}: {name}" for role, name in judges.items()),
        "rows": [comparison.row() for comparison in results.comparisons],
    }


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
