import copy
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from regrow import InputError, Rule, SparseConv2d, SparseLinear
from regrow.base.serialization import pack, unpack
from regrow.sparse import pattern, recording
from regrow.sparse.regrowth import gradients as growth
from regrow.sparse.regrowth import update
from regrow.sparse.regrowth.exchange import exchange
from regrow.sparse.regrowth.rules import find_rule
from regrow.sparse.regrowth.schedule import RegrowthSchedule
from regrow.sparse.regrowth.update import Regrowth
from regrow.sparse.selection import RunningBest, best_positions
from regrow.sparse.sparsify import sparse_layers

RIGL, SET = find_rule("rigl"), find_rule("set")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def no_state(name):
    return {}


def at_peak(ratio=0.3):
    """A schedule whose factor is 1 at the end of step 0."""
    return RegrowthSchedule(100, every=1, ratio=ratio, delay=1)


def regrow(layer, backward, rule=RIGL, ratio=0.3, scale=1.0, **options):
    regrowth = Regrowth({"layer": layer}, rule, at_peak(ratio), **options)
    regrowth.arm(0)
    backward()
    regrowth.collect(0)
    moves = regrowth.propose(0, {"layer": layer.values.grad}, no_state, scale=scale)
    regrowth.apply(moves or {}, no_state)
    return moves


def with_gradient(layer, gradient):
    """A backward pass whose dense gradient is the given one."""
    return lambda: layer(torch.eye(layer.in_features)).backward(gradient.T)


def spy(tiles):
    """RigL, which also files each tile's gradient by layer and first row."""

    def grow(tile):
        tiles[tile.layer, int(tile.rows[0, 0])] = tile.gradient.transpose(1, 2).flatten(2).flatten(0, 1)
        return RIGL.grow(tile)

    return Rule(grow=grow)


def test_rigl_drops_the_smallest_weight_and_grows_the_largest_inactive_gradient():
    weight = torch.tensor([[0.5, 0, -0.1], [0, 0.3, 0]])
    layer = SparseLinear.from_mask(weight, weight)
    moves = regrow(layer, with_gradient(layer, torch.tensor([[9, 0.2, -8], [-0.7, 1, 0.4]])))
    assert (moves["layer"].moved, moves["layer"].active) == (1, 3)
    assert layer.mask().tolist() == [[True, False, False], [True, True, False]]
    assert torch.equal(layer.dense_weight(), torch.tensor([[0.5, 0, 0], [0, 0.3, 0]]))


@pytest.mark.parametrize(("pooling", "grown"), [("sum", 1), ("max", 2), ("avg", 3)])
def test_pooling_decides_between_a_spread_gradient_a_peak_and_a_clipped_block(pooling, grown):
    layer = SparseLinear.from_mask(torch.arange(13).expand(4, 13) < 4, block=4)
    gradient = torch.zeros(4, 13)
    gradient[:2, 4:6] = torch.tensor([[1, -1], [1, -1]])
    gradient[0, 8] = 3
    gradient[0, 12] = 2  # over 4 weights, where the others have 16
    regrow(layer, with_gradient(layer, gradient), pooling=pooling)
    assert layer.positions.tolist() == [grown]


@pytest.mark.parametrize("block", [1, (4, 1), 4, 16, 32])
@pytest.mark.parametrize("rows", [3, 200])
def test_rigl_in_tiles_equals_rigl_on_a_masked_dense_layer(block, rows, monkeypatch):
    monkeypatch.setattr(pattern, "_TILE_ENTRIES", 500)
    monkeypatch.setattr(pattern, "_CHUNK_ENTRIES", 70)
    monkeypatch.setattr(update, "_RANKED_AT_ONCE", 100)
    layer = SparseLinear(70, 90, density=0.3, block=block, dtype=torch.float64)
    weight, x = layer.dense_weight().detach().requires_grad_(), torch.randn(rows, 70, dtype=torch.float64)
    F.linear(x, weight, layer.bias).sin().sum().backward()

    def pooled(matrix):
        return F.avg_pool2d(matrix.detach().abs()[None], block, ceil_mode=True, divisor_override=1)[0]

    active = pooled(weight) > 0
    count = -(-3 * int(active.sum()) // 10)
    dropped = pooled(weight).masked_fill(~active, torch.inf).flatten().topk(count, largest=False).indices
    grown = pooled(weight.grad).masked_fill(active, -1).flatten().topk(count).indices
    active.view(-1)[dropped], active.view(-1)[grown] = False, True
    mask = active.kron(torch.ones(pattern.block_shape(block), dtype=torch.bool))[:90, :70]

    regrow(layer, lambda: layer(x).sin().sum().backward())
    assert torch.equal(layer.mask(), mask)
    assert torch.equal(layer.dense_weight(), weight * mask)
    torch.testing.assert_close(layer(x), F.linear(x, weight * mask, layer.bias))


@pytest.mark.parametrize("block", [1, (4, 1), 4])
@pytest.mark.parametrize("shape", [(10, 5, 7), (6, 10, 9, 8)])  # the second is large enough to be folded
@pytest.mark.parametrize(
    "window", [{}, {"stride": (2, 3), "padding": (1, 2)}, {"padding": "same"}, {"dilation": (2, 3), "stride": 2}]
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_a_convolution_grows_where_the_dense_ones_gradient_is_largest(window, shape, block, monkeypatch):
    monkeypatch.setattr(pattern, "_TILE_ENTRIES", 300)
    layer = SparseConv2d(10, 15, (3, 2), **window, density=0.25, block=block, dtype=torch.float64)
    weight, x = layer.dense_weight().detach().requires_grad_(), torch.randn(shape, dtype=torch.float64)
    F.conv2d(x, weight, layer.bias, **window).sin().sum().backward()

    def pooled(kernel):
        return F.avg_pool2d(kernel.detach().abs().permute(2, 3, 0, 1), block, ceil_mode=True, divisor_override=1)

    before, count = pooled(layer.mask().double()) > 0, -(-3 * len(layer.values) // 10)
    scores = pooled(weight.grad).masked_fill(before, -1)
    regrow(layer, lambda: layer(x).sin().sum().backward())
    assert torch.equal((pooled(layer.mask().double()) > 0) & ~before, scores >= scores.flatten().topk(count).values[-1])
    assert torch.equal(layer.dense_weight(), weight * layer.mask())


@pytest.mark.parametrize("grown", [range(30), range(200, 230), range(85, 145, 2)])
@pytest.mark.parametrize("dropped", [range(30), range(20, 50), [*range(15), *range(35, 50)]])
def test_rows_follow_their_blocks_however_far_they_shift(dropped, grown, monkeypatch):
    monkeypatch.setattr(pattern, "_CHUNK_ENTRIES", 7)
    positions = torch.arange(50, 150, 2)
    rows = {position: float(position) for index, position in enumerate(positions.tolist()) if index not in dropped}
    values = positions.float().view(-1, 1, 1)
    exchange(positions, torch.tensor(dropped), torch.tensor(grown), [values])
    found = zip(positions.tolist(), values.flatten().tolist(), strict=True)
    assert list(found) == sorted((rows | dict.fromkeys(grown, 0)).items())


def test_ties_go_to_the_lowest_positions():
    mask = torch.tensor([[0, 1, 1, 0], [1, 0, 0, 1]])
    layer = SparseLinear.from_mask(mask, mask.float())
    regrow(layer, with_gradient(layer, torch.ones(2, 4)), ratio=0.5)
    assert layer.positions.tolist() == [0, 3, 4, 7]


@pytest.mark.parametrize("rule", [RIGL, SET])
@pytest.mark.parametrize(("density", "moved"), [(0.001, 1), (0.95, 5), (1, 0)])
def test_regrowth_is_capped_by_the_blocks_that_were_inactive(rule, density, moved):
    layer = SparseLinear(10, 10, density=density)
    before = layer.mask()
    regrow(layer, with_gradient(layer, torch.randn(10, 10)), rule)
    assert (layer.mask() & ~before).sum() == (before & ~layer.mask()).sum() == moved


def test_set_draws_by_seed_step_and_name_without_a_dense_gradient():
    layer = SparseLinear(200_000, 200_000, density=1e-8)

    def grown(seed, step, name):
        regrowth = Regrowth({name: layer}, SET, RegrowthSchedule(10**6, every=1), seed=seed)
        regrowth.arm(step)
        return tuple(regrowth.propose(step, {name: torch.zeros_like(layer.values)}, no_state)[name].grown.tolist())

    assert grown(0, 0, "a") == grown(0, 0, "a")
    assert len({grown(0, 0, "a"), grown(1, 0, "a"), grown(0, 1, "a"), grown(0, 0, "b")}) == 4


def in_place_under_autocast(layer, x):
    x = x.clone()
    with torch.autocast("cpu", torch.bfloat16):
        x += layer(x)
    return x


def after_an_input_gradient(layer, x):
    (sign,) = torch.autograd.grad(layer(x).sum(), x)
    return layer(x + sign)


def with_a_gradient_penalty(layer, x):
    (slope,) = torch.autograd.grad(layer(layer(x).tanh()).sin().sum(), x, create_graph=True)
    return slope.square()


def dense_weight_of(layer):
    return layer.dense_weight() if isinstance(layer, SparseLinear | SparseConv2d) else layer.weight


def with_an_orthogonality_penalty(layer, x):
    matrix = dense_weight_of(layer).flatten(1)
    return layer(x).mean() + matrix @ matrix.T


FORWARDS = {
    "twice": lambda layer, x: layer(layer(x).tanh()),
    "in place": lambda layer, x: layer(x).relu_(),
    "1-D": lambda layer, x: layer(x[0, 0]),
    "empty too": lambda layer, x: torch.cat([layer(x[:0]), layer(x)]),
    "reentrant": lambda layer, x: checkpoint(lambda x: layer(x).tanh(), x, use_reentrant=True),
    "non-reentrant": lambda layer, x: checkpoint(lambda x: layer(x).tanh(), x, use_reentrant=False),
    "unused output": lambda layer, x: (layer(2 * x), layer(x))[1],
    "autocast": in_place_under_autocast,
    "adversarial": after_an_input_gradient,
    "gradient penalty": with_a_gradient_penalty,
    "weight penalty": with_an_orthogonality_penalty,
    "compiled penalty": lambda layer, x: torch.compile(with_an_orthogonality_penalty, backend="eager")(layer, x),
    "weight alone": lambda layer, x: F.linear(x, layer.weight),
}


@pytest.mark.parametrize("kind", FORWARDS)
def test_a_rule_sees_the_unscaled_gradient_of_the_dense_layer(kind):
    layer, dense, tiles = SparseLinear(10, 10, density=0.4, block=4), nn.Linear(10, 10), {}
    dense.load_state_dict({"weight": layer.dense_weight(), "bias": layer.bias})
    x = torch.randn(2, 3, 10, requires_grad=True)
    FORWARDS[kind](dense, x).sin().sum().backward()
    regrow(layer, lambda: (8 * FORWARDS[kind](layer, x).sin().sum()).backward(), spy(tiles), scale=8)
    tolerance = 0.05 if kind == "autocast" else 1e-5
    torch.testing.assert_close(tiles["layer", 0], F.pad(dense.weight.grad, (0, 2, 0, 2)), atol=tolerance, rtol=0)


@pytest.mark.parametrize("forward", [with_a_gradient_penalty, with_an_orthogonality_penalty])
def test_a_rule_sees_a_penalty_on_a_convolution(forward):
    layer, dense, tiles = SparseConv2d(6, 6, (3, 2), 2, 1, density=0.4, block=4), nn.Conv2d(6, 6, (3, 2), 2, 1), {}
    dense.load_state_dict({"weight": layer.dense_weight(), "bias": layer.bias})
    x = torch.randn(2, 6, 7, 5, requires_grad=True)
    forward(dense, x).sum().backward()
    regrow(layer, lambda: forward(layer, x).sum().backward(), spy(tiles))
    by_tap = F.pad(dense.weight.grad.permute(0, 2, 3, 1), (0, 2)).flatten(1)
    torch.testing.assert_close(tiles["layer", 0], F.pad(by_tap, (0, 0, 0, 2)), atol=1e-4, rtol=1e-5)


def test_recording_changes_no_bits_and_a_copy_of_the_layer_does_not_record():
    layer, x = SparseLinear(10, 10, density=0.4), torch.randn(4, 10)
    regrowth = Regrowth({"layer": layer}, RIGL, at_peak())
    regrowth.arm(0)
    twin = copy.deepcopy(layer)
    twin(x).sin().sum().backward()
    regrowth.collect(0)
    assert regrowth.propose(0, {"layer": twin.values.grad}, no_state) == {}
    layer(x).sin().sum().backward()
    assert torch.equal(layer.values.grad, twin.values.grad)


def test_a_rule_reads_weights_gradient_slots_and_places():
    layer = SparseLinear.from_mask(torch.tensor([[1, 0, 0, 1], [0, 1, 0, 0], [0, 0, 0, 0]]))
    seen = []
    rule = Rule(
        drop=lambda active: seen.append(active) or active.slots["age"].flatten(),
        grow=lambda tile: 2**40 + tile.rows - tile.columns,  # integers that fp32 could not tell apart
    )
    regrowth, slots = Regrowth({"layer": layer}, rule, at_peak()), {"age": torch.tensor([3, 1, 2]).view(3, 1, 1)}
    regrowth.arm(0, micro=0)
    layer(torch.ones(4)).sum().backward()
    moves = regrowth.propose(0, {"layer": layer.values.grad}, lambda name: slots)
    (active,) = seen
    assert (active.layer, active.step, active.rows.tolist(), active.columns.tolist()) == (
        "layer",
        0,
        [0, 0, 1],
        [0, 3, 1],
    )
    assert torch.equal(active.weights, layer.values)
    assert active.gradient.flatten().tolist() == [1, 1, 1]
    regrowth.apply(moves, lambda name: slots)
    assert layer.positions.tolist() == [0, 5, 8]
    assert slots["age"].flatten().tolist() == [3, 2, 0]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Rule(drop=lambda active: active.weights), r"drop returned shape \[8, 1, 1\] for layer 'layer'.*\[8\]"),
        (lambda: Rule(grow=lambda tile: None), r"grow returned NoneType .*\[4, 4\]"),
        (lambda: Rule(grow="gradient"), "give a function"),
        (lambda: Rule(drop=None), "give a function"),
        (lambda: find_rule("rigel"), "did you mean 'rigl'"),
    ],
)
def test_a_bad_rule_is_explained(make, message):
    layer = SparseLinear(4, 4, density=0.5)
    with pytest.raises(InputError, match=message):
        regrow(layer, with_gradient(layer, torch.ones(4, 4)), make())


@pytest.mark.parametrize("rule", [RIGL, SET])
def test_nothing_moves_when_the_gradient_is_not_finite(rule):
    layer = SparseLinear(4, 4, density=0.5)
    assert regrow(layer, with_gradient(layer, torch.full((4, 4), torch.inf)), rule) is None


def test_frozen_and_unused_layers_stay_and_older_growth_gradients_are_forgotten():
    layers = {name: SparseLinear(4, 4, density=0.5) for name in ("frozen", "used", "used before")}
    layers["frozen"].requires_grad_(False)
    regrowth = Regrowth(layers, RIGL, at_peak())
    for step, model in enumerate([layers["used before"], nn.Sequential(layers["used"], layers["frozen"])]):
        regrowth.arm(step)
        model(torch.ones(4)).sum().backward()
        regrowth.collect(0)
    gradients = {name: torch.ones(8, 1, 1) for name in layers}
    assert list(regrowth.propose(1, gradients, no_state)) == ["used"]


class LargestTensor(TorchDispatchMode):
    entries = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.entries = max(self.entries, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def test_a_large_layer_never_builds_its_dense_matrix():
    with LargestTensor() as largest:
        layer = SparseLinear(8192, 4096, density=0.001)
        moves = regrow(layer, lambda: layer(torch.randn(2, 8192)).square().sum().backward())
    assert moves["layer"].moved == 10_067
    assert largest.entries <= 8192 * 4096 / 8


@pytest.mark.parametrize("rule", [RIGL, SET])
def test_scratch_memory_follows_the_blocks_that_move_and_not_the_layer(rule, monkeypatch):
    monkeypatch.setattr(pattern, "_TILE_ENTRIES", 2**14)
    monkeypatch.setattr(pattern, "_CHUNK_ENTRIES", 2**13)
    monkeypatch.setattr(update, "_RANKED_AT_ONCE", 2**13)
    layer = SparseLinear(1024, 1024, density=0.5)
    regrowth = Regrowth({"layer": layer}, rule, at_peak(0.01))
    regrowth.arm(0, micro=0)
    layer(torch.randn(2, 1024)).square().sum().backward()
    tracemalloc.start()  # which sees NumPy's arrays
    try:
        moves = regrowth.propose(0, {"layer": layer.values.grad}, no_state)
        regrowth.apply(moves, no_state)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert moves["layer"].moved == 5243
    assert peak < layer.values.nbytes / 2


def test_a_small_layers_growth_gradients_do_not_grow_with_the_batch():
    held = growth.GrowthGradients(pattern.Grid(64, 64, 1))
    for micro in range(255):
        held.add(micro, recording.Call(torch.ones(16, 64), torch.ones(16, 64)))
    assert len(pack(held)) < 9 * 64 * 64 * 4  # a dense matrix for each level of the tree; the rows would take 128
    assert torch.equal(growth.tile_gradient([held], range(64), torch.device("cpu")), torch.full((64, 64), 255 * 16.0))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_rows_are_kept_in_16_bits_and_multiplied_in_fp32(dtype):
    layer, held = SparseLinear(96, 80, 0.1, dtype=dtype), growth.GrowthGradients(pattern.Grid(80, 96, 1))
    x, gradient = torch.randn(60, 96).to(dtype), torch.randn(60, 80).to(dtype)  # in fp32 they would be folded
    layer._recorder = lambda call: held.add(0, call)
    layer(x).backward(gradient)
    assert growth.bytes_kept(layer._grid, 60, (2, 2), 1) == x.nbytes + gradient.nbytes
    assert len(pack(held)) < 1.2 * (x.nbytes + gradient.nbytes)
    expected = gradient.double().T @ x.double()
    torch.testing.assert_close(growth.tile_gradient([held], range(80), x.device), expected.float())


def test_a_large_layers_calls_are_stacked_as_rows_whatever_their_leading_dimensions():
    grid = pattern.Grid(4096, 8192, 1)
    held = growth.GrowthGradients(grid)
    for micro, leading in enumerate([(), (2,), (1, 3)]):
        held.add(micro, recording.Call(torch.full((*leading, 8192), float(micro)), torch.ones(*leading, 4096)))
    inputs, gradients = growth.stacked_calls([held], grid, torch.device("cpu"))
    assert inputs[:, 0].tolist() == [0, 1, 1, 2, 2, 2]
    assert gradients.shape == (6, 4096)


@dataclass
class ThreadGroup:
    """A `Group` of threads, whose values travel as they do between processes."""

    rank: int
    size: int
    board: list
    barrier: threading.Barrier

    def all_gather_object(self, value):
        self.board[self.rank] = pack(value)
        self.barrier.wait()
        values = [value if rank == self.rank else unpack(sent.clone()) for rank, sent in enumerate(self.board)]
        self.barrier.wait()
        return values


@pytest.mark.parametrize("levels", [3, 10**6])
@pytest.mark.parametrize("trend", [0, 1])
def test_replicas_send_each_other_little_more_than_the_best(levels, trend):
    scores = (torch.randint(levels, (4, 3000)) + trend * levels * torch.arange(4)[:, None]).float()
    board, barrier = [None] * 5, threading.Barrier(5, timeout=60)

    def replica(rank):
        best = RunningBest(1000)
        if rank < len(scores):
            best.offer(3000 * rank, scores[rank])
        return best.of_all(ThreadGroup(rank, 5, board, barrier))

    expected = scores.flatten().argsort(descending=True, stable=True)[:1000].sort().values
    with ThreadPoolExecutor(5) as pool:
        for runs in pool.map(replica, range(5)):
            assert best_positions(runs, 1000).equal(expected)
            assert levels == 3 or sum(len(run.positions) for run in runs) < 1200  # tied ones all travel


def on_replicas(model, micros, shares, rule, *, sharded=False, gradient=torch.ones_like):
    """Each replica's state after one regrowth, or None where it was skipped."""
    board, barrier = [None] * len(shares), threading.Barrier(len(shares), timeout=60)

    def replica(rank):
        own = copy.deepcopy(model)
        layers = sparse_layers(own)
        regrowth = Regrowth(layers, rule, at_peak(), group=ThreadGroup(rank, len(shares), board, barrier))
        regrowth.arm(0)
        for micro in range(sum(shares[:rank]), sum(shares[: rank + 1])):
            for x in micros[micro]:
                own(x).sin().sum().backward()
                if sharded:
                    regrowth.collect(micro)
            regrowth.collect(micro)
        owners = dict.fromkeys(layers, len(shares) - 1) if sharded else None
        gradients = {
            name: gradient(layer.values) for name, layer in layers.items() if not owners or owners[name] == rank
        }
        if (moves := regrowth.propose(0, gradients, no_state, owners=owners)) is None:
            return None
        regrowth.apply(moves, no_state)
        return own.state_dict()

    with ThreadPoolExecutor(len(shares)) as pool:
        return list(pool.map(replica, range(len(shares))))


def three_layers():
    shared = SparseLinear(30, 30, density=0.3, block=4)
    conv = nn.Unflatten(1, (5, 2, 3)), SparseConv2d(5, 7, 3, padding=1, density=0.3, block=4)
    return nn.Sequential(SparseLinear(41, 30, density=0.2), nn.Tanh(), shared, nn.Tanh(), shared, *conv)


@pytest.mark.parametrize("shares", [(7,), (4, 3), (1, 5, 1), (3, 0, 4), (1, 1, 1, 1, 1, 1, 1, 0)])
@pytest.mark.parametrize("sharded", [False, True])
def test_the_bits_do_not_depend_on_how_micro_batches_are_shared(shares, sharded, monkeypatch):
    monkeypatch.setattr(pattern, "_TILE_ENTRIES", 400)
    model = three_layers()
    # Some micro-batches have several backward passes and one has none. A replica with four or so folds its calls.
    micros = [
        [torch.randn(rows, 41) for rows in passes] for passes in ([3, 2, 2], [5], [], [4, 0], [1, 2, 1], [6], [2])
    ]
    noisy = Rule(
        drop=lambda active: torch.rand(len(active.weights), generator=active.generator),
        grow=lambda tile: torch.rand(tile.rows.shape, generator=tile.generator),
    )
    tiles, expected_tiles = {}, {}
    for rule, reference in ((spy(tiles), spy(expected_tiles)), (SET, SET), (noisy, noisy)):
        with monkeypatch.context() as patch:
            patch.setattr(growth, "_FOLD_LIMIT", 0)
            (expected,) = on_replicas(model, micros, (7,), reference)
        assert not torch.equal(expected["0.positions"], model[0].positions)
        for state in on_replicas(model, micros, shares, rule, sharded=sharded):
            torch.testing.assert_close(state, expected, rtol=0, atol=0)
    assert len(tiles) == 9
    torch.testing.assert_close(tiles, expected_tiles, rtol=0, atol=0)


def test_every_replica_skips_when_one_meets_a_score_that_is_not_finite(monkeypatch):
    monkeypatch.setattr(pattern, "_TILE_ENTRIES", 400)
    model, micros = three_layers(), [[torch.randn(2, 41)], [torch.randn(2, 41)]]
    in_one_tile = Rule(grow=lambda tile: 1 / (tile.rows - 10))
    assert on_replicas(model, micros, (1, 1), in_one_tile) == [None, None]
    assert on_replicas(model, micros, (1, 1), SET, sharded=True, gradient=lambda values: values / 0) == [None, None]
