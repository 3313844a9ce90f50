import random

import numpy as np
import pytest
import torch

from regrow.base.seeding import derive_seed, generator_at, keeping_generators, seed_all, seed_torch


def draw():
    return torch.rand((), dtype=torch.float64).item(), np.random.rand(), random.random()


def test_a_seed_never_changes_between_releases():
    # printf '0\0dropout\x005' | b2sum -l 64
    assert derive_seed(0, "dropout", 5) == int.from_bytes(bytes.fromhex("9ff38fb3030d2c64"), "little") >> 1


def test_addresses_that_read_alike_have_their_own_seeds():
    addresses = [(1, 23), (12, 3), (123,), (23, 1), (1, 23, ""), (1, 2, 3)]
    assert len({derive_seed(*address) % 2**32 for address in addresses}) == len(addresses)


def test_the_global_generator_and_one_of_its_own_draw_as_manual_seed_does():
    torch.default_generator.manual_seed(derive_seed(7, "a"))
    expected = torch.randn(5)
    seed_torch(7, "a")
    assert torch.equal(torch.randn(5), expected)
    assert torch.equal(torch.randn(5, generator=generator_at(7, "a")), expected)


def test_all_three_libraries_follow_the_address_and_draw_apart():
    seed_all(0, 1)
    first = draw()
    seed_all(0, 2)
    second = draw()
    seed_all(0, 1)
    assert draw() == first
    assert len({*first, *second}) == 6


def test_generators_are_left_as_found_even_after_an_error():
    def fail():
        with keeping_generators():
            seed_all("other")
            raise KeyError

    seed_all(3)
    expected = draw()
    seed_all(3)
    with pytest.raises(KeyError):
        fail()
    assert draw() == expected
