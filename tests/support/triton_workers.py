"""Processes in which Triton works without a GPU: one interprets kernels, and another only compiles them.

Triton settles which it does when it is imported, and the interpreter patches its language, so neither may happen in a
process that runs other tests.
"""

import multiprocessing
import os
import re
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

from regrow.sparse.kernels import gpu
from regrow.sparse.kernels.gpu import table


def interpreter():
    return _started(_prepare_interpreter, TRITON_INTERPRET="1")


def compiler(cache):
    return _started(_prepare_compiler, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(cache))


def _started(prepare, **environment):
    process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with mock.patch.dict(os.environ, environment):  # from its very start, since PyTorch imports Triton
        process.submit(prepare).result()
    return process


def _prepare_interpreter():
    from triton.runtime import interpreter

    torch.use_deterministic_algorithms(True)  # new tensors start as NaN, so an entry that is never written shows
    np.seterr(all="ignore")  # the interpreter computes in NumPy, and some cases are about infinities

    # Most of its time goes on overflow checks that it never looks at, and on patching the language at every call.
    builder, patch, patched = interpreter.interpreter_builder, interpreter._patch_lang, set()
    builder.options = replace(builder.options, sanitize_overflow=False)

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch(function)
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = patch_once


def _prepare_compiler():
    """Give Triton a driver without a card behind it. All that compiling asks of it is the target."""
    import triton

    triton.runtime.driver.set_active(mock.Mock())


def call(function, arguments, **settings):
    """Call a function of the back end, with these names of its table changed. A function is given as its answer."""
    for name in settings.keys() & {"expands", "dot_precision"}:
        settings[name] = lambda *_, answer=settings[name]: answer
    with mock.patch.dict(vars(table), settings):
        return getattr(gpu, function)(*arguments)


@dataclass(frozen=True)
class Binary:
    name: str
    ptx: str
    shared_bytes: int
    spilled_bytes: int
    registers: int


def compiled(capability, tf32, calls):
    """The binaries that these calls would launch on a card of this compute capability."""
    import triton
    from triton.backends.compiler import GPUTarget

    driver = triton.runtime.driver.active
    driver.get_current_device.return_value = capability  # Triton keeps its kernels by device
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    torch.backends.cuda.matmul.fp32_precision = "tf32" if tf32 else "ieee"

    kernels, run = {}, triton.JITFunction.run

    def compile_only(self, *arguments, warmup, **options):
        kernel = run(self, *arguments, warmup=True, **options)
        kernels[kernel.hash] = kernel

    with mock.patch.object(triton.JITFunction, "run", compile_only):
        for function, arguments, settings in calls:
            call(function, arguments, **settings)
    return [_binary(kernel, triton.knobs.nvidia.cuobjdump.path) for kernel in kernels.values()]


def _binary(kernel, cuobjdump):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([cuobjdump, "--dump-resource-usage", file.name], text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return Binary(kernel.name, kernel.asm["ptx"], kernel.metadata.shared, int(stack), int(registers))
