"""From a checkpoint of any kind to a model in memory."""

import hashlib
from collections.abc import Mapping
from typing import Any

import peft
import torch
from torch import Tensor

from gepard_train.devices import halve_frozen_matrices, without_fp16
from gepard_train.errors import require, some
from gepard_train.model import lora, shards, speakers, upstream
from gepard_train.model.checkpoint import checked, from_published, read_tensors, to_published
from gepard_train.model.config import WEIGHTS_FILE
from gepard_train.model.cpu_matrices import arrange_frozen_matrices
from gepard_train.model.default_voice import DefaultVoice, voice_of
from gepard_train.model.gepard import Gepard
from gepard_train.model.sources import BASE_FILE, STATE_FILE, Source
from gepard_train.model.tokenizer import TextTokenizer

# Beside an adapter: whole tensors that were trained with it, such as DPO's stop head.
TRAINED_FILE = "trained.safetensors"
_FINGERPRINTED_ROWS = 16


def stored_tensors(source: Source) -> dict[str, Tensor]:
    """Under their published names. For an adapter, only what it trained."""
    folder = source.folder
    if (folder / STATE_FILE).is_file():
        shards.check_sound(folder)
        return to_published(shards.ShardReader(folder).weights())
    if (folder / BASE_FILE).is_file():
        return lora.from_peft_names(read_tensors(folder / lora.WEIGHTS_FILE)) | read_tensors(folder / TRAINED_FILE)
    return read_tensors(folder / WEIGHTS_FILE)


@torch.no_grad()
def _fill_adapters(model: Gepard, tensors: Mapping[str, Tensor], source: Source) -> Gepard:
    own = to_published(model.state_dict())  # These share the model's memory; fused tensors are never trained here.
    expected = {name: tensor for name, tensor in own.items() if ".lora_" in name or name in tensors}
    for name, tensor in checked(tensors, expected, source.folder).items():
        expected[name].copy_(tensor)
    return model.eval()


def _load_upstream(source: Source, parent: Source) -> Gepard:
    settings, parents = upstream.read_settings(source.folder), stored_tensors(parent)
    whole, adapters, modules = upstream.split(stored_tensors(source))
    for name in (f"{module}.weight" for module in modules):
        require(name in whole, f"{source.folder / WEIGHTS_FILE} lacks the frozen {name}. Copy the checkpoint again.")
        # Training may have held the weights in bf16, whatever the parent was saved in.
        require(
            name in parents and torch.equal(whole[name].bfloat16(), parents[name].bfloat16()),
            f"{source.name} was not trained on {parent.name}: their frozen {name} differ. Run `gepard-train merge` "
            "with base= naming the checkpoint that it was trained on, with its @revision if it is on the Hub.",
        )
    ranks = {len(tensor) for name, tensor in adapters.items() if ".lora_A." in name and tensor.ndim}
    require(
        ranks == {settings.rank},
        f"The adapters in {source.name} have rank {some(sorted(ranks))}, but its metadata says {settings.rank}, so "
        "its alpha cannot be trusted either. Restore the training_metadata.json that was saved with the weights.",
    )
    model = from_published(source.config_on(parent), TextTokenizer.read(parent.folder), whole, source.folder)
    targets = [module.removeprefix("model.") for module in modules]
    linears = {name for name, module in model.decoder.backbone.named_modules() if isinstance(module, torch.nn.Linear)}
    require(
        linears.issuperset(targets),
        f"{source.name} adapts {some(sorted(set(targets) - linears))}. Only the backbone's projections are supported.",
    )
    alpha: Any = settings.alpha
    lora.attach(model, peft.LoraConfig(r=settings.rank, lora_alpha=alpha, target_modules=targets))
    return _fill_adapters(model, adapters, source)


def load_adapted(source: Source, base: str | None = None, widens: bool = True) -> Gepard:
    """The model as training had it: adapters, if any, are attached and not yet folded in."""
    if source.is_upstream_lora:
        return _load_upstream(source, source.base(base))
    tensors = stored_tensors(source)
    if source.is_adapter:
        model = load_model(source.base(base))
        added = source.config.special_tokens.tokeniser_length - model.config.special_tokens.tokeniser_length
        model.config = source.config
        model.tokenizer = TextTokenizer.read(source.folder)
        lora.attach(model, lora.read_peft_config(source.folder))
        lora.train_last_tokens(model, added)
        _fill_adapters(model, tensors, source)
    else:
        model = from_published(source.config, TextTokenizer.read(source.folder), tensors, source.folder, widens)
    if not source.is_merged:
        speakers.carry(model, speakers.read_references(source.folder))
    return model


@torch.no_grad()
def bake(model: Gepard, voice: DefaultVoice) -> None:
    """Makes it the voice that speaks when no reference is given."""
    prefix = torch.from_numpy(voice.enrolled.prefix) if voice.enrolled else model.voice([voice.codes]).prefixes[0]
    model.voice.null_prefix.copy_(prefix)


def decoder_fingerprint(model: Gepard) -> str:
    """It outlasts an export in another type, or with another default voice, and changes with any training.

    Training changes every row of a matrix that it changes at all, so a few rows of each tell enough.
    """
    digest = hashlib.sha256()
    for _, tensor in sorted(model.decoder.state_dict().items()):
        digest.update(tensor[:_FINGERPRINTED_ROWS].bfloat16().float().numpy().tobytes())
    return digest.hexdigest()[:32]


def load_model(source: Source, base: str | None = None, strength: float = 1.0, widens: bool = True) -> Gepard:
    """In fp32 on the CPU, as its export would be: with any adapter folded in, and its run's voice as the default."""
    model = load_adapted(source, base, widens)
    lora.scale(model, strength)
    if voice := voice_of(source):
        bake(model, voice)
    if lora.attached_config(model):
        lora.fold_in(model)
    model.decoder_fingerprint = decoder_fingerprint(model)
    return model


def load_to_speak(source: Source, device: torch.device, dtype: torch.dtype, strength: float = 1.0) -> Gepard:
    """In a half precision the matrices are held in it, and only an adapter's base is ever in fp32 on the way."""
    dtype = without_fp16(dtype)
    model = load_model(source, strength=strength, widens=dtype == torch.float32)
    if dtype != torch.float32:
        halve_frozen_matrices(model.decoder.requires_grad_(False), dtype)
    if device.type == "cpu" and dtype == torch.bfloat16:
        arrange_frozen_matrices(model.decoder.backbone)
    return model.to(device)
