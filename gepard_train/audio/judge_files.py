"""What can be known of a judge without loading it, or torch."""

from pathlib import Path

from gepard_train import hub


def is_named_english_only(recogniser: str) -> bool:
    """The distilled models keep Whisper's language tokens, but were trained on English alone."""
    return recogniser.startswith("distil-whisper/") or recogniser.endswith(".en")


def speaker_model_folder(name: str) -> Path:
    folder = hub.locate(name, "judges.speaker")
    if any(folder.glob("*.safetensors")):
        return folder
    return hub.locate(name, "judges.speaker", ("*.json", "pytorch_model.bin"))  # transformers reads it weights_only.
