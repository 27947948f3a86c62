"""Writes a few minutes of Piper's voice `cori` into the folder that is named, as a user would bring recordings."""

import sys
from pathlib import Path

from gepard_train import console, files
from gepard_train.audio.writing import write_wav
from gepard_train.demo.piper import UNSEEN_VOICE, PiperSpeaker
from gepard_train.errors import GepardError
from gepard_train.files import shipped
from gepard_train.synthesis.texts import read_prompts

CLIPS = 64
_FEWEST_WORDS = 7


def record(out: Path) -> None:
    # DPO's longer prompts are ordinary sentences, and none of them is among the texts that choose or give the verdict.
    prompts = read_prompts(shipped("data", "dpo_prompts.txt"), "prompts")
    texts = [text for text in prompts if len(text.split()) >= _FEWEST_WORDS and not any(map(str.isdigit, text))][:CLIPS]
    speaker = PiperSpeaker(UNSEEN_VOICE)
    with files.atomic_folder(out) as folder, console.progress("recording", len(texts), "clips") as bar:
        for number, text in enumerate(texts, 1):
            write_wav(folder / f"{number:03d}.wav", speaker.say(text))
            files.write_text(folder / f"{number:03d}.txt", text + "\n")
            bar.update()


if __name__ == "__main__":
    console.quieten_libraries()
    try:
        if files.is_vacant(Path(sys.argv[1])):
            record(Path(sys.argv[1]))
    except GepardError as error:
        sys.exit(f"error: {error}")
