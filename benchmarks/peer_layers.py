"""Each library's layer, made from one dense layer whose absent weights are zeros."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from layer_work import FORMATS
from torch import Tensor, nn

from regrow import SparseConv2d, SparseLinear


class Contender(NamedTuple):
    """One way to use a library. Where there are several, the fastest stands for it."""

    library: str
    block: int  # of the pattern that it is given
    build: Callable[[Any], nn.Module]
    way: str = ""


class Masked(nn.Module):
    """A dense layer whose weight is multiplied by a mask at each call, as in `torch.nn.utils.prune`."""

    def __init__(self, dense: nn.Linear | nn.Conv2d) -> None:
        super().__init__()
        self.dense, self.mask = copy.deepcopy(dense), (dense.weight != 0).float()

    def forward(self, x: Tensor) -> Tensor:
        return torch.func.functional_call(self.dense, {"weight": self.dense.weight * self.mask}, (x,))


class Csr(nn.Module):
    """`torch.sparse.mm`, which gives a sparse gradient. Naming a reduction selects other kernels."""

    def __init__(self, dense: nn.Linear, reduce: bool) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(dense.weight.detach().to_sparse_csr()), copy.deepcopy(dense.bias)
        self.product = partial(torch.sparse.mm, reduce="sum") if reduce else torch.sparse.mm

    def forward(self, x: Tensor) -> Tensor:
        return self.product(self.weight, x.T.contiguous()).T + self.bias


class Bsr(nn.Module):
    """BSR products, which have no backward pass on the CPU. `BsrProduct` makes one of PyTorch's sparse operations."""

    def __init__(self, dense: nn.Linear, block: int) -> None:
        super().__init__()
        self.csr = dense.weight.detach().to_sparse_csr()
        self.values, self.bias = nn.Parameter(self.csr.values().clone()), copy.deepcopy(dense.bias)
        numbers = (dense.weight != 0).flatten().cumsum(0).view_as(dense.weight) * (dense.weight != 0)
        self.layouts = [side.contiguous().to_sparse_bsr((block, block)) for side in (numbers, numbers.T)]
        self.orders = [layout.values().contiguous() - 1 for layout in self.layouts]

    def matrix(self, transposed: bool) -> Tensor:
        layout, values = self.layouts[transposed], self.values.take(self.orders[transposed])
        return torch.sparse_bsr_tensor(layout.crow_indices(), layout.col_indices(), values, layout.shape)

    def forward(self, x: Tensor) -> Tensor:
        return BsrProduct.apply(x.T.contiguous(), self.values, self).T + self.bias


class BsrProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, values: Tensor, layer: Bsr) -> Tensor:
        ctx.x, ctx.layer = x, layer
        return layer.matrix(transposed=False) @ x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        grad = grad.contiguous()
        sampled = torch.sparse.sampled_addmm(ctx.layer.csr, grad, ctx.x.T, beta=0)
        return ctx.layer.matrix(transposed=True) @ grad, sampled.values(), None


def sparseprop_linear(dense: nn.Linear) -> nn.Module:
    from sparseprop.modules import SparseLinear

    return SparseLinear.from_dense(dense)


def sparseprop_conv(dense: nn.Conv2d, over_width: bool) -> nn.Module:
    from sparseprop.modules import SparseConv2d

    return SparseConv2d.from_dense(dense, vectorizing_over_on=over_width)


def sparselab_linear(dense: nn.Linear) -> nn.Module:
    """Its layer has no public way to take a pattern, so the one that it draws is replaced."""
    import sparselab

    sparselab.ops._clear_transpose_cache()  # it is keyed by id(), which a new matrix may share with a dead one
    layer = sparselab.SparseLinear(dense.in_features, dense.out_features, sparsity=0.999)
    layer._csr = sparselab.layout.from_dense(dense.weight.detach())
    layer._values, layer.bias = nn.Parameter(torch.from_numpy(layer._csr.values)), copy.deepcopy(dense.bias)
    return layer


def regrow_linear(dense: nn.Linear, block: int) -> nn.Module:
    return SparseLinear.from_mask(dense.weight != 0, dense.weight, block=block, bias=dense.bias)


def regrow_conv(dense: nn.Conv2d, block: int) -> nn.Module:
    return SparseConv2d.from_mask(dense.weight != 0, dense.weight, padding=dense.padding, block=block, bias=dense.bias)


def no_conv(dense: nn.Conv2d) -> nn.Module:
    raise NotImplementedError("it has no convolution with sparse weights")


def linear_contenders(blocks: tuple[int, ...]) -> list[Contender]:
    """regrow at every block, BSR at the last, and the libraries that know no blocks at the first."""
    first, last = blocks[0], blocks[-1]
    return [
        *(Contender("regrow", block, partial(regrow_linear, block=block)) for block in blocks),
        Contender("masked dense", first, Masked),
        Contender("torch CSR", first, partial(Csr, reduce=False), "plain"),
        Contender("torch CSR", first, partial(Csr, reduce=True), "reduce"),
        Contender("torch BSR", last, partial(Bsr, block=last)),
        Contender("SparseProp", first, sparseprop_linear),
        Contender("sparselab", first, sparselab_linear),
    ]


def conv_contenders(blocks: tuple[int, ...]) -> list[Contender]:
    """A way that is one of FORMATS gets its weights and activations in that format."""
    first = blocks[0]
    return [
        *(Contender("regrow", block, partial(regrow_conv, block=block), way) for block in blocks for way in FORMATS),
        *(Contender("masked dense", first, Masked, way) for way in FORMATS),
        Contender("SparseProp", first, partial(sparseprop_conv, over_width=False), "over the batch"),
        Contender("SparseProp", first, partial(sparseprop_conv, over_width=True), "over the width"),
        *(Contender(library, first, no_conv) for library in ("torch CSR", "torch BSR", "sparselab")),
    ]
