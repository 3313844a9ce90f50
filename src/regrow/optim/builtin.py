"""The built-in optimisers: state by parameter name, and a step that widens and rounds what is stored in 16 bits."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from regrow.base.errors import InputError
from regrow.base.numbers import CPU
from regrow.config.optimizer import OptimizerSection
from regrow.config.precision import PrecisionSection
from regrow.optim import native
from regrow.optim.algorithms import Operands, Step, is_elementwise, moments_of, update
from regrow.optim.norms import flat
from regrow.optim.precision import DTYPES
from regrow.optim.rounding import WINDOW, draws_for, noise_for, piece_of, round_each, round_together
from regrow.optim.settings import ParameterSettings

log = logging.getLogger("regrow")

# How many weights are widened at a time. A CPU wants them in its cache, and a GPU wants few launches.
_CPU_BATCH = WINDOW
_GPU_BATCH = 64 * WINDOW


class _Piece(NamedTuple):
    """A run of one parameter's entries: its gradient, and the weight and its state as they are stored."""

    name: str
    start: int
    gradient: Tensor
    stored: dict[str, Tensor]


def bytes_per_weight(section: OptimizerSection, precision: PrecisionSection) -> int:
    """The optimiser's state for one weight. A user's optimiser is taken to keep as much as Adam."""
    return 8 if section.is_custom else sum(dtype.itemsize for dtype in _state_dtypes(section, precision).values())


def _state_dtypes(section: OptimizerSection, precision: PrecisionSection) -> dict[str, torch.dtype]:
    return {key: DTYPES[getattr(precision, moment)] for key, moment in moments_of(section).items()}


class BuiltinOptimizer:
    """An `Optimizer` for any of a model's parameters. A parameter's bits never depend on which others are with it."""

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        settings: Mapping[str, ParameterSettings],
        section: OptimizerSection,
        precision: PrecisionSection,
        seed: int,
        *,
        offload: bool = False,
    ) -> None:
        """No parameter may have gaps. With `offload`, state lies in pinned host memory between updates on a GPU."""
        for name, parameter in parameters.items():
            if not parameter.is_floating_point():
                raise InputError(
                    f"{name} is {parameter.dtype}, which no optimiser here takes; store it as real numbers"
                )
        self._parameters = dict(parameters)
        self._settings = settings
        self._section = section
        self._seed = seed
        self._offloads = offload and not all(parameter.is_cpu for parameter in parameters.values())
        self._rounds_weights_at_random = precision.stochastic_rounding
        self._state_dtypes = _state_dtypes(section, precision)
        self._has_narrow_state = any(dtype.itemsize == 2 for dtype in self._state_dtypes.values())
        self._state: dict[str, dict[str, Tensor]] = {}
        self._updates: dict[str, int] = {}

    @torch.no_grad()
    def step(self, gradients: Mapping[str, Tensor], step: int, lr: float) -> None:
        if not self._offloads:
            self._step(gradients, step, lr)
            return
        for name, gradient in gradients.items():
            with self.on_device([name]):
                self._step({name: gradient}, step, lr)

    @contextmanager
    def on_device(self, names: Iterable[str]) -> Iterator[None]:
        names = [name for name in names if self._offloads and name in self._parameters]
        homes = {name: self._state[name] for name in names if name in self._state}
        for name, tensors in homes.items():
            device = self._parameters[name].device
            self._state[name] = {key: tensor.to(device, non_blocking=True) for key, tensor in tensors.items()}
        yield
        for name in self._state.keys() & names:
            home = homes.get(name) or self._new_state(self._parameters[name], on_host=True)
            self._state[name] = {
                key: home[key].copy_(tensor, non_blocking=True) for key, tensor in self._state[name].items()
            }

    def _step(self, gradients: Mapping[str, Tensor], step: int, lr: float) -> None:
        alike: dict[tuple[ParameterSettings, int, torch.dtype], Operands] = defaultdict(lambda: defaultdict(list))
        narrow: dict[tuple[ParameterSettings, int, torch.dtype], list[_Piece]] = {}
        for name, gradient in gradients.items():
            weight = self._parameters[name]
            if gradient.stride() != weight.stride():  # the fused kernels walk memory, and would be silently wrong
                gradient = torch.empty_like(weight, dtype=gradient.dtype).copy_(gradient)
            if name not in self._state:
                self._state[name] = self._new_state(weight)
            number = self._updates[name] = self._updates.get(name, 0) + 1
            key = (self._settings[name], number, weight.dtype)
            if self._has_narrow_state or weight.dtype.itemsize == 2:
                narrow.setdefault(key, []).extend(self._pieces(name, gradient))
                continue
            operands = alike[key]
            operands["weight"].append(weight)
            operands["gradient"].append(gradient)
            for kind, tensor in self._state[name].items():
                operands[kind].append(tensor)
        for (settings, number, _), operands in alike.items():
            update(self._section, operands, self._numbers(settings, number, lr))
        for (settings, number, _), pieces in narrow.items():
            for batch in _batches(pieces):
                fused = native.has_kernel(self._section, batch[0].gradient)
                (self._update_fused if fused else self._update_widened)(
                    batch, step, self._numbers(settings, number, lr)
                )

    def per_weight(self, name: str) -> dict[str, Tensor]:
        return dict(self._state.get(name, {}))

    def start_grown(self, name: str, grown: Tensor) -> None:
        """All the state of a new weight starts at 0."""

    def resize(self, name: str, kept: Tensor) -> None:
        if state := self._state.get(name):
            self._state[name] = self._new_state(self._parameters[name], on_host=self._offloads)
            for key, tensor in state.items():
                self._state[name][key].copy_(tensor[kept.to(tensor.device)])

    def state_dict(self) -> dict[str, dict[str, Tensor]]:
        """A parameter's state includes its number of updates, as `step`."""
        if self._offloads:
            torch.accelerator.synchronize()  # the last copies to the host may still be under way
        return {
            name: {**tensors, "step": torch.tensor(self._updates[name])}
            for name, tensors in self._state.items()
            if tensors
        }

    def load_state_dict(self, state: Mapping[str, Mapping[str, Tensor]], *, resumed: bool = True) -> None:
        self._state, self._updates = {}, {}
        held = {name: state[name] for name in self._parameters if name in state}
        usable = {name: saved for name, saved in held.items() if saved.keys() >= {*self._state_dtypes, "step"}}
        if len(usable) < len(held):
            log.warning("The saved state is another optimiser's, so %s starts without it.", self._section.name)
        for name, saved in usable.items():
            self._state[name] = self._new_state(self._parameters[name], on_host=self._offloads)
            self._updates[name] = int(saved["step"])
            for key, tensor in self._state[name].items():
                if (stored := saved[key]).shape != tensor.shape:  # each lookup may read it anew
                    raise InputError(
                        f"the saved {key} of {name} has shape {list(stored.shape)}, but the parameter has "
                        f"{list(tensor.shape)}; give the model and sparsity that the checkpoint was made with"
                    )
                tensor.copy_(stored)

    def _new_state(self, weight: Tensor, *, on_host: bool = False) -> dict[str, Tensor]:
        full, device = torch.promote_types(weight.dtype, torch.float32), CPU if on_host else weight.device
        tensors = {
            key: torch.zeros_like(weight, dtype=full if dtype == torch.float32 else dtype, device=device)
            for key, dtype in self._state_dtypes.items()
        }
        return {key: tensor.pin_memory() for key, tensor in tensors.items()} if on_host else tensors

    def _numbers(self, settings: ParameterSettings, number: int, lr: float) -> Step:
        decoupled = self._section.decoupled or self._section.name == "adamw"
        decays = (0.0, settings.weight_decay) if decoupled else (settings.weight_decay, 0.0)
        return Step(number, lr * settings.lr_scale, *decays, settings.l2, settings.trusted)

    def _pieces(self, name: str, gradient: Tensor) -> Iterator[_Piece]:
        gradient = flat(gradient)
        whole = {key: flat(tensor) for key, tensor in {"weight": self._parameters[name], **self._state[name]}.items()}
        size = gradient.numel()
        length = _batch_size(gradient) if is_elementwise(self._section) else max(size, 1)
        for start in range(0, size, length):
            stored = {key: piece_of(tensor, start, length) for key, tensor in whole.items()}
            yield _Piece(name, start, piece_of(gradient, start, length), stored)

    def _rounds_at_random(self, key: str) -> bool:
        """Moments always do: to nearest, a bf16 mean that decays by 0.1% a step would never move."""
        return key != "weight" or self._rounds_weights_at_random

    def _draws(self, piece: _Piece, key: str, step: int) -> list[int]:
        return draws_for(len(piece.gradient), piece.start, self._seed, "rounding", step, piece.name, key)

    def _update_fused(self, batch: list[_Piece], step: int, numbers: Step) -> None:
        for piece in batch:
            noise = {
                key: noise_for(stored, len(stored), *self._draws(piece, key, step))
                for key, stored in piece.stored.items()
                if stored.dtype.itemsize == 2 and self._rounds_at_random(key)
            }
            native.adam(self._section, numbers, piece.gradient, piece.stored, noise)

    def _update_widened(self, batch: list[_Piece], step: int, numbers: Step) -> None:
        """Update in full precision and round back. Each `WINDOW` of a parameter draws its own noise, in any batch."""
        gradients = [piece.gradient for piece in batch]
        stored = {key: [piece.stored[key] for piece in batch] for key in batch[0].stored}
        narrow = [key for key, tensors in stored.items() if tensors[0].dtype != gradients[0].dtype]
        wide = stored | {key: [torch.empty_like(gradient) for gradient in gradients] for key in narrow}
        for key in narrow:
            torch._foreach_copy_(wide[key], stored[key])
        update(self._section, wide | {"gradient": gradients}, numbers)

        for key in narrow:
            if not self._rounds_at_random(key):
                torch._foreach_copy_(stored[key], wide[key])
                continue
            draws = [draw for piece in batch for draw in self._draws(piece, key, step)]
            if _batch_size(gradients[0]) > WINDOW:
                round_together(stored[key], wide[key], draws)
            else:
                round_each(stored[key][0], wide[key][0], draws)


def _batch_size(gradient: Tensor) -> int:
    return _CPU_BATCH if gradient.is_cpu else _GPU_BATCH


def _batches(pieces: list[_Piece]) -> Iterator[list[_Piece]]:
    """Runs of pieces to update together. A CPU has no launches to save, and takes each on its own."""
    batch: list[_Piece] = []
    entries = 0
    for piece in pieces:
        limit, size = _batch_size(piece.gradient), piece.gradient.numel()
        if batch and (limit == WINDOW or entries + size > limit):
            yield batch
            batch, entries = [], 0
        batch.append(piece)
        entries += size
    if batch:
        yield batch
