"""A proofreader's edits: the file, how `dataset` and recipes honour it, and the order of the clips."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import cli, column, make_corpus, refusal, report, tokenised_rows, vowel, write_audio

from gepard_train import GepardError, files
from gepard_train.corpus import proofreading as module
from gepard_train.corpus.edits import Edit, read_edits
from gepard_train.corpus.proofreading import Proofreading, totals_of

EDITS = Path("corpus-edits.jsonl")
KEYS = {"source": "clips", "codec": "builtin", "workers": 1, "speaker": "Ann", "out": "corpus"}


@pytest.fixture
def clips():
    """The third has far too much text for its length, and the fourth has none."""
    for number, text in enumerate(["One.", "Two.", "Far too many words for so short a clip to hold.", "", "Five."]):
        write_audio(Path(f"clips/{number}.wav"), vowel(number, 0.4))
        Path(f"clips/{number}.txt").write_text(text)
    cli("dataset", KEYS)
    return Proofreading(Path("corpus"))


def place_of(proofreading, name):
    return [one.listed.id for one in proofreading.clips].index(name)


def test_edits_survive_a_rebuild_and_never_touch_the_originals(clips):
    originals = files.digest(sorted(Path("clips").iterdir()))
    assert [one.listed.id for one in clips.clips[:2]] == ["3", "2"] and totals_of(clips.clips).set_aside == 1
    clips.keep(0, "Four, <b>café</b>.", "Ann")
    clips.drop(1)
    clips.keep(place_of(clips, "4"), "Five.", "Ben")
    shutil.rmtree("corpus")
    cli("dataset", KEYS)
    assert column("corpus", "text") == ["One.", "Two.", "Four, <b>café</b>.", "Five."]
    assert column("corpus", "speaker") == ["Ann", "Ann", "Ann", "Ben"]
    assert report(Path("corpus"))["rejected_by_reason"] == {"dropped": 1}
    assert files.digest(sorted(Path("clips").iterdir())) == originals

    # A dropped clip is still listed after the rebuild, and can be heard and brought back.
    again = Proofreading(Path("corpus"))
    assert again.undo() == place_of(again, "4") and len(again.audio(place_of(again, "2"))) > 8_000
    again.undo()
    cli("dataset", KEYS)
    assert column("corpus", "speaker") == ["Ann"] * 5


def test_a_recipe_redoes_its_corpus_when_the_edits_change(clips, capsys):
    keys = {"recipe": "mine.yaml", "checkpoint": "builtin", "source": "clips", "out": "job", "stop_after": "corpus"}
    Path("mine.yaml").write_text("extends: voice\nstages: {corpus: {workers: 1, check: {enabled: false}}}")
    cli("run", keys)
    Path("job/corpus-edits.jsonl").write_text('{"clip": 1, "text": "Too."}\n')
    cli("run", keys)
    assert column("job/corpus", "text")[1] == "Too." and "edits has changed" in capsys.readouterr().err


def test_an_edit_of_a_text_that_has_changed_since_is_reported_and_not_applied(clips, capsys):
    clips.keep(place_of(clips, "0"), "Won.", "Ann")
    Path("clips/0.txt").write_text("Another sentence.")
    cli("dataset", KEYS)
    assert column("corpus", "text")[0] == "Another sentence." and "to 0 were not applied" in capsys.readouterr().err


def test_two_proofreaders_and_an_editor_lose_none_of_each_others_edits(clips):
    other = Proofreading(Path("corpus"))
    clips.drop(0)
    other.drop(1)
    EDITS.write_text(EDITS.read_text() + '{"clip": "0", "speaker": "Cy"}\n')
    clips.drop(place_of(clips, "4"))
    assert [edit.clip for edit in read_edits(EDITS)] == ["3", "2", "0", "4"] and totals_of(other.clips).dropped == 3
    with pytest.raises(GepardError, match="Not saved: no words"):
        clips.keep(2, "...", "Ann")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("0|One.", "line 2 is not a JSON object"),
        ('{"clip": "0", "txet": "One."}', "line 2, key 'txet'"),
        ('{"text": "One."}', "line 2, key 'clip'"),
        ('{"format_version": 3}', "Upgrade gepard-train"),
    ],
)
def test_a_bad_line_is_refused_by_its_number(line, words):
    write_audio(Path("clips/0.wav"), vowel(0))
    EDITS.write_text(f'{{"clip": "0"}}\n{line}\n')
    message = refusal("dataset", KEYS)
    assert str(EDITS) in message and words in message and not Path("corpus").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_the_file_may_be_saved_by_any_editor(encoding):
    line = json.dumps({"clip": 7, "text": "Un café très léger, s'il vous plaît."}, ensure_ascii=False)
    EDITS.write_bytes(f"{line}\r\n\r\n".encode(encoding))
    assert read_edits(EDITS) == [Edit(clip="7", text="Un café très léger, s'il vous plaît.")]


def test_an_edit_among_ten_thousand_clips_reads_no_file_and_renews_one_clip(tmp_path, monkeypatch):
    proofreading = Proofreading(make_corpus(tmp_path / "large", tokenised_rows(10_000), **{"audio.min_seconds": 0}))
    for place in range(20):
        proofreading.drop(place)
    before = list(proofreading.clips)
    monkeypatch.setattr(module, "read_edits", None)
    proofreading.keep(5_000, "Mended.", "Ann")
    renewed = [place for place, one in enumerate(proofreading.clips) if one is not before[place]]
    assert len(before) > 9_900 and renewed == [5_000] and proofreading.find("mended", 0) == 5_000


def test_a_drop_outlasts_its_text_and_no_edit_outlives_its_take(clips):
    clips.drop(place_of(clips, "0"))
    clips.drop(place_of(clips, "1"))
    clips.keep(place_of(clips, "4"), "Fife.", "Ann")
    EDITS.write_text(EDITS.read_text() + '{"clip": "2", "was": "An earlier text.", "drop": true}\n')
    Path("clips/0.txt").write_text("One, with its typo mended.")
    for number in (1, 4):
        write_audio(Path(f"clips/{number}.wav"), vowel(10 + number, 0.4))
    cli("dataset", KEYS)
    assert column("corpus", "text") == ["Two.", "Five."] and totals_of(Proofreading(Path("corpus")).clips).dropped == 2


def test_a_drop_follows_a_row_of_tokens_and_not_its_line(tmp_path):
    rows = tokenised_rows(3)
    proofreading = Proofreading(make_corpus(tmp_path / "rows", rows))
    proofreading.drop(place_of(proofreading, "rows:1"))
    rows[0]["text"] = "Mended."
    assert column(make_corpus(tmp_path / "rows", rows), "id") == ["rows:2", "rows:3"]
    assert len(column(make_corpus(tmp_path / "rows", rows[1:]), "id")) == 2


def test_an_edit_follows_its_take_into_another_folder_and_not_its_name(clips):
    clips.keep(place_of(clips, "0"), "Won.", "Ann")
    clips.drop(place_of(clips, "1"))
    shutil.move(shutil.move("clips", "first"), Path("clips/first"))
    for number, text in enumerate(["One.", "Two."]):
        write_audio(Path(f"clips/second/{number}.wav"), vowel(10 + number, 0.4))
        Path(f"clips/second/{number}.txt").write_text(text)
    cli("dataset", KEYS)
    texts = dict(zip(column("corpus", "id"), column("corpus", "text"), strict=True))
    assert [texts.get(name) for name in ("first/0", "first/1", "second/0", "second/1")] == [
        "Won.",
        None,
        "One.",
        "Two.",
    ]
    again = Proofreading(Path("corpus"))
    assert again.undo() == place_of(again, "first/1") and totals_of(again.clips).dropped == 0


def test_the_page_plays_what_was_set_aside_and_goes_when_it_is_out_of_date(clips):
    long = "These words were never said, " * 4 + "not one of them."
    Path("clips/3.txt").write_text(f"{long} \ufffd")
    cli("dataset", KEYS)
    cli("inspect", corpus="corpus", players=0, out="corpus.html")
    set_aside = Path("corpus.html").read_text().partition('id="set-aside"')[2].partition("<h2")[0]
    assert "<audio" in set_aside and long in set_aside and "from clips/3.txt" in set_aside
    cli("dataset", KEYS)
    assert Path("corpus.html").is_file()
    # The clips that are kept stay the same, and so does the corpus's fingerprint.
    Path("clips/broken.wav").write_text("Not audio.")
    Path("clips/broken.txt").write_text("Six.")
    Path("corpus/inspect.html").write_text("A page of the user's own.")
    cli("dataset", KEYS)
    assert not Path("corpus.html").exists() and Path("corpus/inspect.html").is_file()
