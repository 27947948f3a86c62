"""The studio's four screens, in a real browser, on `builtin`."""

import json
import shlex
import shutil
import zipfile
from itertools import permutations
from pathlib import Path

import httpx
import pytest
import soundfile
from helpers import altered, cli, column, kathleen, metrics, need, vowel, with_noise, without_stopping, write_audio
from studios import Studio, Tab
from test_pages import HOSTILE, browser  # noqa: F401
from test_speech_and_voices import Numbering

from gepard_train import files
from gepard_train.commands.cli import dispatch
from gepard_train.corpus.edits import read_edits
from gepard_train.pages.render import SCRIPT_SOURCE
from gepard_train.pipeline.records import read_command, write_command
from gepard_train.studio import intake
from gepard_train.studio.recipe_call import RecipeCall
from gepard_train.studio.workspace import Voice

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
    (running.workspace / "votes.json").unlink(missing_ok=True)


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
    tab.page.keyboard.press("Enter")
    tab.says("Preparing failed. nowhere does not exist", "#data-job")

    tab.go_to("Upload")
    write_audio(Path("good.wav"), vowel(0, 2))
    named = {"good.txt": "One two.", "broken.wav": "Not audio.", "broken.txt": "Three.", "empty.wav": ""}
    named["<img src=x onerror=alert(1)>.pptx"] = "Notes."
    for name, content in named.items():
        Path(name).write_text(content)
    tab.upload("#uploads", "good.wav", *named)
    tab.says("empty.wav was not added: it is empty", "#refused")
    tab.says("pptx was not added", "#refused")
    tab.says("broken.txt, broken.wav, good.txt, good.wav.", "#uploaded")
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
    # They have the same last name as each other, and as the studio's own folder.
    for seed, (folder, text) in enumerate({"a/uploads": "Four five.", "b/uploads": "Six."}.items(), 2):
        write_audio(Path(folder, "other.wav"), vowel(seed, 1))
        Path(folder, "other.txt").write_text(text)
    tab.field("Folder of recordings").fill("a/uploads\nb/uploads")
    tab.advanced().fill("corpus.chek=false")
    tab.refuses("Prepare the clips", "has no key 'chek'")
    tab.field("Further keys").fill("corpus.check.enabled=false corpus.workers=1 report.players=0")
    tab.press("Prepare the clips")
    tab.says("The clips are ready", "#data-job")
    tab.says("Too little audio", "#data-summary")
    tab.says("unreadable: runs/Ann/uploads/broken.wav", "#data-summary")
    tab.fits_a_phone()
    texts = sorted(column("runs/Ann/corpus", "text"))
    assert texts[:3] == ["Four five.", "One two.", "Six."] and texts[3].startswith("The kettle") and len(texts) == 4
    assert set(column("runs/Ann/corpus", "speaker")) == {"Ann"} and not Path("runs/Ann/uploads/large.wav").exists()


def test_proofreading_works_from_the_keyboard_across_a_restart_and_reaches_a_shell(voice, studio, tab):
    tab.open("Proofread")
    keyboard = tab.page.keyboard
    tab.says("Clip 1 of 8 set aside: wrong transcript", "#clip")
    assert tab.seconds("#player")[0] > 1 and tab.page.locator("#heard mark").count()
    assert tab.page.get_by_role("img", name="Waveform").is_visible()
    tab.page.locator("#transcript textarea:focus").wait_for()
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
    keys = tab.advanced().input_value()
    tab.field("Further keys").fill(f"{keys} skip=enrol,samples")
    tab.press("Start")
    tab.says("Step 2", "#samples")
    tab.page.goto("about:blank")
    studio.restart()
    tab.open("Train")
    tab.says("fine-tune the model", "#train-job")
    for words in ("1 of 4", "of training left", "the job's goal: speaker similarity", "WER", "Other speakers"):
        tab.says(words, "#progress")
    assert len(seconds := tab.seconds("#samples")) == 3 and min(seconds) > 0
    tab.fits_a_phone()
    tab.press("Stop")
    tab.says("It will stop", ".toast-wrap")
    tab.refuses("Stop", "It is stopping")
    Path("go-on").touch()
    tab.says("Stopped.", "#train-job")
    assert not (voice / "finetune/final").exists()
    tab.advanced().fill(f"{keys} skip=enrol,samples finetune.trainer.batch_size=1")
    tab.press("Resume")
    tab.says('or press "Start again"', "#train-job")
    assert "out=" not in tab.page.inner_text("#train-job")
    shutil.copytree(voice, "runs/Lee")
    tab.field("Further keys").fill(f"{keys} skip=enrol,samples")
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
    tab.says("Download Kay.zip", "#downloads")
    with tab.page.expect_download() as download:
        tab.page.get_by_role("link", name="Download Kay.zip").click()
    zipfile.ZipFile(download.value.path()).extractall("unzipped")
    cli("speak", checkpoint="unzipped/Kay", text="Yes.", out="yes.wav")
    assert soundfile.info("yes.wav").duration > 0

    # The copy of the stopped run starts again with its other batch size. Only setting the old run aside is awaited.
    tab.open("Train", "Lee")
    tab.advanced().fill(f"{keys} skip=corpus,report,enrol,finetune,eval,export,verify,samples")
    tab.press("Start again")
    tab.says("The job has finished", "#train-job")
    assert not Path("runs/Lee/finetune").exists()
    tab.go_to("Choose")
    tab.says("Lee/earlier/finetune, step 2", "#models")


def clips_in(folder, seed, count=2, with_texts=True):
    """Each has a sound and a text of its own. Returns their files and their texts."""
    paths, texts = [], {}
    for number in range(seed, seed + count):
        paths.append(write_audio(Path(folder, f"{number}.wav"), vowel(number, 0.5)))
        texts[paths[-1].name] = f"Clip {'ha' * number}."
        if with_texts:
            paths.append(paths[-1].with_suffix(".txt"))
            paths[-1].write_text(texts[f"{number}.wav"])
    return paths, texts


def listed_in(folder, seed):
    paths, texts = clips_in(folder, seed, with_texts=False)
    Path(folder, "metadata.csv").write_text("".join(f"{name}|{text}\n" for name, text in texts.items()))
    return [*paths, Path(folder, "metadata.csv")], texts


def zipped(folder, made):
    return [shutil.make_archive(folder, "zip", folder)], made[1]


def prepared_here(name="Ann"):
    """The command of "Prepare the clips", in this process, where it starts at once and a stand-in transcribes."""
    call = RecipeCall.last_of(Voice(Path("runs", name)))
    dispatch(call.arguments(only_prepare=True))
    return sorted(column(f"runs/{name}/corpus", "text"))


def new_voice(name="Ann"):
    keys = {"speaker": name, "checkpoint": "builtin", "corpus.check.enabled": False, "corpus.workers": 1}
    write_command(Path("runs", name), "voice", keys | {"corpus.detect_speech": False, "skip": "report"})


class Dictation(Numbering):
    def transcribe(self, clips):
        return ["As it was heard."] * len(clips)


def test_any_two_kinds_of_upload_add_up_in_either_order(tab, monkeypatch):
    monkeypatch.setattr("gepard_train.audio.recogniser.Recogniser", Dictation)
    kinds = {
        "a ZIP of clips": zipped("one", clips_in("one", 1)),
        "a ZIP with a manifest": zipped("two", listed_in("two", 3)),
        "clips": clips_in("three", 5),
        "a manifest": listed_in("four", 7),
        "a recording": ([write_audio(Path("talk.wav"), vowel(9, 3))], {"talk.wav": "As it was heard."}),
    }
    new_voice()
    tab.open("Upload")
    for order in permutations(kinds, 2):
        expected = []
        for paths, texts in map(kinds.get, order):
            tab.upload("#uploads", *paths)
            tab.says(Path(paths[-1]).name, "#uploaded")
            expected += texts.values()
            assert prepared_here() == sorted(expected), order
        tab.says(f"{len(expected)} clips", "#data-summary")
        assert "Left out" not in tab.page.inner_text("#data-summary"), order
        for made in ("uploads", "corpus", "corpus-clips"):
            shutil.rmtree(f"runs/Ann/{made}", ignore_errors=True)
        tab.page.locator("#uploaded", has_not_text="Uploaded").wait_for()


def test_corrections_outlast_further_uploads_and_a_removal_is_no_loss(tab):
    new_voice()
    tab.open("Upload")
    archive, texts = zipped("many", clips_in("many", 1, 6))
    tab.upload("#uploads", *archive)
    tab.says("prepare the clips", "#data-job")
    tab.press("Prepare the clips")
    tab.says("The clips are ready", "#data-job")
    tab.go_to("Proofread")
    tab.says("Clip 1 of 6", "#clip")
    wrong = tab.field("Transcript").input_value()
    tab.field("Transcript").fill("Corrected.")
    tab.page.keyboard.press("Enter")
    tab.says("Clip 2 of 6", "#clip")

    tab.go_to("Data")
    more, added = clips_in("more", 7, 1)
    Path("stray.csv").write_text("Nothing,here")
    tab.upload("#uploads", *more, "stray.csv")
    tab.says("The recordings have changed", "#data-job")
    assert prepared_here() == sorted({*texts.values(), *added.values(), "Corrected."} - {wrong})
    tab.says("not used: runs/Ann/uploads/stray.csv", "#data-summary")
    tab.pick("Uploads to remove", "many.zip")
    tab.page.keyboard.press("Escape")
    tab.press("Remove")
    tab.says("The recordings have changed", "#data-job")
    assert prepared_here() == list(added.values())
    assert "corpus.shrink" not in RecipeCall.last_of(Voice(Path("runs/Ann"))).further


def test_a_prompt_that_is_recorded_again_starts_afresh(tab):
    new_voice()
    voice = Voice(Path("runs/Ann"))
    prompts = intake.script_of(voice)[:2]

    def record(first_seed):
        for seed, prompt in enumerate(prompts, first_seed):
            intake.save_take(voice, prompt, write_audio(Path("take.wav"), vowel(seed, 1)))
        return prepared_here()

    record(0)
    tab.open("Proofread")
    tab.says("Clip 1 of 2", "#clip")
    tab.field("Transcript").fill("A slip of the tongue.")
    tab.page.keyboard.press("Enter")
    tab.says("Clip 2 of 2", "#clip")
    tab.page.keyboard.press("Control+d")
    tab.says("1 dropped", "#clip")
    assert prepared_here() == ["A slip of the tongue."] and record(2) == sorted(prompts)
    tab.open("Proofread")
    tab.says("0 reviewed, 0 dropped", "#clip")


def test_each_job_has_its_field_and_neither_screen_wipes_the_others_keys(tab):
    new_voice()
    clips_in("runs/Ann/uploads", 1)
    tab.open()
    tab.field("Names and jargon").check()
    tab.refuses("Prepare the clips", "This job needs its terms")
    tab.field("Terms").fill("Kubernetes\nSiobhan = shiv awn")
    tab.go_to("Train")
    tab.says("recipe=vocabulary", "#plan")
    keys = f"{tab.advanced().input_value()} finetune.trainer.steps=7"
    tab.field("Further keys").fill(keys)
    tab.go_to("Data")
    tab.press("Prepare the clips")
    tab.says("The clips are ready", "#data-job")
    tab.open("Train")
    tab.holds("Terms", "Kubernetes\nSiobhan = shiv awn")
    assert sorted(tab.advanced().input_value().split()) == sorted(keys.split())
    assert Path(read_command(Path("runs/Ann"))[1]["terms"][0]).read_text() == "Kubernetes\nSiobhan\tshiv awn\n"
    tab.field("Further keys").fill("")
    for job, label, typed, words in (
        ("Short phrases", "Phrases to practise", "Got it.", "prompts=runs/Ann/lists/"),
        ("A new language", "Its tag", "de", "language=de"),
    ):
        tab.field(job).check()
        tab.field(label).fill(typed)
        tab.field(label).blur()
        tab.says(words, "#plan")
        assert not tab.field("Terms").count() and "terms=" not in tab.page.inner_text("#plan")


def test_three_voices_and_two_tabs_keep_to_themselves(browser, studio, tab, pretrained):  # noqa: F811
    for name, change in (("Ann", without_stopping), ("Ben", with_noise(0.1)), ("Cy", None)):
        new_voice(name)
        clips_in(f"runs/{name}/uploads", 1)
        prepared_here(name)
        if change:
            altered(pretrained, f"runs/{name}/final", change)
            Path(f"runs/{name}/final/training_metadata.json").unlink()
            files.write_json(Path(f"runs/{name}/.final.stage.json"), {"format_version": 2, "printed": ""})
    shutil.copytree("runs/Ann/final", "runs/Ann/copy")
    base = "Base model (builtin), cloning with no training"
    ann, ben = (f"{name}/final, the result: the trained model" for name in ("Ann", "Ben"))
    other = Tab(browser, studio)
    other.open("Choose", "Cy")
    other.says("No model has been trained for this voice", "#choose-hint")
    other.holds("Model to export", base)
    assert other.ticked() == [base]

    tab.open("Choose", "Ann")
    tab.holds("Model to export", ann)
    assert tab.ticked() == [base, ann]
    tab.field(base).uncheck()
    tab.field("Ann/copy").check()
    tab.refuses("Hear them blind", "are the same model")
    tab.field("Ann/copy").uncheck()
    tab.field("Ben/final").check()
    tab.field("Text to say").fill("Yes.")
    tab.press("Hear them blind")
    tab.says("was cut off", "#round")
    tab.field("I cannot tell").click()
    tab.says("No model leads", "#tally")
    rows = [ann, "0 of 1", "1", "Ben/final, another voice's result", "0 of 1", "1"]
    assert tab.page.locator("#tally td").all_inner_texts() == rows
    tab.pick("Model to export", "Ann/copy, exported")
    tab.field("Name of the export").fill("Mine")
    tab.go_to("Proofread")
    tab.says("Clip 1 of 2", "#clip")
    with tab.page.expect_response("**/queue/join*"):
        tab.go_to("Choose")
    tab.field("Name of the export").press("Enter")
    tab.says("checkpoint=runs/Ann/copy out=runs/exports/Mine", "#export")
    tab.holds("Model to export", "Ann/copy, exported")
    tab.press("Hear them blind")
    tab.says("Which is best?")

    tab.switch_to("Ben")
    tab.holds("Model to export", ben)
    tab.holds("Name of the export", "Ben")
    assert tab.ticked() == [base, ben] and not tab.page.locator("#round audio, #tally td, #downloads a").count()
    assert not tab.page.locator("#vote").is_visible()
    other.page.reload()
    other.is_on("Cy")
    other.says("No model has been trained for this voice", "#choose-hint")

    # A tab that still shows the old text does not undo the other's correction by moving on.
    for one in (tab, other):
        one.open("Proofread", "Ann")
        one.says("Clip 1 of 2", "#clip")
    tab.field("Transcript").fill("Corrected.")
    tab.press("Next")
    tab.says("1 reviewed", "#clip")
    other.press("Save and go on")
    other.says("Clip 2 of 2", "#clip")
    assert "Corrected." in prepared_here()

    other.page.close()
    tab.page.goto("about:blank")
    studio.restart()
    tab.open("Choose", "Ann")
    link = tab.page.get_by_role("link", name="Download Mine.zip").get_attribute("href")
    assert httpx.get(f"{studio.url}/{link}", trust_env=False).content[:2] == b"PK"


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
