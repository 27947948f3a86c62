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
from gepard_train.corpus.building import named_sources
from gepard_train.pipeline.recipes import read_recipe
from gepard_train.pipeline.records import read_command, write_command
from gepard_train.studio import calls, intake, jobs
from gepard_train.studio.config import PASSWORD_VARIABLE
from gepard_train.studio.contenders import Contender, add_vote, contenders, leader, stored_rounds, tally
from gepard_train.studio.recipe_call import PUBLISHED, PURPOSES, RecipeCall
from gepard_train.studio.server import Guard
from gepard_train.studio.wording import reworded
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
    assert [stage.name for stage in call.stages()][3:6] == ["enrol", "finetune", "polish"]
    assert "polish" not in [stage.name for stage in replace(call, polishes=False).stages()]
    with pytest.raises(GepardError, match="has no polish"):
        replace(call, recipe="short-phrases").arguments()
    with pytest.raises(GepardError, match="sets out= itself"):
        call.with_typed("builtin", "out=elsewhere")
    assert call.with_typed("builtin", "recipe=full-finetune").arguments()[1] == "recipe=full-finetune"


def test_a_recipe_of_the_users_own_and_skipped_stages_are_taken_up(workspace):
    Path("mine/recipes").mkdir(parents=True)
    Path("mine/recipes/ours.yaml").write_text("extends: voice\nstages: {report: null}")
    keys = {"source": "mine", "checkpoint": "builtin", "config_dir": "mine", "skip": "corpus"}
    cli("run", keys, recipe="ours", out="runs/Ann", stop_after="corpus")
    call = RecipeCall.last_of(workspace.voice("Ann"))
    assert call.further_text == "skip=corpus config_dir=mine" and call.stages()[1].name == "doctor"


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
    # Its one round was of a model against itself, which counts for nothing.
    assert stored_rounds(workspace.folder)[0]["winner"] == Contender("Base", "builtin", stored).identity
    assert tally(workspace.folder, "Ann", contenders(workspace, stored)) == []


def model_in(folder, weights, **metadata):
    files.write_text(Path(folder, "model.safetensors"), weights)
    files.write_json(Path(folder, "training_metadata.json"), {"schema_version": 1, **metadata})
    return Contender(folder, folder)


def test_the_tally_is_of_one_voice_shows_ties_and_has_no_leader_in_a_draw(workspace):
    first, second = models = [model_in(name, name) for name in ("first", "second")]
    for voice, winner in (("Ann", first), ("Ann", None), ("Ann", second), ("Ben", second)):
        add_vote(workspace.folder, voice, "Yes.", models, winner)
    ann, ben = (tally(workspace.folder, voice, models) for voice in ("Ann", "Ben"))
    assert [(one.wins, one.ties, one.rounds) for one in ann] == [(1, 1, 3)] * 2
    assert (leader(ann), leader(ben)) == (None, second)


def test_a_step_and_its_export_are_one_model_unless_the_export_changed_it():
    step = {"saved_at": "noon", "stage": "sft", "global_step": 9}
    adapter = model_in("adapter", "a", **step)
    whole = model_in("whole", "b", **step, voice="Ann", export={"strength": 1})
    assert whole.is_a_copy_of(adapter) and not model_in("later", "c", **step | {"global_step": 10}).is_a_copy_of(whole)
    assert not model_in("weaker", "d", **step, voice="Ann", export={"strength": 0.5}).is_a_copy_of(whole)
    assert not model_in("revoiced", "e", **step, voice="Ben", export={"strength": 1}).is_a_copy_of(whole)


@pytest.mark.parametrize("recipe", PURPOSES)
def test_every_job_takes_folders_of_one_name_and_its_own_field_and_gives_them_back(workspace, recipe):
    voice = workspace.voice(workspace.create("Ann"))
    folders = ["a/wavs", "b/wavs", "c/uploads"]
    for folder in (*folders, voice.uploads):
        write_audio(Path(folder, "1.wav"), vowel(0))
    typed = {"prompts": "Got it.", "terms": "Siobhan = shiv awn", "language": "de"}.get(PURPOSES[recipe].input_key, "")
    call = replace(RecipeCall.last_of(voice), recipe=recipe, base="builtin", folders=folders).with_input(typed)
    (corpus,) = [stage.config for stage in call.stages() if stage.name == "corpus"]
    sources = named_sources(corpus)
    own = [one for name, one in sources.items() if name != "replay"]
    assert sorted(one.path for one in own) == [*folders, "runs/Ann/uploads"]
    assert {(one.speaker, one.language) for one in own} == {("Ann", "de" if typed == "de" else None)}
    assert "replay" not in sources or sources["replay"].speaker is None
    write_command(voice.folder, recipe, calls.keys_of(call.arguments()[2:]))
    assert RecipeCall.last_of(voice) == call and call.typed_input == typed


def test_a_bad_term_is_refused_by_its_line(workspace):
    call = replace(RecipeCall.last_of(workspace.voice(workspace.create("Ann"))), recipe="vocabulary")
    with pytest.raises(GepardError, match=r"^The list, line 2: this is not a term"):
        call.with_input("Kubernetes\n???")


@pytest.mark.parametrize(
    ("stage", "message", "shown"),
    [
        (
            "finetune",
            "a/b holds another run: trainer.seed was 0 and is now 1. Restore that to resume, or choose another out=.",
            'a/b holds another run: finetune.trainer.seed was 0 and is now 1. Restore that to resume, or press "Start '
            'again". Starting again keeps the present run. Keys go under Advanced.',
        ),
        (
            "corpus",
            "Another process is writing to a/b. Wait for it, or choose another out=.",
            "Another process is writing to a/b. Wait for it.",
        ),
        (
            "corpus",
            "Bring them back, or add shrink=true (in a recipe, corpus.shrink=true).",
            "Bring them back, or add corpus.shrink=true. Keys go under Advanced.",
        ),
        ("corpus", "If they are one person, add speaker=NAME.", 'If they are one person, tick "It is all one person".'),
        (None, "corpus.source=my.zip does not exist. Correct the path.", "my.zip does not exist. Correct the path."),
        (
            "corpus",
            "take_1.wav reads 'x=1 or keep_voice=2'. Add check=true. Or give checkpoint= again.",
            "take_1.wav reads 'x=1 or keep_voice=2'. Add corpus.check=true. Keys go under Advanced.",
        ),
    ],
)
def test_a_message_names_only_what_the_studio_lets_one_set(stage, message, shown):
    assert reworded(message, read_recipe("voice"), stage) == shown
    assert "=" not in reworded(message).replace("'x=1 or keep_voice=2'", "")
