"""What makes a run faster or smaller, and leaves its result alone."""

import os
import shutil
from pathlib import Path

import torch
from torch import Tensor, nn

from gepard_train import console
from gepard_train.devices import halve_frozen_matrices, keep_freed_memory
from gepard_train.errors import first_line
from gepard_train.model import lora, shards, text_rows
from gepard_train.model.cpu_matrices import arrange_frozen_matrices
from gepard_train.training.job import Job, pass_size
from gepard_train.training.ranks import Ranks

# Compiling takes about a minute, and this much work takes a few cores about five.
_FLOPS_THAT_REPAY_COMPILING = 1e14
# A pass holds at least one clip, so a budget under a long clip's frames saves nothing more.
_SMALLEST_PASS = 512


@torch.library.custom_op("gepard_train::draw_", mutates_args=["draws"])
def _draw(draws: Tensor) -> None:
    """Cuts each random number in four. As an operator it stays in a compiled layer, which `random_` would split."""
    flat = draws.view(-1)
    whole = len(flat) - len(flat) % 4
    flat[:whole].view(torch.int64).random_(-(2**63), None)
    flat[whole:].random_(-(2**15), None)


class QuickDropout(nn.Dropout):
    """On a CPU, drawing torch's masks takes a tenth of a LoRA step."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return input
        draws = torch.empty(input.shape, dtype=torch.int16)
        _draw(draws)
        return input * (draws >= round(self.p * 2**16) - 2**15) / (1 - self.p)


def keep_used_text_rows(job: Job, ranks: Ranks, saved: Path | None) -> None:
    """A resumed run keeps the table as it began."""
    backbone, stored_ids = job.model.decoder.backbone, shards.WEIGHTS + text_rows.IDS
    if saved:
        reader = shards.ShardReader(saved)
        ids = reader.rows(stored_ids) if stored_ids in reader else None
    elif backbone.embed_tokens.weight.requires_grad and not job.trainer.weight_decay:
        ids = torch.tensor(sorted(set().union(*ranks.gathered(job.objective.token_ids()))))
    else:
        ids = None
    if ids is not None:
        backbone.set_submodule("embed_tokens", text_rows.UsedRows(backbone.embed_tokens.weight, ids, ranks.count > 1))


def compiles(job: Job, ranks: Ranks, flops: float) -> bool:
    """`flops` is a rank's work in the whole run, so that resuming decides the same."""
    if job.trainer.compile != "auto":
        return job.trainer.compile == "true"
    # No GPU has run it, so there it has to be asked for.
    if ranks.device.type != "cpu" or flops <= _FLOPS_THAT_REPAY_COMPILING:
        return False
    has_compiler = shutil.which(os.environ.get("CXX", "g++")) is not None
    if not has_compiler:
        console.say("A run this long is faster when compiled, but there is no C++ compiler. Install g++ to get that.")
    return has_compiler


def _compiler_works(device: torch.device) -> bool:
    """It needs a C++ compiler or Triton, and either may be missing or broken."""
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.zeros(8, device=device))
    except RuntimeError as error:
        console.say(f"torch.compile does not work here ({first_line(error)}). Training goes on without it.")
        return False
    return True


def speed_up(job: Job, ranks: Ranks, compiled: bool) -> None:
    """Before the model is placed."""
    decoder = job.model.decoder
    # Sharding casts them as it gathers. A run in fp16 speaks in fp32, and so needs them whole.
    if ranks.dtype == torch.bfloat16 and ranks.count == 1 and lora.attached_config(job.model):
        halve_frozen_matrices(decoder, ranks.dtype)
        if ranks.device.type == "cpu":
            arrange_frozen_matrices(decoder.backbone)
    if compiled and _compiler_works(ranks.device):
        for layer in decoder.backbone.layers:
            layer.forward = torch.compile(layer.forward, dynamic=True)
    if ranks.device.type == "cpu":
        keep_freed_memory()
        for name, module in list(decoder.named_modules()):
            if type(module) is nn.Dropout:
                decoder.set_submodule(name, QuickDropout(module.p))


def use_less_memory(job: Job, ranks: Ranks) -> bool:
    """Halves the pass, and at the smallest one recomputes the layers. False if nothing is left to try."""
    if (size := pass_size(job.model, ranks)) > _SMALLEST_PASS:
        ranks.frame_budget = max(size // 2, _SMALLEST_PASS)
        console.say(f"Memory ran out, so the run goes on with trainer.frame_budget={ranks.frame_budget}.")
    elif not job.model.decoder.backbone.is_gradient_checkpointing:
        ranks.recompute_layers(job.model)
        console.say("Memory ran out, so the run goes on with trainer.activation_checkpointing=true.")
    else:
        return False
    return True
