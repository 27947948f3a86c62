"""Frozen matrices in the layout that a CPU's bf16 kernels read. Otherwise every product rearranges its matrix first."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

# The layout is chosen for a number of rows, and one that suits a decoded batch serves all others too.
_USUAL_ROWS = 64
# They are kept outside the modules, because such tensors can be neither compiled nor copied.
_arranged: WeakKeyDictionary[torch.UntypedStorage, dict[tuple[int, bool], Tensor]] = WeakKeyDictionary()


def _product(rows: Tensor, weight: Tensor, is_backward: bool) -> Tensor:
    kept, key = _arranged.setdefault(weight.untyped_storage(), {}), (weight.data_ptr(), is_backward)
    if key not in kept:
        matrix = weight.T if is_backward else weight
        kept[key] = torch.ops.mkldnn._reorder_linear_weight(matrix.contiguous(), _USUAL_ROWS)
    return torch.ops.mkldnn._linear_pointwise(rows, kept[key], None, "none", [], "")


_operator = torch.library.custom_op("gepard_train::frozen_product", _product, mutates_args=())


@_operator.register_fake
def _shape_only(rows: Tensor, weight: Tensor, is_backward: bool) -> Tensor:
    return rows.new_empty(*rows.shape[:-1], weight.shape[is_backward])


def _remember(ctx: Any, inputs: tuple[Tensor, Tensor, bool], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
    return _operator(gradient, ctx.saved_tensors[0], True), None, None


_operator.register_autograd(_backward, setup_context=_remember)


class ArrangedLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if self.weight.requires_grad or self.weight.dtype != torch.bfloat16 or not self.weight.is_cpu:
            return super().forward(input)
        # Decoding is many small products, for which the operator's dispatch would cost more than is gained.
        product = _operator if torch.is_grad_enabled() or torch.compiler.is_compiling() else _product
        return product(input.bfloat16(), self.weight, False)


def arrange_frozen_matrices(module: nn.Module) -> None:
    """For weights that will not change again. Each gets a copy when first used, and another for a backward pass."""
    if torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported():
        for linear in module.modules():
            if type(linear) is nn.Linear and linear.bias is None and not linear.weight.requires_grad:
                linear.__class__ = ArrangedLinear
