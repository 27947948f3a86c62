"""What `dataset` rejects, reuses and holds out, and what `inspect` says of the result."""

import html
import sqlite3
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    cli,
    column,
    make_corpus,
    random_codes,
    refusal,
    report,
    start,
    tokenised_row,
    tokenised_rows,
    vowel,
    wait_for,
    write_audio,
)

from gepard_train.audio import pauses
from gepard_train.audio.reading import BadAudio
from gepard_train.audio.voice_activity import VoiceDetector
from gepard_train.corpus.advice import advice
from gepard_train.corpus.store import Corpus, default_share, text_key
from gepard_train.corpus.survey import survey


def recordings(count, first=0, seconds=0.5):
    for number in range(first, first + count):
        write_audio(Path(f"in/{number:03d}.wav"), vowel(number, seconds))
        Path(f"in/{number:03d}.txt").write_text(f"Clip {number}.")


def test_no_row_vanishes():
    good = write_audio(Path("in/good.wav"), vowel(0)).read_bytes()
    for name, content in {"empty": b"", "cut": good[:9_000], "text": b"not audio" * 9, "copy": good}.items():
        Path(f"in/{name}.wav").write_bytes(content)
    clips = {
        "silent": np.zeros(9_000),
        "clipped": np.clip(vowel(1) * 9, -1, 1),
        "long": np.tile(vowel(2), 70),
        "brief": vowel(3, 0.1),
    }
    for name, samples in clips.items():
        write_audio(Path(f"in/{name}.wav"), samples)
    expected = {
        "empty|Hi": "empty file",
        "cut|Hi": "cut off",
        "text|Hi": "unreadable",
        "copy|Hi": "duplicate",
        "silent|Hi": "silent",
        "clipped|Hi": "clipped",
        "long|Hi": "too long",
        "brief|Hi": "too short",
        "gone|Hi": "missing audio",
        "good|": "empty text",
        "good|...": "no words",
        "good|caf\ufffd": "garbled text",
        "good|" + "a" * 4_001: "text too long",
        "stray words": "malformed row",
    }
    Path("in/metadata.csv").write_text("\n".join(["good|Fine.", *expected]), encoding="utf-8")
    cli("dataset", source="in", out="corpus", codec="builtin")
    found = report(Path("corpus"))
    assert (found["kept"], found["rejected"]) == (1, len(expected))
    assert [(r["file"], r["line"], r["reason"]) for r in found["rejected_rows"]] == [
        ("in/metadata.csv", line, reason) for line, reason in enumerate(expected.values(), 2)
    ]

    Path("in/metadata.csv").write_text("gone|Hi\nlost|Ho\nsilent|Hm\n")
    for out in ("corpus", "new"):
        assert "2 missing audio, 1 silent" in refusal("dataset", source="in", out=out, codec="builtin")
    assert column("corpus", "text") == ["Fine."] and report(Path("new"))["kept"] == 0


def test_only_new_and_changed_files_are_encoded_again():
    recordings(3)
    cli("dataset", source="in", out="corpus", codec="builtin")
    Path("corpus/notes.txt").write_text("mine")
    recordings(2, first=3)
    write_audio(Path("in/000.wav"), vowel(99))
    Path("in/001.txt").write_text("Corrected.")
    cli("dataset", source="in", out="corpus", codec="builtin")
    cli("dataset", source="in", out="fresh", codec="builtin")
    assert report(Path("corpus"))["newly_encoded"] == 3 and Corpus("corpus").fingerprint == Corpus("fresh").fingerprint
    assert Path("corpus/notes.txt").read_text() == "mine"
    cli("dataset", {"audio.loudness": -30}, source="in", out="corpus", codec="builtin")
    assert column("corpus", "speech_db") == pytest.approx([-30] * 5, abs=0.01)
    assert "overwrite=true" in refusal("dataset", source="fresh", out="corpus")
    assert "overwrite=true" in refusal("dataset", source="in", out="corpus", codec="nanocodec")


def test_encoding_resumes_after_a_kill_with_the_same_result():
    recordings(150, seconds=3)
    running, journal = (
        start("dataset", source="in", out="killed", codec="builtin", workers=2),
        Path(".killed.encoded-wal"),
    )
    wait_for(lambda: journal.exists() and journal.stat().st_size > 200_000, running)
    running.kill()
    running.communicate(timeout=60)  # The workers hold its stderr, so this shows that they ended too.
    assert not Path("killed").exists()
    cli("dataset", source="in", out="killed", codec="builtin", workers=2)
    cli("dataset", source="in", out="straight", codec="builtin", workers=1)
    assert 0 < report(Path("killed"))["newly_encoded"] < 150 and not journal.exists()
    assert Path("killed/data-00000.arrow").read_bytes() == Path("straight/data-00000.arrow").read_bytes()


def test_a_damaged_journal_is_only_a_lost_cache():
    recordings(1)
    Path(".corpus.encoded").write_bytes(b"rubbish" * 999)
    with pytest.raises(sqlite3.DatabaseError):
        sqlite3.connect(".corpus.encoded").execute("SELECT 1 FROM sqlite_master")
    cli("dataset", source="in", out="corpus", codec="builtin")
    assert report(Path("corpus"))["kept"] == 1


def test_the_split_is_stable_and_shares_no_text(tmp_path):
    rows = tokenised_rows(600)
    rows += [
        row | {"text": text.upper().rstrip(".")}
        for row, text in zip(tokenised_rows(600, 1), [r["text"] for r in rows], strict=True)
    ]
    small, large = (
        set(Corpus(make_corpus(tmp_path / f"c{n}", rows[:n])).columns("text", "split")) for n in (300, 1_200)
    )
    held_out, trained = ({text_key(text) for text, split in large if split == side} for side in ("validation", "train"))
    assert small < large and len(held_out) > 5 and not held_out & trained
    assert default_share(3) == 0 and 1_000 < default_share(27_600_000) * 27_600_000 <= 2_000


def test_codes_take_at_most_20_bytes_a_frame(tmp_path):
    rng = np.random.default_rng(0)
    rows = [
        tokenised_row("A sentence of about the usual length for a clip.", random_codes(rng, 66), "a")
        for _ in range(300)
    ]
    assert sum(path.stat().st_size for path in make_corpus(tmp_path / "corpus", rows).iterdir()) / (300 * 66) <= 20


def test_a_damaged_corpus_is_refused(tmp_path):
    shard = make_corpus(tmp_path / "corpus", tokenised_rows(30)) / "data-00000.arrow"
    shard.write_bytes(shard.read_bytes()[:3_000])
    assert "is damaged" in refusal("pretrain", corpus="corpus", model="tiny")


def test_untranscribed_audio_becomes_a_manifest_that_keeps_corrections(monkeypatch):
    class Counting:
        def __init__(self, *_):
            pass

        def detect_language(self, clips):
            return "en"

        def listen_for(self, language):
            pass

        def transcribe(self, clips):
            return [f"Lasts | {round(len(clip) / 22_050)}" for clip in clips]

    monkeypatch.setattr("gepard_train.audio.recogniser.Recogniser", Counting)
    monkeypatch.setattr(VoiceDetector, "stretches", lambda _, samples: [(0, len(samples), True)])  # These are vowels.
    write_audio(
        Path("in/talk.flac"), np.concatenate([np.pad(vowel(n, n + 0.6, 16_000), 12_000) for n in range(3)]), 16_000
    )
    write_audio(Path("in/quiet.wav"), np.zeros(50_000))
    cli("dataset", source="in", out="corpus", codec="builtin")
    assert column("corpus", "text") == ["Lasts 1", "Lasts 2", "Lasts 3"]
    assert report(Path("corpus"))["rejected_by_reason"] == {"silent": 1}
    manifest = Path("corpus-clips/in/metadata.txt")
    manifest.write_text(manifest.read_text().replace("Lasts 2", "Corrected"), encoding="utf-16")
    write_audio(Path("in/more.wav"), vowel(9, 4))
    cli("dataset", source="in", out="corpus", codec="builtin")
    cli("dataset", source=manifest, out="fed-back", codec="builtin")
    assert column("corpus", "text") == column("fed-back", "text") == ["Lasts 1", "Corrected", "Lasts 3", "Lasts 4"]
    Path("in/talk.flac").unlink()
    cli("dataset", source="in", out="corpus", codec="builtin")
    assert column("corpus", "text") == ["Lasts 4"]


def test_inspect_measures_advises_and_escapes():
    texts = [
        "<script>alert(1)</script> said 7 men",
        "A second longer sentence.",
        "And here is a third.",
        "And then a fourth.",
    ]
    for number, (text, rate, gain) in enumerate(zip(texts, (8_000, 48_000) * 2, (1, 0.05) * 2, strict=True)):
        write_audio(Path(f"in/{number}.wav"), vowel(number, 1, rate) * gain, rate)
        Path(f"in/{number}.txt").write_text(text)
    cli("dataset", source="in", out="corpus", codec="builtin")
    found = survey(Corpus("corpus"))
    assert (found.clips, found.speakers, found.has_digits.mean(), found.is_short.mean()) == (4, 1, 0.25, 0)
    assert found.code_use.sum(0) == pytest.approx(1) and found.hours * 3_600 == pytest.approx(4, abs=0.2)
    said = " ".join(advice(found))
    assert all(part in said for part in ("Too little audio", "no short phrases", "8,000 to 48,000", "loudness varies"))
    cli("inspect", corpus="corpus")
    page = Path("corpus/inspect.html").read_text(encoding="utf-8")
    assert page.count("<script") == 1 and html.escape(texts[0]) in page and page.count("data:audio/mpeg") == 4
    cli("inspect", corpus="in", limit=2, codec="builtin", out="two.html")
    assert Path("two.html").read_text(encoding="utf-8").count("<audio") == 2


def test_limits_refuse_before_any_work(tmp_path, monkeypatch):
    with open("huge.csv", "wb") as file:
        file.truncate(3 << 30)
    assert "over 2 GB" in refusal("dataset", source="huge.csv", codec="builtin")
    recordings(3)
    monkeypatch.setattr("gepard_train.corpus.building.MAX_ROWS", 2)
    assert "over the limit of 2" in refusal("dataset", source="in", codec="builtin")
    monkeypatch.setattr("gepard_train.corpus.readers.folder.MAX_FILES", 5)
    assert "over 5 files" in refusal("dataset", source="in", codec="builtin")
    monkeypatch.setattr(pauses, "MAX_HOURS", 0)
    with pytest.raises(BadAudio, match="too long"):
        next(pauses.cut_in_pauses(Path("in/000.wav")))
