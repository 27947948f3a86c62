from functools import partial

from gepard_train.commands.training_run import check_run_folder, train_and_export, trainable_corpus
from gepard_train.export.voices import for_finetuning
from gepard_train.model.sources import Source, find_checkpoint
from gepard_train.training.config import FinetuneConfig


class Config(FinetuneConfig):
    voice: str = "auto"
    """The result's default voice: a recording, none (as it was), or auto (the corpus's speaker, if it has just one)."""


def _work(config: Config, source: Source) -> None:
    from gepard_train.training.stages import finetune

    finetune(config, source)


def run(config: Config) -> None:
    corpus = trainable_corpus(config.corpus)
    check_run_folder(config.out)
    source = find_checkpoint(config.checkpoint)
    corpus.check_codec(source.config.codec_id, config.checkpoint)
    source.check_can_start(config.out)
    voice = for_finetuning(config.voice, corpus, source, config.data, config.out)
    train_and_export(partial(_work, config, source), config.trainer, config.out, voice)
