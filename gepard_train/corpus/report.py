"""`report.json`: what became of every row and every file."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gepard_train import fsq
from gepard_train.corpus.readers.clip import Clip
from gepard_train.corpus.store import Encoded
from gepard_train.errors import some

FORMAT_VERSION = 1
_MOST_REASONS_SHOWN = 10


class Report:
    def __init__(self) -> None:
        self.kept = self.validation = self.frames = self.without_speaker = 0
        self.rejected: list[dict[str, Any]] = []
        self.notes: list[str] = []
        self.unused: dict[str, str] = {}
        # The ids of the clips that were kept with a flaw.
        self.narrowband: list[str] = []
        self.abrupt: list[str] = []

    def keep(self, clip: Clip, encoded: Encoded, held_out: bool) -> None:
        self.kept += 1
        self.frames += encoded.tokens.shape[1]
        self.narrowband += [clip.id] if encoded.is_narrowband else []
        self.abrupt += [clip.id] if encoded.ends_abruptly else []
        self.validation += held_out
        self.without_speaker += clip.speaker is None

    def reject(self, clip: Clip) -> None:
        assert clip.problem is not None
        audio = str(clip.audio) if isinstance(clip.audio, Path) else None
        where = {"file": clip.file, "line": clip.line, "id": clip.id, "audio": audio}
        self.rejected.append(where | dict(zip(("reason", "detail"), clip.problem, strict=True)))

    @property
    def by_reason(self) -> dict[str, int]:
        return dict(Counter(row["reason"] for row in self.rejected).most_common())

    def rejections(self) -> str:
        first = self.rejected[0]
        counts = ", ".join(f"{count:,} {reason}" for reason, count in self.by_reason.items())
        line = f", line {first['line']}" if first["line"] else ""
        return f"{counts}. The first is {first['file']}{line} ({first['reason']}: {first['detail']})"

    def unused_notes(self) -> list[str]:
        by_reason = defaultdict(list)
        for path, reason in self.unused.items():
            by_reason[reason.rstrip(".")].append(Path(path).name)
        return [f"Did not use {some(names, 3)}: {reason}." for reason, names in by_reason.items()][:_MOST_REASONS_SHOWN]

    def as_json(self, newly_encoded: int) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "kept": self.kept,
            "rejected": len(self.rejected),
            "validation": self.validation,
            "hours": round(self.frames / fsq.FRAME_RATE / 3_600, 4),
            "newly_encoded": newly_encoded,
            "notes": self.notes,
            "rejected_by_reason": self.by_reason,
            "rejected_rows": self.rejected,
            "unused_files": [{"file": path, "reason": reason} for path, reason in self.unused.items()],
            "narrowband": self.narrowband,
            "ends_abruptly": self.abrupt,
        }


def flaws(report: dict[str, Any]) -> Iterator[str]:
    """What the model will learn from the clips that a stored report lists as flawed."""
    if names := report.get("narrowband"):
        yield (
            f"Narrow-band audio: {len(names):,} of the {report['kept']:,} clips have nothing above 4 kHz, as on a "
            f"telephone, so the voice will sound dull: {some(names, 3)}. Use the original recordings, if there are any."
        )
    if names := report.get("ends_abruptly"):
        yield (
            f"Cut-off words: {len(names):,} of the {report['kept']:,} clips end abruptly, as loud as their speech, "
            f"which teaches the model to drop last words: {some(names, 3)}. Cut them again, or drop them."
        )
