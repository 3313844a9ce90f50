import weakref
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from regrow.base.group import Group
from regrow.config.layout import LayoutSection
from regrow.distributed.gradient_sums import GradientSums
from regrow.distributed.launch.start import run_on_layout
from regrow.distributed.topology import Topology

MICRO_COUNTS = (7, 1, 0, 2, 3, 8, 13, 5)
TRANSPORTS = {  # whether two ranks share memory
    "one host": lambda one, other: True,
    "two hosts, in pieces": lambda one, other: one // 2 == other // 2,
    "four hosts": lambda one, other: False,
}


def weights():
    return {
        "matrix": torch.zeros(37, 11),
        ("tied", 1): torch.zeros(11, 37).t(),
        "conv": torch.zeros(4, 3, 2, 2).contiguous(memory_format=torch.channels_last),
        "half": torch.zeros(130, dtype=torch.bfloat16),
        "double": torch.zeros(21, dtype=torch.float64),
        "scalar": torch.zeros(()),
        "nothing in it": torch.zeros(0, 3),
        "sometimes": torch.zeros(50),
        "minus zero": torch.zeros(40),
        "never": torch.zeros(5),
    }


def gradient(key, micro, count):
    """Of very different sizes, so that another order of additions gives other bits."""
    if key == "never" or (key == "sometimes" and micro % 3 != 2) or (key == "minus zero" and micro != count - 1):
        return None
    like = weights()[key]
    if key == "minus zero":
        return -like
    generator = torch.Generator().manual_seed(1000 * count + 20 * micro + list(weights()).index(key))
    values = torch.randn(like.shape, generator=generator, dtype=torch.float64)
    return (values * 10 ** (3 * torch.rand(like.shape, generator=generator))).to(like.dtype)


def pairwise_sum(terms):
    """The tree, level by level."""
    while len(terms) > 1:
        pairs = zip(terms[::2], [*terms[1::2], None], strict=False)
        terms = [a if b is None else b if a is None else a + b for a, b in pairs]
    return terms[0] if terms else None


def expected_sums(count):
    sums = {}
    for key in weights():
        terms = [gradient(key, micro, count) for micro in range(count)]
        sums[key] = pairwise_sum([term if term is None or key == "double" else term.float() for term in terms])
    return {key: total for key, total in sums.items() if total is not None}


def owners_among(replicas):
    """With four replicas, the last owns nothing."""
    return {key: (index + 1) % min(replicas, 3) for index, key in enumerate(weights())}


def run_steps(group, exact, sharded):
    """One `GradientSums` through steps of different lengths: each sum with its strides."""
    sums = GradientSums(weights(), group, exact=exact, owners=owners_among(group.size) if sharded else None)
    results = {}
    for count in MICRO_COUNTS:
        share = Topology(replicas=group).share(count)
        sums.begin(share, count)
        for micro in share:
            for key in weights():
                if (term := gradient(key, micro, count)) is not None:
                    sums.add(key, micro, term)
        results[count] = {key: (total.clone(), total.stride()) for key, total in sums.finish().items()}
    return results


def every_setting(topology, transport):
    results, me = {}, topology.world.rank
    reached = {rank: channel for rank, channel in topology.world.channels.items() if TRANSPORTS[transport](me, rank)}
    for replicas in (1, 2, 3, 4):
        first = 4 - replicas  # so that a rank in the group is not the rank in the world
        handle = dist.new_group(list(range(first, 4)))
        if topology.world.rank >= first:
            channels = {rank - first: channel for rank, channel in reached.items() if rank >= first}
            group = replace(Group.of(handle), channels=channels)
            for exact in (True, False):
                for sharded in (True, False):
                    results[replicas, exact, sharded] = group.all_gather_object(run_steps(group, exact, sharded))
    return topology.world.broadcast(results, root=3)


@cache
def results_over(transport):
    def job(topology):
        small_pieces = mock.patch("regrow.distributed.gradient_sums._piece_bytes", return_value=1024)
        with small_pieces if "in pieces" in transport else nullcontext():
            return every_setting(topology, transport)

    return run_on_layout(job, LayoutSection(replicas=4), threads=1)


@pytest.fixture(params=[pytest.param(name, marks=[pytest.mark.slow] * ("hosts" in name)) for name in TRANSPORTS])
def results(request):
    return results_over(request.param)


def bits(tensor):
    return tensor.dtype, tensor.shape, tensor.contiguous().numpy().tobytes()


def test_the_terms_of_these_tests_show_the_order_of_additions():
    in_turn = sum(gradient("matrix", micro, 7) for micro in range(7))
    assert not torch.equal(in_turn, expected_sums(7)["matrix"])


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("replicas", [1, 2, 3, 4])
def test_each_replica_gets_its_sums_in_the_weights_strides(results, replicas, exact, sharded):
    assert len(results[replicas, exact, sharded]) == replicas
    for rank, steps in enumerate(results[replicas, exact, sharded]):
        for count in MICRO_COUNTS:
            expected = expected_sums(count)
            assert list(steps[count]) == [key for key in expected if not sharded or owners_among(replicas)[key] == rank]
            for key, (total, strides) in steps[count].items():
                assert strides == weights()[key].stride()
                if exact:
                    assert bits(total) == bits(expected[key]), (count, key)
                else:
                    torch.testing.assert_close(total, expected[key], rtol=1e-5, atol=1e-3)


@pytest.mark.slow
def test_even_inexact_sums_have_the_same_bits_over_shared_memory_as_over_gloo():
    def all_bits(results):
        steps = [step for by_rank in results.values() for by_count in by_rank for step in by_count.values()]
        return [bits(total) for step in steps for total, _ in step.values()]

    first, *others = (all_bits(results_over(transport)) for transport in TRANSPORTS)
    assert others == [first, first]


@pytest.mark.parametrize("exact", [True, False])
def test_a_lone_gradient_that_fits_is_not_copied(exact):
    sums = GradientSums({"w": torch.zeros(8, 4)}, Group(), exact=exact)
    term = torch.ones(8, 4)
    sums.begin(range(1), 1)
    sums.add("w", 0, term)
    assert sums.finish()["w"].data_ptr() == term.data_ptr()


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(lambda: torch.ones(()).expand(8, 4), id="expanded"),
        pytest.param(lambda: torch.ones(33)[1:].view(8, 4), id="unaligned"),
    ],
)
def test_awkward_gradients_give_a_plain_aligned_sum(make):
    sums = GradientSums({"w": torch.zeros(8, 4)}, Group(), exact=True)
    sums.begin(range(3), 3)
    for micro in range(3):
        sums.add("w", micro, make())
    total = sums.finish()["w"]
    assert torch.equal(total, torch.full((8, 4), 3.0))
    assert total.data_ptr() % 64 == 0


@pytest.mark.parametrize(("exact", "most"), [(True, 4), (False, 1)])
def test_sixteen_gradients_are_held_as_one_a_level_or_as_one(exact, most):
    sums = GradientSums({"w": torch.zeros(4)}, Group(), exact=exact)
    sums.begin(range(16), 16)
    storages, held = [], []
    for micro in range(16):
        term = torch.ones(4)
        storages.append(weakref.ref(term.untyped_storage()))
        sums.add("w", micro, term)
        del term
        held.append(sum(storage() is not None for storage in storages))
    assert max(held) == most


def test_begin_forgets_an_abandoned_step():
    sums = GradientSums({"w": torch.zeros(2)}, Group(), exact=True)
    sums.begin(range(2), 2)
    sums.add("w", 0, torch.ones(2))
    sums.begin(range(2), 2)
    assert sums.finish() == {}


def test_a_micro_batch_of_another_replica_is_refused():
    sums = GradientSums({"w": torch.zeros(2)}, Group(), exact=True)
    sums.begin(range(2), 4)
    with pytest.raises(ValueError, match="outside this replica's share"):
        sums.add("w", 2, torch.ones(2))
