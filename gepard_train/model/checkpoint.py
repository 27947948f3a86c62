"""The published checkpoint format, and the translation between its tensor names and ours."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from gepard_train import fsq
from gepard_train.errors import GepardError, first_line, require, some
from gepard_train.model.config import LEFTOVERS, WEIGHTS_FILE, GepardConfig, write_config
from gepard_train.model.gepard import Gepard
from gepard_train.model.tokenizer import TextTokenizer

_RENAMED = {
    "decoder.backbone.": "model.",
    "decoder.frames.projection.": "audio_embed_proj.",
    "decoder.frames.scale": "audio_embed_scale",
    "decoder.stop_head.": "stop_head.",
    "voice.": "",
}
_FUSED = {
    "decoder.frames.tables.weight": "audio_embeddings.{}.weight",
    "decoder.code_heads.weight": "codebook_heads.{}.weight",
    "decoder.code_heads.bias": "codebook_heads.{}.bias",
}


def published_names(name: str) -> list[str]:
    """What one of our tensors is called on disk: one name, or 32 for a fused one."""
    if name in _FUSED:
        return [_FUSED[name].format(channel) for channel in range(fsq.CHANNELS)]
    ours = next(prefix for prefix in _RENAMED if name.startswith(prefix))
    return [_RENAMED[ours] + name.removeprefix(ours)]


def to_published(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    published: dict[str, Tensor] = {}
    for name, tensor in state.items():
        parts = [part.clone() for part in tensor.split(list(fsq.LEVELS))] if name in _FUSED else [tensor]
        published.update(zip(published_names(name), parts, strict=True))
    return published


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Memory-mapped, so that nothing is read until it is used."""
    require(path.is_file(), f"{path} is missing. Copy or download the checkpoint again.")
    try:
        return load_file(path)
    except SafetensorError as error:
        raise GepardError(f"{path} is damaged or cut off ({first_line(error)}). Copy or download it again.") from error


def write_tensors(tensors: Mapping[str, Tensor], path: Path) -> None:
    try:
        save_file({name: tensor.detach().contiguous() for name, tensor in tensors.items()}, path, {"format": "pt"})
    except SafetensorError as error:
        raise GepardError(f"{path} could not be written ({first_line(error)}). Free some disk space.") from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes it private, which a server cannot read.


def checked(tensors: Mapping[str, Tensor], expected: Mapping[str, Tensor], origin: Path) -> dict[str, Tensor]:
    """`tensors`, if they are exactly the `expected` ones."""
    found = {name: torch.atleast_1d(tensor) for name, tensor in tensors.items() if not name.startswith(LEFTOVERS)}
    fix = "The weights and their config do not belong together, or the file was edited. Get the checkpoint again."
    missing, unknown = sorted(expected.keys() - found.keys()), sorted(found.keys() - expected.keys())
    require(not missing, f"{origin} lacks the tensors {some(missing)}. {fix}")
    require(not unknown, f"{origin} has unknown tensors: {some(unknown)}. {fix}")
    for name, tensor in expected.items():
        shape = list(found[name].shape)
        require(shape == list(tensor.shape), f"{origin}: {name} has shape {shape}, not {list(tensor.shape)}. {fix}")
    return found


def skeleton(config: GepardConfig, tokenizer: TextTokenizer, published: Mapping[str, Tensor]) -> Gepard:
    """A model without weights, with a contrastive head if the tensors hold one."""
    model = Gepard.without_weights(config, tokenizer)
    if "supcon_head.fc2.weight" in published:
        out, hidden = published["supcon_head.fc2.weight"].shape
        with torch.device("meta"):
            model.voice.add_contrast_head(hidden, out)
    return model


def from_published(
    config: GepardConfig, tokenizer: TextTokenizer, published: Mapping[str, Tensor], origin: Path, widens: bool = True
) -> Gepard:
    """The model on the CPU, in fp32. Without `widens`, the layers' matrices and the text table stay as stored."""
    model = skeleton(config, tokenizer, published)
    state = model.state_dict()
    if not config.slots:
        published = {"null_prefix": torch.zeros(0, config.width), **published}
    found = checked(published, to_published(state), origin)
    for name in state:
        parts = [found[stored] for stored in published_names(name)]
        if not widens and name.startswith("decoder.backbone.") and parts[0].ndim == 2:
            state[name] = parts[0]  # Still mapped, so the table's unused rows are never read.
        else:
            state[name] = torch.cat(parts).float() if len(parts) > 1 else parts[0].to(torch.float32, copy=True)
    model.load_state_dict(state, assign=True)
    return model.eval()


def write_description(model: Gepard, folder: Path) -> None:
    """Everything but the weights."""
    write_config(model.config, folder)
    model.tokenizer.save(folder)


def write_checkpoint(model: Gepard, folder: Path, dtype: str | None = None) -> None:
    dtype = dtype or model.config.dtype
    write_config(replace(model.config, dtype=dtype), folder)
    model.tokenizer.save(folder)
    tensors = to_published(model.state_dict())
    write_tensors(
        {name: tensor.to("cpu", getattr(torch, dtype)) for name, tensor in tensors.items()}, folder / WEIGHTS_FILE
    )
