"""What a user would bring to a fine-tune: audio files with a manifest, references, and texts for DPO and `eval`."""

from pathlib import Path

from pydantic import PositiveInt

from gepard_train import console, files
from gepard_train.audio.writing import write_wav
from gepard_train.demo import phrases
from gepard_train.demo.piper import VOICES, PiperSpeaker
from gepard_train.errors import import_extra
from gepard_train.settings import Settings
from gepard_train.stages.result import Result

_REFERENCE_TEXT = "Hello. Thank you for calling, let me check your account."
_SET_PHRASE_SHARE, _FRAGMENT_SHARE, _LONG_PROMPT_SHARE = 0.15, 0.2, 0.15


def texts_to_record(count: int, voice: int) -> list[str]:
    fragments = phrases.fragments("training")[voice :: len(VOICES)][: round(count * _FRAGMENT_SHARE)]
    return fragments + phrases.training_texts(count - len(fragments), 100 + voice, _SET_PHRASE_SHARE)


def dpo_prompts(count: int) -> list[str]:
    """Mostly short, with sentences against drift."""
    sentences = phrases.training_texts(round(count * _LONG_PROMPT_SHARE), 200, short_share=0)
    return (phrases.fragments("training")[::-1] + phrases.short_phrases())[: count - len(sentences)] + sentences


def record(out: Path, clips_per_voice: int) -> None:
    rows = []
    with (
        files.atomic_folder(out) as folder,
        console.progress("recording", clips_per_voice * len(VOICES), "clips") as bar,
    ):
        for number, name in enumerate(VOICES):
            speaker = PiperSpeaker(name, seed=100 + number)
            write_wav(folder / "references" / f"{name}.wav", speaker.say(_REFERENCE_TEXT))
            for index, text in enumerate(texts_to_record(clips_per_voice, number)):
                write_wav(folder / "speech" / "wavs" / f"{name}-{index:03d}.wav", speaker.say(text))
                rows.append(f"{name}-{index:03d}|{name}|{text}\n")
                bar.update()
        files.write_text(folder / "speech" / "metadata.csv", "audio_file|speaker_name|text\n" + "".join(rows))


def write_texts(out: Path, prompts: int) -> None:
    """Those that are not there yet: a run that has begun keeps its own."""
    sentences = phrases.held_out_development()
    lists = {
        "prompts": dpo_prompts(prompts),
        "held-out": sentences[:40],
        "general": sentences[40:60],
        "edges": [f"{first} {second}" for first, second in zip(sentences[60:68], sentences[68:76], strict=True)],
        "short": phrases.fragments("development"),
    }
    for name, texts in lists.items():
        if not (out / f"{name}.txt").exists():
            files.write_text(out / f"{name}.txt", "\n".join(texts) + "\n")


class Config(Settings):
    out: Path
    clips: PositiveInt
    prompts: PositiveInt

    def check_offline(self, prefix: str = "") -> None:
        import_extra("piper", "demo")


def run(config: Config) -> Result:

    if files.is_vacant(config.out):
        record(config.out, config.clips)
    write_texts(config.out, config.prompts)
    console.say(f"The recordings are in {config.out}.")
    return Result(config.out)
