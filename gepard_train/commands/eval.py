from pathlib import Path
from typing import Any

from gepard_train import files
from gepard_train.commands.fingerprints import by_content, fingerprint, named_inputs
from gepard_train.corpus.store import CORPUS_FILE, Corpus
from gepard_train.errors import import_extra, require, some
from gepard_train.evaluation.config import EvalConfig as Config
from gepard_train.evaluation.languages import check_english
from gepard_train.evaluation.models import Models, find_models
from gepard_train.evaluation.texts import read_items
from gepard_train.settings import differences, flattened

FORMAT_VERSION = 1
RESULTS_FILE, PAGE_FILE = "results.json", "report.html"
_CHANGE_NO_RESULT = {"checkpoint", "baseline", "base", "out", "fail_on_regression", "device", "batch_size", "overwrite"}


def _read_lists(config: Config) -> list[str]:
    """The texts of the user's own files that exist. Reading them shows a fault before anything loads."""
    names = {key: getattr(config, key) for key in ("texts", "general", "edges", "short", "terms")}
    present = {key: name for key, name in names.items() if name and Path(name).expanduser().exists()}
    return [item.text for key, name in present.items() for item in read_items(name, key, plain=key != "texts")]


def check_ready(config: Config) -> None:
    if config.judges.quality:
        import_extra("speechmos", "eval")
    config.judges.fetch()
    texts, folder = _read_lists(config), Path(config.corpus or "").expanduser()
    corpus = Corpus(folder) if (folder / CORPUS_FILE).is_file() else None
    if corpus and not config.judges.language and not corpus.sources[0]["language"]:
        check_english(texts + [corpus.value(row, "text") for row in corpus.validation_rows[: config.limit]])


def _inputs(config: Config, models: Models) -> dict[str, Any]:
    """What the results depend on."""
    keys = flattened(config.model_dump(mode="json", exclude=_CHANGE_NO_RESULT))
    folders = {source.folder for source in vars(models).values() if source}  # The base is usually the baseline.
    marks = {folder: fingerprint("checkpoint", folder) for folder in folders}
    contents = {role: source and marks[source.folder] for role, source in vars(models).items()}
    for key, names in named_inputs(keys):
        absent = [name for name in names if not Path(name).expanduser().exists()]
        require(not absent, f"{key}={some(absent)} does not exist. Correct the path.")
    _read_lists(config)
    return keys | contents | by_content(keys)


def _earlier(out: Path, inputs: dict[str, Any], overwrite: bool) -> dict[str, Any] | None:
    """The results in `out`, if they are of just this evaluation."""
    if files.is_vacant(out):
        return None
    is_ours = (out / RESULTS_FILE).is_file() and "verdict" in files.read_json(out / RESULTS_FILE)
    require(is_ours, f"out={out} holds other files. Choose an empty or new folder.")
    if overwrite:
        return None
    earlier = files.read_stamped(out / RESULTS_FILE, FORMAT_VERSION)
    changes = differences(earlier["inputs"], inputs)
    require(
        not changes,
        f"{out} holds another evaluation: {'; '.join(changes)}. Choose another out=, or add overwrite=true.",
    )
    return earlier if (out / PAGE_FILE).is_file() else None


def _evaluate(config: Config, models: Models, inputs: dict[str, Any], out: Path) -> dict[str, Any]:
    from gepard_train.devices import memory_errors
    from gepard_train.evaluation.checks import gather
    from gepard_train.evaluation.comparisons import compare_all
    from gepard_train.evaluation.page import page
    from gepard_train.evaluation.results import results

    with files.atomic_folder(out) as folder, memory_errors("Lower batch_size"):
        evidence = gather(config, models)
        comparisons = compare_all(evidence.checks)
        found = {"format_version": FORMAT_VERSION} | results(config, evidence, comparisons) | {"inputs": inputs}
        files.write_json(folder / RESULTS_FILE, found)
        files.write_text(folder / PAGE_FILE, page(evidence, comparisons, found, config.players))
        files.carry_over(out, folder, lambda name: name in (RESULTS_FILE, PAGE_FILE))
    return found


def run(config: Config) -> None:
    models, out = find_models(config), config.out or files.unused_path(Path("runs/eval"))
    inputs = _inputs(config, models)
    with files.exclusive(out):
        found = _earlier(out, inputs, config.overwrite) or _evaluate(config, models, inputs, out)
    print(*filter(None, (found["verdict"], found["cloning"], f"The evidence is in {out / PAGE_FILE}.")), sep="\n")
    require(
        not (config.fail_on_regression and found["outcome"] == "worse"),
        f"{config.checkpoint} is worse than the baseline, and fail_on_regression is set. See {out / PAGE_FILE}.",
    )
