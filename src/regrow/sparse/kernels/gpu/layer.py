"""A layer's two passes, along the route that the table gives."""

from collections.abc import Sequence

from torch import Tensor

from regrow.sparse.kernels.gpu import expansion, forms, sddmm, spmm, table
from regrow.sparse.kernels.gpu.matrices import readable
from regrow.sparse.kernels.plan import Gradients, Plan


def forward(x: Tensor, values: Tensor, bias: Tensor | None, plan: Plan) -> Tensor:
    y = x.new_empty((*x.shape[:-1], plan.out_features))
    if not (x.numel() and values.numel()):
        return y.zero_() if bias is None else y.copy_(bias)
    x = _as_matrix(x)
    if table.expands(plan, x.shape[0], x.dtype):
        multiply = expansion.multiply
    else:
        multiply, x = spmm.multiply, _readable(x, plan)
    bias = None if bias is None else bias.contiguous()
    multiply(x, values.contiguous(), bias, forms.lines(plan, transposed=False), _as_matrix(y))
    return y


def backward(grad: Tensor, x: Tensor, values: Tensor, plan: Plan, needed: Sequence[bool]) -> Gradients:
    grad = _as_matrix(grad)
    grad_bias = grad.sum(0, dtype=grad.dtype) if needed[2] else None  # with a dtype, autocast leaves it alone
    if not (x.numel() and values.numel() and (needed[0] or needed[1])):
        return x.new_zeros(x.shape) if needed[0] else None, x.new_zeros(values.shape) if needed[1] else None, grad_bias

    rows = grad.shape[0]
    expands = table.expands(plan, rows, x.dtype)
    if not expands:
        grad = _readable(grad, plan)  # once, for both gradients
    grad_x = grad_values = None
    if needed[0]:
        grad_x = x.new_empty(x.shape)
        multiply = expansion.multiply if expands else spmm.multiply
        multiply(grad, values.contiguous(), None, forms.lines(plan, transposed=True), _as_matrix(grad_x))
    if needed[1] and expands:
        grad_values = expansion.weight_gradient(grad, _as_matrix(x), plan)
    elif needed[1]:
        grad_values = sddmm.weight_gradient(grad, _readable(_as_matrix(x), plan), rows, plan)
    return grad_x, grad_values, grad_bias


def _as_matrix(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _readable(matrix: Tensor, plan: Plan) -> Tensor:
    return readable(matrix, table.entry(matrix.dtype, plan.block_inputs).packed)
