"""The studio as its own process, and a tab on it."""

import os
import re
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

from helpers import COMMAND, need
from servers import eventually

from gepard_train.studio import jobs

PATIENCE_MS = 240_000


class Studio:
    def __init__(self, home, *keys):
        self.home = home
        self.workspace = home / "runs"
        self._keys = keys
        self._port = 0
        self.start()

    def start(self):
        log = self.home / "studio.out"
        with log.open("w") as file:
            command = [*COMMAND, "studio", f"port={self._port}", *self._keys]
            self._process = subprocess.Popen(command, cwd=self.home, stdout=file, stderr=file)
        eventually(lambda: "is at" in self.printed or self._process.poll() is not None, 240)
        self.url, self._port = re.search(r"(http://127\.0\.0\.1:(\d+))", self.printed).groups()

    @property
    def printed(self):
        return (self.home / "studio.out").read_text()

    @property
    def has_voices(self):
        return any(self.workspace.glob("*/.command.json"))

    def stop(self):
        self._process.terminate()
        assert self._process.wait(60) == 130 and "Traceback" not in self.printed, self.printed

    def restart(self):
        self.stop()
        self.start()

    def end_jobs(self):
        for job in filter(None, map(jobs.last_job, self.workspace.iterdir())):
            if job.is_running:
                with suppress(ProcessLookupError):
                    os.killpg(job.pid, signal.SIGKILL)


class Tab:
    def __init__(self, browser, studio):
        self.page = browser.new_page()
        self.page.set_default_timeout(PATIENCE_MS)
        self._studio = studio
        self._expect = need("playwright.sync_api").expect
        self.requested = []
        self.page.on("request", lambda request: self.requested.append(request.url))

    def open(self, screen="Data", voice=""):
        self.page.goto(f"{self._studio.url}/?voice={voice}")
        if self._studio.has_voices:
            self._expect(self.field("Base model")).not_to_have_value("", timeout=PATIENCE_MS)
        else:
            self.says("Welcome", "#welcome")
        self.go_to(screen)

    def pick(self, label, option):
        self.page.get_by_role("combobox", name=label, exact=True).click()
        self.page.get_by_role("option", name=option, exact=True).click()

    def switch_to(self, voice):
        with self.page.expect_navigation(url=f"**voice={voice}**"):
            self.pick("Voice", voice)
        self.is_on(voice)

    def is_on(self, voice):
        picker = self.page.get_by_role("combobox", name="Voice", exact=True)
        self._expect(picker).to_have_value(voice, timeout=PATIENCE_MS)

    def ticked(self):
        return self.page.locator("#models label:has(:checked)").all_inner_texts()

    def advanced(self):
        self.page.get_by_role("button", name="Advanced").click()
        return self.field("Further keys")

    def go_to(self, name):
        self.page.get_by_role("tab", name=name, exact=True).click()

    def press(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()

    def field(self, label):
        return self.page.get_by_label(label).filter(visible=True)

    def holds(self, label, value):
        self._expect(self.field(label)).to_have_value(value, timeout=PATIENCE_MS)

    def says(self, words, where="body"):
        self._expect(self.page.locator(where)).to_contain_text(words, use_inner_text=True, timeout=PATIENCE_MS)

    def refuses(self, button, words):
        self.press(button)
        self.says(words, ".toast-wrap")
        self.dismiss()
        # The message comes before its event has ended, and until then Gradio ignores that button.
        self.page.wait_for_timeout(1_000)

    def dismiss(self):
        self.page.locator(".toast-close").evaluate_all("buttons => buttons.forEach(button => button.click())")

    def upload(self, where, *paths):
        self.page.locator(f"{where} input[type=file]").set_input_files(list(map(Path, paths)))

    def seconds(self, where):
        """Of each player, once they can be seen and the browser has read their audio."""
        players = self.page.locator(f"{where} audio")
        players.first.wait_for()
        return players.evaluate_all(
            """players => Promise.all(players.map(({src}) => new Promise(done => {
                const audio = new Audio(src);
                audio.onloadedmetadata = () => done(audio.duration); audio.onerror = () => done(0);
            })))"""
        )

    def fits_a_phone(self):
        size = self.page.viewport_size
        self.page.set_viewport_size({"width": 390, "height": 800})
        self.page.wait_for_function("document.documentElement.scrollWidth <= 390")
        self.page.set_viewport_size(size)
