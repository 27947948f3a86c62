"""From a checkpoint of any kind to a model in memory."""

import torch
from torch import Tensor

from gepard_train.model import lora, shards
from gepard_train.model.checkpoint import WEIGHTS_FILE, checked, from_published, read_tensors, to_published
from gepard_train.model.gepard import Gepard
from gepard_train.model.sources import BASE_FILE, Source
from gepard_train.model.tokenizer import TextTokenizer

# Beside an adapter: whole tensors that were trained with it, such as DPO's stop head.
TRAINED_FILE = "trained.safetensors"


def stored_tensors(source: Source) -> dict[str, Tensor]:
    """Under their published names. For an adapter, only what it trained."""
    folder = source.folder
    if (folder / shards.STATE_FILE).is_file():
        shards.check_sound(folder)
        return to_published(shards.ShardReader(folder).weights())
    if (folder / BASE_FILE).is_file():
        return lora.from_peft_names(read_tensors(folder / lora.WEIGHTS_FILE)) | read_tensors(folder / TRAINED_FILE)
    return read_tensors(folder / WEIGHTS_FILE)


def load_adapted(source: Source, base: str | None = None) -> Gepard:
    """The model as training had it: adapters, if any, are attached and not yet folded in."""
    tensors = stored_tensors(source)
    if not (source.folder / BASE_FILE).is_file():
        return from_published(source.config, TextTokenizer.read(source.folder), tensors, source.folder)
    model = load_model(source.base(base))
    model.config = source.config
    lora.attach(model, lora.read_peft_config(source.folder))
    own = to_published(model.state_dict())  # These share the model's memory; fused tensors are never trained here.
    expected = {name: tensor for name, tensor in own.items() if ".lora_" in name or name in tensors}
    with torch.no_grad():
        for name, tensor in checked(tensors, expected, source.folder).items():
            expected[name].copy_(tensor)
    return model.eval()


def load_model(source: Source, base: str | None = None) -> Gepard:
    """In fp32 on the CPU, with any adapter folded in."""
    model = load_adapted(source, base)
    if lora.attached_config(model):
        lora.fold_in(model)
    return model
