import pytest

from regrow.base.group import Group
from regrow.distributed.topology import Topology


@pytest.mark.parametrize(
    ("count", "expected"),
    [(7, [[0, 1, 2], [3, 4], [5, 6]]), (3, [[0], [1], [2]]), (1, [[0], [], []]), (0, [[], [], []])],
)
def test_replicas_take_contiguous_shares(count, expected):
    assert [list(Topology(replicas=Group(rank, 3)).share(count)) for rank in range(3)] == expected


def test_a_process_runs_the_stages_placed_on_it():
    assert Topology(pipeline=Group(0, 2), stage_processes=(0, 1, 0)).stages == (0, 2)


def test_the_description_names_placement_and_hosts_only_when_there_is_something_to_say():
    assert Topology().describe() == "1 replica x 1 stage on 1 process"
    topology = Topology(Group(0, 4), Group(0, 2), Group(0, 2), (0, 1, 0), local_size=2)
    assert topology.describe() == "2 replicas x 3 stages placed [0, 1, 0] on 4 processes, 2 on this host"
