"""The PyTorch optimisers that a user's function makes, stepped and saved by parameter name.

They are given stand-ins for the model's parameters. A stand-in shares its weight's memory, or during a step is an fp32
copy of a 16-bit weight.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from regrow.base.deferred import defer, forget, is_absent, on_demand, placeholder, values_of
from regrow.base.errors import InputError
from regrow.base.wording import listed

Maker = Callable[[Any], Any]
"""From the named parameters to an optimiser, or a list of them."""

# A Python value is saved as a tensor, and its key gets the name of its type after a colon.
_PYTHON_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


class NamedParameters(list[tuple[str, nn.Parameter]]):
    """A list that may also be called, as `model.named_parameters` is."""

    def __call__(self) -> Iterator[tuple[str, nn.Parameter]]:
        return iter(self)


class TorchOptimizers:
    """One call of the user's function, on all of the model's trainable parameters."""

    def __init__(self, make: Maker, parameters: Mapping[str, Tensor]) -> None:
        self.stand_ins = {name: nn.Parameter(_stand_in(parameter)) for name, parameter in parameters.items()}
        for name, stand_in in self.stand_ins.items():
            vars(stand_in).update(vars(parameters[name]))  # some models mark parameters, as with `_no_weight_decay`
        forget(self.stand_ins.values())
        # The function may read any weight, and must find the same on every layout.
        for name in (name for name, parameter in parameters.items() if is_absent(parameter)):
            defer([self.stand_ins[name]], partial(values_of, parameters[name]))
        with on_demand(nn.ParameterList(self.stand_ins.values())):
            made = make(NamedParameters(self.stand_ins.items()))
        forget(self.stand_ins.values())
        self.optimizers: list[torch.optim.Optimizer] = list(made) if isinstance(made, list | tuple) else [made]
        if odd := [type(each).__name__ for each in self.optimizers if not isinstance(each, torch.optim.Optimizer)]:
            raise InputError(f"optimizer.name returned a {odd[0]}; return a torch.optim.Optimizer, or a list of them")

        self.groups = [(optimizer, group) for optimizer in self.optimizers for group in optimizer.param_groups]
        self._rates = [group.get("lr") for _, group in self.groups]
        self._filled = set(range(len(self.groups)))  # the groups that have parameters in them
        self.group_index: dict[str, int] = {}
        names: dict[Tensor, str] = {stand_in: name for name, stand_in in self.stand_ins.items()}
        for index, (_, group) in enumerate(self.groups):
            for parameter in group["params"]:
                if parameter not in names:
                    raise InputError(
                        "optimizer.name gave an optimiser a tensor that is not among its named_parameters; "
                        "use only those"
                    )
                if names[parameter] in self.group_index:
                    raise InputError(f"optimizer.name puts {names[parameter]} in two optimisers or groups; choose one")
                self.group_index[names[parameter]] = index
        if missing := [name for name in parameters if name not in self.group_index]:
            raise InputError(
                f"optimizer.name puts {listed(missing)} in no optimiser; add each to one, or to optimizer.freeze"
            )

    def optimizer_of(self, name: str) -> torch.optim.Optimizer:
        return self.groups[self.group_index[name]][0]

    def keep_only(self, names: Collection[str]) -> None:
        """Free the other parameters and their state."""
        for name in self.stand_ins.keys() - names:
            stand_in = self.stand_ins.pop(name)
            self.optimizer_of(name).state.pop(stand_in, None)
            stand_in.data = stand_in.new_empty(0)

    def scale_rates(self, factor: float) -> None:
        for (_, group), rate in zip(self.groups, self._rates, strict=True):
            if rate is not None:
                group["lr"] = rate * factor

    def step(self, gradients: Mapping[str, Tensor]) -> None:
        """One step of these parameters' optimisers, which are shown no other parameter."""
        self.show(gradients)
        for name, gradient in gradients.items():
            # A copy in the weight's strides, as fused kernels need, which the optimiser is free to keep.
            self.stand_ins[name].grad = torch.empty_like(self.stand_ins[name]).copy_(gradient)
        for optimizer in dict.fromkeys(map(self.optimizer_of, gradients)):
            optimizer.step()
        for name in gradients:
            self.stand_ins[name].grad = None

    def show(self, names: Collection[str]) -> None:
        """Leave only these parameters in the groups."""
        wanted = {self.group_index[name] for name in names}
        changed, self._filled = self._filled | wanted, wanted
        for index in changed:
            group = self.groups[index][1]
            shown = [name for name in names if self.group_index[name] == index]
            group["params"] = [self.stand_ins[name] for name in shown]
            if "param_names" in group:
                group["param_names"] = shown

    def state(self, name: str) -> dict[str, Any]:
        return self.optimizer_of(name).state.get(self.stand_ins[name], {})

    def saved_state(self, name: str) -> dict[str, Tensor]:
        """A parameter's state as tensors alone."""
        saved = {}
        for key, value in self.state(name).items():
            kind = next((kind for kind in _PYTHON_DTYPES if isinstance(value, kind)), None)
            is_tensor = isinstance(value, Tensor) and value.layout == torch.strided
            if not isinstance(key, str) or {".", ":"} & set(key) or not (is_tensor or kind or value is None):
                raise InputError(
                    f"{type(self.optimizer_of(name)).__name__} keeps {key!r} for {name}, a {type(value).__name__}, "
                    "which no checkpoint can hold; keep dense tensors and numbers, under names without dots or colons"
                )
            if is_tensor:
                saved[key] = value.detach()
            elif kind:
                saved[f"{key}:{kind.__name__}"] = torch.tensor(value, dtype=_PYTHON_DTYPES[kind])
            else:
                saved[f"{key}:None"] = torch.tensor(False)
        return saved

    def load_state(self, name: str, saved: Mapping[str, Tensor], on_host: Collection[str]) -> None:
        """Copy what `saved_state` gave. Tensors go to the parameter's device, unless `on_host` has their key."""
        stand_in = self.stand_ins[name]
        state: dict[str, Any] = {}
        for saved_key, tensor in saved.items():
            key, _, kind = saved_key.partition(":")
            if kind:
                state[key] = None if kind == "None" else tensor.item()
            else:
                like = stand_in if tensor.shape == stand_in.shape else tensor
                device = "cpu" if key in on_host else stand_in.device
                state[key] = torch.empty_like(like, dtype=tensor.dtype, device=device).copy_(tensor)
        self.optimizer_of(name).state[stand_in] = state


def _stand_in(parameter: Tensor) -> Tensor:
    if is_absent(parameter):
        return placeholder(parameter.shape, torch.promote_types(parameter.dtype, torch.float32))
    return widened(parameter)


def widened(weight: Tensor) -> Tensor:
    """The weight itself, unless it has 16 bits."""
    return weight.detach().to(torch.promote_types(weight.dtype, torch.float32))
