"""A model that has never heard speech."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import Qwen3_5TextConfig

from gepard_train import files, hub
from gepard_train.errors import require
from gepard_train.model.checkpoint import checked, read_tensors
from gepard_train.model.config import GepardConfig, servable_backbone
from gepard_train.model.gepard import Gepard
from gepard_train.model.phonemes import Sound, phoneme_tokenizer
from gepard_train.model.recipe import ModelConfig
from gepard_train.model.tokenizer import TextTokenizer, train_tokenizer, with_markers

_SIZES = {
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "mlp_width": "intermediate_size",
    "vocabulary": "vocab_size",
}


def _backbone_config(settings: ModelConfig, folder: Path | None) -> dict[str, Any]:
    sizes = {theirs: getattr(settings, ours) for ours, theirs in _SIZES.items()}
    if folder is None:
        rope = {"rope_type": "default", "rope_theta": settings.rope_theta}
        raw = Qwen3_5TextConfig(**sizes, layer_types=["full_attention"] * settings.layers, rope_parameters=rope)
        config = raw.to_diff_dict()
    else:
        config = files.read_json(folder / "config.json")
        config = config.get("text_config", config)
        require(
            set(config.get("layer_types", [])) == {"full_attention"},
            f"model.backbone={settings.backbone} is not a Qwen3.5 model with full_attention in every layer.",
        )
        for ours, theirs in _SIZES.items():
            require(
                config.get(theirs) == sizes[theirs],
                f"model.{ours} is {sizes[theirs]}, but {settings.backbone} has {config.get(theirs)}. "
                "Set it to match, or start from random weights with model.backbone=null.",
            )
    config.setdefault("rope_parameters", {})["partial_rotary_factor"] = 1.0
    identity = {"model_type": "qwen3_5_text", "architectures": ["Qwen3_5ForCausalLM"], "tie_word_embeddings": True}
    return servable_backbone(config | identity)


def _backbone_weights(folder: Path) -> dict[str, Tensor]:
    stored = {name: t for path in sorted(folder.glob("*.safetensors")) for name, t in read_tensors(path).items()}
    return {
        name.removeprefix("model.").removeprefix("language_model."): tensor
        for name, tensor in stored.items()
        if not name.startswith(("lm_head.", "model.visual."))
    }


def fresh_model(
    settings: ModelConfig, codec_id: str, texts: Iterable[str], seed: int, dictionary: Mapping[str, Sound] | None = None
) -> Gepard:
    """With no pretrained backbone, the tokenizer is made from the pronouncing `dictionary`, or else from `texts`."""
    folder = hub.locate(settings.backbone, "model.backbone") if settings.backbone else None
    if dictionary:
        tokenizer, special = with_markers(phoneme_tokenizer(dictionary))
    elif folder is None:
        # vLLM-Omni puts the speaker slots at ids just past the tokenizer's.
        tokenizer, special = train_tokenizer(texts, settings.vocabulary - settings.compressor.num_queries)
    else:
        assert settings.special_tokens is not None
        tokenizer, special = TextTokenizer.read(folder), settings.special_tokens
    needed = max(len(tokenizer), special.tokeniser_length, max(special.model_dump().values()))
    require(
        needed + settings.compressor.num_queries <= settings.vocabulary,
        f"model.vocabulary={settings.vocabulary} has no room for {needed} token ids and the speaker slots. Raise it, "
        "or correct model.special_tokens.",
    )
    config = GepardConfig(
        backbone=_backbone_config(settings, folder),
        special_tokens=special,
        codec_id=codec_id,
        compressor=settings.compressor,
        audio_embed_dim=settings.audio_embed_dim,
        dtype=settings.dtype,
    )
    torch.manual_seed(seed)
    model = Gepard(config, tokenizer)
    backbone = model.decoder.backbone
    if folder is not None:
        backbone.load_state_dict(checked(_backbone_weights(folder), backbone.state_dict(), folder))
    model.decoder.frames.scale.copy_(backbone.embed_tokens.weight.detach().std())
    return model
