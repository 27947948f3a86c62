"""The server's side of vLLM: requests in, frames out."""

import dataclasses
import importlib.metadata
import itertools
import json
import os
from typing import Any

import numpy as np
import torch

from gepard_train import fsq
from gepard_train.errors import GepardError, first_line, install_command, require, some, suggestion
from gepard_train.model.sources import Source
from gepard_train.serving import on_vllm
from gepard_train.serving.on_vllm import tokens
from gepard_train.synthesis.config import MAX_FRAMES, Sampling
from gepard_train.synthesis.request import Request

# An utterance has at most 320 bytes, and so as many tokens; the rest is for the slots, the tag and the markers.
_LONGEST_PROMPT = 512
_ENVIRONMENT = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "VLLM_LOGGING_LEVEL": "WARNING"}
_ENVIRONMENT["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"  # Looking for a GPU has woken CUDA, which a fork cannot use.


def _required_arguments(source: Source, handles: int) -> dict[str, Any]:
    backbone = source.config.backbone
    overrides = {
        "architectures": [on_vllm.ARCHITECTURE],
        "vocab_size": tokens.first_text_id(handles) + backbone["vocab_size"],
        "max_position_embeddings": max(backbone.get("max_position_embeddings", 0), _LONGEST_PROMPT + MAX_FRAMES),
        # As training read them. From a config.json that states them only once, vLLM would read others.
        "partial_rotary_factor": backbone["partial_rotary_factor"],
        "rope_parameters": backbone["rope_parameters"],
        tokens.HANDLES_KEY: handles,
    }
    return {
        "model": str(source.folder),
        "hf_overrides": overrides,
        "load_format": "safetensors",
        "generation_config": "vllm",
        "skip_tokenizer_init": True,
        "enable_prompt_embeds": True,
        "logits_processors": [f"{on_vllm.__name__}.sampler:FrameSampler"],
        "logprobs_mode": "processed_logits",
        "enable_prefix_caching": False,  # A released handle comes back with another frame.
        "async_scheduling": False,  # The sampler must know every earlier token.
        "speculative_config": None,
    }


def _start(arguments: dict[str, Any], required: dict[str, Any], given: dict[str, Any]) -> Any:
    clashes = given.keys() & required.keys()
    require(not clashes, f"vllm_args sets {some(sorted(clashes))}, which Gepard needs as it is. Leave that out.")
    require(
        any(one.module == on_vllm.__name__ for one in importlib.metadata.entry_points(group="vllm.general_plugins")),
        f"vLLM cannot find the Gepard plugin. To install it, {install_command('vllm')}",
    )
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    os.environ[tokens.SERVER_VARIABLE] = str(os.getpid())
    os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "0"  # The second runner takes no logits processors.
    from vllm import EngineArgs, LLMEngine

    known = [field.name for field in dataclasses.fields(EngineArgs)]
    for name in given:
        require(name in known, f"vllm_args: vLLM has no argument '{name}'.{suggestion(name, known)}")
    try:
        return LLMEngine.from_engine_args(EngineArgs(**arguments | given | required))
    except (ValueError, RuntimeError) as error:
        raise GepardError(f"vLLM did not start ({first_line(error)}). See its log above, and vllm_args=.") from error


class VllmEngine:
    def __init__(self, source: Source, slots: int, handles: int, arguments: dict[str, Any]) -> None:
        defaults = {
            "dtype": source.config.dtype,  # Left to itself, vLLM would halve a float32 export.
            "max_num_seqs": slots,
            "max_model_len": _LONGEST_PROMPT + min(MAX_FRAMES, handles),
            "gpu_memory_utilization": 0.7,  # The codec needs the rest.
            "disable_log_stats": True,
        }
        self.llm = _start(defaults, _required_arguments(source, handles), arguments)
        self.pool, self._numbers = tokens.HandlePool(handles), itertools.count()
        self._running: dict[str, tuple[Request, list[int]]] = {}
        # vLLM would end a longer request at its own limit, which is then the cap.
        self._longest = min(handles, self.llm.model_config.max_model_len)

    def __len__(self) -> int:
        return len(self._running)

    def check(self, sampling: Sampling) -> None:
        require(
            not sampling.is_guided, "cfg_scale: the vllm engine has no guidance. Leave it at 1, or use engine=torch."
        )
        require(
            (sampling.max_frames or 0) <= self._longest,
            f"max_frames: this server's vLLM holds at most {self._longest:,} frames. Ask for fewer.",
        )

    def _cap(self, request: Request) -> int:
        room = self.llm.model_config.max_model_len - len(request.prefix) - len(request.prompt)
        return min(request.max_frames, self.pool.size, room)

    def has_room(self, request: Request) -> bool:
        return self._cap(request) <= self.pool.free

    def add(self, request: Request) -> None:
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        request.max_frames = self._cap(request)
        require(request.max_frames > 0, "The prompt is longer than vLLM's max_model_len. Raise it in vllm_args.")
        name, handles = str(next(self._numbers)), self.pool.take(request.max_frames)
        self._running[name] = request, handles
        settings = {
            "sampling": request.sampling.model_dump(include=set(Sampling.model_fields)),
            "rng": request.rng.bit_generator.state,
            "handles": handles,
        }
        params = SamplingParams(
            temperature=0,  # FrameSampler has chosen by the time that vLLM does.
            max_tokens=request.max_frames,
            stop_token_ids=[tokens.STOP, tokens.FAULT],
            ignore_eos=True,
            logprobs=tokens.REPORTED,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
            extra_args={tokens.SETTINGS_KEY: json.dumps(settings)},  # As text: the generator's state has 128 bits.
        )
        self.llm.add_request(name, self._prompt(request), params)

    def _prompt(self, request: Request) -> dict[str, Any]:
        from vllm.inputs.engine import embeds_input, tokens_input

        slots, first_text = len(request.prefix), tokens.first_text_id(self.pool.size)
        ids = [first_text] * slots + [first_text + token for token in request.prompt]
        if not slots:
            return tokens_input(ids)
        embeddings = torch.zeros(len(ids), request.prefix.shape[1], dtype=self.llm.model_config.dtype)
        embeddings[:slots] = request.prefix
        is_text = [position >= slots for position in range(len(ids))]
        return embeds_input(embeddings, prompt_token_ids=ids, is_token_ids=is_text)

    def cancel(self, request: Request) -> None:
        for name in [name for name, (running, _) in self._running.items() if running is request]:
            # vLLM takes this before any later request, so the next owner's frames are written after the last of these.
            self.llm.abort_request([name])
            self.pool.release(self._running.pop(name)[1])

    def step(self) -> list[Request]:
        stepped = []
        for output in self.llm.step() if self._running else []:
            request, handles = self._running[output.request_id]
            (news,) = output.outputs
            for token, scores in zip(news.token_ids, news.logprobs or [], strict=True):
                require(token != tokens.FAULT, "The model's outputs are not numbers. Use an earlier checkpoint.")
                request.stopped = token == tokens.STOP
                if not request.stopped:
                    require(token == tokens.FIRST_HANDLE + handles[len(request.frames)], "vLLM mixed up its requests.")
                    packed = np.array([[round(scores[group].logprob)] for group in range(fsq.GROUPS)])
                    request.frames.append(fsq.unfold(packed)[0])
            require(output.finished == request.is_finished, f"vLLM ended a request early ({news.finish_reason}).")
            if output.finished:
                self.pool.release(self._running.pop(output.request_id)[1])
            stepped.append(request)
        return stepped

    def reset(self) -> None:
        running, self._running, self.pool = list(self._running), {}, tokens.HandlePool(self.pool.size)
        self.llm.abort_request(running)
        self.llm.reset_prefix_cache()  # There is none, but the call raises if vLLM's own process has died.

    def close(self) -> None:
        self.llm.engine_core.shutdown()
