"""Turning any checkpoint into the published format, with its adapters folded in."""

import shutil
from pathlib import Path

from gepard_train import console, files
from gepard_train.model import lora, tokenizer
from gepard_train.model.checkpoint import METADATA_FILE, read_metadata, write_checkpoint, write_tensors
from gepard_train.model.loading import TRAINED_FILE, load_adapted, stored_tensors
from gepard_train.model.sources import BASE_FILE, Source, saved_steps

_NOTABLE_ROUNDING = 0.2


def merge(source: Source, out: Path, base: str | None = None, dtype: str | None = None) -> None:
    """Adapters are added in fp32, and the sum is cast once."""
    model = load_adapted(source, base)
    dtype = dtype or model.config.dtype
    if lora.attached_config(model):
        if (error := lora.rounding_error(model, dtype)) > _NOTABLE_ROUNDING:
            console.say(
                f"Saving in {dtype} distorts what the adapter learnt by {error:.0%}: its changes are near the weights' "
                "precision. To keep them, merge with dtype=float32 and serve in float32, or train for longer."
            )
        lora.fold_in(model)
    with files.atomic_folder(out) as folder:
        write_checkpoint(model, folder, dtype)
        metadata = read_metadata(source.folder) or {"schema_version": 1}
        files.write_json(folder / METADATA_FILE, metadata | {"exported_from": source.fingerprint})
        files.carry_over(out, folder, lambda name: (folder / name).exists() or name in tokenizer.FILES)


def write_adapter(step: Source, out: Path) -> None:
    """peft's two files, beside what makes them a whole checkpoint again: the configs and the way to the base."""
    tensors = stored_tensors(step)
    adapters = {name: tensor for name, tensor in tensors.items() if ".lora_" in name}
    with files.atomic_folder(out) as folder:
        for path in step.folder.iterdir():
            if path.suffix != ".safetensors" and path.name != "state.json":
                shutil.copyfile(path, folder / path.name)
        write_tensors(lora.to_peft_names(adapters), folder / lora.WEIGHTS_FILE)
        write_tensors({name: t for name, t in tensors.items() if name not in adapters}, folder / TRAINED_FILE)


def finish_run(run: Path) -> Path:
    """Exports the last step as `final/`, and as `adapter/` if it is one. Does nothing if that is done already."""
    last = saved_steps(run)[-1]
    step, final = Source(str(last), last), run / "final"
    earlier = read_metadata(final)
    if earlier.get("exported_from") == step.fingerprint:
        return final
    if final.exists():
        # Adapters may have been trained on it, and they find it again under this name.
        kept = final.rename(files.unused_path(run / f"final-{earlier.get('global_step', 'old')}"))
        console.say(f"The run's earlier result is now {kept}.")
    if (last / BASE_FILE).is_file():
        write_adapter(step, run / "adapter")
    merge(step, final)
    return final
