"""What can be known of a judge without loading it, or torch."""

from pathlib import Path

from gepard_train import files, hub
from gepard_train.errors import require


def is_named_english_only(recogniser: str) -> bool:
    """The distilled models keep Whisper's language tokens, but were trained on English alone."""
    return recogniser.startswith("distil-whisper/") or recogniser.endswith((".en", "-960h"))


def check_recogniser(name: str, key: str) -> None:
    """By its config.json alone, so that a wrong name costs no download of weights."""
    path = hub.locate(name, key, ["config.json"]) / "config.json"
    config = files.read_json(path) if path.is_file() else {}
    is_ctc = any(architecture.endswith("ForCTC") for architecture in config.get("architectures") or ())
    require(
        is_ctc or config.get("model_type") == "whisper",
        f"{key}={name} is not a Whisper or CTC recogniser. Try openai/whisper-small.",
    )


def speaker_model_folder(name: str) -> Path:
    folder = hub.locate(name, "judges.speaker")
    if any(folder.glob("*.safetensors")):
        return folder
    return hub.locate(name, "judges.speaker", ("*.json", "pytorch_model.bin"))  # transformers reads it weights_only.
