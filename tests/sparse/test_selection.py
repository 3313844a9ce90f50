import pytest
import torch

from regrow.sparse import pattern
from regrow.sparse.selection import RunningBest, best_positions, lowest


@pytest.mark.parametrize("levels", [1, 3, 10_000])
@pytest.mark.parametrize("count", [1, 40, 150, 700])
@pytest.mark.parametrize("trend", [-1, 0, 1])
@pytest.mark.parametrize("shortlist", [RunningBest._shortlist, RunningBest._shortlist_on_device])
def test_the_best_are_those_of_a_stable_sort_however_the_runs_are_shared(levels, count, trend, shortlist, monkeypatch):
    monkeypatch.setattr(RunningBest, "_shortlist", shortlist)
    monkeypatch.setattr(pattern, "_CHUNK_ENTRIES", 37)
    generator = torch.Generator().manual_seed(0)
    scores = torch.randint(levels, (1000,), generator=generator).float() + trend * (torch.arange(1000) // 200)
    barred = torch.randperm(1000, generator=generator)[:300].sort().values
    ranked = sorted(set(range(1000)) - set(barred.tolist()), key=lambda position: (-scores[position], position))

    for sharers in (1, 3):
        bests = [RunningBest(count) for _ in range(sharers)]
        for run, start in enumerate(range(0, 1000, 100)):
            bests[run % sharers].offer(start, scores[start : start + 100], barred[barred // 100 == run])
        assert best_positions([run for best in bests for run in best.held], count).tolist() == sorted(ranked[:count])


def test_what_is_held_follows_the_count_even_when_scores_keep_rising():
    best = RunningBest(10)
    for start in range(0, 10_000, 100):
        best.offer(start, torch.arange(start, start + 100.0))
        assert sum(len(run.positions) for run in best.held) < 20


def test_the_lowest_of_equal_scores_is_the_first():
    assert lowest(torch.tensor([2.0, 1, 0, 1, 1]), 3).tolist() == [1, 2, 3]
