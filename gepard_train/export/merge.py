"""Turning any checkpoint into the published format, with its adapters folded in."""

import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gepard_train import console, files
from gepard_train.devices import release_memory
from gepard_train.errors import GepardError
from gepard_train.export import agreement, verify
from gepard_train.export.contents import Contents
from gepard_train.model import lora, tokenizer
from gepard_train.model.checkpoint import to_published, write_checkpoint, write_tensors
from gepard_train.model.config import METADATA_FILE, read_metadata
from gepard_train.model.default_voice import DefaultVoice, record_voice, voice_of
from gepard_train.model.gepard import Gepard
from gepard_train.model.loading import TRAINED_FILE, bake, decoder_fingerprint, load_adapted, load_model, stored_tensors
from gepard_train.model.sequence import Row
from gepard_train.model.sources import BASE_FILE, STATE_FILE, Source, find_checkpoint, read_run
from gepard_train.scrubbing import scrubbed

_NOTABLE_ROUNDING = 0.2
# In logits. At the default temperature it changes the odds of a level by under a fifth.
_HARMLESS_DIFFERENCE = 0.05
# In logits: what adding in another order leaves, even in fp32.
_NOISE = 1e-4
_ROWS_AT_ONCE = 16_384


@dataclass(frozen=True)
class Options:
    base: str | None = None
    # What the training began from, whose type is kept if it can hold the update. Unset: a step's run says.
    start: Source | None = None
    dtype: str | None = None
    voice: DefaultVoice | None = None
    # Whether that is another default voice than the source speaks with.
    changes_voice: bool = False
    codec_id: str | None = None
    strength: float = 1.0
    lexicon: dict[str, str] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)  # To lay over the source's.


def _start_of(step: Source) -> Source | None:
    """The checkpoint that a full fine-tune began from, if it is still where its run found it."""
    name = (read_run(step.folder.resolve().parent) or {}).get("config", {}).get("checkpoint")
    try:
        start = find_checkpoint(name) if name else None
    except GepardError:
        return None
    return start if start and start.as_parent == read_metadata(step.folder)["finetuned_from"] else None


@torch.no_grad()
def _rounding_error(model: Gepard, start: Source, dtype: str) -> float:
    """As `lora.rounding_error`, for a model whose own weights were trained."""
    earlier, kind = stored_tensors(start), getattr(torch, dtype)
    lost = total = 0.0
    for name, tensor in to_published(model.state_dict()).items():
        # The default voice is written over the null prefix, which is no part of the update.
        if name == "null_prefix" or name not in earlier or earlier[name].shape != tensor.shape:
            continue
        for after, before in zip(tensor.split(_ROWS_AT_ONCE), earlier[name].split(_ROWS_AT_ONCE), strict=True):
            update, kept = after - before.float(), after.to(kind).float() - before.to(kind).float()
            lost, total = lost + (kept - update).square().sum().item(), total + update.square().sum().item()
    return (lost / total) ** 0.5 if total else 0.0


def _distortion(model: Gepard, source: Source, start: Source | None, dtype: str) -> float | None:
    """The share of what training changed that saving in `dtype` would get wrong. None if that cannot be known."""
    if lora.attached_config(model):
        return lora.rounding_error(model, dtype)
    is_fine_tuned_step = not source.is_merged and read_metadata(source.folder).get("finetuned_from")
    if dtype == "float32" or not (start or is_fine_tuned_step):
        return 0.0
    start = start or _start_of(source)
    return _rounding_error(model, start, dtype) if start else None


def _distorts(error: float | None, verb: str) -> str:
    if error is None:
        return "may round away what was learnt, which cannot be measured without the model that the run began from"
    return f"{verb} what was learnt by {error:.0%}"


def _write(source: Source, folder: Path, options: Options) -> tuple[list[Row], Tensor, dict[str, Any]]:
    """Returns some speech, the adapted model's logits on it, and what there is to record."""
    model = load_adapted(source, options.base)
    lora.scale(model, options.strength)
    model.config = replace(model.config, codec_id=options.codec_id or model.config.codec_id)
    model.config = replace(model.config, lexicon=model.config.lexicon | options.lexicon)
    dtype = options.dtype or (options.start or model).config.dtype
    if options.voice:
        if options.voice.enrolled:
            fitted_to = load_model(source, options.base, options.strength) if source.is_adapter else model
            options.voice.enrolled.check_fits(decoder_fingerprint(fitted_to))
        bake(model, options.voice)
    rows = agreement.sampled_rows(model)
    logits, record = agreement.logits_on(model, rows), dict[str, Any]()
    error = _distortion(model, source, options.start, dtype)
    if not options.dtype and (error is None or error > _NOTABLE_ROUNDING):
        console.say(f"It is saved in float32, since {dtype} {_distorts(error, 'would distort')}.")
        dtype, error = "float32", 0.0
    record |= {"dtype": dtype, "update_distortion": error}
    if lora.attached_config(model):
        with lora.switched_off(model):
            record["adapter_effect"] = (logits - agreement.logits_on(model, rows)).abs().max().item()
        lora.fold_in(model)
    elif source.is_merged and dtype != model.config.dtype:  # Its own export has measured the update.
        record["adapter_effect"] = read_metadata(source.folder).get("export", {}).get("adapter_effect")
    write_checkpoint(model, folder, dtype)
    return rows, logits, record


def _description(voice: DefaultVoice | None) -> dict[str, Any] | None:
    return scrubbed(voice.description()) if voice else None


def _metadata(source: Source, voice: DefaultVoice | None, record: dict[str, Any]) -> dict[str, Any]:
    earlier = scrubbed(read_metadata(source.folder)) or {"schema_version": 1}
    return earlier | {
        "voice": _description(voice) or earlier.get("voice"),
        "exported_from": source.fingerprint,
        "export": record | {"voice": _description(voice)},
    }


def _report(metadata: dict[str, Any]) -> None:
    record = metadata["export"]
    difference = record["logit_difference"]
    measured = f"its logits differ by at most {difference:.2g}"
    # A difference that is small in itself may still be most of a small update.
    effect = record.get("adapter_effect")
    harmless = min(_HARMLESS_DIFFERENCE, max(_NOTABLE_ROUNDING * effect, _NOISE)) if effect else _HARMLESS_DIFFERENCE
    if effect and difference > harmless:
        measured = f"the adapter moves its logits by {effect:.2g}, and they differ by at most {difference:.2g}"
    if (error := record["update_distortion"]) is None or error > _NOTABLE_ROUNDING:
        console.say(f"Saving in {record['dtype']} {_distorts(error, 'distorts')}. To keep it, leave dtype= out.")
    elif difference <= harmless:
        console.say(f"The {record['dtype']} export matches the model that it was made from ({measured}).")
    else:
        console.say(
            f"Rounding to {record['dtype']} has changed the export ({measured}). Listen to it with `speak`, and if it "
            "sounds worse, merge with dtype=float32."
        )
    if isinstance(voice := metadata["voice"], dict):
        console.say(f"Its default voice is '{voice.get('name')}'.")


def merge(source: Source, out: Path, options: Options, must_pass: bool = True) -> None:
    """Adapters are added in fp32, and the sum is cast once. What was written is read back, verified and measured."""
    release_memory()  # Of a run that has just ended.
    with files.atomic_folder(out) as folder:
        rows, logits, record = _write(source, folder, options)  # That model is freed before the export is loaded.
        export = Source(str(folder), folder)
        found = Contents.of_folder(export)
        if must_pass:
            verify.check(found, f"Nothing was written, since the export of {source.name}")
        elif broken := verify.failures(found):
            console.say(f"{out} fails verification, so do not serve it with vLLM. {' '.join(map(str, broken))}")
        record["logit_difference"] = (agreement.logits_on(load_model(export), rows) - logits).abs().max().item()
        record["changed_voice"] = options.changes_voice
        record["strength"] = options.strength
        metadata = _metadata(source, options.voice, record) | options.metadata
        files.write_json(folder / METADATA_FILE, metadata)
        files.carry_over(out, folder, lambda name: (folder / name).exists() or name in tokenizer.FILES)
    _report(metadata)


def write_adapter(step: Source, base: Source, out: Path) -> None:
    """peft's two files, beside what makes them a whole checkpoint again: the configs and the way to the base."""
    tensors = stored_tensors(step)
    adapters = {name: tensor for name, tensor in tensors.items() if ".lora_" in name}
    with files.atomic_folder(out) as folder:
        for path in step.folder.iterdir():
            if path.suffix != ".safetensors" and path.name != STATE_FILE:
                shutil.copyfile(path, folder / path.name)
        files.write_json(folder / BASE_FILE, base.as_base_of(out))
        record_voice(folder, voice_of(step))
        write_tensors(lora.to_peft_names(adapters), folder / lora.WEIGHTS_FILE)
        write_tensors({name: t for name, t in tensors.items() if name not in adapters}, folder / TRAINED_FILE)


def finish_run(run: Path, chosen: Source, start: Source | None, options: Options) -> Path:
    """Exports a step, or `start` itself, as `final/`. Does nothing if that is done already."""
    final, adapter = run / "final", run / "adapter"
    earlier, voice = read_metadata(final), options.voice
    baked = earlier.get("export", {}).get("voice")
    same_voice = (baked and baked["fingerprint"]) == (voice and voice.description()["fingerprint"])
    if earlier.get("exported_from") == chosen.fingerprint and same_voice:
        return final
    if final.exists():
        # Adapters may have been trained on it, and they find it again under this name.
        kept = final.rename(files.unused_path(run / f"final-{earlier.get('global_step', 'old')}"))
        console.say(f"The run's earlier result is now {kept}.")
    if start and (chosen.folder / BASE_FILE).is_file():
        write_adapter(chosen, start, adapter)
    elif adapter.exists():  # `strength=` would take it for the result's.
        adapter.rename(files.unused_path(run / "adapter-earlier"))
    # A run's result is kept even if vLLM cannot serve it: `speak` and `serve` still can.
    merge(chosen, final, replace(options, start=start), must_pass=False)
    return final
