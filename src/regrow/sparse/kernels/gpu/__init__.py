"""The back end on Triton kernels, for NVIDIA GPUs. Triton is imported only when one of them is called.

No kernel uses atomics: each result is written once, by a program that sums in a fixed order, so bits repeat.
"""

import importlib.util
import logging
import os
import shutil
import sysconfig
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from regrow.sparse.kernels.gpu.forms import as_squares
from regrow.sparse.kernels.plan import Gradients, Plan

DTYPES = frozenset({torch.float32, torch.bfloat16, torch.float16})


@cache
def available() -> bool:
    """Whether the kernels can run here. If there is a GPU and they cannot, it warns once of what is missing."""
    if not torch.cuda.is_available():
        return False
    if torch.version.hip or torch.cuda.get_device_capability() < (8, 0):
        missing = "an NVIDIA GPU of compute capability 8.0 or later"
    elif importlib.util.find_spec("triton") is None:
        missing = "Triton: pip install 'regrow[gpu]'"
    elif (version := TorchVersion(importlib.import_module("triton").__version__)) < "3.6":
        missing = f"Triton 3.6 or later, not {version}: pip install 'regrow[gpu]'"
    elif not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        missing = "a C compiler for Triton: install gcc, or set CC"
    elif not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
        missing = "Python.h, with which Triton builds its launcher: install Python's headers, such as python3-dev"
    else:
        return True
    logging.getLogger("regrow").warning("Sparse layers run slowly on this GPU. Their kernels need %s.", missing)
    return False


def takes(tensor: Tensor) -> bool:
    return tensor.is_cuda and tensor.dtype in DTYPES and available()


def forward(x: Tensor, values: Tensor, bias: Tensor | None, plan: Plan) -> Tensor:
    from regrow.sparse.kernels.gpu import layer

    with torch.cuda.device_of(x):  # Triton launches on the current device, wherever the tensors are
        square = as_squares(plan)
        return layer.forward(x, square.gather(values), bias, square.plan)


def backward(grad: Tensor, x: Tensor, values: Tensor, plan: Plan, needed: Sequence[bool]) -> Gradients:
    from regrow.sparse.kernels.gpu import layer

    with torch.cuda.device_of(x):
        square = as_squares(plan)
        grad_x, grad_values, grad_bias = layer.backward(grad, x, square.gather(values), square.plan, needed)
        return grad_x, None if grad_values is None else square.scatter(grad_values, values.shape), grad_bias


def repair_convolution(
    x: Tensor, values: Tensor, bias: Tensor | None, y: Tensor, plan: Plan, window: Sequence[int], transposed: bool
) -> None:
    """Compute again, from the connections alone, the entries of a dense convolution's result `y` that are not finite.

    `window` is the kernel's size, stride, leading padding and dilation, each down and across.
    If `transposed`, `x` is the output's gradient and `y` is the input's.
    """
    from regrow.sparse.kernels.gpu import convolution

    with torch.cuda.device_of(x):
        square = as_squares(plan)
        convolution.repair(x, square.gather(values), bias, y, square.plan, window, transposed)


def growth_scores(inputs: Tensor, gradients: Tensor, block: int, pooling: str) -> Tensor:
    """RigL's score of each block of `gradients.T @ inputs`, which is never stored: `[block rows, block columns]`.

    Both are `[rows, features]` without padding, and may be views. For a panel of block rows, slice `gradients`.
    Scores are in fp32, and a block that holds anything not finite gets one that is not finite.
    """
    from regrow.sparse.kernels.gpu import scores

    with torch.cuda.device_of(inputs):
        return scores.pooled_magnitudes(inputs, gradients, block, pooling)
