"""Batch norm's running statistics, moved once a step and not once a forward pass.

A norm still normalises over its own micro-batch. Its statistics go to scratch buffers and from there into the step's
metric sums, so the running ones do not depend on which replica saw which micro-batch, or on recomputation.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from regrow.base.errors import InputError
from regrow.model.metric_sums import MetricSums, add, means

_SWAPPED = ("running_mean", "running_var", "num_batches_tracked", "momentum")


class BatchNorms:
    """The batch norms of a model, and its instance norms, which may keep running statistics in the same way."""

    def __init__(self, model: nn.Module) -> None:
        self.modules = {name: module for name, module in model.named_modules() if isinstance(module, _NormBase)}
        self._real: dict[str, list[Any]] = {}
        # The hooks only note what they see, so that a compiled graph can hold them and is the same for every pass.
        self._seen: dict[str, tuple[tuple[Tensor, Tensor, int], ...]] = dict.fromkeys(self.modules, ())

    @contextmanager
    def intercepted(self) -> Iterator[None]:
        """Keep forward passes away from the running statistics."""
        with ExitStack() as hooks:
            for name, norm in self.modules.items():
                before, after = partial(self._before, name), partial(self._after, name)
                hooks.enter_context(norm.register_forward_pre_hook(before, with_kwargs=True))
                hooks.enter_context(norm.register_forward_hook(after, with_kwargs=True, always_call=True))
            yield

    @contextmanager
    def recording(self, sums: MetricSums) -> Iterator[None]:
        """Add the statistics of the forward passes inside to `sums`."""
        self.discard()
        yield
        for name, calls in self._seen.items():
            for mean, variance, count in calls:
                add(sums, {("statistics", name): (torch.stack([mean, variance]).double() * count, count)})
        self.discard()

    def discard(self) -> None:
        """Forget the statistics seen so far, such as those of recomputation."""
        self._seen.update(dict.fromkeys(self._seen, ()))

    def apply(self, total: MetricSums, momentum: float | None = None) -> None:
        """Move the running statistics of the norms that this process holds towards those of the whole step."""
        for name, statistics in means(total, "statistics").items():
            norm: Any = self.modules[name]
            if not norm.running_mean.numel():
                continue
            norm.num_batches_tracked += 1
            own = 1 / norm.num_batches_tracked.double() if norm.momentum is None else norm.momentum
            for running, new in zip((norm.running_mean, norm.running_var), statistics, strict=True):
                running.copy_(running.double().lerp(new, momentum or own))

    def refuse_synchronised(self) -> None:
        """For a layout of several processes."""
        for name, norm in self.modules.items():
            if isinstance(norm, nn.SyncBatchNorm) and norm.training:
                raise InputError(
                    f"{name!r} is a SyncBatchNorm, whose statistics would depend on the layout; use a plain batch "
                    "norm, and raise batch.micro to normalise over more samples"
                )

    def _before(self, name: str, norm: Any, args: tuple[Tensor, ...], kwargs: Mapping[str, Tensor]) -> None:
        if not norm.training:
            return
        if isinstance(norm, nn.SyncBatchNorm) and dist.is_initialized() and dist.get_world_size() > 1:
            self.refuse_synchronised()
        if isinstance(norm, _BatchNorm) and _values_per_channel(norm, args, kwargs) == 1:
            raise InputError(
                f"batch norm {name!r} cannot normalise a micro-batch of one row; set batch.drop_last if that is the "
                "last of an epoch, or else choose a batch.size and batch.micro that leave no row on its own"
            )
        if norm.running_mean is not None and norm.track_running_stats:
            self._real[name] = [getattr(norm, key) for key in _SWAPPED]
            # PyTorch's own forward can do without the counter, and is spared two operations.
            counter = None if type(norm).forward is _BatchNorm.forward else norm.num_batches_tracked.clone()
            # A momentum of 1 overwrites the copies, but a subclass may read them first, as a frozen norm does.
            _swap(norm, [norm.running_mean.clone(), norm.running_var.clone(), counter, 1.0])

    def _after(self, name: str, norm: Any, args: tuple[Tensor, ...], *kwargs_and_output: Any) -> None:
        """Also called when the forward pass raises, which is how recomputation stops early, but then without kwargs."""
        if name not in self._real:
            return
        mean, variance = norm.running_mean, norm.running_var
        _swap(norm, self._real.pop(name))
        if len(kwargs_and_output) == 2:
            self._seen[name] += ((mean, variance, _values_per_channel(norm, args, kwargs_and_output[0])),)


def _swap(norm: nn.Module, values: list[Any]) -> None:
    for key, value in zip(_SWAPPED, values, strict=True):
        setattr(norm, key, value)


def _values_per_channel(norm: _NormBase, args: tuple[Tensor, ...], kwargs: Mapping[str, Tensor]) -> int:
    return (args[0] if args else kwargs["input"]).numel() // norm.num_features
