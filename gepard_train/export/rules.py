"""What vLLM-Omni 0.30 needs of a checkpoint. A rule yields each fault that it finds, with the fix."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from tokenizers import Tokenizer

from gepard_train import fsq
from gepard_train.errors import first_line, some
from gepard_train.export.contents import Contents
from gepard_train.files import read_json
from gepard_train.model import upstream
from gepard_train.model.config import (
    BACKBONE_FILE,
    GEPARD_FILE,
    LEFTOVERS,
    WEIGHTS_FILE,
    CompressorConfig,
    disagreement,
    known_keys,
)
from gepard_train.model.headers import EXPONENTS, is_finite
from gepard_train.model.sources import BASE_FILE, STATE_FILE
from gepard_train.prompt import Repetition, SpecialTokens

Shapes = dict[str, tuple[int, ...]]
MAX_LAYERS = 1_000
Faults = Iterator[str]
_SKIPPED = ("ref_compressor.", "supcon_head.", *LEFTOVERS)
_SIZES = (
    "hidden_size", "intermediate_size", "vocab_size", "head_dim",
    "num_hidden_layers", "num_attention_heads", "num_key_value_heads",
)  # fmt: skip
_REPAIR = "`gepard-train merge` writes a corrected copy."
_REPLACE = "Get the checkpoint again, or export it again from its run."
Rule = Callable[[Contents], Faults]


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


def merged(found: Contents) -> Faults:
    is_partial = any((found.folder / name).is_file() for name in (BASE_FILE, STATE_FILE))
    if is_partial or upstream.names_adapters(found.headers.get(WEIGHTS_FILE, ())):
        yield "It is a training step or an unmerged adapter. Export it with `gepard-train merge`."


def files(found: Contents) -> Faults:
    present = {path.name for path in found.folder.iterdir()} | found.headers.keys()
    needed = (WEIGHTS_FILE, BACKBONE_FILE, GEPARD_FILE, "vocab.json" if "vocab.json" in present else "tokenizer.json")
    if missing := [name for name in needed if name not in present]:
        yield f"It lacks {some(missing)}. {_REPLACE}"
        return
    index = found.folder / f"{WEIGHTS_FILE}.index.json"
    if index.is_file() and set(read_json(index)["weight_map"].values()) != {WEIGHTS_FILE}:
        yield f"{index.name} sends vLLM to other files than {WEIGHTS_FILE}. Remove it."
    for name, content in ((BACKBONE_FILE, found.backbone), (GEPARD_FILE, found.gepard)):
        if content and found.has_byte_order_mark(name):
            yield f"{name} starts with a byte order mark, so vLLM cannot read it and may use defaults. {_REPAIR}"


def backbone(found: Contents) -> Faults:
    if odd := [key for key in _SIZES if type(found.backbone.get(key)) is not int]:
        yield f"{BACKBONE_FILE} must give {some(odd)} as whole numbers, without quotes or a point. Correct it."
        return
    layers = ["full_attention"] * min(found.backbone["num_hidden_layers"], MAX_LAYERS)
    if found.backbone.get("model_type") != "qwen3_5_text" or found.backbone.get("layer_types") != layers:
        yield f"{BACKBONE_FILE} must describe a qwen3_5_text model with full_attention in every layer. {_REPLACE}"


def rotary_factor(found: Contents) -> Faults:
    places = (found.backbone, found.backbone.get("rope_parameters") or {})
    top, nested = (place.get("partial_rotary_factor", "absent") for place in places)
    if top != nested or type(top) not in (int, float) or not 0 < top <= 1:
        yield (
            f"partial_rotary_factor is {top} at the top of {BACKBONE_FILE}, where vLLM reads it, and {nested} in "
            "rope_parameters, where training does. It would load and speak nonsense. Write the value that it was "
            "trained with in both places: 1.0 for the published models."
        )


def same_backbone(found: Contents) -> Faults:
    if not any(rotary_factor(found)) and (fault := disagreement(found.backbone, found.gepard)):
        yield fault


def _expected(found: Contents) -> Shapes:
    width = found.backbone["hidden_size"]
    expected = backbone_shapes(found.backbone)
    expected |= audio_shapes(width, found.gepard.get("audio_embed_dim", 32))
    if found.cloning.get("enabled") and found.slots:
        expected |= compressor_shapes(width, known_keys(CompressorConfig, found.cloning["compressor"]))
    return expected


def complete_weights(found: Contents) -> Faults:
    expected, stored = _expected(found), {name: tensor.shape or (1,) for name, tensor in found.tensors.items()}
    if missing := sorted(expected.keys() - stored.keys()):
        yield f"{WEIGHTS_FILE} lacks {some(missing)}. vLLM may load it all the same, and speak nonsense. {_REPLACE}"
    wrong = [f"{n} is {list(stored[n])}, not {list(s)}" for n, s in expected.items() if stored.get(n, s) != s]
    if wrong:
        yield f"The weights and the configs do not belong together: {some(wrong, 2)}. {_REPLACE}"


def finite_weights(found: Contents) -> Faults:
    used = {name: tensor for name, tensor in found.tensors.items() if not name.startswith(LEFTOVERS)}
    if odd := [name for name, tensor in used.items() if tensor.dtype not in EXPONENTS]:
        yield f"{some(odd)}: not stored as bfloat16, float16 or float32. {_REPLACE}"
    elif found.has_values and (bad := [n for n, t in used.items() if not is_finite(found.folder / WEIGHTS_FILE, t)]):
        yield f"{some(bad)}: some values are infinite or not numbers. Export an earlier step of the run."


def text_repetition(found: Contents) -> Faults:
    section = found.gepard.get("text_repetition") or {}
    if not isinstance(section.get("enabled"), bool):
        yield (
            f"text_repetition.enabled in {GEPARD_FILE} is not written out as true or false, so Omni would repeat "
            "short texts whether or not training did. Write what training used."
        )
    else:
        known_keys(Repetition, section, strict=True)


def _keys(tree: Any) -> set[str]:
    return {name for key in tree for name in (key, *_keys(tree[key]))} if isinstance(tree, dict) else set()


def no_mrope(found: Contents) -> Faults:
    if keys := sorted(_keys(found.backbone) & {"mrope_section", "mrope_interleaved"}):
        yield f"{BACKBONE_FILE} has {some(keys)}, so vLLM would die on the first request. {_REPAIR}"


def null_prefix(found: Contents) -> Faults:
    wanted = (found.slots, found.backbone["hidden_size"])
    if found.slots and not found.cloning.get("enabled"):
        yield f"Cloning is off, but voice_cloning.compressor.num_queries in {GEPARD_FILE} is not 0. {_REPAIR}"
    elif "null_prefix" not in found.tensors or found.tensors["null_prefix"].shape != wanted:
        yield f"Omni needs a null_prefix of shape {list(wanted)}. {_REPLACE if found.slots else _REPAIR}"


def no_unknown_tensors(found: Contents) -> Faults:
    for file, tensors in found.headers.items():
        known = {*_expected(found), "null_prefix"} if file == WEIGHTS_FILE else set()
        unknown = sorted(name for name in tensors if name not in known and not name.startswith(_SKIPPED))
        if unknown and file == WEIGHTS_FILE:
            yield f"{file} has {some(unknown)}, which Omni refuses. {_REPLACE}"
        elif unknown:
            yield f"vLLM would load {file} too, and refuse it or mix it into the model. Move it out of the folder."


def tokeniser_length(found: Contents) -> Faults:
    length, size = (found.gepard.get("special_tokens") or {}).get("tokeniser_length"), found.backbone["vocab_size"]
    if type(length) is not int:
        yield f"{GEPARD_FILE} lacks special_tokens.tokeniser_length, where the speaker slots' ids begin. Add it."
    elif length + found.slots > size:
        yield (
            f"tokeniser_length ({length}) and the {found.slots} speaker slots exceed vocab_size ({size}). Set it to "
            "the number of ids that the tokenizer and the markers use."
        )


def token_ids(found: Contents) -> Faults:
    if type((found.gepard.get("special_tokens") or {}).get("tokeniser_length")) is not int:
        return  # The rule before this one has said so.
    special = known_keys(SpecialTokens, found.gepard["special_tokens"], strict=True)
    ids = {special.start_of_text, special.end_of_text, special.start_of_speech}
    if (found.folder / "tokenizer.json").is_file():
        try:
            ids.update(Tokenizer.from_file(str(found.folder / "tokenizer.json")).get_vocab(False).values())
        except Exception as error:  # The Rust side raises plain Exception.
            yield f"tokenizer.json cannot be read ({first_line(error)}). {_REPLACE}"
    slots = range(special.tokeniser_length, special.tokeniser_length + found.slots)
    if clashes := sorted(id_ for id_ in ids if id_ in slots or id_ >= found.backbone["vocab_size"]):
        yield (
            f"The text or its markers use the ids {some(clashes)}, which are the speaker slots' or lie outside the "
            "vocabulary. Restore the tokenizer and the special_tokens that training used."
        )


def head_names(found: Contents) -> Faults:
    heads = found.gepard["audio_heads"]
    if odd := [name for name in heads if not re.search(r"_[0-9]+\Z", name)]:
        yield f"The audio_heads {some(odd)} in {GEPARD_FILE} do not end in _<number>. Name them level_audio_0 to _31."
        return
    numbered = sorted((int(name.rpartition("_")[2]), levels) for name, levels in heads.items())
    if not numbered or numbered[0][1] != 8:
        yield f"Head 0 in {GEPARD_FILE} must have 8 levels: Omni takes 8 for its stop, and would never stop. {_REPLACE}"
    elif tuple(levels for _, levels in numbered) != fsq.LEVELS or len(dict(numbered)) != fsq.CHANNELS:
        yield f"The audio_heads in {GEPARD_FILE} are not 8 x [8, 7, 6, 6] in the order of their numbers. {_REPLACE}"


def codec(found: Contents) -> Faults:
    section = found.gepard["codec"]
    if not isinstance(section["codec_id"], str) or not section["codec_id"]:
        yield f"codec.codec_id in {GEPARD_FILE} names no codec. Write the one that the corpus was made with."
    if section.get("sample_rate", fsq.SAMPLE_RATE) != fsq.SAMPLE_RATE:
        yield f"codec.sample_rate in {GEPARD_FILE} is not {fsq.SAMPLE_RATE}, so speech would be out of pitch. {_REPAIR}"


# Nothing else can be judged until each of these holds.
FIRST: tuple[Rule, ...] = (merged, files, backbone)
OTHERS: tuple[Rule, ...] = (
    rotary_factor, same_backbone, complete_weights, finite_weights, text_repetition, no_mrope, null_prefix,
    no_unknown_tensors, tokeniser_length, token_ids, head_names, codec,
)  # fmt: skip
