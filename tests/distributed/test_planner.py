import random
from itertools import combinations, pairwise

import pytest

from regrow import InputError
from regrow.config.layout import LayoutSection
from regrow.distributed.planner import BlockCost, choose_split, given_split, process_memory

NAMES = ["embed", "layer1", "layer2", "layer3", "head"]


def block(work=1.0, parameters=None, activations=0, inputs=0, recomputed=False):
    return BlockCost("block", work, parameters or {}, activations, inputs, recomputed)


def lengths(split):
    return [len(stage) for stage in split]


def busiest(costs, split, layout):
    work = [0.0] * len(split)
    for stage, process in zip(split, layout.stage_processes, strict=True):
        work[process] += sum(costs[index].work * (4 / 3 if costs[index].recomputed else 1) for index in stage)
    return max(work)


@pytest.mark.parametrize("split", [(1, 3, 1), ("layer1", "head")])
def test_a_split_is_given_by_counts_or_by_names(split):
    assert given_split(NAMES, LayoutSection(split=split)) == (range(1), range(1, 4), range(4, 5))


def test_no_split_is_given_by_a_number_of_stages():
    assert given_split(NAMES, LayoutSection(stages=2)) is None


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ((2, 2), "adds up to 4, but the model's blocks number 5"),
        (("heda",), "no block is named 'heda'; did you mean 'head'"),
        (("head", "layer1"), "leaves a stage empty"),
        (("head", "head"), "leaves a stage empty"),
        (("embed",), "leaves a stage empty"),
    ],
)
def test_a_bad_split_is_refused(split, message):
    with pytest.raises(InputError, match=message):
        given_split(NAMES, LayoutSection(split=split))


def test_too_many_stages_are_refused():
    with pytest.raises(InputError, match="3 stages, but the model has only 2 blocks"):
        choose_split([block()] * 2, LayoutSection(stages=3), 4)
    with pytest.raises(InputError, match="must stay together, which allows at most 2"):
        choose_split([block()] * 3, LayoutSection(stages=3), 4, unsplittable={1})


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"stages": 3}, [1100 + 3 * 10, 200 + 50 + 2 * (2 + 20), 1000 + 30]),
        ({"stages": 3, "schedule": "afab"}, [1100 + 8 * 10, 200 + 50 + 8 * (2 + 20), 1000 + 8 * 30]),
        ({"placement": (0, 1, 0)}, [1100 + 3 * 10 + 30, 200 + 50 + 2 * (2 + 20)]),
    ],
)
def test_memory_counts_a_tie_once_and_only_the_input_of_a_recomputed_block(settings, expected):
    costs = [
        block(parameters={"tied": 1000, "positions": 100}, activations=10, inputs=1),
        block(parameters={"a": 200}, activations=50, inputs=2, recomputed=True),
        block(activations=20, inputs=3),
        block(parameters={"tied": 1000}, activations=30, inputs=4),
    ]
    assert process_memory(costs, (range(1), range(1, 3), range(3, 4)), LayoutSection(**settings), 8) == expected


def test_a_recomputed_block_costs_one_more_forward():
    assert lengths(choose_split([block(recomputed=True)] * 6 + [block()] * 8, LayoutSection(stages=2), 4)) == [6, 8]


def test_the_stages_beside_a_dominant_block_are_even_too():
    assert lengths(choose_split([block(100)] + [block()] * 9, LayoutSection(stages=4), 4)) == [1, 3, 3, 3]


def test_when_nothing_fits_the_refusal_gives_the_need_and_what_would_help():
    costs = [block(parameters={str(index): 1024}, activations=256) for index in range(4)]
    with pytest.raises(InputError, match=r"is 2\.0 KiB, .* needs 4\.0 KiB .* more stages, layout\.recompute, .*1f1b"):
        choose_split(costs, LayoutSection(stages=2, memory=2048, schedule="afab"), 4)


@pytest.mark.parametrize("placement", [(0,), (0, 1), (0, 1, 2), (0, 1, 2, 3), (0, 1, 0), (0, 1, 1, 0), (0, 1, 2, 0)])
def test_the_choice_is_as_good_as_any_that_brute_force_finds(placement):
    draw, refused = random.Random(0), 0
    for _ in range(60):
        count, micros = draw.randint(5, 9), draw.randint(1, 6)
        costs = [
            block(
                draw.choice([0, draw.random(), 10 * draw.random()]),
                {f"own{index}": draw.randrange(100)} | ({"tied": 150} if draw.random() < 0.4 else {}),
                draw.randrange(10, 60),
                draw.randrange(10),
                draw.random() < 0.3,
            )
            for index in range(count)
        ]
        unsplittable = {draw.randrange(count)}
        memory = draw.choice([None, draw.randrange(400, 1000)])
        layout = LayoutSection(placement=placement, memory=memory, schedule=draw.choice(["1f1b", "afab"]))
        every_cut = combinations(set(range(1, count)) - unsplittable, len(placement) - 1)
        splits = [tuple(range(a, b) for a, b in pairwise([0, *sorted(cuts), count])) for cuts in every_cut]
        fitting = [s for s in splits if memory is None or max(process_memory(costs, s, layout, micros)) <= memory]
        if fitting:
            chosen = choose_split(costs, layout, micros, unsplittable)
            assert chosen in fitting
            assert busiest(costs, chosen, layout) == pytest.approx(min(busiest(costs, s, layout) for s in fitting))
        else:
            refused += 1
            with pytest.raises(InputError, match=r"layout\.memory"):
                choose_split(costs, layout, micros, unsplittable)
    assert refused


@pytest.mark.parametrize("placement", [tuple(range(16)), (0, 1, 2, 3, 3, 2, 1, 0), (0, 1, 2, 0)])
def test_hundreds_of_blocks_are_shared_to_within_a_block(placement):
    draw, layout = random.Random(0), LayoutSection(placement=placement)
    costs = [block(draw.random()) for _ in range(500)]
    even = sum(cost.work for cost in costs) / len(set(placement))
    assert busiest(costs, choose_split(costs, layout, 8), layout) < even + 1


def test_a_large_placed_model_is_fitted_into_memory_at_the_price_of_balance():
    costs = [block(parameters={str(index): 10 if 50 <= index < 150 else 1}) for index in range(200)]
    layout = LayoutSection(placement=(0, 1, 0), memory=560)
    assert max(process_memory(costs, choose_split(costs, layout, 4), layout, 4)) <= 560
