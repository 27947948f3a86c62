"""`eval`: whether a checkpoint is better or worse than another, with the evidence."""

from pathlib import Path
from typing import Any

from gepard_train import console, files, migrations
from gepard_train.corpus.spoken import spoken_language
from gepard_train.corpus.store import CORPUS_FILE, Corpus
from gepard_train.errors import import_extra, require, some
from gepard_train.evaluation.config import AUDIO_FOLDER, FORMAT_VERSION, PAGE_FILE, RESULTS_FILE, TABLE_FILE, EvalConfig
from gepard_train.evaluation.models import Models, find_models
from gepard_train.settings import CHANGE_NO_RESULT, differences, flattened
from gepard_train.stages.fingerprints import by_content, fingerprint, named_inputs
from gepard_train.stages.result import Result
from gepard_train.synthesis.texts import read_items
from gepard_train.text.languages import check_english
from gepard_train.text.terms import read_terms

# The models count by their weights and not their names. The batch changes only rounding.
_NOT_COMPARED = {*CHANGE_NO_RESULT, "checkpoint", "baseline", "base", "compare", "batch_size"}


class Config(EvalConfig):
    def check_offline(self, prefix: str = "") -> None:
        if self.judges.quality:
            import_extra("speechmos", "eval")
        # Reading the user's own lists shows a fault in them before anything loads.
        names = {key: getattr(self, key) for key in ("texts", "general", "edges", "short")}
        present = {key: name for key, name in names.items() if name and Path(name).expanduser().exists()}
        texts = [item.text for key, name in present.items() for item in read_items(name, key, plain=key != "texts")]
        if self.terms and Path(self.terms).expanduser().exists():
            read_terms(self.terms, "terms")
        require(self.goal != "terms" or self.terms, "goal=terms needs them. Give their file as terms=.")
        folder = Path(self.corpus or "").expanduser()
        corpus = Corpus(folder) if (folder / CORPUS_FILE).is_file() else None
        if corpus and not self.judges.language and not spoken_language(corpus):
            check_english(texts + [corpus.value(row, "text") for row in corpus.validation_rows[: self.limit]])
        super().check_offline(prefix)


def _what_results_depend_on(config: Config, models: Models) -> dict[str, Any]:
    """Files and models count by their contents, so a file that is missing is refused here."""
    keys = flattened(config.model_dump(mode="json", exclude=_NOT_COMPARED))
    roles = {"candidate": models.candidate, "baseline": models.baseline, "base": models.base}
    folders = {source.folder for source in (*roles.values(), *models.others) if source}
    fingerprints = {folder: fingerprint("checkpoint", folder) for folder in folders}
    contents = {role: source and fingerprints[source.folder] for role, source in roles.items()}
    for key, names in named_inputs(keys):
        absent = [name for name in names if not Path(name).expanduser().exists()]
        require(not absent, f"{key}={some(absent)} does not exist. Correct the path.")
    extras = {
        "compare": [fingerprints[other.folder] for other in models.others],
        "measures": [function.identity for function in config.measures],
    }
    return keys | contents | by_content(keys) | extras


def _earlier(out: Path, inputs: dict[str, Any], overwrite: bool) -> dict[str, Any] | None:
    """The results in `out`, if they are of just this evaluation."""
    is_ours = (out / RESULTS_FILE).is_file() and "verdict" in files.read_json(out / RESULTS_FILE)
    files.check_output_folder(out, "an evaluation", is_ours)
    if overwrite or not is_ours:
        return None
    earlier = files.read_stamped(out / RESULTS_FILE, FORMAT_VERSION)
    changes = differences(migrations.recorded_keys(earlier["inputs"]), inputs)
    require(
        not changes,
        f"{out} holds another evaluation: {'; '.join(changes)}. Choose another out=, or add overwrite=true.",
    )
    return earlier if (out / PAGE_FILE).is_file() else None


def _evaluate(config: Config, models: Models, inputs: dict[str, Any], out: Path) -> dict[str, Any]:
    from gepard_train.devices import memory_errors
    from gepard_train.evaluation.checks import gather, priced
    from gepard_train.evaluation.page import page
    from gepard_train.evaluation.results import results, table_rows, write_audio
    from gepard_train.evaluation.session import Journal
    from gepard_train.evaluation.verdict import compare_all
    from gepard_train.scoring import table

    journal = Journal(out, inputs)
    if len(journal):
        console.say("Resuming: what was spoken and heard before is kept.")
    with files.atomic_folder(out) as folder, memory_errors("Lower batch_size"):
        evidence = gather(config, models, journal)
        comparisons = priced(compare_all(evidence.checks), config)
        found = {"format_version": FORMAT_VERSION} | results(config, evidence, comparisons) | {"inputs": inputs}
        files.write_json(folder / RESULTS_FILE, found)
        table.write(table_rows(evidence), folder / TABLE_FILE)
        files.write_text(folder / PAGE_FILE, page(evidence, comparisons, found, config.players))
        if config.audio:
            write_audio(evidence, folder / AUDIO_FOLDER)
        files.carry_over(out, folder, lambda name: (folder / name).exists())
    journal.discard()
    return found


def _figures(found: dict[str, Any]) -> dict[str, Any]:
    """Of each measure, the comparison with the most clips."""
    figures = {"outcome": found["outcome"]}
    for key, measure in {"wer": "WER", "similarity": "speaker similarity"}.items():
        if own := [one for one in found["comparisons"] if one["measure"] == measure]:
            largest = max(own, key=lambda one: one["count"])
            figures |= {key: largest["candidate"], f"baseline_{key}": largest["baseline"]}
    return figures


def run(config: Config) -> Result:
    # 1. Check the judges, and only then find the models, which may be a download.
    out = config.out or files.unused_path(Path("runs/eval"))
    if config.overwrite or not (out / RESULTS_FILE).is_file():  # A stored verdict needs no judges.
        config.check_offline()
        config.look_up()
    models = find_models(config)
    inputs = _what_results_depend_on(config, models)

    # 2. Evaluate, unless just this evaluation is there already.
    with files.exclusive(out):
        found = _earlier(out, inputs, config.overwrite)
        if found is None:
            found = _evaluate(config, models, inputs, out)

    # 3. Report. The intervals of the ranking are too wide for a terminal, and are on the page.
    ranking = [{key: value for key, value in row.items() if key != "wer_change"} for row in found.get("ranking", ())]
    lines = [found["verdict"], found["cloning"], found.get("sensitivity"), console.table(ranking)]
    summary = "\n".join([*filter(None, lines), f"The evidence is in {out / PAGE_FILE}."])
    require(
        not (config.fail_on_regression and found["outcome"] == "worse"),
        f"{config.checkpoint} is worse than the baseline, and fail_on_regression is set. {found['verdict']} See "
        f"{out / PAGE_FILE}.",
    )
    return Result(out, summary, _figures(found))
