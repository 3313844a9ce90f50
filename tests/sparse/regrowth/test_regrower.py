import copy
import os
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn, optim

from regrow import InputError, Regrower, Rule, SparseLinear, sparsify


def network(tied=False, convolutional=False):
    torch.default_generator.manual_seed(0)
    model = nn.Sequential(nn.Linear(12, 16), nn.Tanh(), nn.Linear(16, 6))
    if convolutional:
        model[2] = nn.Sequential(nn.Unflatten(1, (2, 2, 4)), nn.Conv2d(2, 3, (2, 3)), nn.Flatten())
    sparsify(model, 0.3, init="fresh")
    if tied:
        model[0].values.data.sign_()
    return model


def loss_at(model, step, rows=slice(None)):
    data = torch.randn(8, 18, generator=torch.Generator().manual_seed(step))[rows]
    return F.mse_loss(model(data[:, :12]), data[:, 12:])


def plain_step(model, optimizer, regrower, step):
    loss_at(model, step).backward()
    optimizer.step()
    regrower.step()
    optimizer.zero_grad()


def trained(
    take_step=plain_step,
    *,
    make=optim.SGD,
    wrap=lambda model: model,
    tied=False,
    convolutional=False,
    lr=0.1,
    **options,
):
    model = network(tied, convolutional)
    wrapped, optimizer = wrap(model), make(model.parameters(), lr=lr)
    regrower = Regrower(wrapped, optimizer, total_steps=10, every=2, **options)
    for step in range(7):
        take_step(wrapped, optimizer, regrower, step)
    assert not torch.equal(model[0].positions, network()[0].positions)
    return model.state_dict()


# Its choices change with the size of either gradient, which RigL's do not.
BY_SIZE = Rule(
    drop=lambda active: (active.gradient.abs() - 0.01).abs().flatten(),
    grow=lambda tile: -tile.pool((tile.gradient.abs() - 0.01).abs()),
)

OPTIMIZERS = {
    "SGD": partial(optim.SGD, momentum=0.9),
    "Adam, amsgrad": partial(optim.Adam, amsgrad=True),
    "AdamW": optim.AdamW,
    "AdamW, fused": partial(optim.AdamW, fused=True),
    "Adadelta": optim.Adadelta,
    "Adagrad": partial(optim.Adagrad, initial_accumulator_value=0.5),
    "Adamax": optim.Adamax,
    "ASGD": optim.ASGD,
    "NAdam": optim.NAdam,
    "RAdam": optim.RAdam,
    "RMSprop": partial(optim.RMSprop, momentum=0.5, centered=True),
    "Rprop": optim.Rprop,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_survivors_keep_their_state_and_grown_weights_start_afresh(name):
    model = network()
    layer, optimizer = model[0], OPTIMIZERS[name](model.parameters(), lr=0.01)
    regrower = Regrower(model, optimizer, total_steps=1000, every=3)

    def by_position():
        tensors = {key: state for key, state in optimizer.state[layer.values].items() if state.dim()}
        tensors["values"] = layer.values
        return {p: {key: t[n].item() for key, t in tensors.items()} for n, p in enumerate(layer.positions.tolist())}

    for step in range(3):
        optimizer.zero_grad()
        loss_at(model, step).backward()
        optimizer.step()
        before = by_position()
        assert regrower.step() == ({"0": 18, "2": 9} if step == 2 else {})
    after = by_position()
    grown = after.keys() - before.keys()
    starts = {"step_size": pytest.approx(0.01), "sum": 0.5}
    assert len(grown) == 18
    for position, state in after.items():
        assert len(state) > 1
        assert state == ({key: starts.get(key, 0) for key in state} if position in grown else before[position])

    layer.values.grad = torch.ones_like(layer.values)  # from data, a unit that is switched off would get none
    optimizer.step()
    assert all(abs(by_position()[position]["values"]) > 0 for position in grown)
    assert layer.values.isfinite().all()


def test_a_run_equals_rigl_on_masked_dense_weights():
    model = network()
    weights = [model[index].dense_weight().detach().requires_grad_() for index in (0, 2)]
    biases, masks = [model[0].bias, model[2].bias], [model[0].mask(), model[2].mask()]
    moved = {1: (17, 9), 3: (12, 6), 5: (7, 4)}  # 18 and 9 at the peak, times 0.905, 0.655 and 0.345
    for step in range(7):
        loss = loss_at(lambda x: F.linear(F.linear(x, weights[0], biases[0]).tanh(), weights[1], biases[1]), step)
        gradients = torch.autograd.grad(loss, weights + biases)
        for parameter, gradient, mask in zip(weights + biases, gradients, [*masks, 1, 1], strict=True):
            parameter.data -= 0.1 * gradient * mask
        for weight, gradient, mask, count in zip(weights, gradients, masks, moved.get(step, ()), strict=False):
            dropped = weight.abs().masked_fill(~mask, torch.inf).flatten().topk(count, largest=False).indices
            grown = gradient.abs().masked_fill(mask, -1).flatten().topk(count).indices
            mask.view(-1)[dropped], mask.view(-1)[grown] = False, True
            weight.data *= mask

    (model := network()).load_state_dict(trained())
    torch.testing.assert_close([model[0].dense_weight(), model[2].dense_weight()], weights)
    torch.testing.assert_close([model[0].mask(), model[2].mask()], masks)


def accumulating(model, optimizer, regrower, step):
    for row in range(8):
        (loss_at(model, step, slice(row, row + 1)) / 8).backward()
    optimizer.step()
    optimizer.zero_grad()
    regrower.step()


def zeroing_in_place(model, optimizer, regrower, step):
    loss_at(model, step).backward()
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    regrower.step()


def with_closure_and_validation(model, optimizer, regrower, step):
    optimizer.zero_grad()
    optimizer.step(lambda: loss_at(model, step).backward())
    loss_at(model, 100)
    regrower.step()


@pytest.mark.parametrize("loop", [accumulating, zeroing_in_place, with_closure_and_validation])
def test_the_shape_of_the_loop_does_not_matter(loop):
    torch.testing.assert_close(trained(loop, method=BY_SIZE), trained(method=BY_SIZE))


class AcceleratedOptimizer(optim.Optimizer):
    """Like Accelerate's: an `Optimizer` by class, which never ran that constructor and so takes no hooks."""

    def __init__(self, parameters, lr):
        self.optimizer = optim.SGD(parameters, lr)
        self.step, self.zero_grad = self.optimizer.step, self.optimizer.zero_grad


def test_an_optimiser_may_come_in_its_frameworks_wrapper():
    torch.testing.assert_close(trained(make=AcceleratedOptimizer), trained(), rtol=0, atol=0)


def test_a_compiled_model_follows_its_pattern_without_compiling_again():
    graphs = []

    def step_and_count(model, optimizer, regrower, step):
        known = len(graphs)
        plain_step(model, optimizer, regrower, step)
        assert step <= 3 or len(graphs) == known  # by then it has met a step that collects gradients, and one after

    compile_model = partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    torch.testing.assert_close(trained(step_and_count, wrap=compile_model), trained(), rtol=0, atol=0)


@pytest.mark.parametrize("fused", [False, True])
def test_a_loss_scale_changes_nothing(fused):
    scaler = torch.amp.GradScaler("cpu", growth_interval=1)

    def scaled(model, optimizer, regrower, step):
        scaler.scale(loss_at(model, step)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        regrower.step()

    options = {"method": BY_SIZE, "make": partial(optim.AdamW, fused=fused)}
    torch.testing.assert_close(trained(scaled, scaler=scaler, **options), trained(**options))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("method", ["rigl", "set"])
def test_a_step_that_the_scaler_skips_counts_and_moves_nothing(fused, method, caplog):
    model, scaler = network(), torch.amp.GradScaler("cpu")
    optimizer = optim.AdamW(model.parameters(), fused=fused)
    regrower, moved = Regrower(model, optimizer, total_steps=10, every=1, method=method), []
    for step in range(3):
        scaler.scale(loss_at(model, step)).backward()
        if step == 1:
            model[2].bias.grad[0] = torch.inf  # where no sparse layer's score would show it
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        moved.append(regrower.step().get("0"))
    assert moved == [18, None, 15]
    assert "after step 2 is skipped" in caplog.text


@pytest.mark.parametrize("method", ["rigl", "set"])
def test_a_loop_resumed_after_any_step_ends_on_the_same_bits(method):
    saved = None
    for step in range(7):
        model = network()
        optimizer = optim.AdamW(model.parameters(), lr=0.1)
        parts = model, optimizer, Regrower(model, optimizer, total_steps=10, every=2, method=method)
        for part, state in zip(parts, saved or (), strict=False):
            part.load_state_dict(state)
        plain_step(*parts, step)
        saved = copy.deepcopy([part.state_dict() for part in parts])
    torch.testing.assert_close(saved[0], trained(make=optim.AdamW, method=method), rtol=0, atol=0)


def test_a_static_pattern_stays_under_any_optimiser():
    model = network()
    optimizer = optim.Adafactor(model.parameters())
    regrower = Regrower(model, optimizer, total_steps=10, every=1, method="static")
    for step in range(2):
        plain_step(model, optimizer, regrower, step)
    assert torch.equal(model[0].positions, network()[0].positions)


@pytest.mark.parametrize("kind", [optim.LBFGS, optim.Adafactor, optim.Muon])
def test_an_optimiser_whose_state_is_not_per_weight_is_refused_at_the_start(kind):
    with pytest.raises(InputError, match=f"{kind.__name__} .* cannot follow a regrowth"):
        Regrower(network(), kind([nn.Parameter(torch.ones(2, 2))]), total_steps=1000)


def test_unknown_state_is_refused_at_the_first_step():
    model = network()
    optimizer = optim.SGD(model.parameters())
    regrower = Regrower(model, optimizer, total_steps=1000)
    optimizer.state[model[0].values]["quantised"] = torch.zeros(58, dtype=torch.uint8)
    with pytest.raises(InputError, match="SGD keeps 'quantised'"):
        plain_step(model, optimizer, regrower, 0)


def test_the_wrong_order_of_set_up_is_explained():
    model = nn.Linear(4, 4)
    optimizer = optim.SGD(model.parameters())
    with pytest.raises(InputError, match=r"no sparse layer; call regrow\.sparsify"):
        Regrower(model, optimizer, total_steps=1000)
    sparsify(model, 0.5)
    with pytest.raises(InputError, match="make it after sparsify"):
        Regrower(model, optimizer, total_steps=1000)


def test_a_schedule_that_never_moves_anything_gets_a_warning(caplog):
    layer = SparseLinear(4, 4, density=0.5)
    Regrower(layer, optim.SGD(layer.parameters()), total_steps=100, every=100)
    assert "No connection will ever move" in caplog.text


DDP_CASES = {
    "rigl": {},
    "set": {"method": "set"},
    "by size": {"method": BY_SIZE},
    "convolution": {"convolutional": True, "method": BY_SIZE},
    "tied magnitudes": {"tied": True, "lr": 0},
}


def run_rank(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)

    def half_of_the_batch(model, optimizer, regrower, step):
        with model.no_sync():
            (loss_at(model, step, slice(4 * rank, 4 * rank + 2)) / 2).backward()
        (loss_at(model, step, slice(4 * rank + 2, 4 * rank + 4)) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
        regrower.step()

    ddp = nn.parallel.DistributedDataParallel
    states = {name: trained(half_of_the_batch, wrap=ddp, **options) for name, options in DDP_CASES.items()}
    # Without the broadcast, rank 0's pattern cannot cover up a disagreement.
    lean = partial(ddp, broadcast_buffers=False, gradient_as_bucket_view=True, find_unused_parameters=True)
    lean_states = {name: trained(half_of_the_batch, wrap=lean, **options) for name, options in DDP_CASES.items()}
    with pytest.raises(InputError, match="sparsify the model first"):
        sparsify(ddp(nn.Linear(4, 4)), 0.5)
    torch.save([states, lean_states], f"{folder}/{rank}.pt")
    dist.destroy_process_group()


def test_ddp_ranks_keep_one_pattern_which_is_that_of_one_process(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    ranks = [subprocess.Popen([sys.executable, __file__, str(rank), tmp_path]) for rank in range(2)]
    try:
        assert [rank.wait(timeout=240) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, 2 * [{name: trained(**options) for name, options in DDP_CASES.items()}])


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), sys.argv[2])
    os._exit(0)  # gloo's threads live on, and may abort an interpreter that shuts down this soon after a collective


def test_several_optimisers_give_what_one_with_all_the_parameters_does():
    one, two = network(), network()
    whole, parts = optim.Adam(one.parameters()), [optim.Adam(two[index].parameters()) for index in (0, 2)]
    parts.append(optim.Muon([nn.Parameter(torch.ones(2, 2))]))
    alone, together = Regrower(one, whole, 20, every=2), Regrower(two, parts, 20, every=2)
    for step in range(5):
        plain_step(one, whole, alone, step)
        loss_at(two, step).backward()
        for optimizer in parts:
            optimizer.step()
            optimizer.zero_grad()
        together.step()
    torch.testing.assert_close(two.state_dict(), one.state_dict(), rtol=0, atol=0)
    assert not torch.equal(two[2].positions, network()[2].positions)
    with pytest.raises(InputError, match="2 optimisers hold the values of sparse layer '2'"):
        Regrower(two, [*parts, optim.SGD(two[2].parameters())], 20)


def test_the_optimiser_the_regrower_and_its_averages_go_on_after_a_second_sparsify():
    model = network()
    optimizer, average, listed = optim.AdamW(model.parameters()), copy.deepcopy(model), []
    regrower = Regrower(model, optimizer, total_steps=20, every=2)
    listed += [parameter.detach().clone() for parameter in model.parameters()]
    regrower.follow(average)
    regrower.follow(listed)
    plain_step(model, optimizer, regrower, 0)
    loss_at(model, 1).backward()
    optimizer.step()
    layer = model[0]
    moment, mean = layer._to_dense(optimizer.state[layer.values]["exp_avg"]), average[0].dense_weight()

    sparsify(model, 0.15)  # between the update and the regrowth that is due
    assert torch.equal(layer._to_dense(optimizer.state[layer.values]["exp_avg"]), moment * layer.mask())
    assert torch.equal(average[0].dense_weight(), mean * layer.mask())
    assert torch.equal(layer._to_dense(listed[0]), mean * layer.mask())
    assert regrower.step()["0"] > 0
    plain_step(model, optimizer, regrower, 2)
    assert layer.nonzeros == round(0.15 * 12 * 16)


def test_a_second_sparsify_changes_nothing_if_the_state_cannot_shrink():
    model = network()
    optimizer = optim.SGD(model.parameters())
    optimizer.state[model[2].values]["factors"] = torch.zeros(3)
    with pytest.raises(InputError, match="SGD keeps 'factors'"):
        sparsify(model, 0.1)
    torch.testing.assert_close(model.state_dict(), network().state_dict())
