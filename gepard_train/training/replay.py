"""Replay: the base model's own speech, converted to the speaker's voice, as the rows that a fine-tune trains on.

A small model cannot predict a person's speech well, and in trying to it learns to mumble. It can predict its own
speech, so it keeps its articulation from that, and takes the person's timbre from the conversion.
"""

import time
from collections.abc import Iterator
from itertools import cycle, islice, zip_longest
from pathlib import Path

import numpy as np

from gepard_train import console, files, fsq
from gepard_train.corpus.examples import source_weights
from gepard_train.corpus.store import Corpus, CorpusWriter, Encoded, Entry, text_key
from gepard_train.errors import require
from gepard_train.files import shipped
from gepard_train.model.default_voice import DefaultVoice
from gepard_train.model.sources import Source
from gepard_train.synthesis.api import load
from gepard_train.synthesis.config import MAX_FRAMES, Sampling
from gepard_train.synthesis.inputs import MAX_CHARACTERS
from gepard_train.synthesis.samples import Prompt, Sample, generate
from gepard_train.synthesis.texts import read_prompts
from gepard_train.synthesis.voices import ReferenceVoice
from gepard_train.training import rehearsal
from gepard_train.training.config import FinetuneConfig
from gepard_train.training.conversion import Converter

_SOURCE = "replayed speech"
# A clip that was cut short would teach the model to stop early, so the stop head has to be surer than usual.
_STOP_THRESHOLD = 0.95
# Unlike the seeds of listening and of `eval`.
_SEED_STREAM = (2**32 - 3,) * 3
# The search for the nearest frames takes time and memory in proportion to these. They are one or two hours.
_MOST_RECORDINGS = 1_000
_FEWEST_WORDS = 4
_CLIPS_IN_A_DRY_RUN = 128


def _texts(source: Source, corpus: Corpus, rows: np.ndarray) -> list[str]:
    """For the built-in model, which stumbles over names and rare words, every other text is an everyday sentence."""
    own = [text for row in rows if len(text := corpus.value(row, "text")) <= MAX_CHARACTERS]
    if not source.comes_from_builtin:
        return own
    held_out = {text_key(corpus.value(row, "text")) for row in corpus.validation_rows}
    everyday = read_prompts(shipped("data", "dpo_prompts.txt"), "replay")
    texts = [text for text in everyday if _is_plain_sentence(text) and text_key(text) not in held_out]
    shuffled = [texts[number] for number in np.random.default_rng(0).permutation(len(texts))]
    return [text for pair in zip_longest(shuffled, own) for text in pair if text]


def _is_plain_sentence(text: str) -> bool:
    return len(text.split()) >= _FEWEST_WORDS and not any(map(str.isdigit, text))


def _spoken(config: FinetuneConfig, source: Source, texts: list[str], voice: DefaultVoice) -> list[Sample]:
    """The base says the texts, in turn, in the cloned voice."""
    model = load(source.folder, config.trainer.accelerator)
    reference = ReferenceVoice(voice.name, voice.codes)
    sampling = Sampling(cfg_scale=config.replay.cfg_scale, cfg_frames=MAX_FRAMES, stop_threshold=_STOP_THRESHOLD)
    prompts = [
        Prompt(text, reference, (*_SEED_STREAM, config.trainer.seed, number), sampling)
        for number, text in enumerate(islice(cycle(texts), config.replay.clips))
    ]
    said = prompts[:_CLIPS_IN_A_DRY_RUN] if config.dry_run else prompts
    samples = []
    started = time.perf_counter()
    with console.progress("replay", len(said), "clips") as bar:
        for sample in generate(model, said):
            samples.append(sample)
            bar.update()
    if config.dry_run:
        rehearsal.leave_out(config.out, (time.perf_counter() - started) * (len(prompts) / len(said) - 1))
        samples = list(islice(cycle(samples), len(prompts)))
    return [sample for sample in samples if sample.stopped]


def _own_entries(corpus: Corpus) -> Iterator[Entry]:
    names = ("id", "text", "speaker", "source", "language", "split")
    for row, values in enumerate(corpus.columns(*names)):
        yield Entry(**dict(zip(names, values, strict=True)), encoded=corpus.encoded(row))


def write_replay(config: FinetuneConfig, source: Source, corpus: Corpus, voice: DefaultVoice, out: Path) -> None:
    """Writes a corpus of the user's rows and the replayed ones, with the share that each is to have."""
    rows = np.random.default_rng(0).permutation(corpus.training_rows)[:_MOST_RECORDINGS]
    samples = _spoken(config, source, _texts(source, corpus, rows), voice)
    require(samples, f"{source.name} never came to the end of a text, so it has nothing to replay. Add replay.clips=0.")
    converter = Converter([sample.codes for sample in samples], [corpus.codes(row) for row in rows])

    # The user's sources keep their proportions, within what the replay leaves.
    origins = corpus.index["source"][corpus.training_rows]
    weights = source_weights(origins, [one["share"] for one in corpus.sources])
    sizes = np.bincount(origins, weights, len(corpus.sources))
    shares = (1 - config.replay.share) * sizes / sizes.sum()
    sources = [one | {"share": float(share)} for one, share in zip(corpus.sources, shares, strict=True)]
    language = corpus.sources[0]["language"]
    sources.append(
        {"name": _SOURCE, "layout": "replay", "place": "", "share": config.replay.share, "language": language}
    )

    speaker = corpus.value(rows[0], "speaker")
    with files.atomic_folder(out) as folder:
        writer = CorpusWriter(folder, corpus.codec_id, sources)
        for entry in _own_entries(corpus):
            writer.add(entry)
        for number, sample in enumerate(samples):
            encoded = Encoded(fsq.pack(converter.convert(sample.codes, config.replay.pull)))
            writer.add(Entry(f"replay-{number}", sample.prompt.text, speaker, _SOURCE, language, "train", encoded))
        writer.finish()
