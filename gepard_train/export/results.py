"""An evaluation's `results.json`, as a model card shows it."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, FiniteFloat, ValidationError

from gepard_train import files
from gepard_train.errors import GepardError, require
from gepard_train.evaluation.stored import FORMAT_VERSION, RESULTS_FILE
from gepard_train.model.config import read_metadata
from gepard_train.model.sources import Source
from gepard_train.scrubbing import scrubbed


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
