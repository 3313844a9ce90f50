"""How a trained model is called: its inputs, their names, and the axes whose size is free."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Subset

from regrow.base.errors import InputError
from regrow.base.nest import map_tensors, parts_of, tensors_in
from regrow.base.seeding import generator_at
from regrow.engine.batches import Batches, count_samples
from regrow.engine.task import Task
from regrow.jobs.trained import own_task, trained_module
from regrow.runs.checkpoint import Checkpoint
from regrow.tasks.registry import BUILT_IN_TASKS

BATCH = "batch"
_ROWS = (2, 3)  # a tracer takes a size of 1 for a constant
_TOKENS = 16

Axes = Mapping[tuple[int, int], str]
"""The name of each free axis, by the input's number and the axis's."""


class Flat(nn.Module):
    """A chain of modules as a function from tensors to tensors. They take the places of those in the nest `like`."""

    def __init__(self, chain: Sequence[nn.Module], like: Any) -> None:
        super().__init__()
        self.chain = nn.ModuleList(chain).eval()
        self._form = map_tensors(lambda _: torch.empty(0), like)

    def nested(self, tensors: Sequence[Tensor]) -> Any:
        """The output as the model gives it."""
        given, (first, *rest) = iter(tensors), self.chain
        value = map_tensors(lambda _: next(given).clone(), self._form)  # a model may write to its input
        value = first(**value) if isinstance(value, Mapping) else first(value)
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


def signatures(checkpoint: Checkpoint, *, trust_code: bool) -> list[Signature]:
    """The freest first: with every axis along which the model takes another size, then with the data's own alone."""
    task = checkpoint.config.get("task")
    if task in BUILT_IN_TASKS:
        module = trained_module(checkpoint)
        example, other = map(_made_up(checkpoint, module), _ROWS)
        model, lone = Flat([module], example), ("pixels" if task == "image" else "input_ids", "logits")
    else:
        model, example, other = _from_data(own_task(checkpoint, trust_code=trust_code))
        lone = "input", "output"
    inputs = _names(example, lone[0])
    example, other = tensors_in(example), tensors_in(other)
    outputs = [f"output_{name}" if name in inputs else name for name in _names(model.nested(example), lone[1])]

    found: list[Signature] = []
    for resized in (_shortened(model, example, other), other):
        axes = _free_axes(example, resized, inputs)
        if not found or axes != found[0].axes:
            found.append(Signature(model, inputs, outputs, axes, example, resized))
    return found


def _made_up(checkpoint: Checkpoint, model: Any) -> Callable[[int], Any]:
    """What makes so many rows of input for a built-in task's model, since its data may be gone."""
    draw = partial(torch.randint, generator=generator_at("export"))
    if checkpoint.config["task"] == "image":
        from regrow.tasks.image.classifier import start_of
        from regrow.tasks.image.config import ImageModelSection

        pixels = start_of(ImageModelSection(), checkpoint.files).preprocessing
        assert pixels
        return lambda rows: draw(pixels.white + 1, (rows, *pixels.shape)).float()
    if checkpoint.config["task"] == "language":
        return lambda rows: draw(model.embedding.tokens.num_embeddings, (rows, _TOKENS))
    from regrow.tasks.bert.trained import longest_input

    length, types = min(_TOKENS, longest_input(model)), getattr(model.config, "type_vocab_size", 0)

    def texts(rows: int) -> dict[str, Tensor]:
        padded = torch.ones(rows, length, dtype=torch.int64).tril(length // 2)
        inputs = {"input_ids": draw(model.config.vocab_size, padded.shape), "attention_mask": padded}
        return inputs | ({"token_type_ids": draw(types, padded.shape)} if types > 1 else {})

    return texts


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
    raise InputError(f"the task's model fails on its own data in eval mode ({fault:.300}); mend it, or the data")


def _as_taken(model: nn.Module, tensor: Tensor) -> Tensor:
    """A 16-bit run casts whatever floats its data holds, and its model is now fp32. One in float64 has stayed so."""
    is_double = any(parameter.dtype == torch.float64 for parameter in model.parameters())
    return tensor.float() if tensor.is_floating_point() and not is_double else tensor


def _unlabelled(inputs: Any) -> Any:
    return {key: part for key, part in inputs.items() if key != "labels"} if isinstance(inputs, Mapping) else inputs


def _fault(model: Flat, tensors: Sequence[Tensor]) -> str | None:
    try:
        return None if model(*tensors) else "it returns no tensor"
    except Exception as error:  # a model may refuse its input in any way
        return f"{type(error).__name__}: {error}"


def _names(nest: Any, lone: str, path: tuple[str, ...] = ()) -> list[str]:
    """For each tensor, the keys that lead to it. Where those begin with no word, `lone` comes first."""
    if isinstance(nest, Tensor):
        return ["_".join(path if path and not path[0].isdigit() else (lone, *path))]
    parts = parts_of(nest._asdict() if hasattr(nest, "_asdict") else nest)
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
