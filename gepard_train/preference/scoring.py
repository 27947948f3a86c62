"""Stage 2: what the judges hear. Rewards come later, so that changing their weights transcribes nothing again."""

from functools import cache

import numpy as np

from gepard_train import console, files
from gepard_train.audio.codecs import load_codec
from gepard_train.audio.recogniser import Recogniser
from gepard_train.audio.similarity import SpeakerEncoder
from gepard_train.devices import choose_device
from gepard_train.errors import require
from gepard_train.model.sources import Source
from gepard_train.preference.config import DpoConfig
from gepard_train.preference.workspace import Rollout, Score, Workspace
from gepard_train.settings import differences

_BATCH = 16
_SHORTEST_TO_COMPARE = 0.2


class Scorer:
    """Making one loads the judges and the codec, so `dpo` makes it before it samples."""

    def __init__(self, config: DpoConfig, source: Source, workspace: Workspace) -> None:
        judges, device = config.judges, choose_device(config.device)
        language = judges.language or source.config.language or "en"
        self._workspace, self._identity = workspace, {"judges": judges.model_dump() | {"language": language}}
        if len(workspace.missing("scores")) < len(workspace.chunks):
            changes = differences(files.read_json(workspace.judges_file), self._identity)
            require(
                not changes,
                f"The scores in {workspace.out} come from other judges: {'; '.join(changes)}. Restore that, or "
                f"delete {workspace.judges_file.parent} to score again.",
            )
        if workspace.missing("scores"):
            self._codec = load_codec(source.config.codec_id, str(device))
            self._recogniser = Recogniser(judges.recogniser, language, device)
            self._speakers = SpeakerEncoder(judges.speaker, device) if judges.speaker and workspace.voices else None
            self._voice_embedding = cache(self._embed_voice)

    def _embed_voice(self, voice: int) -> np.ndarray:
        """Through the codec like the rollouts, so that its colouring is not counted against them."""
        assert self._speakers is not None
        return self._speakers.embed(self._codec.decode(self._workspace.voices[voice]))

    def _similarity(self, rollout: Rollout, audio: np.ndarray) -> float | None:
        voice = self._workspace.groups[rollout.group].voice
        if self._speakers is None or voice is None or rollout.seconds < _SHORTEST_TO_COMPARE:
            return None
        return float(self._speakers.embed(audio) @ self._voice_embedding(voice))

    def _scores(self, batch: list[Rollout]) -> list[Score]:
        audio = [self._codec.decode(rollout.codes) for rollout in batch]
        return list(map(Score, self._recogniser.transcribe(audio, _BATCH), map(self._similarity, batch, audio)))

    def score(self) -> None:
        workspace, size = self._workspace, self._workspace.plan["settings"]["sample"]["rollouts"]
        chunks = workspace.missing("scores")
        require(not workspace.missing("rollouts"), f"Sampling in {workspace.out} is unfinished. Run dpo-sample again.")
        if not chunks:
            return
        files.write_json(workspace.judges_file, self._identity)
        total, left = len(workspace.groups) * size, sum(len(workspace.groups_in(chunk)) for chunk in chunks) * size
        with console.progress("scoring", total, "rollouts", total - left) as bar:
            for chunk in chunks:
                rollouts, scores = workspace.rollouts(chunk), []
                for start in range(0, len(rollouts), _BATCH):
                    scores += self._scores(rollouts[start : start + _BATCH])
                    bar.update(len(scores) - start)
                workspace.write_scores(chunk, scores)
