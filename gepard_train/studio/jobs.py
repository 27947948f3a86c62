"""Starting, watching and stopping a command that outlives the tab and the studio. Its folder holds all its state."""

import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from filelock import FileLock

from gepard_train import files
from gepard_train.errors import require
from gepard_train.studio import runner

RUNNING, FINISHED, STOPPED, FAILED = "running", "finished", "stopped", "failed"
LOG_FILE = "studio.log"
DRY_RUN = "dry_run=true"
_RECORD_FILE = ".job.json"
_STOPPING_FILE = ".job.stopping"
_INTERRUPTED_STATUS = 130
_MOST_LOG_BYTES = 1 << 20
_STAGE = re.compile(r"\[(?P<number>\d+)/(?P<count>\d+)\] (?P<name>\S+) \(")
# As in "dataset:  40%|####      | 8/20 [00:03<00:04,  2.50 clips/s]", or "transcribing: 8 clips [00:31, ...]".
_BAR = re.compile(r"(?P<what>.+?): +(?:\d+%\|.*\| )?(?P<count>\d+(?:/\d+| \w+)) \[[\d:]+(?:<(?P<left>[\d:]+))?.*\]")


@dataclass(frozen=True)
class Job:
    state: str
    pid: int
    arguments: list[str]
    log: list[str]

    @property
    def is_running(self) -> bool:
        return self.state == RUNNING

    @property
    def only_prepares(self) -> bool:
        return any(word.startswith("stop_after=") for word in self.arguments)

    @property
    def only_times(self) -> bool:
        return DRY_RUN in self.arguments

    def _last(self, pattern: str) -> re.Match[str] | None:
        return next(filter(None, (re.match(pattern, line) for line in reversed(self.log))), None)

    @property
    def stage(self) -> dict[str, str] | None:
        """Its name and number, and the count of stages."""
        found = self._last(_STAGE.pattern)
        return found.groupdict() if found else None

    def steps_of(self, stage: str) -> int | None:
        """From the last plan that it printed. A recipe may train in several stages, and a stage in several phases."""
        current = steps = None
        for line in self.log:
            if begun := _STAGE.match(line):
                current = begun["name"]
            elif current == stage and (plan := re.match(r"Steps: +([\d,]+),", line)):
                steps = int(plan[1].replace(",", ""))
        return steps

    @property
    def activity(self) -> str | None:
        """The progress bar that is being drawn, in words."""
        # The Hub's client leaves a bar behind for each model that it finds in its cache.
        bar = _BAR.fullmatch(next((line for line in reversed(self.log) if not line.startswith("Fetching ")), ""))
        if bar is None:
            return None
        what = "steps" if " steps" in bar.string else bar["what"]  # That bar is named after its objective.
        return f"{what}: {bar['count'].replace('/', ' of ')}" + (f", {bar['left']} left" if bar["left"] else "")

    @property
    def error(self) -> str:
        if found := self._last(r"error: (.*)"):
            return found[1]
        if self._last(r"Traceback \("):
            return f"It met a fault that it did not expect. {LOG_FILE}, in the voice's folder, has the details."
        return "It ended without saying why. The machine may have run out of memory, or restarted."

    @property
    def printed(self) -> list[str]:
        return [line for line in self.log if not _BAR.fullmatch(line)]


def _is_alive(pid: int, record: Path) -> bool:
    """By its command line, since the number may have gone to another process."""
    try:
        return str(record.resolve()) in psutil.Process(pid).cmdline()
    except psutil.Error:
        return False


def _log(path: Path) -> list[str]:
    if not path.is_file():
        return []
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - _MOST_LOG_BYTES, 0))
        text = file.read().decode(errors="replace").replace("\x1b[A", "")
    return [line.rstrip() for line in text.splitlines() if line.strip()]


def last_job(folder: Path) -> Job | None:
    path = folder / _RECORD_FILE
    if not path.is_file():
        return None
    # The record is read again afterwards, since the job may have ended, and said how, in between.
    is_alive = _is_alive(files.read_stamped(path, runner.FORMAT_VERSION)["pid"], path)
    record = files.read_json(path)
    states = {0: FINISHED, _INTERRUPTED_STATUS: STOPPED, None: RUNNING if is_alive else FAILED}
    return Job(states.get(record["status"], FAILED), record["pid"], record["arguments"], _log(folder / LOG_FILE))


def check_idle(folder: Path) -> None:
    job = last_job(folder)
    require(not (job and job.is_running), "A job is running for this voice. Wait for it, or stop it first.")


def start(folder: Path, arguments: list[str]) -> None:
    path = folder / _RECORD_FILE
    with FileLock(files.beside(path, "lock")):
        check_idle(folder)
        path.unlink(missing_ok=True)
        (folder / _STOPPING_FILE).unlink(missing_ok=True)
        with (folder / LOG_FILE).open("wb") as log:
            # In a session of its own, so that Ctrl-C in the studio's terminal, or closing that, does not reach it.
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", runner.__name__, str(path.resolve()), *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        threading.Thread(target=process.wait, daemon=True).start()
        while not path.is_file() and process.returncode is None:
            time.sleep(0.02)
        require(path.is_file(), f"The job could not start. {folder / LOG_FILE} says why.")


def stop(folder: Path) -> None:
    """As Ctrl-C does, so training first saves its step. It is sent once, since a second signal would lose that step."""
    record = folder / _RECORD_FILE
    with FileLock(files.beside(record, "lock")):
        job = last_job(folder)
        require(job and job.is_running, "No job that the studio started is running for this voice.")
        assert job is not None
        require(
            not (folder / _STOPPING_FILE).exists(),
            f"It is stopping, and first saves its work. If it hangs, end process {job.pid} on the studio's machine.",
        )
        (folder / _STOPPING_FILE).touch()
        with suppress(psutil.NoSuchProcess):
            psutil.Process(job.pid).send_signal(signal.SIGINT)
