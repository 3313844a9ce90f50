"""A model as a chain of blocks, and the boundary between two of them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from regrow.base.errors import InputError
from regrow.base.names import matches, require_matches
from regrow.base.pytree import map_tensors
from regrow.base.seeding import seed_all, seed_torch
from regrow.base.serialization import standard_format
from regrow.base.task import BlockLoss, Task
from regrow.optim.precision import Precision

_KNOWN_CODE = ("torch.nn.", "regrow.")
_COLLECTING = "transformers.utils.output_capturing"


@dataclass(frozen=True)
class Block:
    """One link of the chain. `parameters` go by their names in the whole model, so a tied one has a single name."""

    index: int
    name: str
    module: nn.Module
    parameters: Mapping[str, nn.Parameter]
    foreign: bool
    """It runs a user's code, which may draw in backward or from NumPy or `random`. Others skip that slow seeding."""
    losses: Sequence[BlockLoss] = ()
    compiled: Callable[..., Any] | None = None

    def call(self, value: Any, precision: Precision, address: Sequence[int | str]) -> Any:
        """The block's output, which depends on its weights and on these arguments alone."""
        (seed_all if self.foreign else seed_torch)(*address, self.index)
        value = map_tensors(standard_copy, value)
        if self.index == 0:
            value = map_tensors(precision.cast_input, value)
        forward = self.module if self.compiled is None else self.compiled
        with precision.autocast():
            return forward(**value) if self.index == 0 and isinstance(value, Mapping) else forward(value)

    def terms(self, output: Any) -> dict[str, Tensor]:
        """What it adds to the loss. Each name ends in the block's index, so that no two stages have the same."""
        found: dict[str, Tensor] = {}
        for loss in self.losses:
            terms = loss(self.module, widen(output))
            if not isinstance(terms, Mapping) or not all(
                isinstance(t, Tensor) and t.numel() == 1 for t in terms.values()
            ):
                raise InputError(f"Task.block_losses must give block {self.name!r} a dict of tensors of one element")
            for name, term in terms.items():
                key = f"{name}@{self.index}"
                found[key] = found[key] + term if key in found else term
        return found


def widen(output: Any) -> Any:
    """An output with its 16-bit tensors in fp32, in which losses and metrics are computed."""
    return map_tensors(lambda t: t.float() if t.dtype in (torch.bfloat16, torch.float16) else t, output)


def standard_copy(tensor: Tensor) -> Tensor:
    """The one form in which a tensor or its gradient crosses a boundary, whether or not it changes process there.

    Kernels choose their order of additions by strides and alignment. `.contiguous()` would keep both as they are for
    a view into a larger buffer, or where a dimension has size 1.
    """
    return tensor.clone(memory_format=standard_format(tensor)) if tensor.layout == torch.strided else tensor


def cut(value: Any) -> tuple[Any, list[Tensor]]:
    """`value` cut off from the graph that made it, and its tensors, in which backward will leave their gradients."""
    leaves: list[Tensor] = []

    def leaf(tensor: Tensor) -> Tensor:
        leaves.append(tensor.detach().requires_grad_(tensor.requires_grad))
        return leaves[-1]

    return map_tensors(leaf, value), leaves


def blocks_of(task: Task) -> tuple[Block, ...]:
    """The blocks that the task gives, or else the children of a plain `nn.Sequential`, or else the whole model."""
    if task.blocks is not None:
        if not isinstance(task.blocks, Mapping | nn.ModuleDict) or not task.blocks:
            raise InputError("Task.blocks must be an ordered {name: module} with at least one block")
        return _chain(task, dict(task.blocks.items()))
    model = task.model
    hooked = model._forward_hooks or model._forward_pre_hooks
    if type(model).forward is nn.Sequential.forward and model._modules and not hooked:
        return _chain(task, model._modules)  # named_children() would leave out a module's second appearance
    return one_block(task)


def one_block(task: Task) -> tuple[Block, ...]:
    return _chain(task, {"model": task.model})


@contextmanager
def evaluating(model: nn.Module, blocks: Sequence[Block]) -> Iterator[None]:
    """Eval mode and no gradients."""
    roots = [model, *(block.module for block in blocks)]
    with keeping_modes(*roots), torch.no_grad():
        for root in roots:
            root.eval()
        yield


@contextmanager
def keeping_modes(*roots: nn.Module) -> Iterator[None]:
    """Afterwards each of their modules is back in training or eval mode, as it was."""
    modes = {module: module.training for root in roots for module in root.modules()}
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def _chain(task: Task, modules: Mapping[str, Any]) -> tuple[Block, ...]:
    require_matches(task.block_losses, [*map(str, modules)], "Task.block_losses")
    names = {parameter: name for name, parameter in task.model.named_parameters()}
    blocks = []
    for index, (name, module) in enumerate(modules.items()):
        if not isinstance(module, nn.Module):
            raise InputError(f"block {name!r} is a {type(module).__name__}; every block must be an nn.Module")
        for inner_name, parameter in module.named_parameters():
            if parameter not in names:
                raise InputError(
                    f"block {name!r} has a parameter, {inner_name}, that is not in Task.model and so would never be "
                    "saved; build the blocks from the model's own modules"
                )
        parameters = {names[parameter]: parameter for parameter in module.parameters()}
        losses = [loss for pattern, loss in task.block_losses.items() if matches(str(name), pattern)]
        blocks.append(Block(index, str(name), module, parameters, bool(losses) or is_foreign(module), losses))
    return tuple(blocks)


def is_foreign(code: Callable[..., Any]) -> bool:
    """Whether calling it, or going backward through it, may run anything but PyTorch's layers and ours."""
    if not isinstance(code, nn.Module):
        return not str(getattr(code, "__module__", "")).startswith(_KNOWN_CODE)
    return any(not type(part).__module__.startswith(_KNOWN_CODE) or is_hooked(part) for part in code.modules())


def is_hooked(module: nn.Module) -> bool:
    """The hooks by which transformers collects hidden states do not count. They act only in the model's `forward`."""
    after = [hook for hook in module._forward_hooks.values() if getattr(hook, "__module__", "") != _COLLECTING]
    hooks = [after, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks]
    for weight in module.parameters(recurse=False):
        hooks += [weight._backward_hooks or {}, weight._post_accumulate_grad_hooks or {}]
    return any(hooks) or "forward" in vars(module) or bool(nn.modules.module._has_any_global_hook())
