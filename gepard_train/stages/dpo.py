"""`dpo`: sample, score, pair and train. `dpo-sample`, `dpo-score`, `dpo-pairs` and `dpo-train` each run one."""

from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from gepard_train import console, files
from gepard_train.errors import require
from gepard_train.model.config import read_metadata
from gepard_train.model.sources import PLAN_FILE, ROUNDS_FILE, Source, find_checkpoint
from gepard_train.preference.config import DpoConfig as Config
from gepard_train.stages import dry_run, small_judges
from gepard_train.stages.result import Result
from gepard_train.stages.training_run import check_run_folder, train_and_export
from gepard_train.synthesis.texts import read_prompts
from gepard_train.training import launch, rehearsal
from gepard_train.user_functions import FunctionName

if TYPE_CHECKING:
    from gepard_train.preference.planning import Material
    from gepard_train.training.objective import Job

STAGES = ("sample", "score", "pairs", "train")
_REHEARSED_ROLLOUTS = 256
WITH_BUILTIN = small_judges.judges("judges", small_judges.QUICK_RECOGNISER)


def resolve(config: Config) -> Config:
    return small_judges.with_defaults_for([config.checkpoint], config, WITH_BUILTIN)


def check(config: Config) -> None:
    config.check_prompts_suit(config.judges.language)
    config.judges.check()
    if config.prompts and Path(config.prompts).expanduser().exists():
        read_prompts(config.prompts, "prompts")


def look_up(config: Config) -> None:
    config.judges.look_up()


def fetch(config: Config) -> None:
    config.judges.fetch()


def _only_trains(stages: Collection[str]) -> bool:
    return set(stages) == {"train"}


def _job(config: Config, source: Source) -> "Job":
    from gepard_train.preference.objective import preference_job

    return preference_job(config, source)


def _make_pairs(config: Config, source: Source, stages: Collection[str], material: "Material | None") -> None:
    from gepard_train.preference import pairs, planning, rollouts, scoring
    from gepard_train.preference.workspace import Workspace

    workspace = Workspace(config.out)
    # 1. Plan the groups: which text is said in which voice.
    if "sample" in stages:
        workspace = planning.prepare(config, source, material or planning.read_material(config, source))
    # 2. Load the judges now, so that one that cannot be loaded shows before hours of sampling.
    scorer = scoring.Scorer(config, source, workspace) if "score" in stages else None
    # 3. Sample the rollouts, score them, and pair good ones with bad ones.
    if "sample" in stages:
        rollouts.sample(config, source, workspace)
    if scorer:
        scorer.score()
    if "pairs" in stages:
        pairs.make_pairs(config, source, workspace)


def _starting_point(config: Config, markers: tuple[str, ...]) -> Source:
    require(config.checkpoint, "checkpoint= is missing. Name the model to improve, such as runs/finetune/final.")
    check_run_folder(config.out, markers)
    source = find_checkpoint(str(config.checkpoint))
    source.check_can_start(config.out)
    return source


def _one_round(
    config: Config, stages: Collection[str], material: "Material | None" = None, dtype: str | None = None
) -> Result:
    from gepard_train.preference.workspace import Workspace

    # 1. Find the model. Once it has been sampled from, the folder records which one that was.
    workspace = Workspace(config.out)
    if "sample" in stages and not workspace.exists:
        source = _starting_point(config, (PLAN_FILE, "voices.parquet"))
    else:
        source = workspace.source(config.checkpoint)
    config = small_judges.with_defaults_for([str(source.folder)], config, WITH_BUILTIN)

    # 2. Sample, score and pair, in this process.
    if not _only_trains(stages):
        from gepard_train.devices import memory_errors, release_memory

        with files.exclusive(config.out), memory_errors("Lower batch_size or trainer.frame_budget"):
            _make_pairs(config, source, stages, material)
        release_memory()  # The training ranks are other processes, and need the same GPU.
    if "train" not in stages:
        return Result(config.out, f"Done, in {config.out}.")

    # 3. Train on the pairs, and export the result.
    workspace.check_pairs_are_of(config)
    # The ranks never call the rewards, and could not load one that was written in a notebook.
    config = config.model_copy(update={"rewards": [FunctionName(one.name, one.identity) for one in config.rewards]})
    return train_and_export(partial(_job, config, source), config.trainer, config.out, dtype=dtype, is_small=True)


def _keep(best: Source, final: Path, dtype: str) -> None:
    from gepard_train.export.merge import Options, merge

    if best.fingerprint in (Source(str(final), final).fingerprint, read_metadata(final).get("exported_from")):
        return
    if final.exists():  # Adapters may have been trained on it, and they find it again under such a name.
        kept = final.rename(files.unused_path(final.with_name("final-earlier")))
        console.say(f"The earlier result is now {kept}.")
    if best.config.dtype != dtype:
        merge(best, final, Options(dtype=dtype), must_pass=False)
        return
    with files.atomic_folder(final) as folder:
        files.carry_over(best.folder, folder, lambda name: name.startswith("."))


def _several_rounds(config: Config, count: int) -> Result:
    models = [_starting_point(config, (ROUNDS_FILE,))]
    from gepard_train.preference.planning import read_material
    from gepard_train.preference.rounds import Rounds
    from gepard_train.preference.workspace import NoPairs

    with files.exclusive(config.out):
        rounds = Rounds(config, models[0], read_material(config, models[0]))
        rounds.evaluate(0, models[0])
        for number in range(1, count + 1):
            console.say(f"Round {number} of {count}")
            try:
                # A round's update is near the precision of bf16, so rounding after each one would lose much of it.
                done = _one_round(rounds.config(number, models[-1]), STAGES, rounds.training, dtype="float32")
                console.result(done.summary)
            except NoPairs as ending:
                if number == 1:
                    raise
                console.say(f"The rounds end here. {ending}")
                break
            models.append(find_checkpoint(rounds.folder(number) / "final"))
            rounds.evaluate(number, models[-1])
        best = rounds.best(len(models))
        _keep(models[best], config.out / "final", models[0].config.dtype)
        rounds.record_best(best)
    kept = f"Round {best} was the best, and" if best else "No round did better than the starting model, so that"
    return Result(config.out, f"{kept} is in {config.out / 'final'}.", rounds.figures(best))


def _rehearse(config: Config) -> None:
    """One round on a few prompts. The rest is worked out from their pace."""
    from gepard_train.preference import pairs, planning, rollouts, scoring
    from gepard_train.preference.shards import shard_devices
    from gepard_train.preference.workspace import NoPairs

    source = _starting_point(config, ())
    material = planning.read_material(config, source)
    prompts = min(len(material.prompts), config.sample.limit or len(material.prompts))
    for_each = config.sample.rollouts * max(min(len(material.voices), config.sample.voices_per_text), 1)
    few = min(-(-_REHEARSED_ROLLOUTS // for_each), prompts)
    times = (config.rounds or 1) * prompts / few
    trainer = config.trainer
    shards = len(shard_devices(config))
    changes = {"sample": config.sample.model_copy(update={"limit": few}), "shards": 1, "rounds": None}
    small = config.model_copy(update=changes | {"trainer": trainer.model_copy(update={"min_steps": None})})

    workspace = planning.prepare(small, source, material)
    scorer = scoring.Scorer(small, source, workspace)
    loading = rehearsal.timed(partial(rollouts.load, source.folder, shard_devices(small)[0], trainer.precision))
    seconds = rehearsal.timed(partial(rollouts.sample, small, source, workspace)) + rehearsal.timed(scorer.score)
    rehearsal.leave_out(config.out, max(seconds - loading, 0) * (times / shards - 1))
    del scorer
    try:
        pairs.make_pairs(small, source, workspace)
    except NoPairs:
        return
    _one_round(small, ["train"])
    found = rehearsal.left_out(config.out)
    a_round = trainer.steps or max(round(found["steps"] * prompts / few), trainer.min_steps or 0)
    steps = a_round * (config.rounds or 1)
    rehearsal.leave_out(config.out, (steps - found["steps"]) * found["seconds_a_step"], steps=steps)


def run(config: Config, stages: Collection[str] = STAGES) -> Result:
    # 1. Check the command. A new job has its judges checked before its checkpoint is downloaded.
    require(
        not launch.is_under_launcher() or _only_trains(stages),
        "Only dpo-train runs under a launcher. Run the other stages without one.",
    )
    config = resolve(config)
    is_whole_job = set(stages) == set(STAGES)
    if is_whole_job and config.checkpoint and files.is_vacant(config.out):
        check(config)
        look_up(config)
    if config.dry_run:
        require(is_whole_job, "dry_run=true times all four stages. Give it to `gepard-train dpo`.")
        return dry_run.rehearse(config, _rehearse, fetch)

    # 2. Run one round of sampling, scoring, pairing and training, or several and keep the best.
    if config.rounds is not None:
        require(is_whole_job, "rounds= chains all four stages. Give it to `gepard-train dpo`, or leave it out.")
        return _several_rounds(config, config.rounds)
    require(
        not (config.out / ROUNDS_FILE).is_file(),
        f"out={config.out} holds several rounds. Give rounds= again, or name one of its round-N folders.",
    )
    return _one_round(config, stages)


sample = partial(run, stages=["sample"])
score = partial(run, stages=["score"])
pair = partial(run, stages=["pairs"])
train = partial(run, stages=["train"])
