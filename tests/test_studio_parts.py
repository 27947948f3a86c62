"""The studio without a browser: who may come in, the command that it builds, its jobs and its files."""

import json
import shlex
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, cli, refusal, vowel, write_audio
from starlette.responses import PlainTextResponse
from starlette.testclient import TestClient
from test_architecture import imports

from gepard_train import GepardError, files
from gepard_train.pipeline.records import read_command, write_command
from gepard_train.studio import calls, intake, jobs
from gepard_train.studio.config import PASSWORD_VARIABLE
from gepard_train.studio.contenders import Contender, contenders, tally
from gepard_train.studio.recipe_call import PUBLISHED, RecipeCall, recipe_names
from gepard_train.studio.server import Guard
from gepard_train.studio.workspace import Workspace


@pytest.fixture
def workspace():
    Path("runs").mkdir()
    return Workspace(Path("runs"), Path("runs/.scratch").resolve())


@pytest.fixture
def stored(workspace):
    """A voice as the first studio left it."""
    with tarfile.open(ROOT / "tests/stored/studio-v1.tar.xz") as archive:
        archive.extractall(filter="data")
    return workspace.voice("Ann")


def test_the_studio_holds_no_training_scoring_or_corpus_logic():
    """It reads what these packages wrote, and leaves every change to a stage or to `Proofreading`."""
    reads = {
        "training": {"history", "metrics", "page", "validation"},
        "evaluation": {"config"},
        "methods": {"config"},
        "model": {"config", "sources"},
        "synthesis": {"inputs", "texts"},
        **{name: set() for name in ("scoring", "export")},
    }
    writers = ("corpus.building", "corpus.store.CorpusWriter", "corpus.edits.write_edits", "audio.recogniser")
    for path in (ROOT / "gepard_train/studio").rglob("*.py"):
        for name in imports(path):
            top, *rest = name.split(".")
            assert top not in ("torch", "transformers", "peft", "datasets", "pyarrow", "scipy"), (path, name)
            if top == "gepard_train":
                assert rest[0] not in reads or rest[1] in reads[rest[0]], (path, name)
                assert not ".".join(rest).startswith(writers), (path, name)


def test_any_address_but_loopback_needs_a_password(monkeypatch):
    monkeypatch.delenv(PASSWORD_VARIABLE, raising=False)
    monkeypatch.setattr("gepard_train.stages.studio.bind", None)
    assert "needs a password" in refusal("studio", host="0.0.0.0")


@pytest.mark.parametrize(
    ("password", "request_", "status"),
    [
        (None, {}, 200),
        (None, {"headers": {"origin": "http://127.0.0.1:7860"}}, 200),
        (None, {"headers": {"origin": "http://localhost:9000"}}, 403),
        (None, {"headers": {"host": "studio.test"}}, 403),
        ("sésame", {}, 401),
        ("sésame", {"auth": ("ann", "wrong")}, 401),
        ("sésame", {"auth": ("ann", "sésame"), "headers": {"host": "studio.test"}}, 200),
    ],
)
def test_who_comes_in(password, request_, status):
    client = TestClient(Guard(PlainTextResponse("In."), password), base_url="http://127.0.0.1:7860")
    assert client.get("/", **request_).status_code == status


def test_a_command_from_a_shell_is_taken_up_and_shown_as_a_shell_reads_it(workspace):
    source = "it's $HOME; a, b"
    keys = {"source": source, "speaker": "Ann Lee", "polish": True, "finetune.lora.rank": 8}
    write_command(Path("runs/Ann"), "voice", keys)
    call = RecipeCall.last_of(workspace.voice("Ann"))
    assert (call.base, call.folders, call.further_text) == (PUBLISHED, [source], "finetune.lora.rank=8")
    assert shlex.split(calls.shown(call.arguments()))[1:] == call.arguments()
    assert f"source={source}" in call.arguments() and call.arguments(only_prepare=True)[-1] == "stop_after=report"
    assert [stage.name for stage in call.stages()][2:5] == ["enrol", "finetune", "polish"]
    assert "polish" not in [stage.name for stage in replace(call, polishes=False).stages()]
    with pytest.raises(GepardError, match="has no polish"):
        replace(call, recipe="short-phrases").arguments()
    with pytest.raises(GepardError, match="sets out= itself"):
        call.with_typed("builtin", "out=elsewhere")
    assert recipe_names()[0] == "voice" and "pretrain" not in recipe_names()


def test_a_recipe_of_the_users_own_and_skipped_stages_are_taken_up(workspace):
    Path("mine/recipes").mkdir(parents=True)
    Path("mine/recipes/ours.yaml").write_text("extends: voice\nstages: {report: null}")
    keys = {"source": "mine", "checkpoint": "builtin", "config_dir": "mine", "skip": "corpus"}
    cli("run", keys, recipe="ours", out="runs/Ann", stop_after="corpus")
    call = RecipeCall.last_of(workspace.voice("Ann"))
    assert call.further_text == "skip=corpus config_dir=mine" and call.stages()[1].name == "enrol"


def test_paths_hold_from_another_folder_and_names_stay_names(tmp_path, monkeypatch):
    for name in ("clips", "voice", "builtin", "elsewhere"):
        Path(name).mkdir()
    write_command(tmp_path / "job", "voice", {"source": "clips", "speaker": "clips", "checkpoint": "builtin"})
    monkeypatch.chdir("elsewhere")
    keys = {"source": [str(tmp_path / "clips")], "speaker": ["clips"], "checkpoint": ["builtin"]}
    assert read_command(tmp_path / "job") == ("voice", keys)


def test_an_upload_replaces_no_other_file_and_a_bad_take_is_refused_at_once(workspace):
    voice = workspace.voice(workspace.create("Ann"))
    first, second = (write_audio(Path(f"{seed}/a.wav"), vowel(seed)) for seed in (0, 1))
    assert intake.add_uploads(voice, [first, first]) == []
    assert "is there already" in intake.add_uploads(voice, [second])[0]
    assert (voice.uploads / "a.wav").read_bytes() == first.read_bytes()
    for samples, words in ((np.zeros(20_000), "Check the microphone"), (np.sign(vowel(0)), "too loud")):
        with pytest.raises(GepardError, match=words):
            intake.save_take(voice, "Yes.", write_audio(Path("take.wav"), samples))
    assert not voice.recorded.exists()
    for name in ("Ann", "exports", "corpus"):
        with pytest.raises(GepardError, match="is taken"):
            workspace.create(name)


def test_each_training_stage_has_its_own_count_of_steps():
    log = ["[3/9] enrol (0.1 minutes in)", "Steps:    100, with a batch", "[4/9] finetune (2.0 minutes in)"]
    job = jobs.Job(jobs.RUNNING, 1, [], [*log, "listening:  40%|####      | 8/20 [00:03<00:04,  2.50 clips/s]"])
    assert (job.steps_of("enrol"), job.steps_of("finetune")) == (100, None)
    assert job.stage["name"] == "finetune" and job.activity == "listening: 8 of 20, 00:04 left"


def test_timing_starts_a_dry_run_and_changes_no_setting(stored, monkeypatch):
    started = []
    monkeypatch.setattr(jobs, "start", lambda _, arguments: started.append(jobs.Job(jobs.RUNNING, 1, arguments, [])))
    replace(RecipeCall.last_of(stored), folders=["clips"], polishes=True).time()
    assert started[0].only_times and "polish=true" in started[0].arguments and not RecipeCall.last_of(stored).polishes


def test_a_job_that_was_killed_has_failed_and_does_not_block_the_next(stored):
    record = stored.folder / ".job.json"
    files.write_json(record, files.read_json(record) | {"status": None})
    job = jobs.last_job(stored.folder)
    assert job.state == jobs.FAILED and "without saying why" in job.error
    jobs.check_idle(stored.folder)


def test_the_recipes_result_and_the_enrolled_voice_can_be_heard_and_exported(workspace, stored):
    stored.enrolled.write_text("{}")
    (stored.folder / "final").mkdir()
    record = {"format_version": 1, "printed": "", "figures": {"handed_over": "enrolment"}, "closing": "No better."}
    (stored.folder / ".final.stage.json").write_text(json.dumps(record))
    cloning, result, enrolled = contenders(workspace, stored)
    assert result.label.endswith("with the enrolled voice") and stored.handed_over().remarks == ["No better."]
    assert enrolled.speaking("Yes.", 0)[1:3] == ["checkpoint=builtin", "reference=runs/Ann/enrolled.voice"]
    assert enrolled.merging(Path("out"))[2] == "voice=runs/Ann/enrolled.voice"

    # A clip that has been dropped is no longer the one that is cloned.
    before = cloning.speaking("Yes.", 0)
    stored.proofreading().drop(stored.proofreading().reference())
    assert cloning.speaking("Yes.", 0) != before


def test_the_stored_formats_open(workspace, stored):
    clips = {one.listed.id: one for one in stored.proofreading().clips}
    assert (clips["0"].text, clips["0"].listed.audio, clips["1"].is_dropped) == ("Won.", "uploads/0.wav", True)
    assert RecipeCall.last_of(stored).base == "builtin" and jobs.last_job(stored.folder).state == jobs.FINISHED
    (standing,) = tally(workspace.folder, [Contender(name, "builtin", stored) for name in ("Base", "Same")])
    assert (standing.wins, standing.rounds) == (1, 1)
