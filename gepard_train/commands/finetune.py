from functools import partial

from gepard_train.commands.training_run import check_run_folder, train_and_export, trainable_corpus
from gepard_train.model.sources import Source, find_checkpoint
from gepard_train.training.config import FinetuneConfig as Config


def _work(config: Config, source: Source) -> None:
    from gepard_train.training.stages import finetune

    finetune(config, source)


def run(config: Config) -> None:
    corpus = trainable_corpus(config.corpus)
    check_run_folder(config.out)
    source = find_checkpoint(config.checkpoint)
    corpus.check_codec(source.config.codec_id, config.checkpoint)
    source.check_can_start(config.out)
    train_and_export(partial(_work, config, source), config.trainer, config.out)
