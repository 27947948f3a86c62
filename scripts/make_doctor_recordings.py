"""Speaks data/doctor/recordings.txt, whose texts are model-written, in two public-domain Piper voices."""

import soundfile

from gepard_train.demo.piper import PiperSpeaker
from gepard_train.files import shipped

VOICES = {"woman": "ljspeech", "man": "john"}


def main() -> None:
    folder = shipped("data", "doctor")
    speakers = {name: PiperSpeaker(voice) for name, voice in VOICES.items()}
    for line in (folder / "recordings.txt").read_text(encoding="utf-8").splitlines():
        name, text = line.split("|")
        speaker = speakers[name.partition("-")[0]]
        soundfile.write(folder / name, speaker.say(text), speaker.sample_rate, compression_level=0.2)


if __name__ == "__main__":
    main()
