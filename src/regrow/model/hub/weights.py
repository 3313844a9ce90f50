"""Putting stored weights into a task's model: a checkpoint's, or those that transformers saved of a pruned model."""

import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

from regrow.base.deferred import defer, is_absent, value_of
from regrow.base.errors import InputError
from regrow.base.lazy_tensors import LazyTensor, LazyTensors, lazy
from regrow.base.wording import listed
from regrow.config.sparsity import SparsitySection
from regrow.model.hub.fused.forward import fuse
from regrow.runs.checkpoint import Checkpoint
from regrow.runs.shipped import Shipped
from regrow.sparse.conversion import weight_of
from regrow.sparse.deferred import defer_layer
from regrow.sparse.layer import check_values
from regrow.sparse.packing import Packed, unpack, without_weights
from regrow.sparse.pattern import Grid
from regrow.sparse.sparsify import sparse_layers
from regrow.sparse.stored import misfit, restore

_MASKED, _SPARSE = ("_orig", "_mask"), (".values", ".positions")


def prunes_anew(sparsity: SparsitySection | None) -> bool:
    """Sparse layers of a pretrained model keep their pattern, unless the recipe asks for a density."""
    return bool(sparsity and (sparsity.density or sparsity.layers))


def load_weights(
    model: nn.Module, checkpoint: Checkpoint, hint: str = "restore it from a copy", *, assign: bool = False
) -> None:
    """Give the model the checkpoint's sparse layers, and then all its weights."""
    if isinstance(checkpoint, Shipped):
        return fill(model, checkpoint, hint)
    restore(model, checkpoint.sparse)
    try:
        load_state(model, checkpoint.model, assign=assign)
    except RuntimeError as error:
        if not misfit(error):  # it lists no fault, as when memory runs out while the tensors are read
            raise
        raise InputError(f"{checkpoint.path} does not fit the model ({misfit(error)}); {hint}") from None


def load_state(model: nn.Module, state: Mapping[str, Tensor], *, strict: bool = True, assign: bool = False) -> None:
    """As `load_state_dict`, but an absent tensor only gets its entry in `state` as its source."""
    entries, own = lazy(state).entries, model.state_dict(keep_vars=True)
    later = dict.fromkeys(name for name in own if name in entries and is_absent(own[name]))
    for name in later:
        if (shape := entries[name].shape) != own[name].shape:
            raise RuntimeError(f"size mismatch:\n{name} has shape {list(shape)}, and not {list(own[name].shape)}")
    at_once = lazy(state).only(name for name in entries if name not in later)
    left = model.load_state_dict(at_once, strict=strict and not later, assign=assign)
    missing = [name for name in left.missing_keys if name not in entries]
    if strict and (missing or left.unexpected_keys):
        fault = f"it has no {listed(missing)}" if missing else f"the model has no {listed(left.unexpected_keys)}"
        raise RuntimeError(f"other names:\n{fault}")
    for name in later:
        defer([own[name]], partial(read_one, entries[name]))
    for name, layer in sparse_layers(model).items():
        prefix = f"{name}." if name else ""
        if f"{prefix}values" in later:
            defer_layer(layer, partial(_read_layer, entries, prefix, layer._grid))


def lazy_state(model: nn.Module) -> LazyTensors:
    """Its state dict, with the values of absent tensors too."""
    state = model.state_dict(keep_vars=True)
    return LazyTensors({name: LazyTensor(t.dtype, t.shape, partial(value_of, t)) for name, t in state.items()})


def read_one(entry: LazyTensor) -> list[Tensor]:
    return [entry.load()]


def _read_layer(entries: Mapping[str, LazyTensor], prefix: str, grid: Grid) -> list[Tensor]:
    positions, values = (entries[prefix + key].load() for key in ("positions", "values"))
    grid.check(positions, len(values), f"{prefix}positions")
    return [positions, values]


def to_be_loaded(checkpoint: Checkpoint) -> AbstractContextManager[None]:
    """For building a model that `load_weights` fills next. That of a shipped folder never has dense weights."""
    return without_weights() if isinstance(checkpoint, Shipped) else nullcontext()


def fill(model: nn.Module, shipped: Shipped, hint: str) -> None:
    """Make a model, which may be on the meta device, the shipped one. A transformers model may lack the head."""
    packed, body = Packed(shipped.model, shipped.sparse, shipped.int8), getattr(model, "base_model_prefix", "")
    if getattr(model, "base_model", None) is model and any(key.startswith(f"{body}.") for key in packed.tensors):
        packed = packed.part(f"{body}.")
    try:
        unpack(model, packed)
    except InputError as error:
        raise InputError(f"{shipped.path} does not fit the model ({error}); {hint}") from None
    if (generation := shipped.files.get("hf/generation_config.json")) and hasattr(model, "generation_config"):
        settings: Any = model.generation_config
        vars(model)["generation_config"] = type(settings).from_dict(json.loads(generation))
    fuse(model)


@dataclass(frozen=True)
class Pruned:
    """Weights in two parts: `tensors` for `from_pretrained`, and the `blocks` of sparse layers for `fill`.

    `torch.nn.utils.prune` stores `weight_orig` and `weight_mask`, and a sparse layer stores `values` and `positions`.
    transformers knows neither pair, and would draw the weight at random.

    Only the model knows a sparse layer's shape, and transformers may rename the layer while it loads. So `tensors`
    has an empty weight of shape `[0, n]` for the layer `blocks[n]`, which transformers reports as of another size.
    """

    tensors: dict[str, Tensor]
    blocks: Sequence[tuple[Tensor, Tensor]]

    @classmethod
    def read(cls, files: Sequence[str]) -> Self | None:
        """The weights in these safetensors files, or None if transformers can read them as they are."""
        keys = set()
        for file in files:
            with safe_open(file, "pt", backend="pread") as opened:
                keys.update(opened.keys())
        masked, sparse = _with_both(keys, *_MASKED), _with_both(keys, *_SPARSE)
        if not (masked or sparse):
            return None
        tensors = {key: tensor for file in files for key, tensor in load_file(file).items()}
        for name in masked:
            original, mask = (tensors.pop(name + ending) for ending in _MASKED)
            tensors[name] = original * mask
        blocks: list[tuple[Tensor, Tensor]] = []
        for name in sparse:
            values, positions = (tensors.pop(name + ending) for ending in _SPARSE)
            tensors[f"{name}.weight"] = values.new_empty(0, len(blocks))
            blocks.append((values, positions))
        return cls(tensors, blocks)

    def fill(self, model: nn.Module, mismatched: Mapping[str, Sequence[int]]) -> set[str]:
        """Give each sparse layer its weight, with zeros, and return their keys. `mismatched` has the stored shapes."""
        filled = set()
        for key, shape in mismatched.items():
            layer = key.removesuffix(".weight")
            if len(shape) == 2 and shape[0] == 0 and f"{layer}.bias" not in mismatched:
                (values, positions), weight = self.blocks[shape[1]], weight_of(model.get_submodule(layer))
                grid = Grid.of(weight.shape, (values.shape[-2], values.shape[-1]))
                grid.check(positions, len(values), f"{layer}.positions")
                check_values(values, len(positions), grid, f"{layer}.values")
                weight.copy_(grid.to_dense(values, positions))
                filled.add(key)
        return filled


def _with_both(keys: Collection[str], first: str, second: str) -> list[str]:
    stems = (key.removesuffix(first) for key in keys if key.endswith(first))
    return sorted(stem for stem in stems if stem + second in keys)
