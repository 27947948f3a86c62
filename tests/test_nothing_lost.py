"""A user's work is neither lost nor ignored, and a job ends without a traceback."""

import json
import os
import resource
import shutil
import signal
import struct
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from helpers import (
    COMMAND,
    MICRO,
    altered,
    arguments,
    cli,
    column,
    make_corpus,
    need,
    refusal,
    succeed,
    tokenised_rows,
    with_noise,
)
from test_dataset import recordings
from test_resume import stop_at
from test_speech_and_voices import SENTENCE, Numbering, recording
from toy_speech import use_toy_judges

from gepard_train.corpus.advice import advice
from gepard_train.corpus.store import Corpus
from gepard_train.corpus.survey import survey
from gepard_train.errors import GepardError, os_errors
from gepard_train.evaluation import session
from gepard_train.scoring.panel import Panel
from gepard_train.synthesis import long_text

MAIN = "from gepard_train.commands.cli import main; main()"


@pytest.fixture
def recipe(monkeypatch):
    monkeypatch.setattr("gepard_train.audio.recogniser.Recogniser", Numbering)
    stages = {
        "corpus": {"command": "dataset", "source": "in", "codec": "builtin", "out": "$out/corpus"},
        "report": {"command": "inspect", "corpus": "$out/corpus", "players": 0, "out": "$out/corpus.html"},
    }
    Path("mine.yaml").write_text(json.dumps({"inputs": {"out": "job"}, "stages": stages}))
    return {"recipe": "mine.yaml"}


def test_a_corrected_transcript_reaches_the_corpus_of_a_recipe(recipe, capsys):
    recording([SENTENCE])
    cli("run", recipe)
    manifest = Path("job/corpus-clips/in/metadata.txt")
    manifest.write_text(manifest.read_text().replace(column("job/corpus", "text")[0], "Corrected."))
    cli("run", recipe)
    assert column("job/corpus", "text") == ["Corrected."]
    capsys.readouterr()
    cli("run", recipe)
    assert capsys.readouterr().err.count("Finished earlier") == 2


@pytest.mark.parametrize("out", ["in/job", "in"])
def test_our_own_output_is_never_read_as_input(recipe, out, capsys):
    recording([SENTENCE])
    cli("run", recipe, out=out)
    recording([SENTENCE * 0.8], name="in/new.wav")
    cli("run", recipe, out=out)
    assert len(column(f"{out}/corpus", "text")) == 2
    capsys.readouterr()
    cli("run", recipe, out=out)
    assert capsys.readouterr().err.count("Finished earlier") == 2
    for _ in range(2):
        cli("dataset", source="in", out="in/plain", codec="builtin")
        assert len(column("in/plain", "text")) == 2


@pytest.mark.parametrize("command", ["dataset", "run"])
def test_a_corpus_outlasts_recordings_that_cannot_be_reached(recipe, command):
    keys = recipe if command == "run" else {"source": "in", "codec": "builtin", "out": "job/corpus"}
    recordings(33, seconds=0.2)
    cli(command, keys)
    for path in sorted(Path("in").glob("*.wav"))[1:]:
        path.unlink()
    for _ in range(2):
        assert "32 of the 33 clips" in refusal(command, keys) and len(Corpus("job/corpus")) == 33
    cli(command, keys | {"corpus.shrink" if command == "run" else "shrink": True})
    assert len(Corpus("job/corpus")) == 1


def interrupting(monkeypatch, owner, name, after):
    """The generator `name` is interrupted once, after that many items. Returns the list of all that it yields."""
    own, seen = getattr(owner, name), []

    def counted(*arguments, **keys):
        for item in own(*arguments, **keys):
            if len(seen) == after and not getattr(counted, "has_struck", False):
                counted.has_struck = True
                raise KeyboardInterrupt
            seen.append(item)
            yield item

    monkeypatch.setattr(owner, name, counted)
    return seen


@pytest.mark.parametrize(("owner", "name"), [(session, "generate"), (Panel, "hear")])
def test_an_interrupted_evaluation_goes_on_from_where_it_was(toy, monkeypatch, owner, name):
    use_toy_judges(monkeypatch)
    keys = {"checkpoint": toy / "run", "corpus": toy / "corpus", "limit": 12, "general": "none", "edges": "none"}
    keys |= {"short": "none", "judges.quality": False, "players": 0, "sampling.max_frames": 24}
    straight = interrupting(monkeypatch, owner, name, None)
    cli("eval", keys, out="straight")
    work = len(straight)
    done = interrupting(monkeypatch, owner, name, 7)
    with pytest.raises(KeyboardInterrupt):
        cli("eval", keys, out="stopped")
    cli("eval", keys, out="stopped")
    assert len(done) == work > 7 and not list(Path().glob(".*progress*"))
    assert Path("stopped/results.json").read_text() == Path("straight/results.json").read_text()


def test_speaking_a_list_resumes_with_the_same_audio(pretrained, monkeypatch):
    Path("texts.txt").write_text("One. Two.\nYes.\nNo, thanks.\nHold.")
    keys = {"checkpoint": pretrained, "texts": "texts.txt", "seed": 3, "max_frames": 6}
    cli("speak", keys, out="straight")
    spoken = interrupting(monkeypatch, long_text, "speak_in_order", 2)
    with pytest.raises(KeyboardInterrupt):
        cli("speak", keys)
    assert "already exists" in refusal("speak", keys | {"seed": 4}, out="runs/speech")
    cli("speak", keys)
    first, second = ({p.name: p.read_bytes() for p in Path(out).iterdir()} for out in ("straight", "runs/speech"))
    prompts = [tuple(one.prompt) for one in spoken]
    assert first == second and len(prompts) > 2 and prompts.count(prompts[0]) == 1


@pytest.mark.parametrize("room", [0, 20_000])
def test_a_full_disk_gives_no_traceback(room):
    def fill():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    recordings(12)
    command = [*COMMAND, *arguments("dataset", source="in", codec="builtin")]
    done = subprocess.run(command, preexec_fn=fill, capture_output=True, text=True)
    assert done.returncode == 1 and "Free some disk space" in done.stderr and "Traceback" not in done.stderr


def test_a_full_disk_is_known_in_a_librarys_own_error():
    with pytest.raises(GepardError, match="Free some disk space"), os_errors():
        raise RuntimeError("Error while serializing: I/O error: No space left on device (os error 28)")


def test_a_closed_pipe_is_no_error():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*COMMAND, "dataset", "--help"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert done.stderr == b""


def test_the_server_ends_quietly_on_sigterm_though_a_stream_is_open():
    script = "from gepard_train.serving import launch; launch._SHUTDOWN_SECONDS = 0.2; " + MAIN
    command = [sys.executable, "-c", script, "serve", "checkpoint=builtin", "port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as running:
        url = running.stdout.readline().split()[-1] + "/v1/audio/speech"
        body = {"input": "This is a long text to say. " * 100, "voice": "default", "model": "any"}
        with httpx.stream("POST", url, json=body, trust_env=False, timeout=60) as response:
            running.terminate()
            said = running.communicate(timeout=60)[1]
    device, *others = said.splitlines()
    assert response.status_code == 200 and running.returncode == 0 and len(others) <= 2, said
    assert device.startswith("The model runs on")


def test_a_script_with_no_main_guard_runs_once():
    recordings(3)
    script = "import gepard_train\nprint('began')\ngepard_train.dataset(source='in', codec='builtin', workers=2)\n"
    Path("job.py").write_text(script)
    assert succeed(sys.executable, "job.py").count("began") == 1 and len(Corpus("runs/corpus")) == 3


def test_a_base_that_was_replaced_is_named_as_that(pretrained, corpus, capsys):
    shutil.copytree(pretrained / "final", "base")
    cli("finetune", {"trainer.steps": 2, "trainer.previews": 0}, checkpoint="base", corpus=corpus, out="run")
    assert "export matches the model that it was made from" in capsys.readouterr().err
    shutil.rmtree("base")
    assert "which has moved" in refusal("merge", checkpoint="run/adapter", out="merged")
    altered(pretrained, "base", with_noise(0.1))
    message = refusal("merge", checkpoint="run/adapter", out="merged")
    assert "replaced by other weights" in message and "run/final is the run's merged result" in message


def test_advice_fits_its_corpus_and_names_no_file_that_is_gone(tmp_path, capsys):
    tagged = Corpus(make_corpus(tmp_path / "new", tokenised_rows(9), language="ar"))
    assert "cloning" not in " ".join(advice(survey(tagged)))
    recordings(3)
    Path("in/001.txt").write_text("...")
    capsys.readouterr()
    cli("inspect", corpus="in", limit=3, codec="builtin", players=0, out="page.html")
    said = capsys.readouterr().err
    assert "001.wav (no words" in said and "report.json" not in said + Path("page.html").read_text()


def wandb_records(run):
    """Its offline logs are in LevelDB's format: pieces with a 7-byte header, in blocks of 32 KB."""
    from wandb.proto import wandb_internal_pb2

    for log in sorted(Path(run, "wandb").glob("offline-run-*/*.wandb")):
        content, position, record = log.read_bytes(), 7, b""
        while position + 7 <= len(content):
            length, kind = struct.unpack_from("<HB", content, position + 4)
            record += content[position + 7 : position + 7 + length]
            position += 7 + length
            position += -position % 32_768 if -position % 32_768 < 7 else 0
            if kind in (1, 4):  # A whole record, or the last piece of one.
                yield wandb_internal_pb2.Record.FromString(record)
                record = b""


def test_wandb_gets_the_team_the_steps_taken_again_and_a_failure(corpus):
    need("wandb")
    keys = MICRO | {"trainer.steps": 4, "trainer.wandb": "team/voices", "corpus": corpus, "out": "run"}
    stop_at(2, "pretrain", keys)
    cli("pretrain", keys)
    records = list(wandb_records("run"))
    assert {(one.run.entity, one.run.project) for one in records if one.HasField("run")} == {("team", "voices")}
    assert [one.exit.exit_code for one in records if one.HasField("exit")] == [1, 0]
    # wandb keeps a row only if its own step rises, so ours is a column, and the charts' axis.
    assert {one.metric.step_metric for one in records if one.metric.glob_name == "*"} == {"step"}
    rows = [
        {(i.key or i.nested_key[0]): i.value_json for i in one.history.item}
        for one in records
        if one.HasField("history")
    ]
    assert [(row["_step"], row["step"]) for row in rows] == [("0", "1"), ("1", "2"), ("0", "3"), ("1", "4")]
