"""Comparing `Task.blocks` with `Task.model`. The blocks are what is trained, and the model is what is exported."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from regrow.base.deferred import on_demand, value_of
from regrow.base.errors import InputError
from regrow.base.pytree import map_tensors, tensors_in
from regrow.base.seeding import generator_at, seed_all
from regrow.model.blocks import Block, evaluating
from regrow.optim.ema import with_values

_HINT = "give blocks whose chain computes just what the model does, or leave Task.blocks out"


def require_same_as_model(model: nn.Module, blocks: Sequence[Block], inputs: Sequence[Any], tolerance: float) -> None:
    """Refuse blocks that fail on one of `inputs`, or whose output is further from the model's than `tolerance`."""
    only_holds_them = type(model).forward is nn.Module.forward and "forward" not in vars(model)
    with evaluating(model, blocks), with_values(_varied_constants(model)), on_demand(model):
        for value in inputs:
            chained, chain_drops = _floats_of(lambda x: _through_blocks(blocks, x), value)
            if only_holds_them:
                continue
            direct, model_drops = _floats_of(lambda x: _through_model(model, x), value)
            # Either may return more than the other, such as a loss beside the logits.
            fewer, more = sorted((chained, direct), key=len)
            for tensor in fewer:
                gap = min((_gap(tensor, other) for other in more if other.numel() == tensor.numel()), default=None)
                if gap is None:
                    shapes = [", ".join(str(list(each.shape)) for each in side) for side in (chained, direct)]
                    raise InputError(f"the chain of Task.blocks gives {shapes[0]}, and Task.model {shapes[1]}; {_HINT}")
                if gap > tolerance:
                    raise InputError(
                        f"the chain of Task.blocks gives another output than Task.model does, {gap:.2g} of its size "
                        f"away{_left_out(model, blocks)}; {_HINT}"
                    )
            if chain_drops != model_drops:
                raise InputError(
                    f"the chain of Task.blocks has dropout at the rates {chain_drops}, and Task.model at "
                    f"{model_drops}; {_HINT}"
                )


class _NotingDropout(TorchFunctionMode):
    """In eval mode dropout changes no output, but it is called all the same."""

    def __init__(self) -> None:
        super().__init__()
        self.rates: set[float] = set()

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if "dropout" in getattr(func, "__name__", "") and (rate := (kwargs or {}).get("p")):
            self.rates.add(rate)
        return func(*args, **(kwargs or {}))


def _floats_of(call: Callable[[Any], Any], value: Any) -> tuple[list[Tensor], list[float]]:
    """The floating-point outputs, and the rates of the dropout on the way to them."""
    seed_all("chain")  # a model that draws in eval mode then draws the same on both sides
    with _NotingDropout() as dropout:
        outputs = tensors_in(call(map_tensors(Tensor.clone, value)))
    return [tensor.to_dense() for tensor in outputs if tensor.is_floating_point()], sorted(dropout.rates)


def _through_blocks(blocks: Sequence[Block], value: Any) -> Any:
    for before, block in zip([None, *blocks], blocks, strict=False):
        try:
            value = block.module(**value) if before is None and isinstance(value, Mapping) else block.module(value)
        except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
            source = "the input" if before is None else f"what block {before.name!r} returns"
            raise InputError(
                f"block {block.name!r} ({type(block.module).__name__}) fails on {source}, a {type(value).__name__} "
                f"({type(error).__name__}: {error}). A block gets only what the one before it returns, so wrap a layer "
                "that needs more, such as a mask or positions, in a module that takes and returns them all"
            ) from error
    return value


def _through_model(model: nn.Module, value: Any) -> Any:
    """The first block takes the input as one argument or as keywords. The model may take a tuple's parts instead."""
    calls: list[tuple[Sequence[Any], Mapping[str, Any]]] = [([value], {})]
    if isinstance(value, Mapping):
        calls = [((), value), ((), {key: part for key, part in value.items() if key != "labels"})]
    elif isinstance(value, tuple | list):
        calls.append((value, {}))
    for args, kwargs in calls:
        try:
            return model(*args, **kwargs)
        except (AttributeError, TypeError) as error:
            fault = error
    raise InputError(f"Task.model does not take the input that its first block takes ({fault}); {_HINT}") from fault


def _gap(ours: Tensor, theirs: Tensor) -> float:
    """The distance between two outputs, over their size. What a mask has made infinite is left out of the size."""
    ours, theirs = ours.flatten().double(), theirs.flatten().double()
    finite = ours.isfinite() & theirs.isfinite()
    if not ours[~finite].nan_to_num().equal(theirs[~finite].nan_to_num()):
        return 1.0
    ours, theirs = ours[finite], theirs[finite]
    return 0.0 if ours.equal(theirs) else float((ours - theirs).norm() / max(ours.norm(), theirs.norm()))


def _left_out(model: nn.Module, blocks: Sequence[Block]) -> str:
    held = {name for block in blocks for name in block.parameters}
    return next((f", and no block holds {name}" for name, _ in model.named_parameters() if name not in held), "")


def _varied_constants(model: nn.Module) -> dict[Tensor, Tensor]:
    """Random values for the constant parameters. A new norm or a layer of zeros would hide a fault until it learns."""
    generator = generator_at("chain")
    varied: dict[Tensor, Tensor] = {}
    for parameter in model.parameters():
        value = value_of(parameter)
        if value.is_floating_point() and value.numel() and torch.equal(*value.aminmax()):
            varied[parameter] = value + torch.rand(value.shape, generator=generator).to(value) / 8
    return varied
