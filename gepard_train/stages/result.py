"""What every stage returns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Result:
    """The outcome of a stage."""

    out: Path | None
    """The folder or file that it wrote. Give it to the next stage as `corpus` or `checkpoint`."""
    summary: str = ""
    """What the command prints."""
    figures: dict[str, Any] = field(default_factory=dict)
    """Its main numbers by name, such as "clips", "validation_loss", "wer" or "similarity"."""
    # For a recipe to say at its very end, where the user will look.
    closing: str = field(default="", repr=False)

    def __str__(self) -> str:
        return "\n".join(filter(None, (self.summary, self.closing)))
