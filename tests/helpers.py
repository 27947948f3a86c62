import importlib
import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import soundfile
import torch
from pyarrow import parquet

from gepard_train import GepardError, fsq
from gepard_train.commands.cli import dispatch
from gepard_train.corpus.store import LAYERS, Corpus
from gepard_train.model.loading import stored_tensors
from gepard_train.model.sources import find_checkpoint

ROOT = Path(__file__).parent.parent
GOLDEN = ROOT / "tests" / "golden"
COMMAND = [sys.executable, "-m", "gepard_train"]
WORDS = ["one", "two", "three", "yes", "no", "please", "order", "Monday", "thanks", "hold", "code", "ready"]
# `make test-gpu` runs the training tests again on CUDA, whose kernels do not repeat to the last bit.
ACCELERATOR = os.environ.get("GEPARD_TEST_ACCELERATOR", "cpu")
REPEATS_WITHIN = 0 if ACCELERATOR == "cpu" else 1e-5
# The tiny model, made smaller still.
MICRO = {
    "model": "tiny",
    "model.layers": 2,
    "model.width": 32,
    "model.heads": 2,
    "model.kv_heads": 1,
    "model.mlp_width": 64,
    "model.vocabulary": 384,
    "trainer.batch_size": 8,
    "trainer.previews": 0,
    "trainer.precision": "fp32",
    "trainer.accelerator": ACCELERATOR,
    "trainer.devices": 1,
    "loss.regularisers_start": 0,
    "loss.diversity_ramp": 0,
    "loss.contrast_ramp": 0,
    "data.reference_min_seconds": 0.4,
}


def arguments(command, keys=None, **more):
    keys = (keys or {}) | more
    # Listening needs judges, so a test that wants it says so.
    is_silent = not any(key.startswith(("listen", "rounds", "config")) for key in keys)
    if is_silent and command in ("finetune", "dpo", "dpo-train"):
        keys = {"listen": False} | keys
    return [command, *(f"{key}={value}" for key, value in keys.items())]


def cli(command, keys=None, **more):
    dispatch(arguments(command, keys, **more))


def refusal(command, keys=None, **more):
    """The message of a command that must be refused, in one paragraph."""
    with pytest.raises(GepardError) as caught:
        cli(command, keys, **more)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def process(command, keys=None, **more):
    return subprocess.run([*COMMAND, *arguments(command, keys, **more)], capture_output=True, text=True, timeout=3_000)


def succeed(*command):
    """Its output. It must show no warning, though this process has hidden them."""
    clean = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONWARNINGS")}
    done = subprocess.run(list(map(str, command)), env=clean, capture_output=True, text=True)
    assert done.returncode == 0 and not re.search("Traceback|[a-z]Warning", done.stderr), done.stderr
    return done.stdout


def start(command, keys=None, **more):
    return subprocess.Popen([*COMMAND, *arguments(command, keys, **more)], stderr=subprocess.PIPE, text=True)


def wait_for(condition, running, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert running.poll() is None, running.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.01)


def peak_memory(command):
    """Runs it, and returns its output and the largest resident size of it or a child, in GB."""
    # A process inherits its parent's peak, so a small one stands between it and pytest.
    script = "import resource as r, subprocess as s, sys; s.check_call(sys.argv[1:]); "
    script += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    output, _, peak = subprocess.check_output([sys.executable, "-c", script, *command], text=True)[:-1].rpartition("\n")
    return output, int(peak) * 1_024 / 1e9


def missing(what):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(what)


def need(module):
    try:
        return importlib.import_module(module)
    except ImportError:
        missing(f"{module} is not installed")


def vowel(seed, seconds=0.6, rate=22_050):
    """A voice-like sound, different for each seed."""
    rng = np.random.default_rng(seed)
    time_ = np.arange(round(seconds * rate)) / rate
    pitch, formants = rng.uniform(100, 220), rng.uniform([400, 1_100], [800, 2_400])
    harmonics = np.arange(1, 3_400 // pitch) * pitch
    strengths = 0.03 + np.exp(-(((harmonics[:, None] - formants) / 180) ** 2)).sum(1)
    wave = strengths @ np.sin(2 * np.pi * harmonics[:, None] * time_ + rng.uniform(0, 6, (len(harmonics), 1)))
    wave *= np.minimum(1, 30 * np.minimum(time_, seconds - time_))
    return (0.4 * wave / np.abs(wave).max()).astype(np.float32)


def write_audio(path, samples, rate=22_050, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, rate, **options)
    return path


def kathleen(speech, manifest, minutes=None, swap_every=None):
    """A manifest of her first minutes. With `swap_every`, lines 1, 1 + swap_every, ... pass their texts round."""
    rows = []
    seconds = 0
    for line in (speech / "kathleen/metadata.csv").read_text(encoding="utf-8").splitlines():
        name, text = line.split("|")[:2]
        (audio,) = (speech / "kathleen/wavs").glob(f"{name}.*")
        seconds += soundfile.info(audio).duration
        if minutes and seconds > 60 * minutes:
            break
        rows.append([str(audio.resolve()), text])
    swapped = rows[::swap_every] if swap_every else []
    for row, text in zip(swapped, np.roll([text for _, text in swapped], 1), strict=True):
        row[1] = str(text)
    manifest.parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text("".join(f"{audio}|{text}\n" for audio, text in rows), encoding="utf-8")
    return manifest


def random_codes(rng, frames):
    return rng.integers(0, fsq.LEVELS, (frames, fsq.CHANNELS)).astype(np.uint8)


def enrolled_voice(loaded, path):
    """A voice file for that model, with a prefix that no recording gives."""
    from gepard_train.model.enrolled_voice import EnrolledVoice, write_voice

    shape, codes = loaded.model.voice.null_prefix.shape, random_codes(np.random.default_rng(0), 12)
    prefix = (np.arange(shape.numel(), dtype=np.float32) % 37 / 64).reshape(shape)
    write_voice(
        EnrolledVoice("Sample", prefix, "the test's model", loaded.model.decoder_fingerprint, codes, codes), path
    )
    return path


def tokenised_row(text, codes, speaker=None):
    return {
        "text": text,
        "speaker": speaker,
        "encoded_len": len(codes),
        **dict(zip(LAYERS, fsq.pack(codes).tolist(), strict=True)),
    }


def tokenised_rows(count, seed=0, speakers=4):
    """Learnable: each word has three frames of its own, and the first channel tells the speaker."""
    sounds = dict(zip(WORDS, random_codes(np.random.default_rng(0), 3 * len(WORDS)).reshape(-1, 3, 32), strict=True))
    rng, rows = np.random.default_rng(seed), []
    for number in range(count):
        words = rng.choice(WORDS, rng.integers(1, 6)).tolist()
        codes = np.concatenate([*(sounds[word] for word in words), random_codes(rng, 1)])
        codes[:, 0] = number % speakers % 8
        rows.append(tokenised_row(" ".join(words) + ".", codes, f"speaker {number % speakers}"))
    return rows


def write_parquet(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(pa.Table.from_pylist(rows), path)
    return path


def make_corpus(folder, rows, codec="builtin", **keys):
    cli("dataset", keys, source=write_parquet(folder.with_suffix(".parquet"), rows), out=folder, codec=codec)
    return folder


def column(folder, name):
    return [value for (value,) in Corpus(folder).columns(name)]


def report(folder):
    return json.loads((folder / "report.json").read_text(encoding="utf-8"))


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def weights(checkpoint):
    return stored_tensors(find_checkpoint(checkpoint))


def largest_difference(first, second):
    first, second = weights(first), weights(second)
    assert first.keys() == second.keys()
    return max((first[name] - second[name]).abs().max().item() for name in first if first[name].numel())


@torch.no_grad()
def logits_of(model):
    from gepard_train.model.sequence import Row, pack

    packed = pack([Row([5, 6, 7], random_codes(np.random.default_rng(0), 12))], model.config.slots, model.device)
    logits = model.eval().decoder(packed, model.voice([None]).prefixes)
    return torch.cat([logits.codes, logits.stop[:, None]], 1)


def altered(checkpoint, out, change):
    """A copy of a checkpoint, with `change` applied to its tensors."""
    from safetensors.torch import load_file, save_file

    out = Path(shutil.copytree(find_checkpoint(checkpoint).folder, out))
    tensors = {name: tensor.clone() for name, tensor in load_file(out / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, out / "model.safetensors")
    return out


def without_stopping(tensors):
    tensors["stop_head.bias"] -= 1e3


def with_noise(share):
    def change(tensors):
        generator = torch.Generator().manual_seed(0)
        for name in sorted(name for name in tensors if name.startswith("model.layers.") and tensors[name].ndim == 2):
            tensors[name] += share * tensors[name].std() * torch.randn(tensors[name].shape, generator=generator)

    return change
