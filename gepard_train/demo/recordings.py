"""What a user would bring to a fine-tune: audio files with a manifest, reference clips, and prompts for DPO."""

from pathlib import Path

from gepard_train import console, files
from gepard_train.audio.reading import write_wav
from gepard_train.demo import phrases
from gepard_train.demo.piper import VOICES, PiperSpeaker

_REFERENCE_TEXT = "Hello. Thank you for calling, let me check your account."


def record(out: Path, clips_per_voice: int, prompts: int) -> None:
    rows = []
    with (
        files.atomic_folder(out) as folder,
        console.progress("recording", clips_per_voice * len(VOICES), "clips") as bar,
    ):
        for number, name in enumerate(VOICES):
            speaker = PiperSpeaker(name, seed=100 + number)
            write_wav(folder / "references" / f"{name}.wav", speaker.say(_REFERENCE_TEXT))
            for index, text in enumerate(phrases.training_texts(clips_per_voice, 100 + number, short_share=0.3)):
                write_wav(folder / "speech" / "wavs" / f"{name}-{index:03d}.wav", speaker.say(text))
                rows.append(f"{name}-{index:03d}|{name}|{text}\n")
                bar.update()
        files.write_text(folder / "speech" / "metadata.csv", "audio_file|speaker_name|text\n" + "".join(rows))
        files.write_text(
            folder / "prompts.txt", "\n".join(phrases.training_texts(prompts, 200, short_share=0.5)) + "\n"
        )
