# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
"""The route for layers too dense to gain from their pattern: PyTorch's dense product, a panel of weights at a time.

Panels cut the result and never a sum, so each number is rounded once. Products are written with `out=`, which autocast
leaves alone.
"""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from regrow.sparse.kernels.gpu import forms, table
from regrow.sparse.kernels.gpu.forms import Lines
from regrow.sparse.kernels.gpu.matrices import arguments, ceil_div, load, store
from regrow.sparse.kernels.gpu.spmm import gather, weight_addresses
from regrow.sparse.kernels.plan import Plan

_STEP_WEIGHTS = 1024


def multiply(x: Tensor, values: Tensor, bias: Tensor | None, lines: Lines, y: Tensor) -> None:
    """Write `x @ lines.T + bias` to `y`."""
    for panel, dense in _panels(y.shape[1], x, values.shape[-1]):
        _move(dense.zero_(), panel, values, lines, expand=True)
        if bias is None:
            torch.mm(x, dense.T, out=y[:, panel])
        else:
            torch.addmm(bias[panel], x, dense.T, out=y[:, panel])
    # The zeros carry an infinity or NaN in `x` to outputs that it has no connection to. They carry it to the whole row,
    # so one column tells which rows to do again, and the host need not look.
    gather(x, values, bias, lines, y, probe=y[:, 0].clone(memory_format=torch.contiguous_format))


def weight_gradient(grad: Tensor, x: Tensor, plan: Plan) -> Tensor:
    gradient = x.new_empty(plan.values_shape)
    for panel, dense in _panels(plan.out_features, x, plan.block_inputs):
        torch.mm(grad[:, panel].T, x, out=dense)
        _move(dense, panel, gradient, forms.lines(plan, transposed=False), expand=False)
    return gradient


def _panels(targets: int, x: Tensor, block: int) -> Iterator[tuple[slice, Tensor]]:
    """Runs of whole lines, each with the same scratch memory for its dense form."""
    height = max(1, table.PANEL_ENTRIES // (x.shape[1] * block)) * block
    if height > 128:  # cuBLAS is fastest on whole tiles, at aligned addresses
        height -= height % 128
    scratch = x.new_empty(min(height, targets), x.shape[1])
    for start in range(0, targets, height):
        yield slice(start, start + height), scratch[: targets - start]


def _move(dense: Tensor, panel: slice, values: Tensor, lines: Lines, *, expand: bool) -> None:
    block = values.shape[-1]
    move_kernel[(ceil_div(dense.shape[0], block),)](
        *arguments(dense), values, *lines, panel.start // block,
        BLOCK=block, DEPTH=max(block, _STEP_WEIGHTS // block), EXPAND=expand, **table.COPY.options,
    )  # fmt: skip


@triton.jit(do_not_specialize=["first_line"])
def move_kernel(
    dense, rows, features, row_stride, feature_stride,
    values, starts, sources, order, first_line,
    BLOCK: tl.constexpr, DEPTH: tl.constexpr, EXPAND: tl.constexpr,
):  # fmt: skip
    """Copy one line's blocks from `values` to their places in a dense panel, or back."""
    line = first_line + tl.program_id(0)
    lane = tl.arange(0, BLOCK)[:, None]
    step = tl.arange(0, DEPTH)[None, :]
    row = tl.program_id(0) * BLOCK + lane
    stop = tl.load(starts + line + 1)
    for first in range(tl.load(starts + line), stop, DEPTH // BLOCK):
        entry = first + step // BLOCK
        live = entry < stop
        feature = tl.load(sources + entry, mask=live, other=0) * BLOCK + step % BLOCK
        places = weight_addresses(values, order, entry, live, lane, step % BLOCK, BLOCK)
        if EXPAND:
            store(dense, rows, features, row_stride, feature_stride, row, feature, tl.load(places, mask=live), live)
        else:
            tl.store(places, load(dense, rows, features, row_stride, feature_stride, row, feature, live), mask=live)
