"""The arithmetic of a sparse linear layer: vector kernels on the CPU, plain PyTorch everywhere else."""

from regrow.sparse.kernels.autograd import sparse_linear
from regrow.sparse.kernels.ops import backend_name
from regrow.sparse.kernels.plan import Plan

__all__ = ["Plan", "backend_name", "sparse_linear"]
