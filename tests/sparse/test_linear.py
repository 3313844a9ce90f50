import copy
import gc
import io
import operator
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from regrow import InputError, Regrower, SparseConv2d, SparseLinear, sparsify
from regrow.sparse import current_plan
from regrow.sparse import layer as layer_module


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def matrix(layer):
    """The layer's weights, placed one block at a time as the stored format says."""
    b, columns = layer.block, -(-layer.in_features // layer.block)
    dense = torch.zeros(layer.out_features + b, layer.in_features + b, dtype=layer.values.dtype)
    for position, block in zip(layer.positions.tolist(), layer.values, strict=True):
        row, column = divmod(position, columns)
        dense[row * b : row * b + b, column * b : column * b + b] = block
    return dense[: layer.out_features, : layer.in_features]


def assert_computes_its_matrix(layer):
    x = torch.randn(5, layer.in_features, dtype=layer.values.dtype)
    torch.testing.assert_close(layer(x), F.linear(x, matrix(layer), layer.bias))


INPUTS = {
    "rows": lambda: torch.randn(6, 21),
    "non-contiguous": lambda: torch.randn(42, 6)[::2].T,
    "empty": lambda: torch.randn(0, 21),
    "1-D": lambda: torch.randn(21),
    "4-D": lambda: torch.randn(2, 3, 2, 21),
}


@pytest.mark.parametrize("block", [1, 4, 8, 16, 32, 64])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("kind", INPUTS)
def test_a_layer_called_twice_is_a_linear_layer_of_its_matrix(block, dtype, kind):
    layer = SparseLinear(21, 21, density=0.6, block=block, dtype=dtype)
    x = INPUTS[kind]().to(dtype).requires_grad_()
    weight = matrix(layer)
    got, expected = layer(layer(x)), F.linear(F.linear(x, weight, layer.bias), weight, layer.bias)
    torch.testing.assert_close(got, expected)
    inputs, upstream = (x, layer.values, layer.bias), torch.randn_like(got)
    torch.testing.assert_close(
        torch.autograd.grad(got, inputs, upstream), torch.autograd.grad(expected, inputs, upstream)
    )


def test_autocast_gives_the_dtype_and_values_of_a_linear_layer():
    layer, x = SparseLinear(32, 16, density=0.3), torch.randn(4, 32)
    with torch.autocast("cpu", torch.bfloat16):
        got, expected = layer(x), F.linear(x, matrix(layer), layer.bias)
    torch.testing.assert_close(got, expected, atol=0.02, rtol=0.02)
    got.sum().backward()
    assert layer.values.grad.dtype == torch.float32


@pytest.mark.parametrize("block", [1, 4, 16, 32])
def test_the_dense_weight_mask_and_count_agree_and_nothing_lies_past_the_edge(block):
    layer = SparseLinear(37, 18, density=0.7, block=block, bias=False)
    optimizer = torch.optim.AdamW(layer.parameters())
    layer(torch.randn(4, 37)).square().sum().backward()
    optimizer.step()
    assert torch.equal(layer.dense_weight(), matrix(layer))
    assert torch.equal(layer.mask(), matrix(layer) != 0)
    assert layer.nonzeros == matrix(layer).count_nonzero() == layer.values.count_nonzero()


def test_fresh_layers_differ_and_their_outputs_vary_as_a_dense_layers_do():
    first, second = SparseLinear(1000, 500, density=0.04), SparseLinear(1000, 500, density=0.04)
    assert not torch.equal(first.positions, second.positions)
    assert first.values.abs().max().item() == pytest.approx(5 / 1000**0.5, rel=1e-3)
    x = torch.randn(64, 1000)
    assert first(x).std().item() == pytest.approx(nn.Linear(1000, 500)(x).std().item(), rel=0.03)


def test_a_layer_far_too_large_to_be_dense_is_made_and_trained():
    layer = SparseLinear(300_000, 300_000, density=1e-7)
    x = torch.randn(1, 300_000)
    layer(x).sum().backward()
    assert len(layer.positions) == 9000
    torch.testing.assert_close(layer.values.grad.flatten(), x[0, layer.positions % 300_000])


def test_weights_gradients_moments_and_checkpoint_shrink_with_the_density():
    def footprint(layer):
        optimizer = torch.optim.AdamW(layer.parameters())
        layer(torch.randn(2, 400)).sum().backward()
        optimizer.step()
        torch.save(layer.state_dict(), saved := io.BytesIO())
        (weights,) = layer.parameters()
        return torch.tensor(
            [weights.nbytes, weights.grad.nbytes, optimizer.state[weights]["exp_avg"].nbytes, saved.tell()]
        )

    shares = footprint(SparseLinear(400, 500, density=0.1, bias=False)) / footprint(nn.Linear(400, 500, bias=False))
    assert shares.tolist() == pytest.approx([0.1, 0.1, 0.1, 0.2], abs=0.005)


def loaded(layer, **options):
    other = SparseLinear(20, 12, density=0.3, block=4)
    other(torch.randn(1, 20))
    other.load_state_dict(layer.state_dict(), **options)
    return other


@pytest.mark.parametrize(
    "carry",
    [
        loaded,
        lambda layer: loaded(layer, assign=True),
        copy.deepcopy,
        lambda layer: pickle.loads(pickle.dumps(layer)),
        lambda layer: layer.to(torch.float64),
    ],
    ids=["load", "assign", "deepcopy", "pickle", "to"],
)
def test_the_pattern_travels(carry):
    layer = SparseLinear(20, 12, density=0.3, block=4)
    layer(torch.randn(1, 20))
    expected = matrix(layer)
    other = carry(layer)
    assert torch.equal(matrix(other).float(), expected)
    assert_computes_its_matrix(other)


def test_the_plan_is_rebuilt_when_the_pattern_changes_and_only_then(monkeypatch):
    built, plan = [], layer_module.Plan
    monkeypatch.setattr(layer_module, "Plan", lambda *arguments: built.append(arguments) or plan(*arguments))
    layer = SparseLinear(20, 12, density=0.3)
    assert_computes_its_matrix(layer)
    layer.positions.copy_(layer.positions.clone())  # as DDP does before every forward
    assert_computes_its_matrix(layer)
    assert len(built) == 1
    layer.positions.data.copy_(torch.arange(72))
    assert_computes_its_matrix(layer)
    assert len(built) == 2


@pytest.fixture
def waits(monkeypatch):
    """An entry for each time that the host would wait for a GPU."""
    found, equal = [], current_plan._equal
    monkeypatch.setattr(current_plan, "_equal", lambda pairs: found.append(len(pairs)) or equal(pairs))
    return found


def test_off_the_cpu_the_host_waits_once_a_pass_and_not_once_a_layer(waits):
    model = nn.Sequential(*(SparseLinear(8, 8, density=0.3, device="meta") for _ in range(5)))
    model(x := torch.ones(8, device="meta"))
    for _ in range(3):
        for positions in model.buffers():
            positions.copy_(positions.clone())  # as DDP does before every forward
        model(x)
    assert waits == [5, 5, 5]


@pytest.mark.parametrize("calls", [(0, 1, 2), (0, 1, 1), (0, 1, 0), (2, 1, 0, 1)])
@pytest.mark.parametrize("passes", [1, 2, 3])
def test_off_the_cpu_a_write_that_leaves_no_version_is_noticed(calls, passes):
    layers = [SparseLinear(8, 8, density=0.25) for _ in range(3)]
    for layer in layers:
        layer(torch.ones(8))
    for _ in range(passes):
        assert all(current_plan.fits_plan(layers[index]) for index in calls)
    layers[1].positions.data.copy_(torch.arange(16))  # as a collective does
    assert [current_plan.fits_plan(layers[index]) for index in calls] == [index != 1 for index in calls]


def test_a_layer_trains_after_its_first_call_was_in_inference_mode():
    for dtype in (torch.float32, torch.float64):
        layer, x = SparseLinear(8, 8, density=0.5, dtype=dtype), torch.randn(2, 8, dtype=dtype)
        with torch.inference_mode():
            layer(x)
        layer(x).sum().backward()
        torch.testing.assert_close(layer.values.grad.flatten(), x.sum(0)[layer.positions % 8])


def test_a_meta_layer_gives_shapes_and_can_be_made_real():
    layer = SparseLinear(20, 12, density=0.3, device="meta")
    assert layer(torch.empty(3, 20, device="meta")).shape == (3, 12)
    layer.to_empty(device="cpu").reset_parameters()
    assert_computes_its_matrix(layer)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("positions", torch.tensor([0, 1, 2, 16]), "outside 0 to 15"),
        ("positions", torch.tensor([-1, 1, 2, 3]), "outside 0 to 15"),
        ("positions", torch.tensor([0, 1, 2, 2**32 + 3]), "outside 0 to 15"),
        ("positions", torch.tensor([0, 1, 1, 2]), "repeated"),
        ("positions", torch.tensor([3, 2, 1, 0]), "out of order"),
        ("positions", torch.tensor([0, 1, 2]), "has 4 blocks"),
        ("positions", torch.tensor([0.0, 1, 2, 3]), "float32"),
        ("values", torch.zeros(5, 1, 1), r"needs \[4, 1, 1\]"),
    ],
)
def test_a_bad_stored_pattern_is_refused_and_the_layer_stays(key, value, message):
    model = nn.Sequential(SparseLinear(4, 4, density=0.25))
    before = copy.deepcopy(model.state_dict())
    stored = nn.Sequential(SparseLinear(4, 4, density=0.25)).state_dict() | {f"0.{key}": value}
    with pytest.raises(InputError, match=f"0.{key} .*{message}"):
        model.load_state_dict(stored)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_pattern_spoilt_in_place_never_reaches_the_kernels():
    layer = SparseLinear(4, 4, density=0.25)
    layer(torch.ones(4))
    layer.positions[-1] = 16
    with pytest.raises(InputError, match="outside"):
        layer(torch.ones(4))


@pytest.mark.parametrize("block", [1, 4])
def test_a_layer_is_made_from_a_mask(block):
    mask = torch.tensor([[1, 0, 1], [0, 0, 1]]).kron(torch.ones(4, 4))[:7, :10]
    dense = nn.Linear(10, 7, dtype=torch.float64)
    layer = SparseLinear.from_mask(mask, dense.weight, block=block, bias=dense.bias)
    x = torch.randn(3, 10, dtype=torch.float64)
    torch.testing.assert_close(layer(x), F.linear(x, dense.weight * mask, dense.bias))
    fresh = SparseLinear.from_mask(mask.bool(), block=block)
    assert torch.equal(matrix(fresh) != 0, mask.bool())
    assert fresh.bias.shape == (7,)
    assert SparseLinear.from_mask(mask, bias=False).bias is None


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: SparseLinear(8, 8, density=90), "density is 90; give a fraction"),
        (lambda: SparseLinear(8, 8, density=0), "density is 0"),
        (lambda: SparseLinear(8, 8, False), "density is False"),
        (lambda: SparseLinear(8, 8, density=0.5, block=3), "block is 3; choose from 1, 4, 8, 16"),
        (lambda: SparseLinear(0, 8, density=0.5), "in_features is 0"),
        (lambda: SparseLinear.from_mask(torch.eye(8), block=4), "part of a 4 x 4 block"),
        (lambda: SparseLinear.from_mask(torch.zeros(8, 8)), "at least one weight"),
        (lambda: SparseLinear.from_mask(torch.eye(8).numpy()), "mask is not a dense tensor"),
        (lambda: SparseLinear.from_mask(torch.eye(8).to_sparse()), "mask is not a dense tensor"),
        (lambda: SparseLinear.from_mask(torch.eye(8), torch.eye(8).long()), "floating-point"),
        (lambda: SparseLinear.from_mask(torch.ones(8)), "out_features, in_features"),
        (lambda: SparseLinear.from_mask(torch.ones(8, 4), torch.ones(4, 8)), r"weight has shape \[4, 8\]"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises(InputError, match=message):
        make()


@pytest.mark.parametrize(
    "read",
    [
        lambda weight: F.linear(torch.ones(8), weight),
        lambda weight: F.linear(torch.ones(8), weight=weight),
        lambda weight: torch.ones(4) @ weight,
        lambda weight: weight @ torch.ones(8),
        lambda weight: weight.T @ weight,
        lambda weight: weight[0],
        lambda weight: (2 * weight).add_(1),
        lambda weight: torch.zeros(4, 8).add_(weight),
        lambda weight: torch.cat([weight, weight.chunk(2)[1]]),
        lambda weight: weight.double().reshape(weight.size(1), -1),
    ],
)
def test_code_that_reads_the_weight_gets_the_dense_one_and_trains_it(read):
    layer = SparseLinear(8, 4, density=0.5)
    assert (layer.weight.shape, layer.weight.dtype, layer.weight.device.type) == ((4, 8), torch.float32, "cpu")
    got, expected = read(layer.weight), read(matrix(layer))
    assert torch.allclose(got, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), layer.values) for each in (got, expected)))


@pytest.mark.parametrize(
    "write",
    [
        lambda layer: layer.weight.data.zero_(),
        lambda layer: layer.weight.detach().T[0].mul_(2),
        lambda layer: operator.iadd(layer.weight.data, 1),
        lambda layer: operator.setitem(layer.weight, 0, 1),
        lambda layer: torch.ones(4, 8, out=layer.weight.data),
        lambda layer: nn.init.normal_(layer.weight),
        lambda layer: nn.init.xavier_uniform_(layer.weight),
        lambda layer: layer.weight.requires_grad_(False),
        lambda layer: setattr(layer.weight, "data", torch.ones(4, 8)),
        lambda layer: setattr(layer, "weight", nn.Parameter(torch.ones(4, 8))),
    ],
)
def test_code_that_writes_the_weight_is_told_the_layer_and_what_to_do(write):
    sparsify(model := nn.ModuleDict({"mixer": nn.Linear(8, 4)}), 0.5)
    with pytest.raises(InputError, match=r"'mixer' cannot be changed.*densify"):
        write(model.mixer)


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = SparseLinear(8, 4, density=0.5)

    def forward(self, x):
        return self.layer.weight @ x + F.linear(x, self.layer.weight) + self.layer.weight.flatten(1).sum(1)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["compile", "compile while RigL records", "export"])
def test_a_parent_that_reads_the_weight_can_be_compiled_and_exported(how):
    model, x = Reader(), torch.randn(8)
    expected = matrix(model.layer) @ (2 * x + 1)
    if "RigL" in how:
        Regrower(model, torch.optim.SGD(model.parameters()), total_steps=10, every=1)
    graph = torch.export.export(model, (x,)).module() if how == "export" else torch.compile(model, backend="aot_eager")
    torch.testing.assert_close(graph(x), expected)


def convolution_and_linear():
    return nn.Sequential(SparseConv2d(3, 5, 3, 2, 1, density=0.5), SparseLinear(3, 7, density=0.5, block=4))


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
def test_a_traced_model_holds_its_own_pattern():
    model, x = convolution_and_linear(), torch.randn(2, 3, 6, 6)
    torch.jit.save(torch.jit.trace(model, x), saved := io.BytesIO())
    expected = model(x).detach()
    del model
    gc.collect()
    torch.testing.assert_close(torch.jit.load(io.BytesIO(saved.getvalue()))(x), expected)


@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_model_needs_none_of_our_operators(strict):
    model, x = convolution_and_linear(), torch.randn(2, 3, 6, 6)
    program = torch.export.export(copy.deepcopy(model), (x,), strict=strict)
    assert not any("regrow" in str(node.target) for node in program.graph.nodes)
    torch.testing.assert_close(program.module()(x), model(x))
