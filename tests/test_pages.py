"""The pages in a real browser, and the notebook in a real kernel."""

import shutil
from pathlib import Path

import pytest
from helpers import MICRO, ROOT, cli, make_corpus, missing, need, tokenised_rows
from toy_speech import use_toy_judges

pytestmark = pytest.mark.full
HOSTILE = '</td><script>document.title = "broken"</script><img src=x onerror="document.title = 1">'
PLAYABLE = """() => Promise.all([...document.querySelectorAll("audio")].map(audio => new Promise(done => {
    audio.onloadedmetadata = () => done(audio.duration); audio.onerror = () => done(0);
    audio.preload = "auto"; audio.load();
})))"""


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or missing("chromium is not on the PATH")
    with need("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-quic", "--no-proxy-server"])


def check(browser, path, title, players, charts=4):
    page, requested = browser.new_page(), []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(Path(path).resolve().as_uri())
    durations = page.evaluate(PLAYABLE)
    assert page.title() == title and HOSTILE in page.inner_text("body") and page.locator("script").count() == 0
    assert len(durations) == players and min(durations) > 0
    widths = page.evaluate("() => [...document.images].map(image => image.naturalWidth)")
    assert len(widths) >= charts and min(widths) > 0
    assert all(url.startswith(("file:", "data:")) for url in requested)
    page.close()


def test_the_corpus_and_run_pages_play_and_keep_text_as_text(browser, tmp_path):
    rows = tokenised_rows(5)
    rows[0] |= {"text": HOSTILE, "speaker": HOSTILE}
    corpus = make_corpus(tmp_path / "mine", rows)
    cli("inspect", corpus=corpus, out="elsewhere/page.html")
    check(browser, "elsewhere/page.html", "Corpus mine", 5)
    cli("pretrain", MICRO | {"trainer.steps": 3, "trainer.previews": 2}, corpus=corpus, out="run")
    check(browser, "run/report.html", "Run run", 2)


def test_the_evaluation_page_plays_side_by_side_and_keeps_text_as_text(browser, pretrained, corpus, monkeypatch):
    use_toy_judges(monkeypatch)
    Path("short.txt").write_text(f"{HOSTILE}\nyes.\n")
    keys = {"general": "none", "edges": "none", "short": "short.txt", "judges.quality": False, "sampling.max_frames": 9}
    cli("eval", keys, checkpoint=pretrained / "final", baseline=pretrained, corpus=corpus, players=2, out="eval")
    # Two rows each of: both models and the real clip; both models; and those three with the reference.
    check(browser, "eval/report.html", f"Evaluation of {pretrained / 'final'}", 2 * (3 + 2 + 4), charts=2)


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
