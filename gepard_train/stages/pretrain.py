"""`pretrain`: a new model, from a corpus."""

from gepard_train import hub
from gepard_train.corpus.pronunciations import read_dictionary
from gepard_train.corpus.store import Corpus
from gepard_train.methods.config import PretrainConfig as Config
from gepard_train.stages import training
from gepard_train.stages.result import Result
from gepard_train.training import launch


@training.with_dry_run
def run(config: Config) -> Result:
    # 1. Check the corpus, the folder and the model's files.
    training.trainable_corpus(config.corpus)
    training.check_before_training(config)
    if config.model.pronunciations:
        read_dictionary(config.model.pronunciations)
    if config.model.backbone:
        hub.locate(config.model.backbone, "model.backbone")

    # 2. Train, and export the best step or the last.
    with training.opened_run(config.out):
        launch.on_every_rank(config.trainer, _train, config)
        return training.export_result(config.out, None, None, config.listen.enabled)


def _train(config: Config) -> None:
    from gepard_train.methods.supervised import pretraining_job
    from gepard_train.scoring.listening import corpus_listener
    from gepard_train.training.loop import train
    from gepard_train.training.ranks import Ranks

    with Ranks(config.trainer) as ranks:
        job = pretraining_job(config, ranks)
        listener = None
        if config.listen.enabled:
            listener = corpus_listener(config.listen, Corpus(config.corpus), job.model.config.slots > 0, None)
        train(job.watched_by(config, config.listen, listener), ranks)
