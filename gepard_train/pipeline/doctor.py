"""`doctor`: what this machine can do or, with a checkpoint, whether that model works on it."""

import json
import os
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import Field

from gepard_train import console, files
from gepard_train.audio.codecs import FILE_VARIABLE, NANOCODEC_ID
from gepard_train.errors import GepardError, Interrupted, first_line, os_errors, require
from gepard_train.evaluation import machine
from gepard_train.evaluation.machine import Finding
from gepard_train.export import verify
from gepard_train.export.contents import Contents
from gepard_train.model.sources import Source, find_checkpoint
from gepard_train.pipeline import composing
from gepard_train.pipeline.registry import find_stage
from gepard_train.scoring.config import Judges, check_prompts
from gepard_train.scrubbing import scrubbed
from gepard_train.settings import Settings, flattened
from gepard_train.stages.result import Result
from gepard_train.synthesis.texts import read_prompts

if TYPE_CHECKING:
    from gepard_train.evaluation.examination import Examination

FORMAT_VERSION = 1
_MODELS = [
    "nineninesix/gepard-1.0",
    NANOCODEC_ID,
    Judges().recogniser,
    "distil-whisper/distil-large-v3",
    str(Judges().speaker),
]
# A fine-tune's exports, and the default models.
_GIGABYTES_FOR_RUNS, _GIGABYTES_FOR_MODELS = 10, 6
_MOST_TEXTS = 8
_STEPS = 6
# Each check of a model, in order, and the one that must pass for its result to mean anything.
_QUICK = {
    "files": None,
    "tokenizer": "files",
    "libraries": "files",
    "recogniser": "libraries",
    "speakers": "libraries",
    "codec": "recogniser",
    "heads": "codec",
    "rotary": "heads",
    "speech": "rotary",
}
_THOROUGH = _QUICK | {"cloning": "speech", "guidance": "speech", "training": "libraries", "export": "training"}


class Config(Settings):
    checkpoint: str | None = None
    """A model to try: it speaks, clones, trains a little and is exported. Unset: only the machine is looked at."""
    quick: bool = False
    """Stop once the model has spoken, as a recipe does before it trains."""
    out: Path = Path("runs")
    """Where runs will go, and the report on a checkpoint. A .json file names the report, and replaces an older one."""
    texts: str | None = None
    """A file with a sentence on each line, for a model that does not know English. The first 8 are spoken."""
    judges: Judges = Judges()
    device: str = "auto"
    """cpu, cuda or cuda:N. Its trial of training takes the first GPU."""
    models: list[str] = Field(default_factory=lambda: list(_MODELS))
    """The Hub models to look for, without a checkpoint. Repeat the key for several."""

    def check_offline(self, prefix: str = "") -> None:
        super().check_offline(prefix)
        check_prompts(self.texts, f"{prefix}texts")


def _look_at_the_machine(config: Config) -> Result:
    from huggingface_hub import constants

    disks = [
        machine.disk(config.out, "runs", _GIGABYTES_FOR_RUNS, "out="),
        machine.disk(Path(constants.HF_HUB_CACHE), "downloaded models", _GIGABYTES_FOR_MODELS, "HF_HOME"),
    ]
    with ThreadPoolExecutor() as pool:
        models = list(pool.map(machine.hub_model, config.models))
    sections = {"Devices": machine.devices(), "Extras": machine.extras(), "Disk": disks, "Models": models}
    for title, findings in sections.items():
        console.result(title)
        for finding in findings:
            console.result(str(finding))
    return Result(None, "To see whether a model works here, add checkpoint=.")


def _run_command(name: str, keys: dict[str, Any]) -> None:
    stage = find_stage(name)
    stage.run(composing.from_values(name, stage.config_class, keys))


class _TrialRun:
    """A fine-tune on the examination's recordings, by the commands of a real job and with the model's own defaults."""

    def __init__(self, source: Source, examination: "Examination", device: str, folder: Path) -> None:
        self._source, self._examination, self._device = source, examination, device
        self._corpus, self._run = folder / "corpus", folder / "run"

    def training(self) -> Finding:
        if not self._source.is_merged:
            return Finding("training starts only from a merged checkpoint", is_checked=False)
        self._loss_before = self._examination.predictions.loss
        self._examination.unload()
        keys: dict[str, Any] = {
            "source": self._examination.MANIFEST,
            "codec_of": self._source.folder,
            "out": self._corpus,
        }
        _run_command("dataset", keys | {"language": self._source.config.language, "workers": 1, "check": False})
        # Every step takes all the recordings with their texts, so that the steps' losses can be compared.
        trainer = {"steps": _STEPS, "batch_size": len(self._examination.recordings), "warmup_steps": 0}
        trainer |= {"devices": 1, "previews": 0, "stop_on_divergence": False}
        keys = {"checkpoint": self._source.folder, "corpus": self._corpus, "out": self._run, "voice": "none"}
        same_rows = {"data.textless_share": 0, "repetition.mixed_keep_prob": 0}
        the_rest = {"trainer.accelerator": self._device.partition(":")[0], "listen": False, "distil": False}
        _run_command("finetune", keys | flattened(trainer, "trainer.") | same_rows | the_rest)
        steps = map(json.loads, (self._run / "metrics.jsonl").read_text(encoding="utf-8").splitlines())
        losses = [step["code_loss"] for step in steps if not step["skipped"]]
        fix = "The gradients are wrong on this device. If device=cpu works, train with trainer.precision=fp32."
        if len(losses) < _STEPS:
            return Finding(f"step {len(losses) + 1} of LoRA is not finite", fix)
        text = f"{_STEPS} steps of LoRA take the loss from {losses[0]:.1f} to {losses[-1]:.1f}"
        return Finding(text, None if losses[-1] < losses[0] else fix, {"losses": losses})

    def export(self) -> Finding:
        from gepard_train.evaluation.wiring import Predictions
        from gepard_train.synthesis.api import load

        final = find_checkpoint(self._run / "final")
        verify.check(Contents.of_folder(final), "The export")
        loss = Predictions(load(final.folder, self._device), *self._examination.transcripts_and_codes).loss
        return Finding(
            f"it reloads in {final.config.dtype} with a loss of {loss:.1f}, against {self._loss_before:.1f} before",
            None if loss < self._loss_before else "The training was lost in the export. Please send us the report.",
            {"loss": loss, "loss_before": self._loss_before},
        )


def _attempt(check: Callable[[], Finding]) -> Finding:
    """Whatever goes wrong belongs in the report, and the checks that do not depend on this one still run."""
    from gepard_train.devices import memory_errors

    try:
        with os_errors(), memory_errors("Close other programs that use it", resumes=False):
            return check()
    except Interrupted:
        raise
    except GepardError as error:
        return Finding("it fails", str(error))
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        places = [f"{Path(frame.filename).name}, line {frame.lineno}, in {frame.name}" for frame in frames]
        return Finding(
            f"it fails with {type(error).__name__} ({first_line(error)})",
            "A library's version may not suit. Install those in constraints.txt, or send us the report.",
            {"error": str(error)[:2_000], "traceback": places},
        )


def _findings(config: Config, source: Source, texts: Sequence[str] | None, scratch: Path) -> Iterator[dict[str, Any]]:
    from gepard_train.evaluation.examination import Examination

    examination = Examination(source, config.judges, texts, config.device)
    trial = _TrialRun(source, examination, config.device, scratch)
    passed: set[str | None] = {None}
    for name, needed in (_QUICK if config.quick else _THOROUGH).items():
        started = time.monotonic()
        if needed in passed:
            finding = _attempt(getattr(trial if hasattr(trial, name) else examination, name))
        else:
            finding = Finding(f"it waits for '{needed}' to pass", is_checked=False)
        if finding.outcome == "passed":
            passed.add(name)
        console.result(str(finding._replace(text=f"{name}: {finding.text}")))
        found = {"name": name, "outcome": finding.outcome, "found": finding.text, "cause": finding.fix}
        yield found | {"seconds": round(time.monotonic() - started, 1), **finding.figures}


def _without_paths(report: dict[str, Any], paths: Sequence[str | Path | None]) -> dict[str, Any]:
    """Scrubbing leaves a path's last part, and cannot find one that is relative or has spaces. These are known."""
    local = [Path(path).expanduser() for path in paths if path and Path(path).expanduser().exists()]
    forms = {str(form) for path in local for form in (path, path.absolute(), path.resolve())} | {str(Path.home())}
    text = json.dumps(report)
    # A bare name may also be a word of the report, and gives no place away.
    for form in sorted((form for form in forms if os.sep in form[1:]), key=len, reverse=True):
        text = text.replace(json.dumps(form)[1:-1], "[path]")
    return scrubbed(json.loads(text))


def _report_file(out: Path) -> Path:
    if out.suffix.lower() != ".json":
        require(not out.is_file(), f"out={out} is a file, and does not end in .json. Give a folder or such a name.")
        return files.unused_path(out / "doctor.json")
    require(not out.is_dir(), f"out={out} is a folder. Give a file name.")
    require(
        not out.exists() or files.read_json(out).get("made_by") == "doctor",
        f"{out} already exists, and is not a report of `doctor`. Choose another out=.",
    )
    return out


def run(config: Config) -> Result:
    if not config.checkpoint:
        require(not config.quick and not config.texts, "quick= and texts= are for trying a model. Add checkpoint=.")
        return _look_at_the_machine(config)

    # 1. A mistake in the command is no finding about the model.
    out = _report_file(config.out)
    texts = read_prompts(config.texts, "texts")[:_MOST_TEXTS] if config.texts else None
    source = find_checkpoint(config.checkpoint)
    from gepard_train.devices import choose_device, release_memory

    choose_device(config.device)

    # 2. Run the checks, and leave their memory to a recipe's next stage.
    with tempfile.TemporaryDirectory(prefix="gepard-doctor-") as scratch:
        checks = list(_findings(config, source, texts, Path(scratch)))
    release_memory()

    # 3. Write the report, whatever it says.
    failed = [check for check in checks if check["outcome"] == "failed"]
    report = {
        "format_version": FORMAT_VERSION,
        "made_by": "doctor",
        "checkpoint": source.as_parent,
        "works": not failed,
        "checks": checks,
        "machine": machine.description(),
    }
    places = (source.name, source.folder, config.texts, config.judges.recogniser, config.judges.speaker)
    files.write_json(out, _without_paths(report, [*places, os.environ.get(FILE_VARIABLE), Path.cwd()]))
    if failed:
        first, *others = failed
        also = f" Also failed: {', '.join(check['name'] for check in others)}." if others else ""
        way_past = " A recipe goes on regardless with skip=doctor." if config.quick else ""
        raise GepardError(
            f"{config.checkpoint} fails the check '{first['name']}': {first['found']}. {first['cause']}{also} The "
            f"report, {out}, holds no private path, and can be sent with a question.{way_past}"
        )
    unchecked = [check["name"] for check in checks if check["outcome"] != "passed"]
    verdict = "speaks" if config.quick else "works"
    if "speech" in unchecked:
        verdict = "shows no fault, but was not heard,"
    summary = f"{config.checkpoint} {verdict} on this machine. The report is {out}."
    return Result(out, summary + (f" Not checked: {', '.join(unchecked)}." if unchecked else ""))
