"""The text table, cut down to the rows that a corpus uses.

At full size the table is nearly half the model. A row that no text has gets no gradient, and without weight decay AdamW
never moves it. Leaving it out is therefore exact, and saves its gradient, its moments and their traffic between ranks.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

TABLE = "decoder.backbone.embed_tokens."
# In a run's checkpoint, beside the trained rows under the table's own name.
IDS, WHOLE = TABLE + "ids", TABLE + "whole"


class UsedRows(nn.Module):
    ids: Tensor
    places: Tensor

    def __init__(self, whole: Tensor, ids: Tensor) -> None:
        super().__init__()
        self.whole = whole.detach()  # Not a buffer, so that it stays off the GPU.
        self.weight = nn.Parameter(self.whole[ids])
        self.register_buffer("ids", ids)
        # In training, any other id fails loudly.
        places = torch.full((len(whole),), len(ids)).index_copy(0, ids, torch.arange(len(ids)))
        self.register_buffer("places", places, persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        places = self.places[ids]
        if self.training:
            return F.embedding(places, self.weight)
        # At a validation the model also speaks texts that the corpus lacks.
        is_trained = places < len(self.ids)
        trained = F.embedding(places * is_trained, self.weight)
        return torch.where(is_trained[..., None], trained, self.whole[ids.cpu()].to(trained))


def with_whole_table(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    if IDS in weights:
        ids, whole = weights.pop(IDS), weights.pop(WHOLE)
        weights[TABLE + "weight"] = whole.index_copy_(0, ids, weights[TABLE + "weight"])
    return weights
