"""`report.json`: what became of every row."""

from collections import Counter
from pathlib import Path
from typing import Any

from gepard_train import fsq
from gepard_train.corpus.readers.clip import Clip

FORMAT_VERSION = 1


class Report:
    def __init__(self) -> None:
        self.kept = self.validation = self.frames = self.without_speaker = 0
        self.rejected: list[dict[str, Any]] = []
        self.notes: list[str] = []

    def keep(self, clip: Clip, frames: int, held_out: bool) -> None:
        self.kept += 1
        self.frames += frames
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
        }
