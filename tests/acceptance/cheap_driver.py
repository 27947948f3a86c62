"""`dataset ray=local` with no decoding and a codec that costs nothing, so that everything else is what is measured."""

import sys

import numpy as np

from gepard_train import fsq
from gepard_train.commands.cli import main
from gepard_train.corpus import building
from gepard_train.corpus.encoding import Encoding
from gepard_train.corpus.store import Encoded


class Cheap(Encoding):
    """Every clip lasts two seconds. Ray sends a class of the main script to its workers whole."""

    def results(self, tasks, device="cpu"):
        for task in tasks:
            tokens = np.full((fsq.GROUPS, 43), int(task.key, 16) % fsq.GROUP_SIZE, np.uint16)
            yield Encoded(tokens, task.key, 22_050, -20.0, -60.0, False, False)


building.Encoding = Cheap
sys.argv[1:] = ["dataset", "ray=local", "codec=builtin", *sys.argv[1:]]
main()
