"""The arithmetic of the sparse layers: vector kernels on the CPU, Triton on a GPU, and otherwise plain PyTorch."""

from regrow.sparse.kernels.autograd import sparse_linear
from regrow.sparse.kernels.ops import backend_name
from regrow.sparse.kernels.plan import Plan

__all__ = ["Plan", "backend_name", "sparse_linear"]
