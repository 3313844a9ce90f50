"""A trial pass of one micro-batch before the first step: what each block costs, and whether the blocks are a chain."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from regrow.base.nest import map_tensors, tensors_in
from regrow.engine.batches import MicroBatch
from regrow.engine.blocks import Block, cut
from regrow.engine.denominators import Trial, WatchingLosses, graph_under
from regrow.engine.meter import FlopMeter, saved_bytes
from regrow.engine.objective import Objective, widen
from regrow.engine.stage import propagate
from regrow.optim.precision import Precision

TRIAL = ("trial",)
Visitor = Callable[[nn.Module], AbstractContextManager[object]]
"""Has a module on the device while it runs."""


@dataclass(frozen=True)
class Measure:
    """A block's cost for one micro-batch, forward and backward. The last block's includes the loss."""

    flops: int
    activation_bytes: int
    input_bytes: int


class Entangled(Exception):
    """A gradient has to flow between blocks by some other way than their inputs and outputs."""


def measure(
    blocks: Sequence[Block],
    objective: Objective,
    precision: Precision,
    batch: MicroBatch,
    visit: Visitor,
    *,
    backward: bool,
) -> list[Measure]:
    """Each block's `backward` follows its forward at once, so this needs the memory of one block's activations."""
    model = objective.task.model
    elsewhere: dict[Tensor, str] = {weight: f"the parameter {name}" for name, weight in model.named_parameters()}
    measures, value = [], batch.inputs
    for block in blocks:
        value, inputs = cut(value)
        with visit(block.module), FlopMeter() as meter:
            with saved_bytes([*block.module.parameters(), *block.module.buffers()]) as saved:
                value = block.call(value, precision, TRIAL)
                last = block is blocks[-1]
                outputs = tensors_in(objective.terms(widen(value), batch.target) if last else value)
            own = set(block.parameters.values())
            for leaf in (node.variable for node in graph_under(outputs) if hasattr(node, "variable")):
                if leaf in elsewhere and leaf not in own:
                    who = f"block {block.name!r}{' or the loss' if last else ''}"
                    raise Entangled(f"{who} uses {elsewhere[leaf]} without holding it or getting it as input")
            if backward:  # which cuDNN refuses for a recurrent layer in eval mode
                propagate(outputs, [torch.ones_like(output) for output in outputs])
                block.module.zero_grad()
        elsewhere |= dict.fromkeys(inputs, f"a result of block {block.name!r}")
        measures.append(Measure(meter.flops, sum(saved.values()), sum(map(_bytes_of, inputs))))
    return measures


def try_loss(
    blocks: Sequence[Block], objective: Objective, precision: Precision, visit: Visitor, batch: MicroBatch
) -> Trial:
    """Which of PyTorch's losses make each term of the loss. Only the last block builds a graph."""
    value = call_chain(blocks[:-1], precision, visit, batch.inputs)
    with visit(blocks[-1].module), WatchingLosses() as watching:
        output = blocks[-1].call(value, precision, TRIAL)
        terms = objective.terms(map_tensors(_in_a_graph, widen(output)), batch.target)
    return Trial(batch.target, {name: watching.calls_under(term) for name, term in terms.items()})


def _in_a_graph(tensor: Tensor) -> Tensor:
    return (
        tensor if tensor.requires_grad or not tensor.is_floating_point() else tensor.detach().requires_grad_().clone()
    )


@torch.no_grad()
def call_chain(blocks: Sequence[Block], precision: Precision, visit: Visitor, value: Any) -> Any:
    for block in blocks:
        with visit(block.module):
            value = block.call(value, precision, TRIAL)
    return value


@contextmanager
def watching_state(model: nn.Module) -> Iterator[list[str]]:
    """On leaving, the list names the modules that changed their saved state inside, and their buffers are put back."""
    tensors = model.state_dict(keep_vars=True)
    versions = {name: tensor._version for name, tensor in tensors.items()}
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers() if name in tensors}
    changed: list[str] = []
    yield changed
    for name, now in model.state_dict(keep_vars=True).items():
        written = name in tensors and (now is not tensors[name] or now._version != versions[name])
        if written or (name in buffers and not _same(now, buffers[name])):  # writes through `.data` leave no version
            owner, _, key = name.rpartition(".")
            changed.append(owner)
            if name in buffers:
                setattr(model.get_submodule(owner), key, tensors[name].detach().copy_(buffers[name]))


def _same(left: Tensor, right: Tensor) -> bool:
    return left.shape == right.shape and bool(((left == right) | ((left != left) & (right != right))).all())


def _bytes_of(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()
