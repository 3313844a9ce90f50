import pytest
import torch

from regrow.base.errors import InputError, RunError
from regrow.base.lazy_tensors import LazyTensor, LazyTensors
from regrow.config.layout import LayoutSection
from regrow.distributed.launch.start import run_on_layout
from regrow.distributed.writer import Writer

pytestmark = pytest.mark.slow


def noted(values, loads):
    """Lazy tensors that note each time that they are loaded."""

    def entry(name):
        return LazyTensor(torch.int64, torch.Size([2]), lambda: loads.append(name) or torch.full((2,), values[name]))

    return LazyTensors({name: entry(name) for name in values})


def collecting(writer):
    rank, loads = writer.world.rank, []
    mine = noted({f"own{rank}": rank, f"unused{rank}": 0, "tied": 10 + rank}, loads)
    names = ("own2", "tied", "own0", "own1")
    return writer.collect(mine, lambda whole: (len(whole), [whole[name].tolist() for name in names])), loads


def collecting_on_a_full_disk(writer):
    def fail(whole):
        raise RunError(f"no room for {whole['own0'].tolist()}")

    try:
        writer.collect({f"own{writer.world.rank}": torch.ones(1)}, fail)
    except RunError as error:
        return str(error)


def sharing(writer):
    loads = []
    with writer.sharing(noted({"a": 1, "b": 2, "c": 3, "unused": 4}, loads) if writer.here else {}) as tensors:
        got = [int(tensors[name][0]) for name in ("ab", "c", "")[writer.world.rank]]
    return list(tensors), got, loads


def sharing_what_all_refuse(writer):
    try:
        with writer.sharing({"a": torch.ones(3)} if writer.here else {}) as tensors:
            raise InputError(f"it has {len(tensors['a'])} rows")
    except InputError as error:
        return str(error)


@pytest.fixture(scope="module")
def results():
    def job(topology):
        checks, world = (collecting_on_a_full_disk, collecting, sharing_what_all_refuse, sharing), topology.world
        return {check.__name__: world.all_gather_object(check(Writer(world, 1))) for check in checks}

    return run_on_layout(job, LayoutSection(replicas=3), threads=1)


def test_the_writer_is_sent_only_what_it_looks_up(results):
    outcomes, loads = zip(*results["collecting"], strict=True)
    assert outcomes == ((7, [[2, 2], [12, 12], [0, 0], [1, 1]]),) * 3
    assert loads == (["own0"], ["own1"], ["own2", "tied"])


def test_each_process_is_sent_only_what_it_looks_up(results):
    names, got, loads = zip(*results["sharing"], strict=True)
    assert names == (["a", "b", "c", "unused"],) * 3
    assert (got, loads) == (([1, 2], [3], []), ([], ["a", "b", "c"], []))


def test_an_error_half_way_reaches_every_process_and_leaves_none_waiting(results):
    assert results["collecting_on_a_full_disk"] == ["no room for [1.0]"] * 3
    assert results["sharing_what_all_refuse"] == ["it has 3 rows"] * 3
