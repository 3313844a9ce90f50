"""The profiling pass before the first step: what each block costs, and whether the blocks are a chain."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from regrow.base.deferred import is_deferred
from regrow.base.pytree import map_tensors, tensors_in
from regrow.data.batches import MicroBatch
from regrow.model.blocks import Block, cut, widen
from regrow.model.denominators import Trial, WatchingLosses, graph_under
from regrow.model.objective import Objective, count_of
from regrow.model.stage import propagate
from regrow.optim.precision import Precision
from regrow.sparse.kernels.plan import Plan, plan_of
from regrow.sparse.sparsify import sparse_layers

_ATTENTION = re.compile(r"_scaled_dot_product_(flash|efficient|cudnn|fused)_attention\w*?(_backward)?")
TRIAL = ("trial",)
Visitor = Callable[[nn.Module], AbstractContextManager[object]]
"""Has a module on the device while it runs."""


@dataclass(frozen=True)
class Measure:
    """A block's cost for one micro-batch, forward and backward. The last block's includes the loss."""

    flops: int
    activation_bytes: int
    input_bytes: int
    returned_bytes: int
    """Of the gradients of its inputs."""
    flops_per_block: Mapping[str, int]
    """By sparse layer, the part of `flops` that each of its active blocks makes."""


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
    measures, value, layers = [], batch.inputs, sparse_layers(model)
    for block in blocks:
        value, inputs = cut(value)
        with visit(block.module), FlopMeter() as meter:
            with saved_bytes([*block.module.parameters(), *block.module.buffers()]) as saved:
                value = block.call(value, precision, TRIAL)
                last = block is blocks[-1]
                outputs = tensors_in(objective.terms(widen(value), batch.target) if last else value)
                outputs += block.terms(value).values()
            own = set(block.parameters.values())
            for leaf in (node.variable for node in graph_under(outputs) if hasattr(node, "variable")):
                if leaf in elsewhere and leaf not in own:
                    who = f"block {block.name!r}{' or the loss' if last else ''}"
                    raise Entangled(f"{who} uses {elsewhere[leaf]} without holding it or getting it as input")
            if backward:  # which cuDNN refuses for a recurrent layer in eval mode
                propagate(outputs, [torch.ones_like(output) for output in outputs])
                block.module.zero_grad()
            # A deferred layer has its plan only during the visit.
            per_block = {
                name: meter.per_block[x._planned] for name, x in layers.items() if x._planned in meter.per_block
            }
        del outputs  # their graph holds the block's weights
        elsewhere |= dict.fromkeys(inputs, f"a result of block {block.name!r}")
        returned = sum(_bytes_of(tensor) for tensor in inputs if tensor.requires_grad)
        measures.append(Measure(meter.flops, sum(saved.values()), sum(map(_bytes_of, inputs)), returned, per_block))
    return measures


def try_loss(
    blocks: Sequence[Block], objective: Objective, precision: Precision, visit: Visitor, batch: MicroBatch
) -> Trial:
    """Which of PyTorch's losses make each term of the loss."""
    value = call_chain(blocks[:-1], precision, visit, batch.inputs)
    with visit(blocks[-1].module), WatchingLosses() as watching:
        output = blocks[-1].call(value, precision, TRIAL)
        terms = objective.terms(map_tensors(_in_a_graph, widen(output)), batch.target)
    calls = {name: watching.calls_under(term) for name, term in terms.items()}
    return Trial(batch.target, count_of(objective.counts(batch), ""), calls)


def _in_a_graph(tensor: Tensor) -> Tensor:
    detached = tensor.is_floating_point() and not tensor.requires_grad
    return tensor.detach().requires_grad_().clone() if detached else tensor


def call_chain(blocks: Sequence[Block], precision: Precision, visit: Visitor, value: Any) -> Any:
    """No block's graph is kept. Each is built all the same, since a model in training may count on that."""
    for block in blocks:
        with visit(block.module):
            value, _ = cut(block.call(value, precision, TRIAL))
    return value


@contextmanager
def watching_state(model: nn.Module) -> Iterator[list[str]]:
    """On leaving, the list names the modules that changed their saved state inside, and their buffers are put back."""
    tensors = model.state_dict(keep_vars=True)
    versions = {name: tensor._version for name, tensor in tensors.items()}
    buffers = {
        name: buffer.clone() for name, buffer in model.named_buffers() if name in tensors and not is_deferred(buffer)
    }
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


class FlopMeter(TorchDispatchMode):
    """Counts matrix products and convolutions by PyTorch's formulas, and sparse layers and attention by our own.

    `FlopCounterMode` also tracks modules, with hooks that some models' backward cannot bear. PyTorch has no formula for
    attention on the CPU, and that of 2.11 raises where queries share their keys' heads.
    """

    def __init__(self) -> None:
        super().__init__()
        self.flops = 0
        self.per_block = Counter[Plan | None]()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else the first operation imports the compiler, which takes seconds

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        operation = func.overloadpacket
        if attention := _ATTENTION.fullmatch(operation.__name__):
            products, (queries, keys) = (4, args[1:3]) if attention[2] else (2, args[:2])
            self.flops += 2 * products * queries.numel() * keys.shape[-2]
        elif operation.__name__ == "_linear_pointwise":
            self.flops += 2 * len(args[0]) * args[1].numel()
        elif operation in flop_registry:
            flops = flop_registry[operation](*args, **(kwargs or {}), out_val=result)
            self.flops += flops
            if "pattern_id" in (names := [each.name for each in func._schema.arguments]):
                plan = plan_of(args[names.index("pattern_id")])
                for part in [*map(plan_of, plan.parts)] or [plan]:
                    self.per_block[part] += flops // len(plan.positions)
        return result


@contextmanager
def saved_bytes(ignored: Iterable[Tensor]) -> Iterator[dict[int, int]]:
    """The size of each piece of memory that autograd saves inside, by its address, apart from that of `ignored`."""
    known = {tensor.untyped_storage().data_ptr() for tensor in ignored if tensor.layout == torch.strided}
    sizes: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided and (storage := tensor.untyped_storage()).data_ptr() not in known:
            sizes[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        yield sizes
