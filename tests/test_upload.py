"""Uploads, by the real client, to the stand-in Hub."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import GOLDEN, MICRO, arguments, cli, column, largest_difference
from local_hub import TOKEN, Fault, Repo, files_in, local_hub
from test_preference import keys  # noqa: F401

pytestmark = pytest.mark.full
CHECKPOINT = GOLDEN / "checkpoint"
# The command as it is, but for the waits between attempts.
WITHOUT_WAITS = "import time; time.sleep = lambda _: None; from gepard_train.commands.cli import main; main()"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with local_hub({}, monkeypatch, tmp_path / "home") as server:
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setenv("HF_HUB_DISABLE_XET", "1")
        monkeypatch.setenv("HF_XET_CLIENT_RETRY_BASE_DELAY", "1ms")
        monkeypatch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        yield server


def run(command, status=0, **given):
    """What it printed or, for a refusal, its message."""
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_WAITS, *arguments(command, given)], capture_output=True, text=True, timeout=600
    )
    assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
    assert TOKEN not in done.stdout + done.stderr
    return done.stderr.splitlines()[-1] if status else done.stdout


def upload(status=0, **given):
    return run("upload", status, **{"checkpoint": CHECKPOINT, "repo": "someone/voice"} | given)


def download(repo, kind="model"):
    script = "import sys, huggingface_hub as h; print(h.snapshot_download(sys.argv[1], repo_type=sys.argv[2]))"
    folder = subprocess.check_output([sys.executable, "-c", script, repo, kind], text=True).strip()
    return shutil.copytree(folder, "downloaded")


def model_in(files):
    return {name: content for name, content in files.items() if name not in (".gitattributes", "README.md")}


@pytest.mark.parametrize("protocol", ["lfs", "xorbs"])
def test_what_comes_down_is_what_went_up(hub, monkeypatch, protocol):
    monkeypatch.setenv("HF_HUB_DISABLE_XET", str(int(protocol == "lfs")))
    folder = Path(shutil.copytree(CHECKPOINT, "mine"))
    (folder / "notes.txt").write_text("Not for others.")
    said = upload(checkpoint=folder)
    repo = hub.repos["someone/voice"]
    assert repo.private and len(repo.commits) == 2 and f"someone/voice@{repo.head}" in said
    assert any(f"/{protocol}/" in request for request in hub.requests)
    assert model_in(files_in(Path(download("someone/voice")))) == files_in(CHECKPOINT)
    upload(checkpoint=folder)
    assert len(repo.commits) == 2


def test_a_repo_is_replaced_or_made_public_only_on_request_and_keeps_its_revisions(hub, pretrained):
    hub.repos["someone/voice"] = repo = Repo(private=False)
    repo.files.update({"merges.txt": b"of an older tokenizer", "sample.wav": b"RIFF"})
    assert "private=false" in upload(1) and "overwrite=true" in upload(1, private=False)
    upload(private=False, overwrite=True)
    first = repo.head
    upload(checkpoint=pretrained, private=False, overwrite=True)
    assert "merges.txt" not in repo.files and "sample.wav" in repo.files and len(repo.commits) == 3
    said = run("verify", checkpoint=f"someone/voice@{first}")
    assert f"vllm serve someone/voice --omni --host 127.0.0.1 --revision {first} " in said
    assert hub.sent < (CHECKPOINT / "model.safetensors").stat().st_size / 4
    run("merge", checkpoint=f"someone/voice@{first}", out="first")
    assert largest_difference("first", CHECKPOINT) == 0
    assert "someone/voice has no revision 'v9'" in run("verify", 1, checkpoint="someone/voice@v9")
    repo.files["extra.safetensors"] = repo.files["model.safetensors"]
    assert "[no-unknown-tensors]" in run("verify", 1, checkpoint="someone/voice")


def test_without_a_good_token_nothing_is_created(hub, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    assert "hf auth login" in upload(1) and "## Licences" in upload(dry_run=True) and not hub.requests
    monkeypatch.setenv("HF_TOKEN", "expired")
    assert "does not accept the token" in upload(1) and not hub.repos
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "HF_HUB_OFFLINE" in upload(1)


@pytest.mark.parametrize("xet", [False, True])
def test_passing_faults_are_retried(hub, monkeypatch, xet):
    monkeypatch.setenv("HF_HUB_DISABLE_XET", str(int(not xet)))
    hub.faults += [Fault("create", 429), Fault("preupload", 503), Fault("/storage/(lfs/.*/2|v1/xorbs)", "drop")]
    hub.faults += [Fault("/storage/(lfs/.*/3|v1/xorbs)", 500), Fault("/commit/", 502), Fault("/commit/", "lose")]
    upload()
    repo = hub.repos["someone/voice"]
    assert not any(fault.times for fault in hub.faults)
    assert len(repo.commits) == 2 and model_in(repo.files) == files_in(CHECKPOINT)


def test_the_wait_that_the_hub_asks_for_is_kept(hub):
    hub.faults += [Fault("/commit/", 429, headers={"RateLimit": '"api";r=0;t=217'})]
    command = [sys.executable, "-c", WITHOUT_WAITS, *arguments("upload", checkpoint=CHECKPOINT, repo="someone/voice")]
    assert "Trying again in 217 s" in subprocess.run(command, capture_output=True, text=True, check=True).stderr


@pytest.mark.parametrize(
    ("where", "answer", "xet", "message"),
    [
        ("validate-yaml", 400, False, "license="),
        ("create", 403, False, "write access"),
        ("/commit/", 403, False, "write access"),
        ("xet-write-token", 403, True, "write access"),
        ("preupload", 429, False, "limiting"),
        ("/commit/", 500, False, "give the command again"),
        ("/commit/", 412, False, "Someone else"),
        ("/storage/lfs/.*/3", "drop", False, "Check the network"),
        ("/storage/v1/xorbs", 503, True, "give the command again"),
    ],
)
def test_lasting_faults_end_in_a_message_and_no_half_of_a_model(hub, monkeypatch, where, answer, xet, message):
    monkeypatch.setenv("HF_HUB_DISABLE_XET", str(int(not xet)))
    hub.faults.append(Fault(where, answer, times=10_000))
    assert message in upload(1)
    assert all(len(repo.commits) == 1 for repo in hub.repos.values())


def test_a_repo_that_would_ignore_the_weights_is_refused(hub):
    hub.repos["someone/voice"] = repo = Repo(private=True)
    repo.files[".gitignore"] = b"model.safetensors\n"
    assert ".gitignore" in upload(1) and len(repo.commits) == 1


def test_a_download_that_breaks_off_is_never_taken_for_a_model(hub):
    upload()
    hub.faults.append(fault := Fault("GET .*model.safetensors", 500, times=10_000))
    assert "could not be fetched" in run("merge", 1, checkpoint="someone/voice", out="copy")
    hub.faults.append(offline := Fault("/api/", "drop", times=10_000))
    assert "could not be fetched" in run("merge", 1, checkpoint="someone/voice", out="copy")
    fault.answer, fault.times, offline.times = "lose", 1, 0
    upload(checkpoint="someone/voice", repo="someone/copy")
    assert not fault.times and model_in(hub.repos["someone/copy"].files) == files_in(CHECKPOINT)


def test_a_corpus_comes_back_as_the_same_corpus(hub, corpus):
    run("upload", corpus=corpus, repo="someone/corpus", license="cc0-1.0")
    repo, own = hub.repos["someone/corpus"], files_in(corpus)
    del own["report.json"]
    assert (repo.kind, repo.private) == ("dataset", True)
    assert model_in(files_in(Path(download("someone/corpus", "dataset")))) == own
    assert column("downloaded", "text") == column(corpus, "text")
    run("dataset", source="someone/corpus", out="again")
    assert "builtin-v1" in Path("again/corpus.json").read_text()
    assert column("again", "nano_layer_8") == column(corpus, "nano_layer_8")


@pytest.mark.parametrize("stage", ["pretrain", "finetune", "dpo"])
def test_a_snapshot_resumes_elsewhere_and_names_no_path(hub, corpus, pretrained, keys, stage, tmp_path):  # noqa: F811
    given = {
        "pretrain": MICRO | {"corpus": corpus},
        "finetune": {"corpus": corpus, "checkpoint": pretrained, "trainer.previews": 0},
        "dpo": keys,
    }[stage]
    cli(stage, given | {"trainer.steps": 2}, out=tmp_path / "run")
    upload(checkpoint="run", snapshot=True)
    files = hub.repos["someone/voice"].files
    assert not [name for name, content in files.items() if bytes(tmp_path.parent) in content]
    run("verify", checkpoint="someone/voice")
    assert "shard-00000.safetensors" not in hub.fetched and "run.json" not in hub.fetched
    for out in ("run", Path(download("someone/voice"), "resume")):
        cli(stage, given | {"trainer.steps": 4}, out=out)
    assert largest_difference("run/final", "downloaded/resume/final") == 0
    assert (
        json.loads(files["resume/run.json"])["id"] == json.loads(Path("downloaded/resume/run.json").read_text())["id"]
    )
