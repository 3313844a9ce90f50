import random

import torch

from regrow.config.layout import LayoutSection
from regrow.distributed.launch.start import run_on_layout
from regrow.distributed.shards import assign_owners, share_updates


def test_two_replicas_cut_each_process_by_forty_percent_when_no_parameter_is_a_tenth():
    draw = random.Random(0)
    for _ in range(50):
        sizes = {f"{stage}.{index}": draw.randint(50, 100) for stage in range(2) for index in range(21)}
        holders = {name: (int(name[0]),) for name in sizes}
        owners = assign_owners(sizes, holders, 2)
        for stage in range(2):
            held = [name for name in sizes if holders[name] == (stage,)]
            for replica in range(2):
                assert sum(sizes[n] for n in held if owners[n] == replica) <= 0.6 * sum(sizes[n] for n in held)


def test_a_tied_weight_weighs_on_every_process_that_holds_it():
    sizes = {"first": 10, "tied": 20, "last": 10}
    holders = {"first": (0,), "tied": (0, 1), "last": (1,)}
    assert assign_owners(sizes, holders, 2) == {"first": 1, "tied": 0, "last": 1}


def test_owners_do_not_depend_on_the_order_of_the_names():
    sizes = dict.fromkeys("abcde", 3)
    holders = dict.fromkeys(sizes, (0,))
    assert assign_owners(sizes, holders, 3) == assign_owners(dict(reversed(sizes.items())), holders, 3)


def parameters_of(rank):
    def numbers(*shape):
        return torch.arange(torch.Size(shape).numel()).view(shape) + 100.0 * rank

    return {
        "plain": torch.nn.Parameter(numbers(3, 4)),
        "transposed": numbers(3, 4).t(),
        "channels last": numbers(2, 3, 2, 2).contiguous(memory_format=torch.channels_last),
        "with gaps": numbers(4, 6)[:, ::2],
        "half": numbers(5).bfloat16(),
        "scalar": numbers(),
        "frozen": numbers(2),
    }


def test_every_replica_gets_the_owners_weights_in_any_strides():
    owners = {"plain": 1, "transposed": 0, "channels last": 1, "with gaps": 1, "half": 0, "scalar": 1, "elsewhere": 0}

    def job(topology):
        parameters = parameters_of(topology.replicas.rank)
        share_updates(parameters, owners, topology.replicas)
        return topology.world.all_gather_object(parameters)

    for rank, parameters in enumerate(run_on_layout(job, LayoutSection(replicas=2), threads=1)):
        assert parameters.keys() == parameters_of(0).keys()
        for name, parameter in parameters.items():
            assert torch.equal(parameter, parameters_of(owners.get(name, rank))[name]), name
