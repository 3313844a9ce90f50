"""Random sparse layers for the kernels' tests, and what plain dense PyTorch makes of them in float64."""

from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

from regrow.sparse.kernels import Plan, sparse_linear

# The rows, outputs, inputs and density of layers that span many panels and runs.
LONG_SIDES = [
    pytest.param(70, 4200, 45, 0.1, id="many-outputs"),
    pytest.param(70, 45, 4200, 0.1, id="many-inputs"),
    pytest.param(1100, 140, 150, 0.1, id="many-rows"),
    pytest.param(20, 130, 300, 1.0, id="full"),
    pytest.param(20, 700, 900, 0.001, id="nearly-empty"),
    pytest.param(6, 3, 70_001, 0.0001, id="wider-than-16-bits"),
]


@dataclass
class Problem:
    plan: Plan
    x: Tensor
    values: Tensor
    bias: Tensor
    grad: Tensor

    def sparse(self):
        """The output, then the gradients of the input, the values and the bias."""
        leaves = [tensor.detach().requires_grad_() for tensor in (self.x, self.values, self.bias)]
        y = sparse_linear(*leaves, self.plan)
        return y.detach(), *torch.autograd.grad(y, leaves, self.grad)

    def dense(self):
        x, values, bias = (tensor.detach().double().requires_grad_() for tensor in (self.x, self.values, self.bias))
        y = F.linear(x, dense_weight(values, self.plan), bias)
        return y.detach(), *torch.autograd.grad(y, (x, values, bias), self.grad.double())


def dense_weight(values, plan):
    _, down, across = values.shape
    height, width = -(-plan.out_features // down), -(-plan.in_features // across)
    blocks = values.new_zeros(height * width, down, across).index_copy(0, plan.positions.long(), values)
    matrix = blocks.view(height, width, down, across).transpose(1, 2).reshape(height * down, width * across)
    return matrix[: plan.out_features, : plan.in_features]


def random_problem(rows, out_features, in_features, block, density=0.3, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    down, across = block if isinstance(block, tuple) else (block, block)
    kept = torch.rand(-(-out_features // down) * -(-in_features // across), generator=generator) < density
    kept[-1] = True  # the corner, which is clipped on both sides if any block is
    positions = kept.nonzero().flatten().int()
    shapes = (rows, in_features), (len(positions), down, across), (out_features,), (rows, out_features)
    tensors = (torch.randn(shape, generator=generator).to(dtype) for shape in shapes)
    return Problem(Plan(positions, out_features, in_features, block), *tensors)


def assert_matches_dense(problem, results=None):
    """Sums are taken in float32, and then rounded once to the dtype."""
    rtol = torch.finfo(problem.x.dtype).eps
    for got, expected in zip(results or problem.sparse(), problem.dense(), strict=True):
        assert got.dtype == problem.x.dtype
        torch.testing.assert_close(got.double(), expected, rtol=rtol, atol=3e-4)


def assert_same_bits_on_any_threads(compute):
    before = torch.get_num_threads()
    results = []
    try:
        for threads in 1, 2, 3, 5:
            torch.set_num_threads(threads)
            results.append(compute())
    finally:
        torch.set_num_threads(before)
    for other in results[1:]:
        assert all(map(torch.equal, results[0], other))
