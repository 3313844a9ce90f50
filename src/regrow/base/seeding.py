"""Randomness as a function of an address, such as (seed, "dropout", step, block), and never of what ran before."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(*address: int | str) -> int:
    """A 63-bit seed that is the same in every process, on every machine and in every release."""
    digest = hashlib.blake2b("\0".join(map(str, address)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def generator_at(*address: int | str) -> torch.Generator:
    """A CPU generator of its own for this address."""
    return torch.Generator().manual_seed(derive_seed(*address))


def seed_torch(*address: int | str) -> None:
    """Seed PyTorch's global generators. `torch.manual_seed` visits every device, at a hundred times the cost."""
    seed = derive_seed(*address)
    for generator in _torch_generators():
        generator.manual_seed(seed)


def seed_all(*address: int | str) -> None:
    """Seed the global generators of PyTorch, NumPy and `random`, before a call into a user's code."""
    seed = derive_seed(*address)
    for generator in _torch_generators():
        generator.manual_seed(seed)
    np.random.seed(seed >> 31)  # PyTorch reads the low 32 bits, and the same seed would give NumPy the same draws
    random.seed(seed)


@contextmanager
def keeping_generators() -> Iterator[None]:
    """Leave the global generators as they were found."""
    torch_states = [(generator, generator.get_state()) for generator in _torch_generators()]
    numpy_state, python_state = np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        for generator, state in torch_states:
            generator.set_state(state)
        np.random.set_state(numpy_state)
        random.setstate(python_state)


def _torch_generators() -> tuple[torch.Generator, ...]:
    """The CPU's, and that of this process's GPU if it uses one."""
    if torch.cuda.is_initialized():
        return torch.default_generator, torch.cuda.default_generators[torch.cuda.current_device()]
    return (torch.default_generator,)
