"""`pretrain`: a new model, from a corpus."""

from functools import partial
from typing import TYPE_CHECKING

from gepard_train import hub
from gepard_train.corpus.pronunciations import read_dictionary
from gepard_train.stages import dry_run, training_run
from gepard_train.stages.result import Result
from gepard_train.training.config import PretrainConfig as Config

if TYPE_CHECKING:
    from gepard_train.training.objective import Job

check = training_run.check_listening
look_up = training_run.look_up_judges


def fetch(config: Config) -> None:
    training_run.fetch_judges(config)
    if config.model.backbone:
        hub.locate(config.model.backbone, "model.backbone")


def _job(config: Config) -> "Job":
    from gepard_train.training.jobs import pretraining_job

    return pretraining_job(config)


def _run(config: Config) -> Result:
    training_run.trainable_corpus(config.corpus)
    training_run.check_run_folder(config.out)
    check(config)
    look_up(config)
    if config.model.pronunciations:
        read_dictionary(config.model.pronunciations)
    if config.model.backbone:
        hub.locate(config.model.backbone, "model.backbone")
    job = partial(_job, config)
    return training_run.train_and_export(job, config.trainer, config.out, listens=config.listen.enabled)


def run(config: Config) -> Result:
    return dry_run.rehearse(config, _run, fetch) if config.dry_run else _run(config)
