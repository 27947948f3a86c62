"""`generate(model, prompts)`: the one way in which training, DPO and evaluation have a model speak."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from gepard_train import fsq
from gepard_train.synthesis.api import BATCH_SIZE, Synthesiser
from gepard_train.synthesis.config import Sampling
from gepard_train.synthesis.inputs import Speaker
from gepard_train.synthesis.request import Request
from gepard_train.synthesis.voices import ReferenceVoice
from gepard_train.text.sounds import Term


@dataclass(frozen=True, eq=False)
class Prompt:
    text: str
    # What the model clones, and what the judges compare the sample with. None is the default voice.
    voice: ReferenceVoice | None = None
    # Two models that get the same seed get the same noise, so their samples can be compared in pairs.
    seed: tuple[int, ...] = (0,)
    sampling: Sampling = Sampling()
    # The tag before the text. None is the model's own, and "" is no tag.
    language: str | None = None
    # If false, the default voice speaks, and `voice` is only compared with it.
    clones: bool = True
    # If false, an enrolled or carried voice is cloned from the clip that it holds, as any other model would have to.
    uses_enrolment: bool = True
    # Those of the user's terms that the text holds.
    terms: tuple[Term, ...] = ()


@dataclass(frozen=True, eq=False)
class Sample:
    prompt: Prompt
    codes: np.ndarray  # [T, 32]
    stopped: bool = True  # False if it was cut off at the cap.
    # In one copy of the text, with its language tag, as the repetition thresholds count them.
    text_tokens: int = 0
    # For a person's speech, the judges hear this file in place of the codes.
    recording: Path | None = None

    @property
    def seconds(self) -> float:
        return len(self.codes) / fsq.FRAME_RATE


def prefix_for(model: Synthesiser, prompt: Prompt) -> Tensor:
    voice = prompt.voice if prompt.clones else None
    if voice and voice.enrolled and prompt.uses_enrolment:
        return model.enrolled_prefix(voice.enrolled)
    if voice and voice.is_carried and prompt.uses_enrolment:
        return model.reference_prefix(Speaker(voice.name))
    return model.prefix(voice.codes if voice else None)


def generate(model: Synthesiser, prompts: Iterable[Prompt], batch_size: int = BATCH_SIZE) -> Iterator[Sample]:
    """Yields a sample for each prompt, in their order. Prompts are read as room comes free in the batch."""
    end_of_text = model.model.config.special_tokens.end_of_text
    # Prompts with the same text and voice share these two objects, and so one prefill.
    prefixes: dict[tuple[ReferenceVoice | None, bool], Tensor] = {}
    started: deque[tuple[Prompt, Request]] = deque()

    def requests() -> Iterator[Request]:
        for prompt in prompts:
            spoken = model.spoken(prompt.text, prompt.language)
            cloned = (prompt.voice if prompt.clones else None, prompt.uses_enrolment)
            if cloned not in prefixes:
                prefixes[cloned] = prefix_for(model, prompt)
            request = model.request(spoken, prefixes[cloned], prompt.sampling, prompt.seed, prompt.language)
            started.append((prompt, request))
            yield request

    loop = model.decode_loop(batch_size)
    for _ in loop.run(requests()):
        while started and started[0][1].is_finished:
            prompt, request = started.popleft()
            yield Sample(prompt, request.codes, request.stopped, list(request.prompt).index(end_of_text) - 1)
