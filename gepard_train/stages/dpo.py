"""`dpo`: sample, score, pair and train. `dpo-sample`, `dpo-score`, `dpo-pairs` and `dpo-train` each run one."""

from collections.abc import Collection
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from gepard_train import console, files
from gepard_train.errors import require
from gepard_train.methods.dpo.config import DpoConfig as Config
from gepard_train.model.config import read_metadata
from gepard_train.model.sources import PLAN_FILE, ROUNDS_FILE, Source, find_checkpoint
from gepard_train.stages import training
from gepard_train.stages.result import Result
from gepard_train.training import dry_run, launch
from gepard_train.user_functions import FunctionName

if TYPE_CHECKING:
    from gepard_train.methods.rollouts import PromptSet

STAGES = ("sample", "score", "pairs", "train")
_ROLLOUTS_IN_A_DRY_RUN = 256


@training.with_dry_run
def run(config: Config, stages: Collection[str] = STAGES) -> Result:
    # 1. Check the command. A new job has its judges checked before its checkpoint is downloaded.
    require(
        not launch.is_under_launcher() or set(stages) == {"train"},
        "Only dpo-train runs under a launcher. Run the other stages without one.",
    )
    is_whole_job = set(stages) == set(STAGES)
    require(is_whole_job or not config.dry_run, "dry_run=true times all four stages. Give it to `gepard-train dpo`.")
    require(
        is_whole_job or not config.rounds,
        "rounds= chains all four stages. Give it to `gepard-train dpo`, or leave it out.",
    )
    if is_whole_job and config.checkpoint and files.is_vacant(config.out):
        training.check_before_training(config)

    # 2. Run one round of sampling, scoring, pairing and training, or several and keep the best.
    if config.dry_run:
        return _short_round(config)
    if config.rounds:
        return _several_rounds(config, config.rounds)
    require(
        not (config.out / ROUNDS_FILE).is_file(),
        f"out={config.out} holds several rounds. Give rounds= again, or name one of its round-N folders.",
    )
    return _one_round(config, stages)


def _starting_point(config: Config, markers: tuple[str, ...]) -> Source:
    require(config.checkpoint, "checkpoint= is missing. Name the model to improve, such as runs/finetune/final.")
    training.check_run_folder(config.out, markers)
    return training.starting_model(str(config.checkpoint), config.out)


def _one_round(config: Config, stages: Collection[str], prompts: "PromptSet | None" = None) -> Result:
    """`prompts` are given to one of several rounds."""
    from gepard_train.devices import memory_errors, release_memory
    from gepard_train.methods.dpo import pairs, sampling
    from gepard_train.methods.dpo.workspace import Workspace

    # 1. Find the model. Once it has been sampled from, the folder records which one that was.
    workspace = Workspace(config.out)
    if "sample" in stages and not workspace.exists:
        source = _starting_point(config, (PLAN_FILE, "voices.parquet"))
    else:
        source = workspace.source(config.checkpoint)

    # 2. Plan the groups, sample their rollouts, score them, and pair good ones with bad ones.
    if set(stages) != {"train"}:
        with files.exclusive(config.out), memory_errors("Lower batch_size or trainer.frame_budget"):
            if "sample" in stages:
                workspace = sampling.prepare(config, source, prompts or sampling.read_dpo_prompts(config, source))
            # The judges load first, so that one that cannot shows before hours of sampling.
            scorer = sampling.Scorer(config, source, workspace) if "score" in stages else None
            if "sample" in stages:
                sampling.sample(config, source, workspace)
            if scorer:
                scorer.score()
            if "pairs" in stages:
                pairs.make_pairs(config, source, workspace)
        del scorer
        release_memory()  # The training ranks are other processes, and need the same GPU.
    if "train" not in stages:
        return Result(config.out, f"Done, in {config.out}.")

    # 3. Train on the pairs, and export the result.
    workspace.check_pairs_are_of(config)
    if not config.listen.enabled:  # The ranks then never call the rewards, and could not load one from a notebook.
        config = config.model_copy(update={"rewards": [FunctionName(one.name, one.identity) for one in config.rewards]})
    with training.opened_run(config.out):
        launch.on_every_rank(config.trainer, _train, config, source, is_small=True)
        if prompts:  # A round's update is near the precision of bf16, so rounding after each would lose much of it.
            return training.export_last_step(config.out, source, None, "float32")
        return training.export_result(config.out, source, None, config.listen.enabled)


def _train(config: Config, source: Source) -> None:
    """Every rank runs this. The loss is `Preference`, in `methods/dpo/objective.py`."""
    from gepard_train.methods.dpo.objective import preference_job
    from gepard_train.training import loop
    from gepard_train.training.ranks import Ranks

    with Ranks(config.trainer) as ranks:
        loop.train(preference_job(config, source, ranks), ranks)


def _several_rounds(config: Config, count: int) -> Result:
    from gepard_train.methods.dpo.objective import goal_of
    from gepard_train.methods.dpo.rounds import Rounds
    from gepard_train.methods.dpo.sampling import read_dpo_prompts
    from gepard_train.methods.dpo.workspace import NoPairs, NothingFails

    require(config.listen.enabled, "rounds= chooses among the rounds by listening. Leave listen=false out.")
    models = [_starting_point(config, (ROUNDS_FILE,))]
    with files.exclusive(config.out):
        # 1. Each round starts from the one before, and is heard on prompts and voices that none trains on.
        rounds = Rounds(config, models[0], read_dpo_prompts(config, models[0]))
        rounds.evaluate(0, models[0])
        for number in range(1, count + 1):
            console.say(f"Round {number} of {count}")
            try:
                console.result(_one_round(rounds.config(number, models[-1]), STAGES, rounds.training).summary)
            except NoPairs as ending:
                if number == 1 and not isinstance(ending, NothingFails):
                    raise
                console.say(f"The rounds end here. {ending}")
                break
            models.append(find_checkpoint(rounds.folder(number) / "final"))
            rounds.evaluate(number, models[-1])

        # 2. Keep the best of them and the starting model.
        start, *trained = rounds.heard(len(models))
        candidates = [training.Candidate(f"round {one.step}", models[one.step].folder, one) for one in trained]
        chosen, reason = None, "No rollout failed, so there was nothing to learn."
        if candidates:
            chosen, _, reason = training.choose(candidates, start, goal_of(config))
        best = chosen.heard if chosen else start
        if chosen:
            _keep(models[best.step], config.out / "final", models[0])
        else:
            training.export_start(config.out, models[0], None, reason)
        rounds.record_best(best.step)
    figures = {"round": best.step, "failures": best.failures, "wer": best.wer}
    return Result(config.out, f"The model is in {config.out / 'final'}.\n{training.in_words(chosen, reason)}", figures)


def _keep(best: Source, final: Path, start: Source) -> None:
    from gepard_train.export.merge import Options, merge

    if best.fingerprint in (Source(str(final), final).fingerprint, read_metadata(final).get("exported_from")):
        return
    if final.exists():  # Adapters may have been trained on it, and they find it again under such a name.
        kept = final.rename(files.unused_path(final.with_name("final-earlier")))
        console.say(f"The earlier result is now {kept}.")
    if best.config.dtype != start.config.dtype:  # It goes back to the start's type only if that keeps the update.
        merge(best, final, Options(start=start), must_pass=False)
        return
    with files.atomic_folder(final) as folder:
        files.carry_over(best.folder, folder, lambda name: name.startswith("."))


def _short_round(config: Config) -> Result:
    """For a dry run: one round on a few prompts. The whole job is that many times longer."""
    from gepard_train.methods.dpo import sampling
    from gepard_train.methods.dpo.workspace import NoPairs

    source = _starting_point(config, ())
    given = sampling.read_dpo_prompts(config, source)
    prompts = min(len(given.texts), config.sample.limit or len(given.texts))
    for_each = config.sample.rollouts * max(min(len(given.voices), config.sample.voices_per_text), 1)
    few = min(-(-_ROLLOUTS_IN_A_DRY_RUN // for_each), prompts)
    trainer, rounds, devices = config.trainer, config.rounds or 1, sampling.shard_devices(config)
    changes = {"sample": config.sample.model_copy(update={"limit": few}), "shards": 1, "rounds": None}
    small = config.model_copy(update=changes | {"trainer": trainer.model_copy(update={"min_steps": None})})

    workspace = sampling.prepare(small, source, given)
    scorer = sampling.Scorer(small, source, workspace)
    loading = dry_run.timed(partial(sampling.load, source.folder, devices[0], trainer.precision))
    seconds = dry_run.timed(partial(sampling.sample, small, source, workspace)) + dry_run.timed(scorer.score)
    dry_run.leave_out(config.out, max(seconds - loading, 0) * (rounds * prompts / few / len(devices) - 1))
    del scorer
    with suppress(NoPairs):
        _one_round(small, ["pairs", "train"])
        found = dry_run.left_out(config.out)
        more = (
            rounds * (trainer.steps or max(round(found["steps"] * prompts / few), trainer.min_steps or 0))
            - found["steps"]
        )
        dry_run.leave_out(config.out, more * found["seconds_a_step"], steps=more)
    return Result(None)


def sample(config: Config) -> Result:
    return run(config, ["sample"])


def score(config: Config) -> Result:
    return run(config, ["score"])


def pair(config: Config) -> Result:
    return run(config, ["pairs"])


def train(config: Config) -> Result:
    return run(config, ["train"])
