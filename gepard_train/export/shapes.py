"""The tensors that a config calls for. The model could tell too, but importing it takes longer than all of `verify`."""

from typing import Any

from gepard_train import fsq
from gepard_train.model.config import CompressorConfig

Shapes = dict[str, tuple[int, ...]]
MAX_LAYERS = 1_000


def _repeated(prefix: str, count: int, shapes: Shapes) -> Shapes:
    if count > MAX_LAYERS:
        raise ValueError(f"{count:,} layers are more than the limit of {MAX_LAYERS:,}")
    return {f"{prefix}.{number}.{name}": shape for number in range(count) for name, shape in shapes.items()}


def _linear(name: str, inputs: int, outputs: int, bias: bool = False) -> Shapes:
    weight: Shapes = {f"{name}.weight": (outputs, inputs)}
    return weight | {f"{name}.bias": (outputs,)} if bias else weight


def _swiglu(name: str, width: int, inner: int) -> Shapes:
    widening = _linear(f"{name}.gate_proj", width, inner) | _linear(f"{name}.up_proj", width, inner)
    return widening | _linear(f"{name}.down_proj", inner, width)


def backbone_shapes(config: dict[str, Any]) -> Shapes:
    width, head, bias = config["hidden_size"], config["head_dim"], config.get("attention_bias", False)
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    layer = _linear("self_attn.q_proj", width, 2 * queries, bias)  # The second half is a gate.
    layer |= _linear("self_attn.k_proj", width, keys, bias) | _linear("self_attn.v_proj", width, keys, bias)
    layer |= _linear("self_attn.o_proj", queries, width, bias) | _swiglu("mlp", width, config["intermediate_size"])
    layer |= {f"self_attn.{name}_norm.weight": (head,) for name in "qk"}
    layer |= {f"{name}_layernorm.weight": (width,) for name in ("input", "post_attention")}
    ends: Shapes = {"model.embed_tokens.weight": (config["vocab_size"], width), "model.norm.weight": (width,)}
    return ends | _repeated("model.layers", config["num_hidden_layers"], layer)


def audio_shapes(width: int, table_width: int) -> Shapes:
    shapes: Shapes = {"audio_embed_scale": (1,)}
    shapes |= _linear("audio_embed_proj.0", fsq.CHANNELS * table_width, width, bias=True)
    shapes |= _linear("audio_embed_proj.2", width, width, bias=True) | _linear("stop_head", width, 1, bias=True)
    for channel, levels in enumerate(fsq.LEVELS):
        shapes[f"audio_embeddings.{channel}.weight"] = (levels, table_width)
        shapes |= _linear(f"codebook_heads.{channel}", width, levels, bias=True)
    return shapes


def compressor_shapes(width: int, config: CompressorConfig) -> Shapes:
    block = _swiglu("ffn", width, width * config.ffn_hidden_size_multiplier)
    block |= {f"norm_{name}.weight": (width,) for name in ("self", "cross", "ffn")}
    for attention in ("self_attn", "cross_attn"):
        block |= {f"{attention}.{name}_proj.weight": (width, width) for name in ("q", "k", "v", "out")}
    shapes: Shapes = {"queries": (config.num_queries, width), "output_scale": (1,), "final_norm.weight": (width,)}
    shapes |= _linear("input_proj", fsq.CHANNELS, width, bias=True) | _repeated("blocks", config.num_layers, block)
    return {f"ref_compressor.{name}": shape for name, shape in shapes.items()}
