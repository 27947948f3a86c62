"""The server's page, in a real browser."""

from pathlib import Path

import numpy as np
import pytest
from helpers import altered, vowel, without_stopping, write_audio
from servers import serving
from test_pages import browser  # noqa: F401

pytestmark = pytest.mark.full
NAME = '<img src=x onerror="document.title=1">'
# Notes when each chunk is set to play, and how long it is.
RECORD = """window.played = []; const start = AudioBufferSourceNode.prototype.start;
AudioBufferSourceNode.prototype.start = function (at) { played.push([at, this.buffer.length]); start.call(this, at); }
"""


def test_it_asks_for_the_key_clones_plays_and_shows_refusals(browser, pretrained):  # noqa: F811
    endless = altered(pretrained, "endless", without_stopping)
    with serving(endless, api_key="secret", max_frames=9, trim_silence=False) as server:
        page, requested, faults = browser.new_page(), [], []
        page.on("request", lambda request: requested.append(request))
        page.on("pageerror", lambda error: faults.append(error))
        page.add_init_script(RECORD)

        def says(words):
            page.get_by_role("status").filter(has_text=words).wait_for()

        page.goto(server.url)
        says("API key")
        page.get_by_label("API key").fill("secret")
        page.keyboard.press("Enter")
        page.locator("option").wait_for(state="attached")
        page.set_input_files("#clip", write_audio(Path("quiet.wav"), np.zeros(40_000)))
        says("is silent")
        page.set_input_files("#clip", write_audio(Path(f"{NAME}.wav"), vowel(0, 2)))
        says(f"Added the voice {NAME}.")
        page.get_by_label("Text").fill("Please hold one two three, thanks, order ready Monday.")
        page.get_by_role("button", name="Speak").click()
        says("was cut off")
        starts, lengths = np.array(page.evaluate("played")).T
        assert (
            len(lengths) > 1 and lengths.sum() == 9 * 1_024 and (np.diff(starts) * 22_050 > lengths[:-1] - 0.01).all()
        )
        duration = (
            "audio => new Promise(done => { audio.onloadedmetadata = () => done(audio.duration); audio.load(); })"
        )
        assert page.locator("audio").evaluate(duration) == pytest.approx(9 * 1_024 / 22_050, abs=1e-3)
        (sent,) = [request.post_data_json for request in requested if request.url.endswith("/tts/sse")]
        assert server.service.voices.find(sent["voice"]).name == NAME
        page.get_by_label("Text").fill(" ")
        page.get_by_role("button", name="Speak").click()
        says("nothing to say")
        assert page.title() == "Gepard" and not faults and not page.locator("img").count()
        assert all(request.url.startswith((server.url, "blob:")) for request in requested)
        page.close()


def test_voices_are_told_apart_renamed_and_removed_and_stop_ends_a_replay(browser, pretrained):  # noqa: F811
    page = browser.new_page()
    page.on("dialog", lambda dialog: dialog.accept())

    def says(words):
        page.get_by_role("status").filter(has_text=words).wait_for()

    def press(name):
        page.get_by_role("button", name=name).click()

    with serving(altered(pretrained, "endless", without_stopping), api_key="secret", max_frames=20) as server:
        page.goto(server.url)
        for key, answer in (("wrong", "That API key is wrong."), ("secret", None)):
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
            says(answer) if answer else page.locator("option").wait_for(state="attached")
        for number, (seed, answer) in enumerate(
            [(0, "Added the voice Ann."), (1, "voice Ann 2."), (0, "already the voice Ann.")]
        ):
            page.set_input_files("#clip", write_audio(Path(f"{number}/Ann.wav"), vowel(seed, 2)))
            says(answer)
        for name, answer in (("Ann 2", "Another voice is named"), ("Bea", "Renamed")):
            page.get_by_label("This voice's name").fill(name)
            press("Rename")
            says(answer)
        assert [voice.name for voice in server.service.voices.all()] == ["default", "Bea", "Ann 2"]
        press("Remove")
        says("Removed the voice Bea.")
        assert [text.partition(" (")[0] for text in page.locator("option").all_inner_texts()] == ["default", "Ann 2"]
        press("Speak")
        says("was cut off")
        page.locator("#stop:disabled").wait_for()
        page.locator("audio").evaluate("audio => { audio.loop = true; return audio.play(); }")
        press("Stop")
        assert page.locator("audio").evaluate("audio => audio.paused")
    press("Speak")
    says("The server cannot be reached.")
    page.close()


def test_an_older_tab_resets_no_name_and_speaks_in_no_voice_that_was_removed(browser, pretrained):  # noqa: F811
    page = browser.new_page()
    recording = write_audio(Path("Ann.wav"), vowel(0, 2))

    def says(words):
        page.get_by_role("status").filter(has_text=words).wait_for()

    with serving(pretrained, max_frames=9) as server:
        page.goto(server.url)
        page.locator("option").wait_for(state="attached")
        described = {"name": "Bea", "description": "Calm.", "language": "de"}
        voice = server.http.post("/voices/clone", data=described, files={"clip": recording.read_bytes()}).json()
        page.set_input_files("#clip", recording)
        says("already the voice Bea.")
        assert server.http.get(f"/voices/{voice['id']}").json() == voice
        page.get_by_label("This voice's name").fill("Cy")
        page.keyboard.press("Enter")
        says("Renamed the voice to Cy.")
        server.http.delete(f"/voices/{voice['id']}")
        page.get_by_label("Text").press("Enter")
        says("The voice Cy has been removed.")
        assert page.locator("option").all_inner_texts() == ["default"] and page.locator("#editing").is_hidden()
        page.get_by_label("Text").press("Enter")
        says("s of speech")
    page.close()
