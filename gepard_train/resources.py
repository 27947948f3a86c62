"""Where the shipped `conf/`, `recipes/` and `data/` folders are."""

from pathlib import Path


def shipped(*parts: str) -> Path:
    """A wheel carries these folders inside the package; a checkout has them beside it."""
    package = Path(__file__).resolve().parent
    root = package if (package / "conf").is_dir() else package.parent
    return root.joinpath(*parts)
