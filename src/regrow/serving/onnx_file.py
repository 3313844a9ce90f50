"""Tracing a model into an ONNX file, and checking that file in onnxruntime."""

import io
import logging
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from regrow.base.errors import InputError
from regrow.base.seeding import keeping_generators
from regrow.runs.outputs import PRODUCER
from regrow.serving.signature import BATCH, Signature
from regrow.sparse.sparsify import densify

_OPSET = 18
_TOLERANCE = 1e-3
_LARGEST_TRIAL = 4096

log = logging.getLogger("regrow")


class _Unfaithful(Exception):
    """No file came of the model that computes what it does."""


def require_onnx() -> None:
    for package in ("onnx", "onnxruntime", "onnxscript"):
        if not find_spec(package):
            raise InputError(f"--format onnx needs {package}, which is not installed; run `pip install 'regrow[onnx]'`")


def write_onnx(file: Path, signatures: Callable[[], Sequence[Signature]]) -> None:
    """Write the first signature for which onnxruntime gives the model's outputs at every shape that is tried."""
    with keeping_generators(), torch.no_grad():
        choices = signatures()
        answers = [choice.model(*choice.other) for choice in choices]
        densify(choices[0].model)
        fault = None
        for choice, expected in zip(choices, answers, strict=True):
            try:
                program = _trace(choice)
                program.save(file, external_data=False)  # weights of over 1.5 GiB go beside it all the same
                _check(file, choice, expected, _sizes_to_try(program, choice))
            except _Unfaithful as error:
                fault = str(error)
                continue
            if fault:
                fixed = sorted({*choices[0].axes.values()} - {BATCH, *choice.axes.values()})
                log.warning("The file takes only one %s. With any, %s.", " and ".join(fixed), fault)
            return
    raise InputError(f"the model cannot be written as ONNX: {fault}. Change its forward, or use --format safetensors")


def _trace(signature: Signature) -> torch.onnx.ONNXProgram:
    shapes = tuple(
        {axis: name for (owner, axis), name in signature.axes.items() if owner == index}
        for index in range(len(signature.example))
    )
    with _attempt("it does not trace"):
        program = torch.onnx.export(
            signature.model.eval(),
            tuple(signature.example),
            input_names=signature.inputs,
            output_names=signature.outputs,
            dynamic_shapes=(shapes,),
            opset_version=_OPSET,
            verbose=False,
        )
    assert program
    program.model.producer_name, program.model.producer_version = PRODUCER, version("regrow")
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    return program


def _sizes_to_try(program: torch.onnx.ONNXProgram, signature: Signature) -> dict[str, list[int]]:
    """For each free axis: 1, the neighbours of the traced size, a larger one, and those just outside the trace's range.

    Where the model branches on a size, the tracer narrows that range, and the file holds only one of the branches.
    """
    traced = program.exported_program
    assert traced
    values = {node.name: node.meta.get("val") for node in traced.graph.nodes}
    inputs: list[Any] = [values[str(name)] for name in traced.graph_signature.user_inputs]
    found = {}
    for (index, axis), name in signature.axes.items():
        size, symbol = signature.example[index].shape[axis], inputs[index].shape[axis]
        sizes = {1, size - 1, size + 1, min(2 * size + 1, size + 64)}
        if isinstance(symbol, torch.SymInt) and (bounds := traced.range_constraints.get(symbol.node.expr)):
            sizes |= {int(edge) for edge in (bounds.lower - 1, bounds.upper + 1) if edge <= _LARGEST_TRIAL}
        found[name] = sorted(size for size in sizes if size > 0)
    return found


def _check(file: Path, signature: Signature, expected: Sequence[Tensor], sizes: Mapping[str, Sequence[int]]) -> None:
    """`expected` is what the sparse model gave for `signature.other`."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or its official builds report their use to Microsoft
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    with _attempt("onnxruntime cannot run it"):
        session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])

    def compare(inputs: Sequence[Tensor], outputs: Sequence[Tensor], where: str) -> None:
        with _attempt(f"onnxruntime cannot run it {where}"):
            feed = {name: tensor.numpy() for name, tensor in zip(signature.inputs, inputs, strict=True)}
            found = session.run(signature.outputs, feed)
        if len(found) != len(outputs):
            raise _Unfaithful(f"it has another number of outputs than the model {where}")
        for name, theirs, ours in zip(signature.outputs, map(torch.from_numpy, found), outputs, strict=True):
            if not _agree(theirs.squeeze(), ours.squeeze()):  # a model's own squeeze() also drops a batch of 1
                raise _Unfaithful(f"its {name!r} in onnxruntime differs from PyTorch's {where}")

    compare(signature.other, expected, "on an input of another shape")
    for axis in sizes:
        for size, inputs, outputs in signature.trials(axis, sizes[axis]):
            compare(inputs, outputs, f"at a {axis} of {size}")


def _agree(theirs: Tensor, ours: Tensor) -> bool:
    if theirs.shape != ours.shape or not ours.is_floating_point():
        return theirs.equal(ours.to(theirs.dtype))
    scale = float(ours.nan_to_num(0, 0, 0).abs().max()) if ours.numel() else 0
    return theirs.to(ours.dtype).allclose(ours, 0, _TOLERANCE * scale, equal_nan=True)


@contextmanager
def _attempt(failure: str) -> Iterator[None]:
    """The exporter says much, in warnings, logs and prints, and hides the reason for a failure under its own errors."""
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        reason = str(cause).strip().partition("\n")[0]
        raise _Unfaithful(f"{failure} ({type(cause).__name__}: {reason:.300})") from error
    finally:
        logging.disable(disabled)
