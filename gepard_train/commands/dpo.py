"""The DPO stages. `dpo-sample`, `dpo-score`, `dpo-pairs` and `dpo-train` each run one of them."""

from collections.abc import Collection
from functools import partial

from gepard_train import files
from gepard_train.commands.training_run import check_run_folder, train_and_export
from gepard_train.errors import require
from gepard_train.model.sources import Source, find_checkpoint
from gepard_train.preference.config import DpoConfig as Config
from gepard_train.preference.workspace import PLAN_FILE, Workspace
from gepard_train.training import launch


def _train(config: Config, source: Source) -> None:
    from gepard_train.preference.objective import train_on_pairs

    train_on_pairs(config, source)


def _before_training(config: Config, source: Source, stages: Collection[str]) -> None:
    from gepard_train.preference import pairs, rollouts, scoring

    workspace = rollouts.prepare(config, source) if "sample" in stages else Workspace(config.out)
    # First, so that a judge that cannot be loaded shows before hours of sampling.
    scorer = scoring.Scorer(config, source, workspace) if "score" in stages else None
    if "sample" in stages:
        rollouts.sample(config, source, workspace)
    if scorer:
        scorer.score()
    if "pairs" in stages:
        pairs.make_pairs(config, source, workspace)


def run(config: Config, stages: Collection[str] = ("sample", "score", "pairs", "train")) -> None:
    workspace = Workspace(config.out)
    if "sample" in stages and not workspace.exists:
        require(config.checkpoint, "checkpoint= is missing. Name the model to improve, such as runs/finetune/final.")
        check_run_folder(config.out, (PLAN_FILE, "voices.parquet"))
        source = find_checkpoint(str(config.checkpoint))
        source.check_can_start(config.out)
    else:
        source = workspace.source(config.checkpoint)
    if set(stages) != {"train"}:
        require(launch.world_size() == 1, "Only dpo-train runs under a launcher. Run the other stages without one.")
        from gepard_train.devices import memory_errors, release_memory

        with files.exclusive(config.out), memory_errors("Lower batch_size or trainer.frame_budget"):
            _before_training(config, source, stages)
        release_memory()  # The training ranks are other processes, and need the same GPU.
    if "train" in stages:
        workspace.check_pairs_are_of(config)
        train_and_export(partial(_train, config, source), config.trainer, config.out)
    else:
        print(f"Done, in {config.out}.")
