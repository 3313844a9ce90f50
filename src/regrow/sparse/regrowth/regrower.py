"""Prune and grow in a training loop of your own."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from regrow.base.dtensor import group_of, is_sharded, reshard
from regrow.base.errors import InputError
from regrow.base.group import Group
from regrow.base.optimizer_state import holds, per_weight_state, require_movable_state, start_grown
from regrow.sparse.densities import DISTRIBUTIONS, share_density
from regrow.sparse.layer import SparseLayer, allow_resizing
from regrow.sparse.pattern import is_whole, require_density
from regrow.sparse.pruning.schedule import PruningSchedule, Target
from regrow.sparse.pruning.shrinking import rebuild_ddp, regrowers, shrink, shrink_with
from regrow.sparse.regrowth.averages import Copies, realign
from regrow.sparse.regrowth.rules import Rule, find_rule
from regrow.sparse.regrowth.schedule import RegrowthSchedule
from regrow.sparse.regrowth.update import Regrowth, reads_gradient
from regrow.sparse.sparsify import sparse_layers

log = logging.getLogger("regrow")

# Those of Accelerate and Lightning only pass calls on. Others, such as Lookahead, have state of their own.
_OPTIMIZER_WRAPPERS = ("AcceleratedOptimizer", "LightningOptimizer")


class Regrower:
    """Moves and prunes the connections of sparse layers. Call `step()` once after each `optimizer.step()`.

    Args:
        model: The model, bare, in `DistributedDataParallel`, or after `fully_shard`.
        optimizer: The optimiser, or a list of them. The state of the sparse layers' weights follows those weights.
        total_steps: The optimiser steps in the whole run.
        method: `rigl`, `set` (or `random`), `static`, or a `Rule`.
        every: Steps between regrowths, and between cuts.
        ratio: The share of a layer's blocks that moves when the schedule is at its peak.
        until: The share of the run after which the pattern stays fixed.
        delay: Steps before the first regrowth.
        phase: Where the schedule's cosine starts, in radians.
        period: How many periods of the cosine the schedule runs through.
        pooling: How the gradients in a block make its growth score: `sum`, `avg` or `max`.
        final_density: Prune gradually, from the density that the layers have now to this one.
        prune_until: The share of the run at which it is reached.
        distribution: How it is shared out among the layers: `uniform`, `erk` or `global`.
        seed: Decides the rule's random draws. It must be the same on every rank.
        scaler: Your `GradScaler`, for a rule that needs the true size of the dense gradient. RigL and SET do not.
        process_group: The ranks that train one model. By default those of DDP or FSDP, or else all of them.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        total_steps: int,
        *,
        method: str | Rule = "rigl",
        every: int = 100,
        ratio: float = 0.3,
        until: float = 1.0,
        delay: int = 0,
        phase: float = 0.0,
        period: float = 0.5,
        pooling: str = "sum",
        final_density: float | None = None,
        prune_until: float = 0.5,
        distribution: str = "uniform",
        seed: int = 0,
        scaler: "torch.amp.GradScaler | None" = None,
        process_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        # Random draws follow the layers' names, which wrappers must not change.
        while isinstance(model, DistributedDataParallel) or hasattr(model, "_orig_mod"):
            if isinstance(model, DistributedDataParallel):
                process_group = process_group or model.process_group
            (model,) = model.children()
        self._optimizers = list(map(_unwrapped, optimizer if isinstance(optimizer, Sequence) else [optimizer]))
        self._layers = sparse_layers(model)
        if not self._layers:
            raise InputError("the model has no sparse layer; call regrow.sparsify(model, density) first")
        self._copies = Copies(self._layers)
        self._model = model
        self._scaler = scaler
        self._models = WeakSet([model])  # and the averages that follow it
        reshard(model)
        self._group = Group.of(process_group) if process_group else _group_of(self._layers)
        self._rule = find_rule(method)
        schedule = RegrowthSchedule(total_steps, every, ratio, until, delay, phase, period)
        self._regrowth = Regrowth(self._layers, self._rule, schedule, pooling=pooling, seed=seed, group=self._group)
        if self._rule is not None and not schedule.last_step:
            log.warning("No connection will ever move under %s.", schedule)
        self._pruning: PruningSchedule | None = None
        if final_density is not None:
            targets = _targets(self._layers, final_density, distribution)
            self._pruning = PruningSchedule(targets, total_steps, every, prune_until)
            allow_resizing(self._layers.values())
        # An optimiser that holds no sparse layer may keep any state.
        holders = [each for each in self._optimizers if any(holds(each, x.values) for x in self._layers.values())]
        for each in holders or self._optimizers:
            if self._rule is not None or self._pruning:
                require_movable_state(each)
        self._check_optimizer()
        for each in self._optimizers:
            each.register_step_post_hook(self._after_update)
        regrowers.add(self)
        self._begin(0)

    def step(self) -> dict[str, int]:
        """End a step, and return how many blocks moved in each layer: nothing, unless a regrowth was due.

        A step that `GradScaler` skipped counts, and still cuts, but does not regrow. Every rank calls this.
        """
        due = self._regrowth.due(self._step)
        if due or self._step == 0:
            self._reshard()
            self._check_optimizer()
        self._cut()  # first, or it would take the grown weights, which are 0
        moved = self._regrow() if due else {}
        self._begin(self._step + 1)
        return moved

    def follow(self, averaged_model: nn.Module | Sequence[Tensor]) -> None:
        """Give a copy of the model that averages its weights, such as an `AveragedModel`, every new pattern too.

        Surviving weights keep their averages, and grown ones start at 0. An average may also be a list with a tensor
        for each of the model's parameters, or for each trainable one, such as torch_ema's `shadow_params`.
        """
        if isinstance(averaged_model, nn.Module):
            self._models.add(averaged_model)
        self._reshard()
        if isinstance(averaged_model, nn.Module):
            self._copies.follow(sparse_layers(averaged_model))
        elif isinstance(averaged_model, list | tuple) and all(isinstance(each, Tensor) for each in averaged_model):
            self._copies.follow_tensors(averaged_model, list(self._model.parameters()))
        else:
            raise InputError(
                f"follow got a {type(averaged_model).__name__}; give the module that holds the average, "
                "or its list of tensors"
            )

    @property
    def last_cut(self) -> int:
        """The number of steps after which the layers have their final sizes."""
        return self._pruning.end if self._pruning else 0

    def state_dict(self) -> dict[str, Any]:
        """The steps taken, and the densities from which pruning began. The pattern is in the model's state."""
        if not self._pruning:
            return {"step": self._step}
        return {"step": self._step, "start": {name: target.start for name, target in self._pruning.targets.items()}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Call it after the model's own, which may have changed the layers' sizes."""
        if not is_whole(state.get("step"), least=0):
            raise InputError(f"a Regrower's state is {{'step': steps taken}}, not {state!r:.200}")
        if pruning := self._pruning:
            starts = state.get("start") or self.state_dict()["start"]
            for name in pruning.targets:
                require_density(starts.get(name), f"in the Regrower's state, the start density of layer {name!r}")
            targets = {name: replace(target, start=starts[name]) for name, target in pruning.targets.items()}
            self._pruning = replace(pruning, targets=targets)
            rebuild_ddp(self._layers.values())
        self._begin(state["step"])

    def _cut(self) -> None:
        pruning, t = self._pruning, self._step + 1
        if not (pruning and pruning.due(t)):
            return
        self._reshard()
        kept = {self._layers[name]: indices for name, indices in pruning.kept(self._layers, t, Group()).items()}
        if any(layer._sharded for layer in kept):  # a collective needs the same optimisers, in order, on every rank
            self._pruned(shrink_with(kept, self._optimizers))
        elif kept:
            shrink(kept)

    def _reshard(self) -> None:
        for model in self._models:
            reshard(model)

    def _begin(self, step: int) -> None:
        self._step = step
        self._gradients: dict[str, Tensor] | None = None
        self._loss_scale = 1.0
        self._regrowth.arm(step, micro=self._group.rank)

    def _after_update(self, optimizer: Optimizer, *_: object) -> None:
        """Keep what `zero_grad()` and `scaler.update()` may destroy before `step()`."""
        # GradScaler does not call an optimiser that is to skip, unless it is fused: then it sets `found_inf`.
        if self._rule is None or not self._regrowth.due(self._step) or getattr(optimizer, "found_inf", None):
            return
        self._reshard()
        keep = torch.clone if reads_gradient(self._rule) else _finiteness
        gradients = {name: layer.values.grad for name, layer in self._layers.items() if holds(optimizer, layer.values)}
        if gradients:
            kept = {name: keep(grad.detach()) for name, grad in gradients.items() if grad is not None}
            self._gradients = (self._gradients or {}) | kept
        self._loss_scale = self._scaler.get_scale() if self._scaler else 1.0

    def _regrow(self) -> dict[str, int]:
        if not all(self._group.all_gather_object(self._gradients is not None)):
            log.warning("The regrowth after step %d is skipped: the optimiser made no update.", self._step + 1)
            return {}
        scale = self._loss_scale * self._group.size  # DDP and FSDP average over ranks what growth gradients sum
        moves = self._regrowth.propose(self._step, self._gradients or {}, self._state, scale=scale)
        if moves is None:
            log.warning("The regrowth after step %d is skipped: its scores are not finite.", self._step + 1)
            return {}
        before = {name: self._layers[name]._plan().positions for name in moves}  # a plan has its own copy
        self._regrowth.apply(moves, self._state)
        self._copies.regrown(before)
        for name, move in moves.items():
            layer = self._layers[name]
            grown = torch.searchsorted(layer.positions, move.grown)
            for optimizer in self._optimizers:
                start_grown(optimizer, layer.values, grown)
        return {name: move.moved for name, move in moves.items()}

    def _pruned(self, patterns: Mapping[SparseLayer, Tensor]) -> None:
        """`sparsify` or a cut has shrunk the layers that had these patterns."""
        before = {name: patterns[layer] for name, layer in self._layers.items() if layer in patterns}
        self._copies.regrown(before)
        for name, gradient in (self._gradients or {}).items():
            if name in before and gradient.ndim:
                realign(gradient, before[name], self._layers[name].positions)

    def _state(self, name: str) -> dict[str, Tensor]:
        values = self._layers[name].values
        return {key: state for each in self._optimizers for key, state in per_weight_state(each, values).items()}

    def _check_optimizer(self) -> None:
        for name, layer in self._layers.items():
            holders = sum(holds(optimizer, layer.values) for optimizer in self._optimizers)
            if layer.values.requires_grad and not holders:
                raise InputError(
                    f"the optimiser does not hold the values of sparse layer {name!r}; make it after sparsify "
                    "and fully_shard. If the layer is not to be trained, freeze it; "
                    "if by another optimiser, give a list of them"
                )
            if holders > 1:
                raise InputError(f"{holders} optimisers hold the values of sparse layer {name!r}; give them to one")
            if self._rule is not None or self._pruning:
                self._state(name)


def densities_of(layers: Mapping[str, SparseLayer]) -> dict[str, float]:
    return {name: len(layer.positions) / layer._grid.size for name, layer in layers.items()}


def _finiteness(gradient: Tensor) -> Tensor:
    """0, or NaN if the gradient is not finite. Unlike its largest entry, this needs no care for an empty shard."""
    return gradient.mul(0).sum()


def _group_of(layers: Mapping[str, SparseLayer]) -> Group:
    """The ranks over which FSDP shards the layers, or else all."""
    shards = {name: cast(Any, layer.values) for name, layer in layers.items() if is_sharded(layer.values)}
    by_ranks = {frozenset(values.device_mesh.mesh.flatten().tolist()): name for name, values in shards.items()}
    if len(by_ranks) > 1:
        one, other, *_ = by_ranks.values()
        raise InputError(
            f"sparse layers {one!r} and {other!r} are sharded over different ranks; "
            "give each such part of the model a Regrower of its own"
        )
    return group_of(next(iter(shards.values()))) if shards else Group.of()


def _targets(layers: Mapping[str, SparseLayer], density: float, distribution: str) -> dict[str, Target]:
    """Layers that are frozen while other sparse ones train are not cut."""
    require_density(density, "final_density")
    if distribution not in DISTRIBUTIONS:
        raise InputError(f"distribution is {distribution!r}; choose from {', '.join(DISTRIBUTIONS)}")
    layers = {name: layer for name, layer in layers.items() if layer.values.requires_grad} or layers
    finals = share_density({name: layer._grid.shape for name, layer in layers.items()}, density, distribution)
    return {
        name: Target(layers[name]._grid, start, finals[name], pooled=distribution == "global")
        for name, start in densities_of(layers).items()
    }


def _unwrapped(optimizer: Optimizer) -> Optimizer:
    while any(cls.__name__ in _OPTIMIZER_WRAPPERS for cls in type(optimizer).__mro__):
        optimizer = cast(Any, optimizer).optimizer
    return optimizer
