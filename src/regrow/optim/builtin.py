"""The optimiser: its state by parameter name, and a step that widens and rounds whatever is stored in 16 bits."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from regrow.base.errors import InputError
from regrow.base.numbers import CPU
from regrow.base.seeding import derive_seed
from regrow.config.optimizer import OptimizerSection
from regrow.config.precision import PrecisionSection
from regrow.optim.algorithms import Operands, Step, is_elementwise, slot_moments, update
from regrow.optim.norms import flat
from regrow.optim.precision import DTYPES
from regrow.optim.rounding import WINDOW, round_into, round_together
from regrow.optim.settings import ParameterSettings

log = logging.getLogger("regrow")

# How many weights are widened at a time. A CPU wants them in its cache, and a GPU wants few launches.
_CPU_BATCH = WINDOW
_GPU_BATCH = 64 * WINDOW


class _Piece(NamedTuple):
    """A run of one parameter's entries: its gradient, and the weight and slots as they are stored."""

    name: str
    start: int
    gradient: Tensor
    stored: dict[str, Tensor]


def bytes_per_weight(section: OptimizerSection, precision: PrecisionSection) -> int:
    """The optimiser's state for one weight."""
    return sum(dtype.itemsize for dtype in _slot_dtypes(section, precision).values())


def _slot_dtypes(section: OptimizerSection, precision: PrecisionSection) -> dict[str, torch.dtype]:
    return {slot: DTYPES[getattr(precision, moment)] for slot, moment in slot_moments(section).items()}


class BuiltinOptimizer:
    """Updates any subset of a model's parameters. A parameter's bits never depend on which others are with it."""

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
        self._slot_dtypes = _slot_dtypes(section, precision)
        self._has_narrow_slots = any(dtype.itemsize == 2 for dtype in self._slot_dtypes.values())
        self._slots: dict[str, dict[str, Tensor]] = {}
        self._updates: dict[str, int] = {}

    @torch.no_grad()
    def step(self, gradients: Mapping[str, Tensor], step: int, lr: float) -> None:
        """Update the parameters that have a gradient, which is fp32 (float64 for float64 weights) and is used up."""
        if not self._offloads:
            self._step(gradients, step, lr)
            return
        for name, gradient in gradients.items():
            with self.fetched([name]):
                self._step({name: gradient}, step, lr)

    @contextmanager
    def fetched(self, names: Iterable[str]) -> Iterator[None]:
        """Have the state of these parameters beside them, if it is offloaded."""
        names = [name for name in names if self._offloads and name in self._parameters]
        homes = {name: self._slots[name] for name in names if name in self._slots}
        for name, slots in homes.items():
            device = self._parameters[name].device
            self._slots[name] = {key: slot.to(device, non_blocking=True) for key, slot in slots.items()}
        yield
        for name in self._slots.keys() & names:
            home = homes.get(name) or self._new_slots(self._parameters[name], on_host=True)
            self._slots[name] = {
                key: home[key].copy_(slot, non_blocking=True) for key, slot in self._slots[name].items()
            }

    def _step(self, gradients: Mapping[str, Tensor], step: int, lr: float) -> None:
        alike: dict[tuple[ParameterSettings, int, torch.dtype], Operands] = {}
        narrow: dict[tuple[ParameterSettings, int, torch.dtype], list[_Piece]] = {}
        for name, gradient in gradients.items():
            weight = self._parameters[name]
            if gradient.stride() != weight.stride():  # the fused kernels walk memory, and would be silently wrong
                gradient = torch.empty_like(weight, dtype=gradient.dtype).copy_(gradient)
            if name not in self._slots:
                self._slots[name] = self._new_slots(weight)
            number = self._updates[name] = self._updates.get(name, 0) + 1
            key = (self._settings[name], number, weight.dtype)
            if self._has_narrow_slots or weight.dtype.itemsize == 2:
                narrow.setdefault(key, []).extend(self._pieces(name, gradient))
                continue
            operands = alike.get(key) or alike.setdefault(key, Operands([], [], []))
            operands.weights.append(weight)
            operands.gradients.append(gradient)
            operands.slots.append(self._slots[name])
        for (settings, number, _), operands in alike.items():
            update(self._section, operands, self._numbers(settings, number, lr))
        for (settings, number, _), pieces in narrow.items():
            for batch in _batches(pieces):
                self._update_widened(batch, step, self._numbers(settings, number, lr))

    def per_weight(self, name: str) -> dict[str, Tensor]:
        """A parameter's live per-weight state, in its shape. Empty before its first update, or if it is not held."""
        return dict(self._slots.get(name, {}))

    def resize(self, name: str, kept: Tensor) -> None:
        """Keep only these rows of a parameter's state, as the parameter has."""
        if state := self._slots.get(name):
            self._slots[name] = self._new_slots(self._parameters[name], on_host=self._offloads)
            for key, tensor in state.items():
                self._slots[name][key].copy_(tensor[kept.to(tensor.device)])

    def state_dict(self) -> dict[str, dict[str, Tensor]]:
        """The live slots, and the number of updates as `step`, of each parameter that has any."""
        if self._offloads:
            torch.accelerator.synchronize()  # the last copies to the host may still be under way
        return {
            name: {**slots, "step": torch.tensor(self._updates[name])} for name, slots in self._slots.items() if slots
        }

    def load_state_dict(self, state: Mapping[str, Mapping[str, Tensor]]) -> None:
        """Replace the state with a copy of this one's part for the parameters held here."""
        self._slots, self._updates = {}, {}
        held = {name: state[name] for name in self._parameters if name in state}
        usable = {name: saved for name, saved in held.items() if saved.keys() >= {*self._slot_dtypes, "step"}}
        if len(usable) < len(held):
            log.warning("The saved state is another optimiser's, so %s starts without it.", self._section.name)
        for name, saved in usable.items():
            self._slots[name] = self._new_slots(self._parameters[name], on_host=self._offloads)
            self._updates[name] = int(saved["step"])
            for key, slot in self._slots[name].items():
                if saved[key].shape != slot.shape:
                    raise InputError(
                        f"the saved {key} of {name} has shape {list(saved[key].shape)}, but the parameter has "
                        f"{list(slot.shape)}; give the model and sparsity that the checkpoint was made with"
                    )
                slot.copy_(saved[key])

    def _new_slots(self, weight: Tensor, *, on_host: bool = False) -> dict[str, Tensor]:
        full, device = torch.promote_types(weight.dtype, torch.float32), CPU if on_host else weight.device
        slots = {
            key: torch.zeros_like(weight, dtype=full if dtype == torch.float32 else dtype, device=device)
            for key, dtype in self._slot_dtypes.items()
        }
        return {key: slot.pin_memory() for key, slot in slots.items()} if on_host else slots

    def _numbers(self, settings: ParameterSettings, number: int, lr: float) -> Step:
        decoupled = self._section.decoupled or self._section.name == "adamw"
        decays = (0.0, settings.weight_decay) if decoupled else (settings.weight_decay, 0.0)
        return Step(number, lr * settings.lr_scale, *decays, settings.l2, settings.trusted)

    def _pieces(self, name: str, gradient: Tensor) -> Iterator[_Piece]:
        gradient = flat(gradient)
        whole = {key: flat(tensor) for key, tensor in {"weight": self._parameters[name], **self._slots[name]}.items()}
        size = gradient.numel()
        length = _batch_size(gradient) if is_elementwise(self._section) else max(size, 1)
        for start in range(0, size, length):
            stored = {key: _piece(tensor, start, length) for key, tensor in whole.items()}
            yield _Piece(name, start, _piece(gradient, start, length), stored)

    def _update_widened(self, batch: list[_Piece], step: int, numbers: Step) -> None:
        """Update in full precision and round back. Each `WINDOW` of a parameter draws its own noise, in any batch."""
        gradients = [piece.gradient for piece in batch]
        stored = {key: [piece.stored[key] for piece in batch] for key in batch[0].stored}
        narrow = [key for key, tensors in stored.items() if tensors[0].dtype != gradients[0].dtype]
        wide = stored | {key: [torch.empty_like(gradient) for gradient in gradients] for key in narrow}
        for key in narrow:
            torch._foreach_copy_(wide[key], stored[key])
        slots: list[Mapping[str, Tensor]] = [
            {key: tensors[index] for key, tensors in wide.items()} for index in range(len(batch))
        ]
        update(self._section, Operands(wide["weight"], gradients, slots), numbers)

        for key in narrow:
            # Moments always round at random: to nearest, a bf16 mean that decays by 0.1% a step would never move.
            if key == "weight" and not self._rounds_weights_at_random:
                torch._foreach_copy_(stored[key], wide[key])
                continue
            draws = [
                derive_seed(self._seed, "rounding", step, piece.name, key, piece.start + offset)
                for piece in batch
                for offset in range(0, piece.gradient.numel(), WINDOW)
            ]
            if _batch_size(gradients[0]) > WINDOW:
                round_together(stored[key], wide[key], draws)
                continue
            (target,), (exact,) = stored[key], wide[key]
            for offset, draw in zip(range(0, len(target), WINDOW), draws, strict=True):
                round_into(_piece(target, offset, WINDOW), _piece(exact, offset, WINDOW).float(), draw)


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


def _piece(vector: Tensor, start: int, length: int) -> Tensor:
    """Most parameters are one piece, and on those a slice costs as much as the arithmetic."""
    return vector if vector.numel() <= length else vector[start : start + length]
