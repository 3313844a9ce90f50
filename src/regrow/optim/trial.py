"""A few steps of a user's optimisers on copies of a few parameters, to find out before the run how they behave."""

import inspect
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from regrow.base.deferred import value_of
from regrow.base.errors import InputError
from regrow.base.optimizer_state import per_weight_state, require_movable_state
from regrow.base.seeding import generator_at, seed_all
from regrow.optim.adapter import Maker, TorchOptimizers, widened

# The scale of each trial step's gradients. The large one reveals an optimiser that clips.
_SIZES = (1.0, 1e3, 1e-2)


@dataclass(frozen=True)
class Behaviour:
    couples: bool
    """Whether one parameter's update depends on other parameters, so that all must be stepped together."""
    dtypes: Mapping[str, Mapping[str, torch.dtype]]
    """By parameter, the keys that its saved state can be expected to have, with their dtypes."""
    on_host: Mapping[str, Collection[str]]
    """By parameter, the keys of the tensors that stay on the CPU, such as Adam's `step`."""


def try_optimizers(
    make: Maker, parameters: Mapping[str, Tensor], regrown: Collection[str], device: torch.device
) -> Behaviour:
    """Refuses optimisers that no run could use. `regrown` names the values of the layers whose pattern moves."""

    def fresh() -> TorchOptimizers:
        seed_all("trial")
        return TorchOptimizers(make, parameters)

    together = fresh()
    for optimizer in together.optimizers:
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        if closure and closure.default is closure.empty:
            raise InputError(
                f"{type(optimizer).__name__} needs a closure to compute the loss again, and a step has only one "
                "gradient; choose an optimiser whose step() takes no argument"
            )
    for name in regrown:
        require_movable_state(together.optimizer_of(name))

    # The two smallest of each kind stand for the rest.
    kinds = {name: (together.group_index[name], p.ndim, p.dtype, name in regrown) for name, p in parameters.items()}
    by_kind: dict[object, list[str]] = {}
    for name in sorted(parameters, key=lambda name: parameters[name].numel()):
        by_kind.setdefault(kinds[name], []).append(name)
    tried = [
        name for name in sorted(parameters, key=together.group_index.__getitem__) if name in by_kind[kinds[name]][:2]
    ]
    weights = {name: widened(value_of(parameters[name])).to(device) for name in tried}

    _start(together, weights)
    _run(together, range(len(_SIZES) - 1))
    saved = {name: together.saved_state(name) for name in tried}
    on_host = {
        name: {key for key, value in together.state(name).items() if isinstance(value, Tensor) and value.is_cpu}
        for name in tried
    }
    for name in filter(regrown.__contains__, tried):
        per_weight_state(together.optimizer_of(name), together.stand_ins[name])

    resumed = _start(fresh(), together.stand_ins)
    for name in tried:
        resumed.load_state(name, saved[name], on_host[name])
    for optimizers in (together, resumed):
        _run(optimizers, range(len(_SIZES) - 1, len(_SIZES)))
    if differing := _first_difference(together, resumed):
        raise _state_elsewhere(together.optimizer_of(differing), "outside optimizer.state")
    del resumed

    apart = _start(fresh(), weights)
    _run(apart, range(len(_SIZES)), apart=True)
    example = {name: by_kind[kind][0] for name, kind in kinds.items()}
    return Behaviour(
        couples=_first_difference(together, apart) is not None,
        dtypes={name: {key: tensor.dtype for key, tensor in saved[like].items()} for name, like in example.items()},
        on_host={name: on_host[like] for name, like in example.items()},
    )


def _start(optimizers: TorchOptimizers, weights: Mapping[str, Tensor]) -> TorchOptimizers:
    optimizers.keep_only(weights)
    optimizers.stand_ins = {name: optimizers.stand_ins[name] for name in weights}
    for name, stand_in in optimizers.stand_ins.items():
        stand_in.data = weights[name].detach().clone()
        if state := optimizers.saved_state(name):  # Adagrad makes its state at once, where the parameter then was
            optimizers.load_state(name, state, [key for key, tensor in state.items() if not tensor.ndim])
    return optimizers


def _run(optimizers: TorchOptimizers, steps: range, *, apart: bool = False) -> None:
    for step in steps:
        gradients = {
            name: torch.randn(stand_in.shape, generator=generator_at("trial", step, name)) * _SIZES[step]
            for name, stand_in in optimizers.stand_ins.items()
        }
        before = [_settings_of(group) for _, group in optimizers.groups]
        seed_all("trial", step)
        for part in [{name: gradient} for name, gradient in gradients.items()] if apart else [gradients]:
            optimizers.step(part)
        for (optimizer, group), settings in zip(optimizers.groups, before, strict=True):
            if changed := [key for key, value in _settings_of(group).items() if settings.get(key) != value]:
                raise _state_elsewhere(optimizer, f"in its groups ({changed[0]!r})")


def _settings_of(group: Mapping[str, object]) -> dict[str, str]:
    return {key: repr(value) for key, value in group.items() if key not in ("params", "param_names")}


def _first_difference(one: TorchOptimizers, other: TorchOptimizers) -> str | None:
    pairs = ((name, weight, other.stand_ins[name]) for name, weight in one.stand_ins.items())
    return next((name for name, a, b in pairs if not torch.allclose(a, b, rtol=0, atol=0, equal_nan=True)), None)


def _state_elsewhere(optimizer: torch.optim.Optimizer, where: str) -> InputError:
    return InputError(
        f"{type(optimizer).__name__} keeps state {where}, which a resumed run would lose; keep all of it in "
        "self.state[parameter], and draw random numbers from the global generators"
    )
