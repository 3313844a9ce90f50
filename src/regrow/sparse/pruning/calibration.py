"""Pruning a model block by block, each on the inputs that the pruned blocks before it give.

A block is never called on its own, since only the model knows what else to pass it. The model is called, the blocks
that are done return at once, and the call ends after the block in hand. Only the last output is kept for each batch,
and earlier blocks return NaN. A trial on the first batch finds the blocks that need more, such as those after a long
skip connection. For them the model runs from its start.
"""

import logging
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from regrow.base.deferred import is_absent, on_demand, present, tensors_of
from regrow.base.errors import InputError
from regrow.base.pytree import map_tensors, tensors_in
from regrow.base.seeding import keeping_generators, seed_all
from regrow.base.wording import listed
from regrow.sparse.deferred import Scratch, defer_layer
from regrow.sparse.layer import SparseLayer
from regrow.sparse.pruning.first_cut import Cut
from regrow.sparse.pruning.one_shot import CALIBRATED, InputStatistics, prune_layer
from regrow.sparse.selection import all_finite

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_BATCHES = "a list of batches, each the model's argument or a mapping of its keywords"

log = logging.getLogger("regrow")


@dataclass(frozen=True)
class Calibration:
    """Batches, and the module that takes them. That may be another one than the model, with the same layers."""

    module: nn.Module
    batches: Sequence[Any]
    scratch: Scratch | None = None
    """Where the pruned blocks wait, if this process is not to hold them all."""


def calibration_for(model: nn.Module, init: str, given: Any) -> Calibration | None:
    """What `sparsify` was given, checked. An iterator is read to its end, since every block needs all the batches."""
    if init not in CALIBRATED:
        if given is not None:
            raise InputError(f"init={init!r} uses no calibration; leave it out, or give init='sparsegpt' or 'wanda'")
        return None
    if isinstance(given, Calibration):
        return given
    if given is None:
        raise InputError(f"init={init!r} needs sample inputs; give calibration, {_BATCHES}")
    if isinstance(given, Tensor | Mapping | str) or not (isinstance(given, Iterable) or hasattr(given, "__getitem__")):
        raise InputError(f"calibration is a {type(given).__name__}; give {_BATCHES}, such as [batch]")
    with keeping_generators():
        batches = list(given)
    if not batches:
        raise InputError(f"calibration is empty, or an iterator that is used up; give {_BATCHES}")
    return Calibration(model, batches)


def calibrated(
    model: nn.Module, cuts: Mapping[nn.Module, Cut], method: str, calibration: Calibration
) -> dict[nn.Module, Cut]:
    """In place of cuts by magnitude, the method's own with as many blocks. The model is not changed."""
    found = dict(cuts)
    # There is nothing to choose in a layer that keeps all, or holds only zeros.
    layers = [
        layer
        for layer, cut in cuts.items()
        if len(cut.positions) < cut.grid.size and (is_absent(cut.values) or cut.values.any())
    ]
    walks = [_Walk(calibration.module, batch, index) for index, batch in enumerate(calibration.batches)]
    unseen = []
    with _evaluating(model, calibration.module), ExitStack() as stack:
        with on_demand(model), ExitStack() as hooks:
            for layer in layers:  # a block that fuses unhooked layers would round otherwise in some of the trials
                hooks.enter_context(layer.register_forward_hook(lambda *_: None))
            blocks = _blocks_of(calibration.module, layers, walks[0].restarted()) if layers else []
        for block in blocks:
            statistics = {layer: InputStatistics(layer, cuts[layer].grid, method) for layer in block.layers}
            with on_demand(model, keep=True):
                for walk in walks:
                    walk.observe(block, statistics)
            for layer in block.layers:
                if cut := _calibrated_cut(layer, cuts[layer], statistics.pop(layer).total):
                    found[layer] = cut
                else:
                    unseen.append(cuts[layer].name or "the model")
            copies = {layer: _sparse_copy(layer, found[layer]) for layer in block.layers}
            for layer, copy in copies.items():
                stack.enter_context(_forwarding(layer, partial(_call_loaded, copy)))
            with on_demand(model, keep=True):
                for walk in walks if block is not blocks[-1] else ():
                    walk.advance(block)
            for layer, copy in copies.items():
                copy._planned = None
                if calibration.scratch and not is_absent(copy.values):
                    make = calibration.scratch.keep(copy.positions, copy.values.detach())
                    found[layer] = Cut.later(copy._name, copy._grid, len(copy.positions), copy.values.dtype, make)
                    defer_layer(copy, make)
    if unseen:
        log.warning("Pruned by magnitude, since the calibration gave them no input but zeros: %s.", listed(unseen, 5))
    return found


def _calibrated_cut(layer: nn.Module, cut: Cut, statistics: Tensor | None) -> Cut | None:
    """None if the layer got no input but zeros."""
    if statistics is None or not statistics.any():
        return None
    if not all_finite(statistics):
        raise InputError(
            f"layer {cut.name!r} gets inputs that are not finite, or too large to square; "
            "look for such values in the calibration batches, and in the layers before it"
        )
    with present(tensors_of(layer)):
        return Cut(cut.name, cut.grid, *prune_layer(layer, cut.grid, len(cut.positions), statistics))


class _Block(NamedTuple):
    module: nn.Module | None
    """The call of the model ends with this module's. None if the layers are called from more than one place."""
    layers: list[nn.Module]
    skips: bool
    """Its inputs follow from the last output alone, so the earlier blocks need not run."""


class _Reached(BaseException):
    """Ends a call of the model. It is no `Exception`, which the model might catch."""


class _Walk:
    """One batch on its way through the blocks."""

    def __init__(self, model: nn.Module, batch: Any, index: int) -> None:
        self._model, self._batch, self._index = model, batch, index
        self._outputs: dict[nn.Module, Any] = {}

    def restarted(self) -> "_Walk":
        return _Walk(self._model, self._batch, self._index)

    def observe(self, block: _Block, statistics: Mapping[nn.Module, InputStatistics]) -> None:
        def note(layer: nn.Module, args: Sequence[Tensor], kwargs: Mapping[str, Tensor]) -> None:
            inputs = next(iter([*args, *kwargs.values()]))
            statistics[layer].add(inputs if isinstance(layer, nn.Conv2d) else _without_padding(inputs, self._batch))

        with ExitStack() as stack:
            for layer in block.layers:
                stack.enter_context(layer.register_forward_pre_hook(note, with_kwargs=True))
            self.run(block.module, skips=block.skips)

    def advance(self, block: _Block) -> None:
        if block.module is not None:
            for output in self.run(block.module, skips=block.skips):
                self.keep(block.module, output)

    def keep(self, module: nn.Module, output: Any) -> None:
        if self._outputs:
            last = next(reversed(self._outputs))
            self._outputs[last] = map_tensors(_forgotten, self._outputs[last])
        self._outputs[module] = output

    def run(self, until: nn.Module | None, *, skips: bool) -> list[Any]:
        """A list of the output of `until`, which is empty if the model never calls it."""
        outputs = []

        def stop(module: nn.Module, args: Any, output: Any) -> None:
            outputs.append(output)
            raise _Reached

        batch = _copy(self._batch)
        seed_all("calibration", self._index)
        with ExitStack() as stack, suppress(_Reached):
            for module, output in self._outputs.items() if skips else ():
                stack.enter_context(_forwarding(module, partial(_copy, output)))
            if until is not None:
                stack.enter_context(until.register_forward_hook(stop, prepend=True))
            try:
                self._model(**batch) if isinstance(batch, Mapping) else self._model(batch)
            except Exception as error:
                error.add_note(
                    f"while calling the model on batch {self._index} of the calibration, which is {_BATCHES}"
                )
                raise
        return outputs


def _blocks_of(model: nn.Module, layers: Sequence[nn.Module], trial: _Walk) -> list[_Block]:
    """The blocks in the order in which the model calls them, and last the layers that the trial does not reach."""
    left = dict.fromkeys(layers)
    holders = {module for module in model.modules() if any(part in left for part in module.modules())}
    calls: Counter[nn.Module] = Counter()
    sums = {}

    def note(module: nn.Module, args: Any, output: Any) -> None:
        calls[module] += 1
        sums[module] = _sums(output)

    with ExitStack() as stack:
        for module in holders:
            stack.enter_context(module.register_forward_hook(note, prepend=True))
        trial.run(None, skips=False)

    blocks, chosen = [], set(_divide(model, holders, calls))
    for module in filter(chosen.__contains__, calls):
        own = [layer for layer in module.modules() if layer in left]
        left = {layer: None for layer in left if layer not in own}
        if calls[module] > 1:
            blocks.append(_Block(None, own, skips=False))
            continue
        outputs = []
        with suppress(Exception):  # the model may refuse a NaN, or miss what a skipped block would have stored
            outputs = trial.run(module, skips=True)
        skips = bool(outputs) and _sums(outputs[0]) == sums[module]
        for output in outputs if skips else trial.run(module, skips=False):
            trial.keep(module, output)
        blocks.append(_Block(module, own, skips))
    return [*blocks, _Block(None, list(left), skips=False)] if left else blocks


def _divide(parent: nn.Module, holders: Collection[nn.Module], called: Collection[nn.Module]) -> Iterator[nn.Module]:
    """The outermost modules that repeat, such as a transformer's layers, and the parts that lie around them."""
    children = [child for child in parent.children() if child in holders]
    if not children:
        yield parent
    kinds = Counter(map(type, children))
    for child in children:
        repeats = kinds[type(child)] > 1
        in_stack = isinstance(parent, nn.ModuleList) or (repeats and isinstance(parent, _CONTAINERS))
        stacks = nn.ModuleList if repeats else _CONTAINERS
        has_stack = any(isinstance(part, stacks) and part in holders for part in child.modules())
        if child in called and not isinstance(child, _CONTAINERS) and (in_stack or not has_stack):
            yield child
        else:
            yield from _divide(child, holders, called)


def _without_padding(inputs: Tensor, batch: Any) -> Tensor:
    """The rows that the batch's `attention_mask` marks, if the inputs have one row for each of its entries."""
    keys = ("attention_mask", "decoder_attention_mask") if isinstance(batch, Mapping) else ()
    real, rows = None, inputs.shape[:-1]
    for mask in (batch.get(key) for key in keys):
        if not isinstance(mask, Tensor) or mask.ndim != 2:
            continue
        for form in (mask, mask.flatten(), mask.T):
            if form.shape == rows:
                real = form != 0 if real is None else real | (form != 0)
                break
    return inputs if real is None else inputs[real.to(inputs.device)]


def _sparse_copy(layer: nn.Module, cut: Cut) -> SparseLayer:
    copy: Any = object.__new__(type(layer))
    vars(copy).update({key: value.copy() if isinstance(value, dict) else value for key, value in vars(layer).items()})
    cut.apply(copy)
    return copy


def _call_loaded(layer: SparseLayer, /, *args: Tensor, **kwargs: Tensor) -> Tensor:
    with present(tensors_of(layer)):
        return layer.forward(*args, **kwargs)


def _copy(value: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A copy, since a model may write to what it is given. As a block's `forward`, it ignores the block's arguments."""
    return map_tensors(Tensor.clone, value)


def _forgotten(tensor: Tensor) -> Tensor:
    """NaN in the tensor's shape, which takes no memory."""
    return tensor.new_full((), math.nan).expand(tensor.shape) if tensor.is_floating_point() else tensor


def _sums(output: Any) -> list[float]:
    """Enough to tell two outputs apart. A mask of infinities may travel with them, so those count as 0."""
    # Lazy logits hold the output layer's weight, which is large and always the same.
    floats = (each for each in tensors_in(output) if each.is_floating_point() and not isinstance(each, nn.Parameter))
    return [float(tensor.nan_to_num(math.nan, 0, 0).sum(dtype=torch.float64)) for tensor in floats]


@contextmanager
def _forwarding(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    own = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        if own is not None:
            vars(module)["forward"] = own


@contextmanager
def _evaluating(*roots: nn.Module) -> Iterator[None]:
    """Eval mode and no gradients, with the modes and the global generators put back afterwards."""
    attention = torch.backends.mha
    with ExitStack() as stack, torch.no_grad(), keeping_generators():
        stack.callback(attention.set_fastpath_enabled, attention.get_fastpath_enabled())
        attention.set_fastpath_enabled(False)  # it would read the weights of layers without calling them
        for module in (module for root in roots for module in root.modules()):
            stack.callback(setattr, module, "training", module.training)
            module.training = False
        yield
