"""Rebuilds data/demo/pretrain.parquet from the Piper voices. It takes about 20 minutes on two cores."""

from collections.abc import Iterator

from gepard_train import console, fsq
from gepard_train.audio.codecs import BUILTIN_ID, load_codec
from gepard_train.corpus.tokenised import Clip, write_parquet
from gepard_train.demo import phrases
from gepard_train.demo.piper import VOICES, PiperSpeaker
from gepard_train.files import shipped

SENTENCES, DRILLS, SPANS = 2_400, 700, 800  # For each voice.


def speak_and_encode(sentences: int, drills: int, spans: int) -> Iterator[Clip]:
    codec = load_codec(BUILTIN_ID)
    with console.progress("speaking", (sentences + drills + spans) * len(VOICES), "clips") as bar:
        for number, name in enumerate(VOICES):
            speaker = PiperSpeaker(name, number)
            texts = phrases.training_texts(sentences, number + 1, short_share=0.03)
            for text in texts + phrases.order_drills(drills, number + 11) + phrases.spans(spans, number + 21):
                yield Clip(name, text, fsq.pack(codec.encode(speaker.say(text))))
                bar.update()


if __name__ == "__main__":
    write_parquet(speak_and_encode(SENTENCES, DRILLS, SPANS), BUILTIN_ID, shipped("data", "demo", "pretrain.parquet"))
