"""Stage 2: what the judges hear. Rewards come later, so that changing their weights transcribes nothing again."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from gepard_train import files
from gepard_train.audio.codecs import load_codec
from gepard_train.errors import require
from gepard_train.evaluation.languages import check_english
from gepard_train.evaluation.listening import Listener
from gepard_train.evaluation.voices import Voice
from gepard_train.model.sources import Source
from gepard_train.preference.config import DpoConfig
from gepard_train.preference.shards import shard_devices, spread
from gepard_train.preference.workspace import Score, Workspace
from gepard_train.settings import differences


def _language(config: DpoConfig, source: Source) -> str:
    return config.judges.language or source.config.language or "en"


def load_listener(config: DpoConfig, source: Source, device: str, compares_voices: bool) -> Listener:
    judges = config.judges if compares_voices else config.judges.model_copy(update={"speaker": None})
    codec, language = load_codec(source.config.codec_id, device), _language(config, source)
    return Listener(judges, language, codec, torch.device(device), precision=config.trainer.precision)


def _score_chunks(
    config: DpoConfig,
    source: Source,
    listener: Listener | None,
    chunks: list[int],
    device: str,
    advance: Callable[[int], Any],
) -> None:
    workspace = Workspace(config.out)
    listener = listener or load_listener(config, source, device, bool(workspace.voices))
    # With no file, a voice is heard through the codec like the rollouts, whose colouring then does not count.
    voices = {number: Voice("", codes) for number, codes in enumerate(workspace.voices)} | {None: None}
    for chunk in chunks:
        rollouts, scores = workspace.rollouts(chunk), {}
        compared_with = [voices[workspace.groups[rollout.group].voice] for rollout in rollouts]
        for number, heard in listener.hear([rollout.codes for rollout in rollouts], compared_with):
            scores[number] = Score(heard.text, heard.similarity)
            advance(1)
        workspace.write_scores(chunk, [scores[number] for number in range(len(rollouts))])


class Scorer:
    """Making one loads the judges and the codec, so `dpo` makes it before it samples."""

    def __init__(self, config: DpoConfig, source: Source, workspace: Workspace) -> None:
        self._config, self._source, self._workspace, self._devices = config, source, workspace, shard_devices(config)
        self._identity = {"judges": config.judges.model_dump() | {"language": _language(config, source)}}
        if len(workspace.missing("scores")) < len(workspace.chunks):
            changes = differences(files.read_json(workspace.judges_file), self._identity)
            require(
                not changes,
                f"The scores in {workspace.out} come from other judges: {'; '.join(changes)}. Restore that, or "
                f"delete {workspace.judges_file.parent} to score again.",
            )
        self._listener = None
        if workspace.missing("scores"):
            if not (config.judges.language or source.config.language):
                check_english([group.text for group in workspace.groups])
            if len(self._devices) == 1:
                self._listener = load_listener(config, source, self._devices[0], bool(workspace.voices))
            else:  # Only to see that they load: each shard has its own.
                load_listener(config, source, "cpu", bool(workspace.voices))

    def score(self) -> None:
        workspace = self._workspace
        require(not workspace.missing("rollouts"), f"Sampling in {workspace.out} is unfinished. Run dpo-sample again.")
        if chunks := workspace.missing("scores"):
            files.write_json(workspace.judges_file, self._identity)
            work = partial(_score_chunks, self._config, self._source, self._listener)
            spread("scoring", work, chunks, self._devices, workspace)
