from pathlib import Path
from typing import Literal

from gepard_train import files
from gepard_train.errors import require
from gepard_train.model.config import GEPARD_FILE
from gepard_train.model.sources import find_checkpoint
from gepard_train.settings import Settings


class Config(Settings):
    checkpoint: str
    """A run, one of its checkpoint-N folders, an adapter, or a whole checkpoint."""
    out: Path = Path("runs/merged")
    """The folder to write."""
    base: str | None = None
    """Where the adapter's base is now, if it has moved."""
    dtype: Literal["float32", "bfloat16"] | None = None
    """What to save in. Unset: as the base was."""
    overwrite: bool = False
    """Replace a checkpoint that is already at out."""


def run(config: Config) -> None:
    source = find_checkpoint(config.checkpoint)
    source.check_outside(config.out)
    if not files.is_vacant(config.out):
        weights = [path.name for path in config.out.glob("*.safetensors")]
        require(
            weights == ["model.safetensors"] and (config.out / GEPARD_FILE).is_file(),
            f"out={config.out} holds other files. Choose a new folder.",
        )
        require(config.overwrite, f"{config.out} already exists. Choose another out=, or add overwrite=true.")
    from gepard_train.export.merge import merge

    with files.exclusive(config.out):
        merge(source, config.out, config.base, config.dtype)
    print(f"The model is in {config.out}.")
