"""A user's PyTorch optimisers in a run: on any layout, in any precision, and with sparse layers that regrow."""

import logging
from collections.abc import Collection, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from regrow.base import optimizer_state
from regrow.base.errors import InputError
from regrow.base.seeding import keeping_generators, seed_all
from regrow.config.schema import Config
from regrow.optim.adapter import Maker, TorchOptimizers, widened
from regrow.optim.norms import flat
from regrow.optim.rounding import draws_for, round_each
from regrow.optim.trial import try_optimizers

log = logging.getLogger("regrow")


class CustomOptimizer:
    """An `Optimizer` that steps one parameter at a time, each with random numbers of its own.

    So a parameter's bits cannot depend on which others its process holds. Optimisers that couple parameters are the
    exception: they step all at once, and need a process that holds them all.
    """

    def __init__(
        self,
        make: Maker,
        trainable: Mapping[str, Tensor],
        regrown: Collection[str],
        config: Config,
        device: torch.device,
    ) -> None:
        """`trainable` is the whole model's, and `regrown` names the values of the layers whose pattern moves."""
        _check_settings(config)
        self._config, self._weights = config, dict(trainable)
        with keeping_generators():
            self._behaviour = try_optimizers(make, trainable, regrown, device)
            seed_all(config.seed, "optimizer")
            self._torch = TorchOptimizers(make, trainable)
        section = config.optimizer
        for key in section.model_dump(exclude_defaults=True, exclude={"name", "lr", "clip_norm", "freeze"}):
            if not any(group.get(key) for _, group in self._torch.groups):
                log.warning("optimizer.%s is left to optimizer.name's function, and none of its groups has it.", key)

    def keep_only(self, names: Collection[str], *, divided: bool) -> None:
        """Keep this process's parameters, once they are on their device. If `divided`, no process has them all."""
        if divided and self._behaviour.couples:
            raise InputError(
                "optimizer.name's optimiser makes one parameter's update depend on others, which stages and "
                "layout.shard_optimizer put in other processes; use plain replicas, or clip with optimizer.clip_norm"
            )
        self._weights = {name: weight for name, weight in self._weights.items() if name in names}
        self._torch.keep_only(names)
        self.load_state_dict(self.state_dict())  # what an optimiser made at once goes to the device too

    def step(self, gradients: Mapping[str, Tensor], step: int, lr: float) -> None:
        self._torch.scale_rates(lr / self._config.optimizer.lr)
        names = [name for name in self._weights if name in gradients]
        for part in [names] if self._behaviour.couples else [[name] for name in names]:
            for name in part:
                self._torch.stand_ins[name].data = widened(self._weights[name])
            seed_all(self._config.seed, "optimizer", step, *part)
            self._torch.step({name: gradients[name] for name in part})
            for name in part:
                self._store(name, step)

    def per_weight(self, name: str) -> dict[str, Tensor]:
        state = self._torch.state(name) if name in self._weights else {}
        tensors = {key: value for key, value in state.items() if isinstance(value, Tensor)}
        return {key: tensor for key, tensor in tensors.items() if tensor.shape == self._weights[name].shape}

    def on_device(self, names: Iterable[str]) -> AbstractContextManager[None]:
        return nullcontext()

    def start_grown(self, name: str, grown: Tensor) -> None:
        if name in self._weights:
            optimizer, stand_in = self._torch.optimizer_of(name), self._torch.stand_ins[name]
            optimizer_state.per_weight_state(optimizer, stand_in)  # refuses state that came after the trial
            self._torch.show([name])
            optimizer_state.start_grown(optimizer, stand_in, grown)

    def resize(self, name: str, kept: Tensor) -> None:
        if name in self._weights:
            # The stand-in still has the old shape.
            state = optimizer_state.per_weight_state(self._torch.optimizer_of(name), self._torch.stand_ins[name])
            self._torch.state(name).update({key: tensor[kept.to(tensor.device)] for key, tensor in state.items()})
            self._torch.stand_ins[name].data = self._weights[name].detach()

    def state_dict(self) -> dict[str, dict[str, Tensor]]:
        return {name: state for name in self._weights if (state := self._torch.saved_state(name))}

    def load_state_dict(self, state: Mapping[str, Mapping[str, Tensor]], *, resumed: bool = True) -> None:
        dropped = False
        for name, weight in self._weights.items():
            self._torch.stand_ins[name].data = weight.detach()
            saved, dtypes = state.get(name), {} if resumed else self._behaviour.dtypes[name]
            if saved and saved.keys() >= dtypes.keys():
                cast = {key: tensor.to(dtypes.get(key, tensor.dtype)) for key, tensor in saved.items()}
                self._torch.load_state(name, cast, self._behaviour.on_host[name])
            elif saved:
                dropped = True
        if dropped:
            log.warning("Some of the saved state is another optimiser's, so its parameters start without it.")

    @torch.no_grad()
    def _store(self, name: str, step: int) -> None:
        """Give the weight its stand-in's new value."""
        weight, stand_in = self._weights[name], self._torch.stand_ins[name]
        if weight.dtype.itemsize == 2 and self._config.precision.stochastic_rounding:
            exact = torch.empty_like(weight, dtype=torch.float32).copy_(stand_in)
            draws = draws_for(weight.numel(), 0, self._config.seed, "rounding", step, name, "weight")
            round_each(flat(weight), flat(exact), draws)
        elif stand_in.data_ptr() != weight.data_ptr():
            weight.copy_(stand_in)
        torch.autograd.graph.increment_version(weight)
        stand_in.data = weight.detach()


def _check_settings(config: Config) -> None:
    precision = config.precision
    for key, used in {
        "layout.offload_optimizer": config.layout.offload_optimizer,
        "precision.first_moment": precision.first_moment != "fp32",
        "precision.second_moment": precision.second_moment != "fp32",
    }.items():
        if used:
            raise InputError(f"{key} is for the built-in optimisers, and yours stores its own state; leave it out")
