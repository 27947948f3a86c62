"""Does the device compute what a CPU does?"""

import json
from typing import Any

import numpy as np
import torch

from gpu_check.runner import ROOT, Setting, Skipped

GOLDEN = ROOT / "tests/golden"


def device(setting: Setting) -> dict[str, Any]:
    from gepard_train.devices import choose_device, compute_dtype, described, gpus

    usable, fault = gpus()
    assert not fault, fault
    assert usable or setting.is_small, "torch sees no GPU. --small runs the checks on a CPU."
    place = choose_device()
    figures = {"device": described(place, compute_dtype(place)), "gpus": len(usable), "torch": str(torch.__version__)}
    if usable:
        figures |= {"cuda": torch.version.cuda, "memory_gb": torch.cuda.get_device_properties(place).total_memory / 1e9}
    return figures


@torch.no_grad()
def golden(setting: Setting) -> dict[str, Any]:
    """The outputs of the model's own trainer, in fp32."""
    from safetensors.torch import load_file

    import gepard_train
    from gepard_train.model.sequence import Row, pack

    expected = json.loads((GOLDEN / "cases.json").read_text(encoding="utf-8"))
    tensors = load_file(GOLDEN / "cases.safetensors")
    voice = gepard_train.load(GOLDEN / "checkpoint")
    errors = []
    for case in expected["cases"]:
        name = case["name"]
        reference = None if case["uses_null_prefix"] else tensors[f"{name}.reference_codes"].numpy()
        packed = pack([Row(case["prompt_ids"], tensors[f"{name}.codes"].numpy())], 8, voice.model.device)
        logits = voice.model.decoder(packed, voice.prefix(reference)[None]).codes[:-1].cpu()
        errors.append((logits - tensors[f"{name}.code_logits"]).abs().max().item())
        for kind, scale in (("greedy", 1), ("greedy_guided", expected["guidance"]["scale"])):
            codes = voice.generate(case["text"], reference, 0, scale, expected["guidance"]["frames"], 24).codes
            assert torch.equal(codes, tensors[f"{name}.{kind}"].long()), f"the {kind} frames of '{name}' differ"
    assert max(errors) < 1e-3, f"logits differ by {max(errors):.2g}"
    return {"largest_logit_error": max(errors)}


def attention(setting: Setting) -> dict[str, Any]:
    """Variable-length flash attention against attention clip by clip, gradients included, at full size."""
    from gepard_train.devices import choose_device, compute_dtype
    from gepard_train.model.attention import all_at_once, flash_agrees

    place = choose_device()
    dtype = compute_dtype(place)
    if place.type != "cuda" or dtype != torch.bfloat16:
        raise Skipped("flash attention needs a GPU with bf16")
    all_at_once([3, 5], *(torch.ones(1, heads, 8, 256, device=place, dtype=dtype) for heads in (8, 2, 2)))
    assert flash_agrees(place, dtype, 8, 2, 256), "it differs from the plain kernel, and so training will not use it"
    return {"is_used": True}


@torch.no_grad()
def half_precision(setting: Setting) -> dict[str, Any]:
    """Packed clips as training computes them, against each clip alone in fp32 on the CPU."""
    from gepard_train import fsq
    from gepard_train.devices import autocast, choose_device
    from gepard_train.model.loading import load_model
    from gepard_train.model.sequence import Row, pack
    from gepard_train.model.sources import find_checkpoint
    from gpu_check.material import half_dtype, relative_error, workload

    model = load_model(find_checkpoint(workload(setting).checkpoint)).eval()
    rng = np.random.default_rng(0)
    rows = [Row([5, 6, 7], rng.integers(0, fsq.LEVELS, (frames, fsq.CHANNELS))) for frames in (40, 1, 77)]

    def logits(some: list[Row]) -> torch.Tensor:
        prefixes = model.voice([row.codes for row in some]).prefixes
        return model.decoder(pack(some, model.config.slots, model.device), prefixes).codes

    plain = torch.cat([logits([row]) for row in rows])
    model.to(choose_device())
    whole = relative_error(logits(rows), plain)
    with autocast(model.device, half_dtype()):
        half = relative_error(logits(rows), plain)
    assert whole < 1e-3 and half < 0.05, f"relative errors of {whole:.2g} in fp32, and {half:.2g} in half precision"
    return {"error_in_fp32": whole, "error_in_half_precision": half}
