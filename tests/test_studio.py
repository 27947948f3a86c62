"""The studio's four screens, in a real browser, on `builtin`."""

import json
import shlex
import shutil
import zipfile
from pathlib import Path

import httpx
import pytest
import soundfile
from helpers import cli, column, kathleen, metrics, need, vowel, write_audio
from studios import Studio, Tab
from test_pages import HOSTILE, browser  # noqa: F401

from gepard_train.commands.cli import dispatch
from gepard_train.corpus.edits import read_edits
from gepard_train.pages.render import SCRIPT_SOURCE

pytestmark = pytest.mark.full
SHORTENED = {
    "corpus.workers": 1, "report.players": 0, "finetune.trainer.steps": 4, "finetune.trainer.validate_every": 1,
    "finetune.trainer.previews": 1, "finetune.distil": False, "finetune.listen.limit": 1,
    "finetune.listen.patience": "null", "finetune.listen.margin": 1,
    "finetune.callbacks": "gate.py:wait", "eval.limit": 1, "eval.edges": "none",
    "eval.short": "none", "eval.players": 1, "eval.judges.quality": False, "export.fallback": "null",
    "eval.judges.recogniser": "facebook/wav2vec2-base-960h", "corpus.validation_share": 0.3,
}  # fmt: skip
# It holds the run at its second step, for as long as the test needs it there.
GATE = """
import os, time
def wait(validation):
    while validation.step == 2 and not os.path.exists("go-on"):
        time.sleep(0.05)
"""


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    need("gradio")
    studio = Studio(tmp_path_factory.mktemp("studio"), "max_upload_mb=1")
    (studio.home / "gate.py").write_text(GATE)
    yield studio
    studio.stop()


@pytest.fixture
def studio(running, monkeypatch, _in_a_scratch_folder):
    """With an empty workspace. The test is in the same folder, as a user's shell would be."""
    monkeypatch.chdir(running.home)
    yield running
    running.end_jobs()
    for folder in running.workspace.glob("[!.]*/"):
        shutil.rmtree(folder)


@pytest.fixture
def tab(browser, studio):  # noqa: F811
    tab = Tab(browser, studio)
    yield tab
    assert tab.page.title() == "Gepard studio" and not tab.page.locator("img[src=x]").count()
    assert all(url.startswith((studio.url, "data:", "blob:")) for url in tab.requested)
    tab.page.close()


@pytest.fixture(scope="module")
def _prepared_once(running, speech):
    """Eight clips of a real person, begun in a shell. The third has another text than was said."""
    manifest = kathleen(speech, running.home / "recordings/list.txt", minutes=0.45)
    rows = manifest.read_text().splitlines()[:8]
    rows[2] = f"{rows[2].partition('|')[0]}|Nobody said any of these words."
    manifest.write_text("\n".join(rows))
    keys = {"source": "recordings/list.txt", "checkpoint": "builtin", "speaker": "Kay", "out": "runs/Kay"}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(running.home)
        cli("run", keys | SHORTENED, recipe="voice", stop_after="report")
    return shutil.move(running.workspace / "Kay", running.home / "prepared")


@pytest.fixture
def voice(_prepared_once, studio):
    return Path(shutil.copytree(_prepared_once, "runs/Kay"))


def test_every_screen_of_an_empty_workspace_says_what_to_do(tab):
    tab.open()
    tab.refuses("Prepare the clips", "There is no voice yet")
    for screen, words in (("Proofread", "no voice yet"), ("Train", "no voice yet"), ("Choose", "No model has been")):
        tab.go_to(screen)
        tab.says(words, "#screens")
    tab.refuses("Export and verify", "Choose a model")
    tab.field("New voice").fill("../Ann")
    tab.refuses("Create", "A name has 1 to 60 letters")
    assert not list(Path("runs").glob("[!.]*")) and not Path("Ann").exists()


def test_data_takes_uploads_a_take_and_a_folder_and_names_the_bad_files(tab):
    tab.open()
    tab.field("New voice").fill("Ann")
    tab.press("Create")
    tab.holds("Base model", "builtin")
    tab.refuses("Prepare the clips", "There are no recordings yet")
    tab.field("Folder of recordings").fill("nowhere")
    tab.press("Prepare the clips")
    tab.says("nowhere does not exist", "#data-job")

    tab.go_to("Upload")
    write_audio(Path("good.wav"), vowel(0, 2))
    named = {"good.txt": "One two.", "broken.wav": "Not audio.", "broken.txt": "Three.", "empty.wav": ""}
    named["<img src=x onerror=alert(1)>.pptx"] = "Notes."
    for name, content in named.items():
        Path(name).write_text(content)
    tab.upload("#uploads", "good.wav", *named)
    tab.says("empty.wav was not added: it is empty", ".toast-wrap")
    tab.says("pptx was not added", ".toast-wrap")
    tab.says("broken.txt, broken.wav, good.txt, good.wav.", "#uploaded")
    tab.dismiss()
    tab.upload("#uploads", write_audio(Path("large.wav"), vowel(1, 30)))
    tab.says("maximum allowed size")
    tab.dismiss()

    tab.go_to("Record")
    tab.refuses("Save", "There is no take to save")
    tab.page.locator("#take .record-button").click()
    tab.says("0:02", "#take")
    with tab.page.expect_response(lambda response: "/gradio_api/upload" in response.url):
        tab.page.locator("#take .stop-button").click()
    tab.page.locator("#take").get_by_label("Play", exact=True).wait_for()
    tab.press("Save")
    tab.says("Takes saved: 1.", "#prompt")

    tab.go_to("Folder")
    write_audio(Path("folder/other.wav"), vowel(2, 2))
    Path("folder/other.txt").write_text("Four five.")
    tab.field("Folder of recordings").fill("folder")
    tab.page.get_by_role("button", name="Advanced").click()
    tab.field("Further keys").fill("corpus.chek=false")
    tab.refuses("Prepare the clips", "has no key 'chek'")
    tab.field("Further keys").fill("corpus.check.enabled=false corpus.workers=1 report.players=0")
    tab.press("Prepare the clips")
    tab.says("The clips are ready", "#data-job")
    tab.says("Too little audio", "#data-summary")
    tab.says("unreadable: runs/Ann/uploads/broken.wav", "#data-summary")
    tab.fits_a_phone()
    texts = column("runs/Ann/corpus", "text")
    assert texts[:2] == ["Four five.", "One two."] and texts[2].startswith("The kettle") and len(texts) == 3
    assert set(column("runs/Ann/corpus", "speaker")) == {"Ann"} and not Path("runs/Ann/uploads/large.wav").exists()


def test_proofreading_works_from_the_keyboard_across_a_restart_and_reaches_a_shell(voice, studio, tab):
    tab.open("Proofread")
    keyboard = tab.page.keyboard
    tab.says("Clip 1 of 8 set aside: wrong transcript", "#clip")
    assert tab.seconds("#player")[0] > 1 and tab.page.locator("#heard mark").count()
    assert tab.page.get_by_role("img", name="Waveform").is_visible()
    tab.field("Transcript").fill(HOSTILE)
    keyboard.press("Enter")
    tab.says("Clip 2 of 8", "#clip")
    # Undo takes back what is being typed, and not the correction before it.
    typed_over = tab.field("Transcript").input_value()
    tab.field("Transcript").fill("A slip")
    keyboard.press("Control+u")
    tab.holds("Transcript", typed_over)
    tab.field("Transcript").fill("A slip")
    keyboard.press("Control+d")
    keyboard.press("Tab")
    tab.says("1 dropped", "#clip")
    keyboard.press("Control+u")
    tab.says("0 dropped", "#clip")

    # Gradio reloads an open tab when its server comes back. The work goes on at the first clip that is unreviewed.
    tab.page.goto("about:blank")
    studio.restart()
    tab.open("Proofread")
    tab.says("Clip 2 of 8", "#clip")
    tab.field("Speaker").fill("Guest")
    keyboard.press("Enter")
    tab.says("Clip 3 of 8", "#clip")
    keyboard.press("Control+d")
    tab.says("Clip 4 of 8", "#clip")
    tab.field("Find a clip").fill("script")
    keyboard.press("Enter")
    tab.says("Clip 1 of 8 corrected", "#clip")
    tab.holds("Transcript", HOSTILE)
    tab.fits_a_phone()
    edits = read_edits(voice / "corpus-edits.jsonl")
    assert [(one.text, one.speaker, one.drop) for one in edits] == [
        (HOSTILE, None, None),
        (None, "Guest", None),
        (None, None, True),
    ]

    tab.go_to("Train")
    tab.says("gepard-train run", "#plan")
    dispatch([*shlex.split(tab.page.locator("#plan pre").inner_text())[1:], "stop_after=corpus"])
    assert HOSTILE in column(voice / "corpus", "text")
    # The recipe trains on the main speaker, so the guest's clip is left out, and listed.
    assert column(voice / "corpus", "speaker") == ["Kay"] * 6 and "Guest" in (voice / "corpus/report.json").read_text()

    with (voice / "corpus-edits.jsonl").open("a") as file:
        file.write("{broken\n")
    tab.go_to("Proofread")
    tab.says("corpus-edits.jsonl, line 5 is not a JSON object", "#clip")


def test_a_job_outlives_the_studio_stops_and_resumes_and_its_winner_is_exported(voice, studio, tab):
    tab.open("Train")
    tab.says("about 4", "#plan")
    tab.page.get_by_role("button", name="Advanced").click()
    tab.field("Further keys").fill(tab.field("Further keys").input_value() + " skip=enrol,samples")
    tab.press("Start")
    tab.says("Step 2", "#samples")
    tab.page.goto("about:blank")
    studio.restart()
    tab.open("Train")
    tab.says("fine-tune the model", "#train-job")
    for words in ("1 of 4", "of training left", "WER at step 2", "similarity at step 2", "Other speakers"):
        tab.says(words, "#progress")
    assert len(seconds := tab.seconds("#samples")) == 3 and min(seconds) > 0
    tab.fits_a_phone()
    tab.press("Stop")
    tab.says("It will stop", ".toast-wrap")
    tab.refuses("Stop", "It is stopping")
    Path("go-on").touch()
    tab.says("Stopped.", "#train-job")
    assert not (voice / "finetune/final").exists()
    tab.press("Resume")
    tab.says("runs/Kay/final is the fine-tune", "#result")
    assert "Resuming: from" in (voice / "studio.log").read_text()
    assert [record["step"] for record in metrics(voice / "finetune")] == [0, 1, 2, 3, 4]
    report = tab.page.get_by_role("link", name="Open the evaluation report").get_attribute("href")
    assert "Other speakers" in httpx.get(f"{studio.url}/{report}", trust_env=False).text

    tab.go_to("Choose")
    tab.says("Kay/final, the result: the fine-tune", "#models")
    tab.field("Text to say").fill(" ")
    tab.refuses("Hear them side by side", "nothing to say")
    tab.field("Text to say").fill('Yes, <img src=x> "it" works.')
    tab.press("Hear them side by side")
    tab.says("Base model (builtin), cloning", "#round")
    assert len(seconds := tab.seconds("#round")) == 2 and min(seconds) > 0
    tab.field("Text to say").fill("Got it.")
    tab.press("Hear them blind")
    tab.says("Which is best?")
    assert not any(name in tab.page.locator("#round").inner_html() for name in ("Kay", "builtin"))
    tab.page.locator("#vote").get_by_label("A", exact=True).click()
    tab.says("1 of 1", "#tally")
    tab.fits_a_phone()
    (vote,) = json.loads(Path("runs/votes.json").read_text())["rounds"]
    tab.holds("Model to export", vote["heard"][vote["winner"]])
    tab.press("Export and verify")
    tab.says("passes all", "#export")
    with tab.page.expect_download() as download:
        tab.page.get_by_role("link", name="Download Kay.zip").click()
    zipfile.ZipFile(download.value.path()).extractall("unzipped")
    cli("speak", checkpoint="unzipped/Kay", text="Yes.", out="yes.wav")
    assert soundfile.info("yes.wav").duration > 0


def test_only_files_of_the_workspace_are_served(studio):
    Path("private.txt").write_text("Private.")
    Path("runs/Ann").mkdir()
    Path("runs/Ann/page.html").write_text(HOSTILE)
    Path("runs/Ann/link.txt").symlink_to(Path("private.txt").resolve())
    with httpx.Client(base_url=studio.url, trust_env=False) as client:
        served = client.get("/files/Ann/page.html")
        assert served.text == HOSTILE and served.headers["content-security-policy"] == f"script-src {SCRIPT_SOURCE}"
        for path in ("/files/%2e%2e/private.txt", "/files/Ann/link.txt", f"/gradio_api/file={studio.home}/private.txt"):
            assert client.get(path).status_code in (403, 404)
        assert client.get("/config").json()["analytics_enabled"] is False
