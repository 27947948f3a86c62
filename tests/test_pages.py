"""The pages in a real browser, and the notebook in a real kernel."""

import json
import re
import shutil
from pathlib import Path

import pytest
from helpers import MICRO, ROOT, cli, make_corpus, metrics, missing, need, tokenised_rows
from toy_speech import use_toy_judges

import gepard_train
from gepard_train.pages.render import SCRIPT
from gepard_train.synthesis.texts import read_prompts

pytestmark = pytest.mark.full
HOSTILE = '</td><script>document.title = "broken"</script><img src=x onerror="document.title = 1">'
PLAYABLE = """() => Promise.all([...document.querySelectorAll("audio")].map(audio => new Promise(done => {
    audio.onloadedmetadata = () => done(audio.duration); audio.onerror = () => done(0);
    audio.preload = "auto"; audio.load();
})))"""
PLAYING_AFTER_TWO = """async () => {
    const two = [...document.querySelectorAll("audio")].slice(0, 2);
    for (const audio of two) { audio.loop = true; await audio.play(); }
    return two.map(audio => !audio.paused);
}"""
SEEKABLE_WIDTH = 300


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or missing("chromium is not on the PATH")
    microphone = ["--use-fake-ui-for-media-stream", "--use-fake-device-for-media-stream"]
    with need("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=program, args=["--disable-quic", "--no-proxy-server", *microphone]
        )


def check(browser, path, title, players, charts=4):
    page, requested = browser.new_page(), []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(Path(path).resolve().as_uri())
    durations = page.evaluate(PLAYABLE)
    assert page.title() == title and HOSTILE in page.inner_text("body")
    assert page.locator("script").all_text_contents() == [SCRIPT]
    assert len(durations) == players and min(durations) > 0
    widths = page.evaluate("() => [...document.images].map(image => image.naturalWidth)")
    assert len(widths) >= charts and min(widths) > 0
    assert all(url.startswith(("file:", "data:")) for url in requested)
    page.click("h1")  # A browser plays nothing before that.
    assert page.evaluate(PLAYING_AFTER_TWO) == [False, True]
    for width in (1280, 800, 390):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert min(page.locator("audio").evaluate_all("all => all.map(one => one.offsetWidth)")) >= SEEKABLE_WIDTH
    if page.locator("#first").count():
        assert page.locator("#first audio").nth(1).bounding_box()["y"] < 800
    page.close()


def test_the_corpus_and_run_pages_play_and_keep_text_as_text(browser, tmp_path):
    rows = tokenised_rows(5)
    rows[0] |= {"text": HOSTILE, "speaker": HOSTILE}
    corpus = make_corpus(tmp_path / "mine", rows)
    cli("inspect", corpus=corpus, out="elsewhere/page.html")
    check(browser, "elsewhere/page.html", "Corpus mine", 6)  # Every clip, and the one with an odd speaking rate.
    cli("pretrain", MICRO | {"trainer.steps": 3, "trainer.previews": 2}, corpus=corpus, out="run")
    check(browser, "run/report.html", "Run run", 2)


def test_the_evaluation_page_plays_side_by_side_and_keeps_text_as_text(browser, pretrained, corpus, monkeypatch):
    use_toy_judges(monkeypatch)
    Path("short.txt").write_text(f"{HOSTILE}\nyes.\n")
    keys = {"general": "none", "edges": "none", "short": "short.txt", "judges.quality": False, "sampling.max_frames": 9}
    cli("eval", keys, checkpoint=pretrained / "final", baseline=pretrained, corpus=corpus, players=2, out="eval")
    # The typical text, and then two rows each of: both models and the real clip; both models; and those three with
    # the reference.
    check(browser, "eval/report.html", f"Evaluation of {pretrained / 'final'}", 3 + 2 * (3 + 2 + 4), charts=2)


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("inspect_corpus", ("96 clips", "image/svg+xml", "<audio", "Too little audio")),
        ("listen", ("Got it. (", "<audio")),
    ],
)
def test_the_notebooks_run(name, parts, corpus, pretrained, monkeypatch):
    monkeypatch.setenv("GEPARD_CORPUS", str(corpus))
    monkeypatch.setenv("GEPARD_CHECKPOINT", str(pretrained))
    notebook = need("nbformat").read(ROOT / f"notebooks/{name}.ipynb", 4)
    need("nbclient").NotebookClient(notebook, timeout=300).execute()
    shown = str([cell.get("outputs") for cell in notebook.cells])
    assert all(part in shown for part in parts)


def test_a_notebook_goes_from_a_folder_to_a_voice_with_a_callback_of_its_own(monkeypatch, tmp_path):
    texts = read_prompts(ROOT / "data/dpo_prompts.txt", "prompts")
    texts = [text for text in texts if len(text.split()) == 7][:12]
    Path("recordings").mkdir()
    for number, speech in enumerate(gepard_train.load("builtin").generate(texts, seed=0)):
        speech.save(f"recordings/{number}.wav")
        Path(f"recordings/{number}.txt").write_text(texts[number])
    training = {"trainer": {"steps": 4, "previews": 0}, "listen": {"enabled": True, "limit": 2}, "distil": {"steps": 2}}
    for name, value in {"SOURCE": tmp_path / "recordings", "OUT": tmp_path / "job", "TEXTS": 2}.items():
        monkeypatch.setenv(f"GEPARD_{name}", str(value))
    monkeypatch.setenv("GEPARD_TRAINING", json.dumps(training))
    notebook = need("nbformat").read(ROOT / "notebooks/train_a_voice.ipynb", 4)
    need("nbclient").NotebookClient(notebook, timeout=600).execute()
    shown = str([cell.get("outputs") for cell in notebook.cells])
    assert "<audio" in shown and "WER" in shown and not re.search("[a-z]Warning", shown)
    assert metrics(Path("job/finetune"))[-1]["greeting/seconds"] > 0 and Path("job/eval/report.html").is_file()
