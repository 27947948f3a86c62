"""Archives, WebDataset shards, parallel folders and labels in names."""

import io
import json
import tarfile
import zipfile
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from helpers import cli, column, refusal, report, vowel, write_audio
from hypothesis import given
from hypothesis import strategies as st
from test_layouts import found_in

from gepard_train import GepardError
from gepard_train.audio.writing import wav_bytes
from gepard_train.corpus.readers import archives

ROWS = [("ana", "Hello there."), ("ana", "It is five."), ("ben", "Goodbye now.")]
SOUNDS = [wav_bytes(vowel(number)) for number in range(3)]


def write_tar(path, members):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz" if str(path).endswith("gz") else "w") as tar:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))


def write_zip(path, members):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as packed:
        for name, content in members.items():
            packed.writestr(name, content)


def write_loose(path, members):
    for name, content in members.items():
        Path(path, name).parent.mkdir(parents=True, exist_ok=True)
        Path(path, name).write_bytes(content)


def named(pattern, contents):
    return {pattern.format(n=n, who=ROWS[n][0], text=ROWS[n][1]): content for n, content in enumerate(contents)}


TEXTS = [text.encode() for _, text in ROWS]
LABELS = [json.dumps({"text": text, "speaker": who, "start": 70.5}).encode() for who, text in ROWS]
MANIFEST = {"metadata.csv": "".join(f"wavs/{n}.wav|{who}|{text}\n" for n, (who, text) in enumerate(ROWS)).encode()}
SAMPLES = dict(sorted((named("{n}.wav", SOUNDS) | named("{n}.json", LABELS)).items()))


def zipped_beside_its_manifest():
    write_zip("in/wavs.zip", named("{n}.wav", SOUNDS))
    write_loose("in", MANIFEST)


def shards():
    write_tar("in/shard-0.tar", dict(list(SAMPLES.items())[:4]))
    write_tar("in/shard-1.tar.gz", dict(list(SAMPLES.items())[4:]))


@pytest.mark.parametrize(
    ("lay_out", "keys"),
    [
        (
            lambda: write_zip("in.zip", named("wavs/{n}.wav", SOUNDS) | MANIFEST | {"__MACOSX/._0.wav": b"x"}),
            {"source": "in.zip"},
        ),
        (lambda: write_tar("in/a.tgz", named("x/{who}/{n}.wav", SOUNDS) | named("x/{who}/{n}.txt", TEXTS)), {}),
        (zipped_beside_its_manifest, {}),
        (shards, {}),
        (lambda: write_loose("in", SAMPLES), {}),
        (lambda: write_loose("in", named("{who}/wavs/{n}.wav", SOUNDS) | named("{who}/text/{n}.txt", TEXTS)), {}),
        (lambda: write_loose("in", named("audio/{who}/{n}.wav", SOUNDS) | named("labels/{who}/{n}.lab", TEXTS)), {}),
        (lambda: write_loose("in", named("{who}_{n}_{text}.wav", SOUNDS)), {"pattern": "{speaker}_{}_{text}"}),
        (
            lambda: write_loose("in", named("{who}-{n}.wav", SOUNDS) | named("{who}-{n}.txt", TEXTS)),
            {"pattern": "{speaker}-{}"},
        ),
    ],
)
def test_each_gives_the_same_rows(lay_out, keys):
    lay_out()
    for newly_encoded in (3, 0):
        cli("dataset", {"source": "in"} | keys, out="corpus", codec="builtin")
        assert list(zip(column("corpus", "speaker"), column("corpus", "text"), strict=True)) == ROWS
        found = report(Path("corpus"))
        assert (found["rejected"], found["newly_encoded"]) == (0, newly_encoded)


def test_parallel_folders_are_one_speaker_and_never_lend_a_transcript():
    write_loose("in", named("wavs/{n}.wav", SOUNDS) | named("txt/{n}.txt", TEXTS))
    assert [(clip.speaker, clip.text) for clip in found_in("in")] == [("in", text) for _, text in ROWS]
    write_audio(Path("in/others/1.wav"), vowel(9))
    assert [clip.id for clip in found_in("in") if not clip.problem] == ["wavs/0", "wavs/2"]


def test_short_transcripts_in_a_code_page_are_detected_together():
    texts = ["Il est très tard, et le café est fermé.", "À bientôt", "Déjà vu, après le dîner de Noël."]
    write_loose("in", named("{n}.wav", SOUNDS) | named("{n}.txt", [text.encode("cp1252") for text in texts]))
    assert [clip.text for clip in found_in("in")] == texts


def test_garbled_text_is_repaired_or_reported_by_line():
    texts = ["The café opens at nine.", "It’s a naïve plan.", "SÃO PAULO is far away."]
    twice = [text.encode().decode("cp1252") for text in texts[:2]]
    lines = [*zip("012", [*twice, texts[2]], strict=True), ("0", "Ma?y kot pod sto?em."), ("0", "?????? ???, Ann.")]
    write_loose("in", named("{n}.wav", SOUNDS) | {"metadata.csv": "\n".join(map("|".join, lines)).encode()})
    cli("dataset", source="in", out="corpus", codec="builtin")
    found = report(Path("corpus"))
    assert column("corpus", "text") == texts and "line 1, in/metadata.csv, line 2." in found["notes"][0]
    assert [(row["line"], row["reason"]) for row in found["rejected_rows"]] == [
        (4, "garbled text"),
        (5, "garbled text"),
    ]


def test_a_bad_sample_costs_only_itself_and_a_cut_off_archive_is_refused():
    write_tar("in.tar", SAMPLES | {"1.json": b"{", "3.wav": SOUNDS[0]})
    assert [clip.problem and clip.problem[0] for clip in found_in("in.tar")] == [
        None,
        "malformed row",
        None,
        "no transcript",
    ]
    write_zip("in.zip", SAMPLES)
    for path in (Path("in.tar"), Path("in.zip")):
        path.write_bytes(path.read_bytes()[:40_000])
        assert "cannot be unpacked" in refusal("dataset", source=path, codec="builtin")


@given(st.lists(st.sampled_from(["..", ".", "", "a", "C:", "b.wav"]), min_size=1, max_size=4), st.sampled_from("/\\"))
def test_no_name_leads_outside_the_folder(parts, separator):
    for write, ending in ((write_zip, "zip"), (write_tar, "tar")):
        with TemporaryDirectory(dir=".") as scratch:
            archive, folder = Path(scratch, f"packed.{ending}"), Path(scratch, "1/2/3/4")
            write(archive, {separator.join(parts) or "x": b"content"})
            try:
                archives.extract(archive, folder)
            except GepardError as error:
                assert "outside its folder" in str(error)
            written = {path for path in Path(scratch).rglob("*") if path.is_file()} - {archive}
            assert all(path.is_relative_to(folder) for path in written)


def test_links_are_not_made_and_a_bomb_is_refused(monkeypatch):
    with tarfile.open("links.tar", "w") as tar:
        link = tarfile.TarInfo("wavs")
        link.type, link.linkname = tarfile.SYMTYPE, ".."
        tar.addfile(link)
        tar.addfile(tarfile.TarInfo("wavs/planted.txt"), io.BytesIO())
    archives.extract(Path("links.tar"), Path("folder"))
    assert Path("folder/wavs/planted.txt").is_file() and not Path("planted.txt").exists()
    monkeypatch.setattr(archives, "_ALLOWANCE_BYTES", 1_000)
    write_zip("bomb.zip", {"a.wav": bytes(5_000_000)})
    assert "100 times its size" in refusal("dataset", source="bomb.zip", codec="builtin", out="corpus")
    assert not list(Path().rglob("a.wav"))
