"""Stage 2: what the judges hear. Rewards come later, so that changing their weights transcribes nothing again."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from gepard_train import files
from gepard_train.audio.codecs import load_codec
from gepard_train.errors import require
from gepard_train.model.sources import Source
from gepard_train.preference.config import DpoConfig
from gepard_train.preference.shards import shard_devices, spread
from gepard_train.preference.workspace import Workspace
from gepard_train.scoring.panel import Panel
from gepard_train.scoring.scores import score
from gepard_train.settings import differences
from gepard_train.text.languages import check_english


def _language(config: DpoConfig, source: Source) -> str:
    return config.judges.language or source.config.language or "en"


def load_panel(config: DpoConfig, source: Source, device: str, compares_voices: bool) -> Panel:
    judges = config.judges if compares_voices else config.judges.model_copy(update={"speaker": None})
    codec, language = load_codec(source.config.codec_id, device), _language(config, source)
    return Panel(
        judges, language, codec, torch.device(device), precision=config.trainer.precision, functions=config.rewards
    )


def _score_chunks(
    config: DpoConfig,
    source: Source,
    panel: Panel | None,
    chunks: list[int],
    device: str,
    advance: Callable[[int], Any],
) -> None:
    workspace = Workspace(config.out)
    panel = panel or load_panel(config, source, device, bool(workspace.voices))
    for chunk in chunks:
        workspace.write_scores(chunk, score(workspace.samples(chunk), panel, workspace.duration, advance=advance))


class Scorer:
    """Making one loads the judges and the codec, so `dpo` makes it before it samples."""

    def __init__(self, config: DpoConfig, source: Source, workspace: Workspace) -> None:
        self._config, self._source, self._workspace, self._devices = config, source, workspace, shard_devices(config)
        self._identity: dict[str, Any] = {
            "judges": config.judges.model_dump() | {"language": _language(config, source)}
        }
        self._identity["rewards"] = [reward.identity for reward in config.rewards]
        if len(workspace.missing("scores")) < len(workspace.chunks):
            changes = differences({"rewards": []} | files.read_json(workspace.judges_file), self._identity)
            require(
                not changes,
                f"The scores in {workspace.out} come from other judges: {'; '.join(changes)}. Restore that, or "
                f"delete {workspace.judges_file.parent} to score again.",
            )
        self._panel = None
        if workspace.missing("scores"):
            if not (config.judges.language or source.config.language):
                check_english([group.text for group in workspace.groups])
            if len(self._devices) == 1:
                self._panel = load_panel(config, source, self._devices[0], bool(workspace.voices))
            else:  # Only to see that they load: each shard has its own.
                load_panel(config, source, "cpu", bool(workspace.voices))

    def score(self) -> None:
        workspace = self._workspace
        require(not workspace.missing("rollouts"), f"Sampling in {workspace.out} is unfinished. Run dpo-sample again.")
        if chunks := workspace.missing("scores"):
            files.write_json(workspace.judges_file, self._identity)
            work = partial(_score_chunks, self._config, self._source, self._panel)
            spread("scoring", work, chunks, self._devices, workspace)
