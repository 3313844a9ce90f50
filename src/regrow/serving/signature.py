"""How a trained model is called: its inputs, their names, and the axes whose size is free."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Subset

from regrow.base.errors import InputError
from regrow.base.pytree import map_tensors, parts_of, tensors_in
from regrow.base.task import Task
from regrow.data.batches import Batches, count_samples
from regrow.optim.precision import Precision
from regrow.runs.checkpoint import Checkpoint
from regrow.serving.loading import own_task, trained_module
from regrow.tasks.registry import spec_of

BATCH = "batch"
_ROWS = (2, 3)  # a tracer takes a size of 1 for a constant

Axes = Mapping[tuple[int, int], str]
"""The name of each free axis, by the input's number and the axis's."""


class Flat(nn.Module):
    """A chain of modules as a function from tensors to tensors. They take the places of those in the pytree `like`.

    A mapping holds the first module's keywords. With `unpack`, a tuple holds its arguments.
    """

    def __init__(self, chain: Sequence[nn.Module], like: Any, *, unpack: bool = False) -> None:
        super().__init__()
        self._unpack = unpack and isinstance(like, tuple)
        self.chain = nn.ModuleList(chain).eval()
        self._form = map_tensors(lambda _: torch.empty(0), like)

    def nested(self, tensors: Sequence[Tensor]) -> Any:
        """The output as the model gives it."""
        given, (first, *rest) = iter(tensors), self.chain
        value = map_tensors(lambda _: next(given).clone(), self._form)  # a model may write to its input
        value = first(**value) if isinstance(value, Mapping) else first(*value) if self._unpack else first(value)
        for module in rest:
            value = module(value)
        return value

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensors_in(self.nested(tensors)))


@dataclass(frozen=True)
class Signature:
    """`example` and `other` are two sets of inputs, whose shapes differ along all of `axes` and nowhere else."""

    model: Flat
    inputs: list[str]
    outputs: list[str]
    axes: Axes
    example: list[Tensor]
    other: list[Tensor]

    def trials(self, name: str, sizes: Iterable[int]) -> Iterator[tuple[int, list[Tensor], Sequence[Tensor]]]:
        """For each of these sizes of a free axis that the model takes: the size, inputs, and the model's outputs."""
        for size in sizes:
            tensors = list(self.example)
            for index, axis in (place for place in self.axes if self.axes[place] == name):
                tensors[index] = _resized(tensors[index], axis, size)
            try:
                outputs = self.model(*tensors)
            except Exception:  # a model may refuse its input in any way
                continue
            yield size, tensors, outputs


def signatures_of_checkpoint(checkpoint: Checkpoint, *, trust_code: bool) -> list[Signature]:
    if not (serving := spec_of(checkpoint.config.get("task")).serving):
        return _signatures(*_from_data(own_task(checkpoint, trust_code=trust_code)))
    module = trained_module(checkpoint)
    example, other = (serving.example(checkpoint, module, rows) for rows in _ROWS)
    return _signatures(Flat([module], example), example, other, (serving.input_name, "logits"))


def signatures_of_module(module: nn.Module, given: Any) -> list[Signature]:
    """The signatures of a copy in fp32 on the CPU. The first axis of the first tensor in `given` is the batch."""
    tensors = tensors_in(given)
    if not tensors or not tensors[0].ndim or not tensors[0].numel():
        raise InputError("example holds no batch; give a tensor, a tuple of tensors, or a mapping of keywords")
    module = copy.deepcopy(module).cpu()
    Precision(torch.float32, torch.float32).cast_model(module)

    def with_rows(rows: int, tensor: Tensor) -> Tensor:
        tensor = _as_taken(module, tensor.detach().cpu())
        return _resized(tensor, 0, rows) if tensor.shape[:1] == tensors[0].shape[:1] else tensor

    example, other = (map_tensors(partial(with_rows, rows), _unlabelled(given)) for rows in _ROWS)
    model = Flat([module], example, unpack=True)
    if fault := _fault(model, tensors_in(example)) or _fault(model, tensors_in(other)):
        raise InputError(f"the module fails on 2 or 3 rows of example ({fault:.300}); give a batch that it takes")
    return _signatures(model, example, other)


def _resized(tensor: Tensor, axis: int, size: int) -> Tensor:
    """The tensor cut short or repeated to this size along an axis."""
    return tensor.index_select(axis, torch.arange(size) % tensor.shape[axis])


def _signatures(model: Flat, example: Any, other: Any, lone: tuple[str, str] = ("input", "output")) -> list[Signature]:
    """First with every axis free that the model lets vary, then with only those that vary in the data."""
    inputs = _names(example, lone[0])
    example, other = tensors_in(example), tensors_in(other)
    outputs = [f"output_{name}" if name in inputs else name for name in _names(model.nested(example), lone[1])]

    found: list[Signature] = []
    for resized in (_shortened(model, example, other), other):
        axes = _free_axes(example, resized, inputs)
        if not found or axes != found[0].axes:
            found.append(Signature(model, inputs, outputs, axes, example, resized))
    return found


def _from_data(task: Task) -> tuple[Flat, Any, Any]:
    """A user's model and two batches for it: without their labels, and without `Task.blocks`, if it runs so."""
    data, purpose = (task.train, "train") if task.val is None else (task.val, "val")
    samples = count_samples(data, f"Task.{purpose}")
    chosen = Subset(data, [index % samples for index in range(sum(_ROWS))])
    batches = Batches(chosen, task.collate, size=len(chosen), micro=max(_ROWS), shuffle=False, purpose=purpose)
    labelled = [map_tensors(partial(_as_taken, task.model), batches.fetch(0, micro).inputs) for micro in (1, 0)]
    ranks, other_ranks = ([tensor.ndim for tensor in tensors_in(inputs)] for inputs in labelled)
    if not ranks or ranks != other_ranks:
        raise InputError("ONNX needs the same tensors as input in every batch; stack or pad them in Task.collate")
    chains = [[task.model], *([list(task.blocks.values())] if task.blocks else [])]
    for chain, (example, other) in product(chains, [list(map(_unlabelled, labelled)), labelled]):
        model = Flat(chain, example)
        if not (fault := _fault(model, tensors_in(example)) or _fault(model, tensors_in(other))):
            return model, example, other
    raise InputError(f"the task's model fails on its own data in eval mode ({fault:.300}); fix the model or the data")


def _as_taken(model: nn.Module, tensor: Tensor) -> Tensor:
    """Floats as fp32, which the model now is even if it trained in 16 bits. A float64 model's stay as they are."""
    is_double = any(parameter.dtype == torch.float64 for parameter in model.parameters())
    return tensor.float() if tensor.is_floating_point() and not is_double else tensor


def _unlabelled(inputs: Any) -> Any:
    return {key: part for key, part in inputs.items() if key != "labels"} if isinstance(inputs, Mapping) else inputs


def _fault(model: Flat, tensors: Sequence[Tensor]) -> str | None:
    try:
        return None if model(*tensors) else "it returns no tensor"
    except Exception as error:  # a model may refuse its input in any way
        return f"{type(error).__name__}: {error}"


def _names(pytree: Any, lone: str, path: tuple[str, ...] = ()) -> list[str]:
    """For each tensor, the keys that lead to it. Where those begin with no word, `lone` comes first."""
    if isinstance(pytree, Tensor):
        return ["_".join(path if path and not path[0].isdigit() else (lone, *path))]
    parts = parts_of(pytree._asdict() if hasattr(pytree, "_asdict") else pytree)
    return [name for key, part in parts for name in _names(part, lone, (*path, str(key)))]


def _groups(example: Sequence[Tensor], other: Sequence[Tensor]) -> dict[tuple[int, int, int], list[int]]:
    """Inputs that have the same sizes along an axis, as tokens and their mask do, by that axis and both its sizes."""
    groups = defaultdict(list)
    for index, (first, second) in enumerate(zip(example, other, strict=True)):
        for axis, sizes in enumerate(zip(first.shape, second.shape, strict=True)):
            groups[axis, *sizes].append(index)
    return groups


def _shortened(model: Flat, example: Sequence[Tensor], other: list[Tensor]) -> list[Tensor]:
    """`other`, cut along each axis that the model allows. An odd cut comes first: strides and padding turn on it."""
    for (axis, size, other_size), members in _groups(example, other).items():
        for shorter in (size - (size // 4 | 1), size // 2) if size == other_size > 3 else ():  # 1 would broadcast
            cut = [each.narrow(axis, 0, shorter) if index in members else each for index, each in enumerate(other)]
            if not _fault(model, cut):
                other = cut
                break
    return [tensor.contiguous() for tensor in other]


def _free_axes(example: Sequence[Tensor], other: Sequence[Tensor], inputs: Sequence[str]) -> Axes:
    axes: dict[tuple[int, int], str] = {}
    for (axis, *sizes), members in _groups(example, other).items():
        if tuple(sizes) == _ROWS:
            name = BATCH
        elif sizes[0] != sizes[1]:
            is_of_an_image = example[members[0]].ndim == 4 and axis > 1
            name = ("height", "width")[axis - 2] if is_of_an_image else "length"
            name = f"{inputs[members[0]]}_{axis}" if name in axes.values() else name
        else:
            continue
        axes |= {(index, axis): name for index in members}
    return axes
