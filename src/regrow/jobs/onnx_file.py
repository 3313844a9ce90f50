"""Tracing a model into an ONNX file, and checking that file in onnxruntime."""

import io
import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn

from regrow.base.errors import InputError
from regrow.base.seeding import keeping_generators
from regrow.jobs.signature import BATCH, Signature, signatures
from regrow.runs.checkpoint import Checkpoint
from regrow.sparse.conv import SparseConv2d
from regrow.sparse.sparsify import sparse_layers

_OPSET = 18
_TOLERANCE = 1e-3

log = logging.getLogger("regrow")


class _Unfaithful(Exception):
    """No file came of the model that computes what it does."""


def require_onnx() -> None:
    for package in ("onnx", "onnxruntime", "onnxscript"):
        if not find_spec(package):
            raise InputError(f"--format onnx needs {package}, which is not installed; run `pip install 'regrow[onnx]'`")


def write_onnx(file: Path, checkpoint: Checkpoint, *, trust_code: bool) -> None:
    """The file is checked against the sparse model, on other inputs of another shape than it was traced with."""
    with keeping_generators(), torch.no_grad():
        choices = signatures(checkpoint, trust_code=trust_code)
        answers = [choice.model(*choice.other) for choice in choices]
        _make_dense(choices[0].model)
        fault = None
        for choice, expected in zip(choices, answers, strict=True):
            try:
                _trace(choice).save(file, external_data=False)  # weights of over 1.5 GiB go beside it all the same
                _check(file, choice, expected)
            except _Unfaithful as error:
                fault = str(error)
                continue
            if fault:
                fixed = sorted({*choices[0].axes.values()} - {BATCH, *choice.axes.values()})
                log.warning("The file takes only one %s. With any, %s.", " and ".join(fixed), fault)
            return
    raise InputError(f"the model cannot be written as ONNX: {fault}. Change its forward, or use --format safetensors")


def _make_dense(model: nn.Module) -> None:
    """A layer changes its class, as it did to become sparse, and so keeps its hooks and every reference to it."""
    for layer in sparse_layers(model).values():
        weight, is_convolution = nn.Parameter(layer.dense_weight()), isinstance(layer, SparseConv2d)
        del layer.values, layer.positions
        dense: nn.Module = layer
        dense.__class__ = nn.Conv2d if is_convolution else nn.Linear
        dense.weight = weight
        if is_convolution:
            vars(dense).update(groups=1, padding_mode="zeros")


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
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    return program


def _check(file: Path, signature: Signature, expected: Sequence[Tensor]) -> None:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or its official builds report their use to Microsoft
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    with _attempt("onnxruntime cannot run it"):
        session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
        feed = {name: tensor.numpy() for name, tensor in zip(signature.inputs, signature.other, strict=True)}
        found = session.run(signature.outputs, feed)
    for name, theirs, ours in zip(signature.outputs, map(torch.from_numpy, found), expected, strict=True):
        scale = float(ours.double().nan_to_num(0, 0, 0).abs().max()) if ours.numel() else 0
        if theirs.shape != ours.shape or not theirs.double().allclose(ours.double(), 0, _TOLERANCE * scale, True):
            raise _Unfaithful(f"its {name!r} in onnxruntime differs from PyTorch's on an input of another shape")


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
