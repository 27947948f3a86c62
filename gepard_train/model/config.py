"""What a checkpoint says about itself: `config.json`, `gepard_config.json` and its metadata."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from pydantic import NonNegativeInt, PositiveInt, ValidationError

from gepard_train import console, files, fsq, migrations
from gepard_train.errors import GepardError, first_line, require, some
from gepard_train.prompt import Repetition, SpecialTokens
from gepard_train.scrubbing import scrubbed
from gepard_train.settings import Settings, Share, overlaid
from gepard_train.text.sentences import LONGEST

# Cutting finer than this would break up ordinary clauses.
_LEAST_LONGEST_TEXT = 100
_LIBRARY_ROTARY_FACTOR = 0.25
# The backbone's keys that change its outputs, besides those of `rope_parameters`.
_SHAPE_THE_OUTPUTS = (
    "hidden_size", "intermediate_size", "vocab_size", "head_dim", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads", "layer_types", "hidden_act", "rms_norm_eps", "attention_bias",
)  # fmt: skip
FORMAT_VERSION = 1
BACKBONE_FILE, GEPARD_FILE = "config.json", "gepard_config.json"
WEIGHTS_FILE, METADATA_FILE = "model.safetensors", "training_metadata.json"
# Tensors that published checkpoints may hold, and nothing reads.
LEFTOVERS = ("aligner.", "mtp.")
AnySettings = TypeVar("AnySettings", bound=Settings)


class CompressorConfig(Settings):
    num_queries: NonNegativeInt = 8
    """Speaker slots. 0 makes a model without cloning."""
    num_layers: PositiveInt = 2
    """Blocks of the Q-Former."""
    num_heads: PositiveInt = 8
    """Its attention heads."""
    ffn_hidden_size_multiplier: PositiveInt = 4
    """Its SwiGLU's width, in model widths."""
    dropout: Share = 0.1
    """Its dropout."""


@dataclass(frozen=True)
class GepardConfig:
    backbone: dict[str, Any]
    special_tokens: SpecialTokens
    codec_id: str
    compressor: CompressorConfig
    repetition: Repetition = field(default_factory=Repetition)
    audio_embed_dim: int = 32
    dtype: str = "float32"
    # The tag put before the text when the caller names none.
    language: str | None = None
    # False if it was trained on text as written, or the language that its text was normalised in.
    normalise: bool | str = True
    # In UTF-8 bytes: 95% of the texts that it was trained on are no longer. Longer sentences are cut.
    longest_text: int = LONGEST
    lexicon: dict[str, str] = field(default_factory=dict)
    # Each named speaker's prefix, as `model/speakers.py` writes it.
    speakers: dict[str, str] = field(default_factory=dict, repr=False)
    # The file as it was read, so that keys we do not know are written back.
    original: dict[str, Any] = field(default_factory=dict, compare=False)

    @property
    def width(self) -> int:
        return self.backbone["hidden_size"]

    @property
    def slots(self) -> int:
        return self.compressor.num_queries

    def speaker(self, name: str) -> str:
        known = f"Its speakers are {some(self.speakers, 12)}." if self.speakers else "It carries none: give reference=."
        require(name in self.speakers, f"The checkpoint has no speaker '{name}'. {known}")
        return self.speakers[name]

    @property
    def layer_parameters(self) -> int:
        """In the layers' matrices, which decide how fast it runs."""
        sizes = self.backbone
        attention = sizes["head_dim"] * (3 * sizes["num_attention_heads"] + 2 * sizes["num_key_value_heads"])
        return sizes["num_hidden_layers"] * self.width * (attention + 3 * sizes["intermediate_size"])

    def trained_on(self, sources: Sequence[Mapping[str, Any]], texts: Iterable[str], is_new: bool) -> "GepardConfig":
        """With what it must remember of a corpus, to be given its text in the same form when it speaks."""
        settings = [source.get("normalise", False) for source in sources]
        sizes = np.fromiter((len(text.encode()) for text in texts), np.int32)
        longest = max(round(np.percentile(sizes, 95)), _LEAST_LONGEST_TEXT if is_new else self.longest_text)
        return replace(
            self,
            language=sources[0]["language"],
            normalise=next((one for one in settings if isinstance(one, str)), any(settings)),
            longest_text=min(longest, LONGEST),
        )


@cache  # A command reads a checkpoint's config several times.
def _warn_of_missing_rotary_factor(folder: Path) -> None:
    console.say(
        f"Warning: {folder / BACKBONE_FILE} has no partial_rotary_factor, so transformers' {_LIBRARY_ROTARY_FACTOR} is "
        "used. Gepard is trained with 1.0. If the speech is garbled, add that key with the value it was trained with."
    )


def servable_backbone(backbone: dict[str, Any]) -> dict[str, Any]:
    """The backbone's config, put so that transformers and vLLM read the same model from it."""
    backbone = copy.deepcopy(backbone)
    rope = backbone.setdefault("rope_parameters", {"rope_type": "default", "rope_theta": 10_000.0})
    # transformers, and so training, reads the nested value; vLLM reads the one at the top.
    factor = rope.get("partial_rotary_factor", backbone.get("partial_rotary_factor", _LIBRARY_ROTARY_FACTOR))
    backbone["partial_rotary_factor"] = rope["partial_rotary_factor"] = factor
    for key in ("mrope_section", "mrope_interleaved"):  # They change nothing for text, and vLLM dies of them.
        rope.pop(key, None)
        backbone.pop(key, None)
    return backbone


def disagreement(backbone: dict[str, Any], raw: dict[str, Any]) -> str | None:
    """Between `config.json`, which we and vLLM build the model from, and the copy that upstream's trainer takes."""
    copied = raw.get("backbone_config")
    if not isinstance(copied, dict):
        return None
    used = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "attention_bias": False, "rope_type": "default"} | backbone
    used |= servable_backbone(backbone)["rope_parameters"]
    stated = {key: copied[key] for key in _SHAPE_THE_OUTPUTS if key in copied}
    stated["partial_rotary_factor"] = copied.get("partial_rotary_factor", raw.get("partial_rotary_factor"))
    stated |= {key: v for key, v in (copied.get("rope_parameters") or {}).items() if not key.startswith("mrope_")}
    differing = [f"{key} is {used.get(key)} and {v}" for key, v in stated.items() if v not in (None, used.get(key))]
    if not differing:
        return None
    return (
        f"{BACKBONE_FILE} and backbone_config in {GEPARD_FILE} describe different models: {some(differing, 3)}. "
        "Write the values that it was trained with in both, or get the checkpoint again."
    )


def known_keys(kind: type[AnySettings], section: dict[str, Any], strict: bool = False) -> AnySettings:
    """With `strict`, "16" is not 16: vLLM converts nothing."""
    known = {key: value for key, value in section.items() if key in kind.model_fields}
    return kind.model_validate(known, strict=strict)


def _parse(raw: dict[str, Any], backbone: dict[str, Any], path: Path) -> GepardConfig:
    heads = sorted(raw["audio_heads"].items(), key=lambda head: int(head[0].rpartition("_")[2]))
    require(
        tuple(levels for _, levels in heads) == fsq.LEVELS,
        f"{path}: audio_heads are not NanoCodec's 8 x [8, 7, 6, 6]. Only that geometry is supported.",
    )
    require(
        backbone.get("model_type") == "qwen3_5_text" and set(backbone["layer_types"]) == {"full_attention"},
        f"{path.with_name(BACKBONE_FILE)} must describe a qwen3_5_text model with full_attention in every layer.",
    )
    require(not (fault := disagreement(backbone, raw)), f"{path.parent}: {fault}")
    if "partial_rotary_factor" not in backbone | (backbone.get("rope_parameters") or {}):
        _warn_of_missing_rotary_factor(path.parent)
    ours = files.check_version(raw.get("gepard_train", {"format_version": 1}), path, FORMAT_VERSION)
    cloning = raw.get("voice_cloning") or {}
    compressor = cloning["compressor"] if cloning.get("enabled") else {"num_queries": 0}
    return GepardConfig(
        backbone=servable_backbone(backbone),
        special_tokens=known_keys(SpecialTokens, raw["special_tokens"]),
        codec_id=raw["codec"]["codec_id"],
        compressor=known_keys(CompressorConfig, compressor),
        repetition=known_keys(Repetition, raw.get("text_repetition") or {}),
        audio_embed_dim=raw.get("audio_embed_dim", 32),
        dtype=str(raw.get("model_dtype", "bfloat16")).removeprefix("torch."),
        language=ours.get("language"),
        normalise=ours.get("normalise", True),
        longest_text=max(
            int(ours.get("longest_text") or migrations.longest_text(read_metadata(path.parent)) or LONGEST),
            _LEAST_LONGEST_TEXT,
        ),
        lexicon={str(written): str(said) for written, said in ours.get("lexicon", {}).items()},
        speakers={str(name): str(prefix) for name, prefix in ours.get("speakers", {}).items()},
        original=raw,
    )


def read_config(folder: Path) -> GepardConfig:
    path = folder / GEPARD_FILE
    try:
        return _parse(files.read_json(path), files.read_json(folder / BACKBONE_FILE), path)
    except KeyError as error:
        raise GepardError(f"The configs in {folder} lack the key {error}. Restore them from the source.") from error
    except ValidationError as error:
        problem = error.errors()[0]
        raise GepardError(f"{path}: '{problem['loc'][0]}': {problem['msg']}. Correct it.") from error
    except (TypeError, ValueError, AttributeError) as error:
        raise GepardError(f"{path} is malformed ({first_line(error)}). Restore it from the source.") from error


def read_metadata(folder: Path) -> dict[str, Any]:
    path = folder / METADATA_FILE
    return migrations.training_metadata(files.read_json(path)) if path.is_file() else {}


def lineage_of(metadata: dict[str, Any]) -> list[dict[str, Any]]:
    """The stages that made a checkpoint, oldest first. Upstream's metadata tells only of the last."""
    if isinstance(stages := metadata.get("lineage"), list):
        return [stage for stage in stages if isinstance(stage, dict)]
    last = {key: metadata.get(key) for key in ("stage", "global_step", "finetuned_from")}
    return [scrubbed(last)] if last["stage"] else []


def trained_languages(own: str | None, metadata: dict[str, Any]) -> list[str]:
    """Every tag that any of a checkpoint's stages trained with, its own first."""
    data = [stage["data"] for stage in (metadata, *lineage_of(metadata)) if isinstance(stage.get("data"), dict)]
    tags = [own, *(tag for one in data for tag in one.get("languages") or ())]
    return [tag for tag in dict.fromkeys(tags) if isinstance(tag, str) and tag]


def write_config(config: GepardConfig, folder: Path) -> None:
    backbone = config.backbone | {"dtype": config.dtype}
    backbone.pop("torch_dtype", None)
    raw = overlaid(
        {"stop_loss_weight": 2.0, "stop_pos_weight": 25.0} | config.original,
        {
            "model_type": "gepard",
            "audio_embed_dim": config.audio_embed_dim,
            "partial_rotary_factor": backbone["partial_rotary_factor"],
            "special_tokens": config.special_tokens.model_dump(),
            "model_dtype": config.dtype,
            "codec": {
                "num_layers": fsq.GROUPS,
                "fsq_levels": fsq.GROUP_LEVELS,
                "do_unfold": True,
                "frame_rate_hz": 21.5,
                "codec_id": config.codec_id,
                "sample_rate": fsq.SAMPLE_RATE,
            },
            "text_repetition": config.repetition.model_dump(),
            "voice_cloning": {
                "enabled": config.slots > 0,
                "compressor": config.compressor.model_dump() | {"d_model": config.width},
            },
            "gepard_train": {"format_version": FORMAT_VERSION, "language": config.language},
        },
    )
    for key, usual in {"normalise": True, "longest_text": LONGEST, "lexicon": {}, "speakers": {}}.items():
        # A usual value is left out, so that such a checkpoint's file, and so its fingerprint, stays as it was.
        if getattr(config, key) != usual or key in raw["gepard_train"]:
            raw["gepard_train"][key] = getattr(config, key)
    raw["backbone_config"] = backbone
    raw["audio_heads"] = {f"level_audio_{channel}": levels for channel, levels in enumerate(fsq.LEVELS)}
    files.write_json(folder / BACKBONE_FILE, backbone)
    files.write_json(folder / GEPARD_FILE, raw)
