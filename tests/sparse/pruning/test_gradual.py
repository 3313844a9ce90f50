"""The cubic schedule, and one threshold over all layers."""

import pytest
import torch
from torch import nn

import regrow
from regrow.base.group import Group
from regrow.sparse.pattern import Grid
from regrow.sparse.pruning.schedule import PruningSchedule, Target
from regrow.sparse.pruning.threshold import counts_above_threshold


def test_the_density_falls_on_a_cubic_curve_and_the_last_cut_is_at_its_end():
    schedule = PruningSchedule({"a": Target(Grid(8, 8, 1), 0.4, 0.1, pooled=False)}, 200, every=30)
    assert [schedule.density("a", t) for t in (0, 25, 50, 100, 150)] == pytest.approx(
        [0.4, 0.2265625, 0.1375, 0.1, 0.1]
    )
    assert list(filter(schedule.due, range(201))) == [30, 60, 90, 100]


@pytest.mark.parametrize(
    ("budget", "expected"), [(1, (1, 1, 1)), (4, (1, 2, 1)), (5, (2, 2, 1)), (7, (3, 3, 1)), (50, (3, 3, 2))]
)
def test_ties_go_to_the_first_name_and_every_layer_keeps_a_block(budget, expected):
    scores = {"b": torch.tensor([2.0, 5, 3]), "c": torch.tensor([0.0, 0.5]), "a": torch.tensor([2.0, 2, 2])}
    counts = counts_above_threshold(scores.__getitem__, dict.fromkeys(scores, 1), budget, Group())
    assert counts == dict(zip("abc", expected, strict=True))


def test_blocks_of_different_sizes_compete_by_their_score_per_weight():
    scores = {"blocks": torch.tensor([64.0, 32, 8]), "single": torch.tensor([9.0, 3, 1, 1])}
    counts = counts_above_threshold(scores.__getitem__, {"blocks": 16, "single": 1}, 34, Group())
    assert counts == {"blocks": 2, "single": 2}


def test_global_sparsify_keeps_the_largest_weights_of_the_layers_without_a_density_of_their_own():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(200, 300), nn.Linear(300, 40), nn.Conv2d(40, 4, 3), nn.Linear(10, 10))
    sizes = torch.cat([layer.weight.detach().abs().flatten() for layer in model[:3]])
    regrow.sparsify(model, 0.25, distribution="global", layers={"3": 0.5})
    kept = torch.cat([layer.values.detach().abs().flatten() for layer in model[:3]])
    assert kept.sort().values.equal(sizes.sort().values[-len(sizes) // 4 :])
    assert model[3].nonzeros == 50


def test_a_start_below_the_final_density_is_refused():
    with pytest.raises(regrow.InputError, match="pruning only removes"):
        regrow.sparsify(nn.Linear(4, 4), 0.5, start_density=0.2)
