"""The dense side of the training benchmarks: the quickest way to run a dense model that a careful user would find.

The candidates are fp32 through MKL, fp32 through oneDNN, bf16 autocast where the processor has bf16 arithmetic, and
`torch.compile`. Where regrow has its own form of the model, with its attention and dropout, that is tried too.
"""

import argparse
import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from harness import time_interleaved
from torch import Tensor, nn

from regrow.optim.precision import Precision
from regrow.sparse.kernels.dense import HAS_ONEDNN, onednn_linear

HAS_BF16 = Precision(torch.float32, torch.bfloat16).notice() is None
TRIAL_SECONDS, MOST_TURNS = 0.2, 20  # a candidate gets two turns, and more if they are short


class OneDnnLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return onednn_linear(x.flatten(0, -2), self.weight, self.bias).unflatten(0, x.shape[:-1])


class MklConv2d(nn.Conv2d):
    """Unfolds the image and multiplies matrices. PyTorch's own choice for a convolution is oneDNN."""

    def forward(self, x: Tensor) -> Tensor:
        return torch._C._nn.thnn_conv2d(x, self.weight, self.kernel_size, self.bias, self.stride, self.padding)


SWAPS = {"MKL": {nn.Conv2d: MklConv2d}, "oneDNN": {nn.Linear: OneDnnLinear}}


class InBf16(nn.Module):
    """Autocast around the forward pass only, as PyTorch advises."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *inputs: Any, **named: Any) -> Any:
        with torch.autocast("cpu", torch.bfloat16):
            return self.module(*inputs, **named)


@dataclass(frozen=True)
class Way:
    """One candidate. Without a `library`, the model chooses as it would by itself."""

    library: str = ""
    bf16: bool = False
    compiled: bool = False
    own: bool = False
    """The model as regrow builds it, and not in plain PyTorch."""

    def __str__(self) -> str:
        parts = ["regrow's dense model" * self.own, "bf16 autocast" if self.bf16 else "fp32", self.library]
        return ", ".join(filter(None, [*parts, "torch.compile" * self.compiled]))

    def apply(self, model: nn.Module, repeated: type[nn.Module] | None = None) -> nn.Module:
        """A copy that runs this way, on the same parameters. Of a deep model, `repeated` layers are compiled."""
        model = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
        for module in model.modules():
            module.__class__ = SWAPS.get(self.library, {}).get(type(module), type(module))
            if self.compiled and type(module) is repeated:
                module.compile(dynamic=False)
        if self.compiled and repeated is None:
            model = torch.compile(model, dynamic=False)
        return InBf16(model) if self.bf16 else model


@dataclass(frozen=True)
class Contest:
    seconds: dict[Way, list[float]]
    """Of each candidate's turns."""
    faults: dict[Way, str]

    @property
    def winner(self) -> Way:
        return min(self.seconds, key=lambda way: min(self.seconds[way]))

    def in_brief(self) -> str:
        """For a cell of a table."""
        return "; ".join(line.removeprefix("- ") for line in str(self).splitlines())

    def __str__(self) -> str:
        ranked = sorted(self.seconds.items(), key=lambda item: min(item[1]))
        lines = [f"- {way}: {min(turns) * 1e3:.2f} ms" + " (won)" * (way == self.winner) for way, turns in ranked]
        return "\n".join([*lines, *(f"- {way}: not run ({fault})" for way, fault in self.faults.items())])


def add_arguments(parser: argparse.ArgumentParser, *, precision: bool = True) -> None:
    parser.add_argument("--no-compile", dest="compile", action="store_false", help="leave torch.compile out")
    if precision:
        meaning = "any: ours in fp32 against the best of all; fp32 or bf16: both sides in that"
        parser.add_argument("--precision", choices=["any", "fp32", "bf16"], default="any", help=meaning)
    else:
        parser.set_defaults(precision="any")


def our_mode(args: argparse.Namespace) -> str:
    """The `precision.mode` of the sparse side."""
    return "bf16-mixed" if args.precision == "bf16" else "fp32"


def ways(args: argparse.Namespace, *, own: bool = False) -> list[Way]:
    """With `own`, also those of regrow's dense model, whose kernels the compiler would only replace."""
    found = []
    if args.precision != "bf16":
        found += [Way("MKL"), *[Way("oneDNN")] * HAS_ONEDNN]
        found += [Way(own=True), *[Way("oneDNN", own=True)] * HAS_ONEDNN] * own
        found += [Way(compiled=True)] * args.compile
    if args.precision == "bf16" or (args.precision == "any" and HAS_BF16):
        found += [Way(bf16=True), *[Way(bf16=True, own=True)] * own, *[Way(bf16=True, compiled=True)] * args.compile]
    return found


def hold_contest(
    candidates: Sequence[Way],
    build: Callable[[Way], nn.Module],
    work: Callable[[nn.Module], Sequence[Tensor]],
) -> Contest:
    """Time `work`, once each candidate has given the results of plain fp32. Dropout is off for that comparison."""
    from torch._dynamo.exc import BackendCompilerFailed

    # Past a few shapes, the compiler would leave a function uncompiled.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit
    expected = work(build(Way()).eval())
    runs, faults = {}, {}
    for way in candidates:
        model = build(way)
        try:
            require_close(work(model.eval()), expected, way)
        except BackendCompilerFailed as error:  # as on a machine without a C++ compiler
            faults[way] = str(error).partition("\n")[0]
        else:
            runs[way] = partial(work, model.train())
    take_turns = partial(time_interleaved, runs, summary=list)
    seconds = take_turns(rounds=2)
    if more := min(int(TRIAL_SECONDS / max(map(min, seconds.values()))), MOST_TURNS):
        seconds = {way: seconds[way] + turns for way, turns in take_turns(rounds=more).items()}
    return Contest(seconds, faults)


def require_close(results: Sequence[Tensor], expected: Sequence[Tensor], way: Way) -> None:
    """A gradient that is zero but for rounding, like that of the keys' bias, is judged by the size of the others."""
    tolerance, share = (5e-2, 1e-2) if way.bf16 else (1e-3, 1e-3)
    floor = share * math.hypot(*(each.detach().norm() for each in expected))
    for index, (got, wanted) in enumerate(zip(results, expected, strict=True)):
        if got.shape != wanted.shape or not (got - wanted).norm() <= tolerance * (wanted.norm() + floor):
            raise ArithmeticError(f"the dense candidate '{way}' differs from plain fp32 in result {index}")


def work_on(x: Tensor, grad: Tensor | None) -> Callable[[nn.Module], Sequence[Tensor]]:
    """A layer's output, and with `grad` the gradients of the input and the parameters."""
    grads = {} if grad is None else {torch.float32: grad, torch.bfloat16: grad.bfloat16()}

    def work(layer: nn.Module) -> Sequence[Tensor]:
        y = layer(x)
        return (y, *torch.autograd.grad(y, (x, *layer.parameters()), grads[y.dtype])) if grads else (y,)

    return work


def contest_of_layer(layer: nn.Module, x: Tensor, grad: Tensor | None, args: argparse.Namespace) -> Contest:
    return hold_contest(ways(args), lambda way: way.apply(layer), work_on(x, grad))


def loss_and_gradients(loss: Callable[[nn.Module], Tensor], model: nn.Module) -> Sequence[Tensor]:
    """The candidates share their parameters, but need not list them in one order."""
    value = loss(model)
    return value, *torch.autograd.grad(value, sorted(model.parameters(), key=id))
