"""The same few prompts, spoken at every validation, so that speech that rushes or never stops is seen early."""

import copy
from typing import Any

import numpy as np
import torch

from gepard_train import console, files
from gepard_train.audio.codecs import Codec, load_codec
from gepard_train.audio.writing import write_wav
from gepard_train.errors import GepardError, first_line
from gepard_train.fsq import FRAME_RATE
from gepard_train.synthesis.api import Synthesiser, default_cap
from gepard_train.synthesis.config import Sampling
from gepard_train.synthesis.decoding import DecodeLoop, Request
from gepard_train.training.objective import Job, Prompt
from gepard_train.training.ranks import Ranks, whole

FOLDER, PROMPTS_FILE = "previews", "prompts.json"


class Previews:
    """Make it before the model is sharded."""

    def __init__(self, job: Job, prompts: list[Prompt], ranks: Ranks) -> None:
        self._job, self._prompts, self._ranks = job, prompts, ranks
        if not prompts or not ranks.is_first:
            return
        # Sharded ranks would have to decode in lockstep, so the first one speaks alone, with a whole copy.
        self._synthesiser = Synthesiser(job.model if ranks.count == 1 else copy.deepcopy(job.model).eval())
        files.write_json(job.out / FOLDER / PROMPTS_FILE, {"texts": [prompt.text for prompt in prompts]})
        self._codec: Codec | None = None
        try:
            self._codec = load_codec(job.model.config.codec_id)  # On the CPU, to leave the GPU to training.
        except GepardError as error:
            console.say(f"Previews will be measured but not saved as audio. {error}")

    @torch.no_grad()
    def _gather_weights(self) -> None:
        own = dict(self._synthesiser.model.named_parameters()) if self._ranks.is_first else {}
        for name, parameter in self._job.model.named_parameters():
            if parameter.requires_grad:
                gathered = whole(parameter)
                if own:
                    own[name].copy_(gathered)

    def speak(self, step: int) -> dict[str, Any]:
        if self._prompts and self._ranks.count > 1:
            self._gather_weights()
        if not self._prompts or not self._ranks.is_first:
            return {}
        try:
            return self._speak(step)
        except (GepardError, RuntimeError) as error:  # No preview is worth the run. Broken weights show in the loss.
            console.say(f"No previews at step {step}: {first_line(error)}.")
            return {}

    def _speak(self, step: int) -> dict[str, Any]:
        voice = self._synthesiser
        voice.model.to(self._ranks.device)
        requests = [
            Request(
                voice.prompt(prompt.text, prompt.language),
                voice.prefix(prompt.reference),
                Sampling(),
                default_cap(prompt.text),
                np.random.default_rng(number),
            )
            for number, prompt in enumerate(self._prompts)
        ]
        list(DecodeLoop(voice.model, len(requests), self._ranks.bf16).run(requests))
        if self._codec:
            for number, request in enumerate(requests):
                write_wav(self._job.out / FOLDER / f"step-{step}-{number}.wav", self._codec.decode(request.codes))
        return {
            "preview_seconds": float(np.mean([len(request.frames) for request in requests])) / FRAME_RATE,
            "preview_stop_rate": float(np.mean([request.stopped for request in requests])),
        }
