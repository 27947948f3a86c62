"""Runs in vLLM-Omni's environment, where this package may be absent: `python -m omni_probe JOB.json`.

It speaks the job's texts greedily, all at once, and writes the frames beside the job. The codec is replaced by one
whose "samples" are the codes, since Omni returns only audio. The rest, prompt included, is Omni's own code.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

CHANNELS = 32
_FOLDER_VARIABLE = "GEPARD_PROBE_FOLDER"
_ON_CPU = {"devices": "cpu", "async_scheduling": False, "compilation_config": {"custom_ops": ["none"]}}


def _instrument() -> None:
    import torch
    from vllm_omni.model_executor.models.gepard import gepard_talker, nanocodec

    talker, codec = gepard_talker.GepardTalkerForConditionalGeneration, nanocodec.NanoCodec
    load_weights, sample_frame = talker.load_weights, talker._sample_frame
    account: dict[str, Any] = {"largest_batch": 0}

    def record(**facts: Any) -> None:
        account.update(facts)
        Path(os.environ[_FOLDER_VARIABLE], "account.json").write_text(json.dumps(account))

    def load_and_account(model: Any, weights: Any) -> Any:
        # vLLM takes any linear layer or table for loaded, so only a value that the file must replace can tell.
        own = {name: tensor for name, tensor in model.named_parameters() if "lm_head" not in name}  # Never run.
        own["audio_embed_scale"] = model.audio_embed_scale
        for tensor in own.values():
            tensor.data.fill_(torch.nan)
        loaded = load_weights(model, weights)
        unloaded = [name for name, tensor in own.items() if tensor.isnan().any()]
        record(parameters=sum(tensor.numel() for tensor in own.values()), unloaded=unloaded)
        return loaded

    def sample_and_count(model: Any, hidden: Any, *others: Any) -> Any:
        if len(hidden) > account["largest_batch"]:
            record(largest_batch=len(hidden))
        return sample_frame(model, hidden, *others)

    talker.load_weights, talker._sample_frame = load_and_account, sample_and_count
    codec.is_loaded = True
    codec.decode_from_codes = lambda _, codes, lengths: codes.transpose(1, 2).flatten(1).float()


def __getattr__(name: str) -> type:
    """vLLM's worker looks up its `worker_extension_cls` before it loads the model, and in that model's process."""
    if name != "Extension":
        raise AttributeError(name)
    _instrument()
    return type(name, (), {})


def _deploy_config(job: dict[str, Any], folder: Path) -> Path:
    import vllm_omni
    import yaml
    from vllm.platforms import current_platform

    deploy = yaml.safe_load((Path(vllm_omni.__file__).parent / "deploy" / "gepard.yaml").read_text())
    deploy["dtype"] = job["dtype"]
    stage = deploy["stages"][0]
    stage |= {"worker_extension_cls": "omni_probe.Extension", "max_model_len": job["positions"]}
    # Omni corrupts a request that it preempts, so the cache must hold them all.
    stage |= {"kv_cache_memory_bytes": job["cache_bytes"], "block_size": 32, "gpu_memory_utilization": 0.1}
    stage |= _ON_CPU if current_platform.is_cpu() else {}
    stage["default_sampling_params"]["max_tokens"] = job["max_frames"]
    (folder / "deploy.yaml").write_text(yaml.safe_dump(deploy))
    return folder / "deploy.yaml"


def _speak(job: dict[str, Any], folder: Path) -> list[dict[str, Any]]:
    import torch
    from transformers import AutoTokenizer
    from vllm_omni import Omni
    from vllm_omni.engine.stage_engine_core_client import StageEngineCoreClientBase
    from vllm_omni.model_executor.models.gepard.configuration_gepard import GepardConfig
    from vllm_omni.model_executor.models.gepard.prompt import build_gepard_prompt_ids

    # Omni would connect to a public address to learn its own.
    StageEngineCoreClientBase._detect_local_ip = staticmethod(lambda: "127.0.0.1")
    config, tokenizer = GepardConfig.from_checkpoint(job["model"]), AutoTokenizer.from_pretrained(job["model"])
    text_ids = tokenizer(job["texts"], add_special_tokens=False)["input_ids"]
    prompts = [{"prompt_token_ids": build_gepard_prompt_ids(ids, config=config)} for ids in text_ids]
    engine = Omni(model=job["model"], deploy_config=str(_deploy_config(job, folder)), trust_remote_code=False)
    try:
        outputs = engine.generate(prompts, use_tqdm=False)
    finally:
        engine.close()
    spoken = []
    for output in sorted(outputs, key=lambda output: int(output.request_id.partition("_")[0])):
        audio = output.multimodal_output["audio"]
        codes = (torch.cat(audio) if isinstance(audio, list) else audio).reshape(-1, CHANNELS)
        spoken.append({"codes": codes.long().tolist(), "stopped": output.outputs[0].finish_reason == "stop"})
    return spoken


def main(path: Path) -> None:
    from importlib.metadata import version

    os.environ[_FOLDER_VARIABLE] = str(path.parent)
    spoken = _speak(json.loads(path.read_text()), path.parent)
    account = json.loads(path.with_name("account.json").read_text())
    path.with_name("result.json").write_text(json.dumps({"version": version("vllm-omni"), "spoken": spoken} | account))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
