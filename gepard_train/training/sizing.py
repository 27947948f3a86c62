"""A run's batch size and length, from the amount of data."""

import math

from gepard_train.training.config import TrainerConfig

# A smaller batch is mostly noise, and more passes only memorise a small corpus.
_SMALLEST_BATCH, _MOST_EPOCHS = 4, 10


def sized(trainer: TrainerConfig, items: int) -> TrainerConfig:
    """Reaches `min_steps` by halving the batch and then, if that is not enough, by more epochs."""
    if trainer.min_steps is None:
        return trainer
    size, epochs = trainer.batch_size, trainer.epochs
    while size // 2 >= _SMALLEST_BATCH and math.ceil(items / size) * epochs < trainer.min_steps:
        size //= 2
    epochs = max(epochs, min(math.ceil(trainer.min_steps / math.ceil(items / size)), _MOST_EPOCHS))
    return trainer.model_copy(update={"batch_size": size, "epochs": float(epochs)})
