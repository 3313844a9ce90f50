"""Giving a transformers model its stored weights. In a run, its matrices are left to be read when they are needed.

Only `from_pretrained` knows which stored tensor is which parameter, what is tied, and how to fill the buffers that no
file holds. So it is called as ever, but with a stand-in for each matrix, which has a shape and takes no memory.
Wherever a stand-in ends up, the parameter is deferred to the stored tensor.
"""

import logging
from collections import Counter
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from regrow.base.deferred import defer, is_deferring, settle, tensors_of
from regrow.base.lazy_tensors import LazyTensor, LazyTensors
from regrow.model.hub.weights import Pruned, read_one
from regrow.runs.digests import tensor_digest
from regrow.runs.tensor_file import open_tensors

log = logging.getLogger("regrow")


class Loaded(NamedTuple):
    model: Any
    missing: set[str]
    mismatched: dict[str, Sequence[int]]
    """The stored shapes that are not the model's."""


def from_pretrained(
    outline: Any, config: Any, place: str | None, files: Sequence[str], stored: LazyTensors | None
) -> Loaded:
    """In fp32, from the `files` of a `place` or from `stored` tensors. `outline` is the model on the meta device."""

    def load(tensors: dict[str, Tensor] | None) -> Loaded:
        model, found = type(outline).from_pretrained(
            place if tensors is None else None,
            config=config,
            state_dict=tensors,
            dtype=torch.float32,
            use_safetensors=True,
            use_kernels=False,  # code from the hub, which a resumed run would also lack
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
        return Loaded(model, {*found["missing_keys"]}, {key: shape for key, shape, _ in found["mismatched_keys"]})

    pruned = Pruned.read(files)
    if is_deferring() and (stored or files) and not (pruned or getattr(config, "quantization_config", None)):
        entries = {name: entry for file in files for name, entry in open_tensors(Path(file)).entries.items()}
        stand_ins = _StandIns(stored or LazyTensors(entries), outline)
        loaded = load(stand_ins.tensors)
        if stand_ins.defer_in(loaded.model, {*loaded.missing, *loaded.mismatched}):
            return loaded
        del loaded
        log.info("transformers rearranges this model's weights as it loads them, so each process loads them all.")
    loaded = load(pruned.tensors if pruned else dict(stored) if stored else None)
    for key in pruned.fill(loaded.model, loaded.mismatched) if pruned else ():
        del loaded.mismatched[key]
    for tensor in tensors_of(loaded.model):
        tensor.data = tensor.data.clone()  # it may map the file, at an address that changes a kernel's rounding
    return loaded


class _StandIns:
    """`tensors` is the state dict for `from_pretrained`."""

    def __init__(self, stored: LazyTensors, outline: nn.Module) -> None:
        holders = Counter(parameter for _, parameter in outline.named_parameters(remove_duplicate=False))
        tied = {parameter.shape for parameter, count in holders.items() if count > 1}
        shapes = Counter(entry.shape for entry in stored.entries.values())
        self.tensors: dict[str, Tensor] = {}
        self._entries: dict[int, LazyTensor] = {}
        numbers: dict[str, int] = {}
        for name, entry in stored.entries.items():
            if len(entry.shape) < 2 or not entry.dtype.is_floating_point or not entry.nbytes:
                self.tensors[name] = entry.load()
                continue
            # transformers unties two weights that are stored with different values, so their stand-ins must differ too.
            may_be_tied = entry.shape in tied and shapes[entry.shape] > 1
            number = numbers.setdefault(tensor_digest(entry.load()), len(numbers)) if may_be_tied else 0
            self.tensors[name] = torch.full((), number, dtype=torch.float32, device="cpu").expand(entry.shape)
            self._entries[self.tensors[name].data_ptr()] = entry

    def defer_in(self, model: nn.Module, drawn: Collection[str]) -> bool:
        """False if transformers has computed a tensor from stand-ins, as when it stacks the weights of experts."""
        # A permutation of a stand-in is a view of it, so only the list of what transformers did can tell.
        if any(hasattr(conversion, "operations") for conversion in getattr(model, "_weight_conversions", None) or ()):
            return False
        state = model.state_dict(keep_vars=True)
        new = {state[name] for name in drawn if name in state}
        loaded = {tensor: self._entries.get(tensor.data_ptr()) for tensor in state.values() if tensor not in new}
        for tensor, entry in loaded.items():
            if entry.shape != tensor.shape if entry else tensor.ndim > 1 and tensor.is_floating_point():
                return False
        for tensor, entry in loaded.items():
            if entry:
                defer([tensor], partial(read_one, entry))
        settle(model.buffers())
        return True
