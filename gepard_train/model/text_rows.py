"""The text table, cut down to the rows that a corpus uses, or frozen but for the rows of added tokens.

At full size the table is nearly half the model. A row that no text has gets no gradient, and without weight decay AdamW
never moves it. Leaving it out is therefore exact, and saves its gradient, its moments and their traffic between ranks.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

TABLE = "decoder.backbone.embed_tokens."
# In a run's checkpoint, beside the trained rows under the table's own name.
IDS, WHOLE = TABLE + "ids", TABLE + "whole"
ADDED = TABLE + "added"


def _keep_gradient_dense(parameter: Tensor) -> None:
    if parameter.grad is not None and parameter.grad.is_sparse:
        parameter.grad = parameter.grad.to_dense()


class UsedRows(nn.Module):
    ids: Tensor
    places: Tensor

    def __init__(self, whole: Tensor, ids: Tensor, is_sharded: bool = True) -> None:
        super().__init__()
        self.whole = whole.detach()  # Not a buffer, so that it stays off the GPU.
        self.weight = nn.Parameter(self.whole[ids])
        # A pass reads few rows, so it adds to just those of the step's gradient. Sharding reduces only dense ones.
        self._is_sparse = not is_sharded
        if self._is_sparse:
            self.weight.register_post_accumulate_grad_hook(_keep_gradient_dense)
        self.register_buffer("ids", ids)
        # In training, any other id fails loudly.
        places = torch.full((len(whole),), len(ids)).index_copy(0, ids, torch.arange(len(ids)))
        self.register_buffer("places", places, persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        places = self.places[ids]
        if self.training:
            return F.embedding(places, self.weight, sparse=self._is_sparse)
        # At a validation the model also speaks texts that the corpus lacks.
        is_trained = places < len(self.ids)
        trained = F.embedding(places * is_trained, self.weight)
        return torch.where(is_trained[..., None], trained, self.whole[ids.cpu()].to(trained))


class AddedRows(nn.Module):
    """Under LoRA, the rows of the tokens from `first` on train, and the others do not."""

    def __init__(self, table: Tensor, first: int, count: int) -> None:
        super().__init__()
        self.weight = table
        self._first = first
        # Flat, since an optimiser takes a matrix for a layer's, to decay or to orthogonalise.
        self.added = nn.Parameter(table[first : first + count].detach().flatten().clone())

    def forward(self, ids: Tensor) -> Tensor:
        rows, places = self.added.view(-1, self.weight.shape[1]), ids - self._first
        own = F.embedding(places.clamp(0, len(rows) - 1), rows)
        return torch.where((places >= 0)[..., None], own, F.embedding(ids, self.weight))

    @torch.no_grad()
    def folded_in(self) -> nn.Embedding:
        rows = self.added.view(-1, self.weight.shape[1])
        self.weight[self._first : self._first + len(rows)] = rows
        return nn.Embedding.from_pretrained(self.weight)


def with_whole_table(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    if IDS in weights:
        ids, whole = weights.pop(IDS), weights.pop(WHOLE)
        weights[TABLE + "weight"] = whole.index_copy_(0, ids, weights[TABLE + "weight"])
    return weights
