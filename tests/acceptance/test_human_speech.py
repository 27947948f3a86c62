import json
import time
from pathlib import Path

import numpy as np
import pytest
import soundfile
from helpers import cli, column, metrics, report, write_audio
from threadpoolctl import threadpool_limits

from gepard_train.audio import levels
from gepard_train.audio.codecs import BUILTIN_ID, load_codec
from gepard_train.audio.reading import read_recording
from gepard_train.audio.recogniser import Recogniser
from gepard_train.text.wer import total_word_errors

pytestmark = pytest.mark.acceptance


def kathleen(speech, count):
    """A seeded draw of her paths and transcripts."""
    rows = [line.split("|") for line in (speech / "kathleen/metadata.csv").read_text(encoding="utf-8").splitlines()]
    drawn = [rows[number] for number in np.random.default_rng(0).permutation(len(rows))[:count]]
    return [speech / f"kathleen/wavs/{name}.ogg" for name, _ in drawn], [text for _, text in drawn]


def test_the_builtin_codec_keeps_a_new_speaker_intelligible(speech):
    paths, texts = kathleen(speech, 150)
    clips, codec, recogniser = (
        [read_recording(path).samples for path in paths],
        load_codec(BUILTIN_ID),
        Recogniser("openai/whisper-base"),
    )
    with threadpool_limits(1):
        started = time.process_time()
        codes = [codec.encode(clip) for clip in clips]
        print(f"Encoding: {sum(map(len, clips)) / 22_050 / (time.process_time() - started):.0f}x real time on one core")
    before, after = (
        total_word_errors(zip(texts, recogniser.transcribe(audio), strict=True))
        for audio in (clips, list(map(codec.decode, codes)))
    )
    print(f"WER before and after the codec: {before.rate:.1%}, {after.rate:.1%}, over {before.words} words")
    assert after.rate - before.rate <= 0.06


def test_the_pipeline_learns_from_human_speech(speech):
    cli(
        "dataset",
        {"sources.an4.path": speech / "an4", "sources.excerpts.path": speech / "excerpts"},
        codec="builtin",
        out="many",
    )
    cli("dataset", source=speech / "kathleen", codec="builtin", out="kathleen")
    cli("pretrain", {"trainer.steps": 150}, model="tiny", corpus="many", out="pretrain")
    cli("finetune", checkpoint="pretrain/final", corpus="kathleen", out="finetune")
    cli("merge", checkpoint="finetune/adapter", out="merged")
    cli(
        "speak",
        checkpoint="merged",
        text="Good morning.",
        reference=kathleen(speech, 1)[0][0],
        out="speech.wav",
        seed=0,
    )
    for name in ("many", "kathleen"):
        print(name, {key: report(Path(name))[key] for key in ("kept", "rejected_by_reason")})
    for run in ("pretrain", "finetune"):
        losses = [line["validation_loss"] for line in metrics(Path(run)) if "validation_loss" in line]
        print(f"{run}: validation loss {losses[0]:.2f} to {losses[-1]:.2f}")
        assert losses[-1] < losses[0]
    assert soundfile.info("speech.wav").frames >= 1_024


def test_the_check_finds_wrong_transcripts(speech):
    paths, texts = kathleen(speech, 400)
    texts[:10] = [*texts[1:10], texts[0]]
    texts[10:20] = [" ".join(text.split()[: len(text.split()) // 2]) for text in texts[10:20]]
    Path("rows.txt").write_text(
        "".join(f"{path}|{text}\n" for path, text in zip(paths, texts, strict=True)), encoding="utf-8"
    )
    cli("dataset", source="rows.txt", codec="builtin", out="corpus")
    cli("inspect", corpus="corpus", check=True, recogniser="facebook/wav2vec2-base-960h")
    top = json.loads(Path("corpus/inspect.transcripts.json").read_text())["ranked"][:25]
    found = len({Path(suspect["id"]).name for suspect in top} & {path.stem for path in paths[:20]})
    print(f"{found} of the 20 wrong transcripts are in the top 25")
    assert found >= 18


def test_joined_clips_come_back_whole(speech):
    paths, texts = kathleen(speech, 20)
    rng, parts, spoken = np.random.default_rng(0), [], []
    for path in paths:
        clip, start = read_recording(path).samples, sum(map(len, parts))
        level = levels.window_levels(clip)
        loud = np.flatnonzero(level > level.max() - 35)
        spoken.append((start + loud[0] * levels.WINDOW, start + (loud[-1] + 1) * levels.WINDOW))
        parts += [clip, rng.normal(0, 3e-4, int(rng.uniform(0.4, 1.2) * 22_050))]
    cli(
        "dataset",
        source=write_audio(Path("long.flac"), np.concatenate(parts)),
        codec="builtin",
        out="corpus",
        transcriber="openai/whisper-base",
    )
    starts = {path: int(path.stem.rpartition("-")[2]) * 22.05 for path in Path("corpus-clips").rglob("*.wav")}
    spans = [(start, start + soundfile.info(path).frames) for path, start in starts.items()]
    wer = total_word_errors([(" ".join(texts), " ".join(column("corpus", "text")))]).rate
    print(f"{len(spans)} clips, WER {wer:.1%}")
    assert all(any(start <= first and last <= end for start, end in spans) for first, last in spoken)
    assert len(spans) >= 5 and max(end - start for start, end in spans) <= 30 * 22_050 and wer < 0.15
