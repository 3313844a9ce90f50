import pytest
import torch

from regrow.sparse import pattern
from regrow.sparse.pattern import Grid, draw_positions


@pytest.mark.parametrize(
    ("shape", "density", "count"),
    [((320, 784, 1), 0.01, 2509), ((320, 784, 16), 0.01, 10), ((10, 10, 1), 0.07, 7), ((10, 10, 1), 0.55, 55)],
)
def test_active_blocks_are_the_ceiling_of_density_times_blocks(shape, density, count):
    assert Grid(*shape).count(density) == count


@pytest.mark.parametrize("count", [1, 5, 9])
def test_every_free_position_is_drawn_equally_often(count):
    taken, generator, rounds = torch.tensor([0, 4, 5]), torch.Generator().manual_seed(0), 1000
    draws = torch.stack([draw_positions(Grid(3, 4, 1), count, generator, taken) for _ in range(rounds)])
    assert (draws.diff() > 0).all()
    shares = draws.flatten().bincount(minlength=12) / rounds
    assert shares.tolist() == pytest.approx([0 if p in taken else count / 9 for p in range(12)], abs=0.06)
    assert not shares[taken].any()


@pytest.mark.parametrize("chunk", [1, 7, 2**18])
def test_a_draw_picks_by_rank_among_the_free_positions(chunk, monkeypatch):
    monkeypatch.setattr(pattern, "_CHUNK_ENTRIES", chunk)
    taken = torch.randperm(200)[:90].sort().values.int()
    free, generator = sorted(set(range(200)) - set(taken.tolist())), torch.Generator().manual_seed(0)
    expected = []
    while missing := 80 - len(expected):
        expected += {free[draw % len(free)] for draw in torch.randint(2**62, (missing,), generator=generator).tolist()}
        free = [position for position in free if position not in expected]
    assert draw_positions(Grid(10, 20, 1), 80, torch.Generator().manual_seed(0), taken).tolist() == sorted(expected)


@pytest.mark.parametrize("side", [53_510, 1_000_000])
def test_positions_cover_a_grid_too_large_to_build_evenly(side):
    positions = draw_positions(Grid(side, side, 1), 20_000, torch.Generator().manual_seed(0))
    assert positions.dtype == torch.int64
    assert (positions.double() / side**2).histc(4, 0, 1).tolist() == pytest.approx([5000] * 4, rel=0.05)
