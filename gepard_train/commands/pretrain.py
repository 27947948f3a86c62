from functools import partial

from gepard_train import hub
from gepard_train.commands.training_run import check_run_folder, train_and_export, trainable_corpus
from gepard_train.training.config import PretrainConfig as Config


def _work(config: Config) -> None:
    from gepard_train.training.stages import pretrain

    pretrain(config)


def run(config: Config) -> None:
    trainable_corpus(config.corpus)
    check_run_folder(config.out)
    if config.model.backbone:
        hub.locate(config.model.backbone, "model.backbone")
    train_and_export(partial(_work, config), config.trainer, config.out)
