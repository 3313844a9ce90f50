"""`sparsify` and `Regrower` under FSDP2, against one process. Each rank runs this file as a script."""

import os
import subprocess
import sys
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn, optim
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

import regrow
from regrow import InputError, Regrower, Rule, sparsify
from regrow.sparse import pattern
from regrow.sparse.sparsify import sparse_layers

pytestmark = pytest.mark.slow

STEPS, HALF, BATCH = 8, 3, 12
FULL = states.StateDictOptions(full_state_dict=True)
# Its choices follow the optimiser's state and the size of both gradients, which RigL's do not.
BY_SIZE = Rule(
    drop=lambda active: ((active.gradient.abs() - 0.01).abs() + active.slots["exp_avg"].abs()).sum((1, 2)),
    grow=lambda tile: -tile.pool((tile.gradient.abs() - 0.01).abs()),
)


@dataclass
class Case:
    sparsity: dict = field(default_factory=dict)
    regrowth: dict = field(default_factory=dict)
    optimizer: object = partial(optim.AdamW, lr=0.02)
    micros: int = 1
    replicated: bool = False
    resumed: bool = False


CASES = {
    "rigl": Case(resumed=True),
    "set": Case(regrowth={"method": "set"}, resumed=True),
    "clipped blocks": Case({"block": 4}, optimizer=partial(optim.SGD, lr=0.1, momentum=0.9)),
    "an empty shard": Case(
        {"block": 8, "density": 0.15}, optimizer=partial(optim.Adagrad, initial_accumulator_value=0.1)
    ),
    "accumulation": Case({"block": (4, 1)}, micros=2),
    "own rule": Case(regrowth={"method": BY_SIZE}),
    "replicas": Case(regrowth={"method": BY_SIZE}, replicated=True),
    "pruning": Case({"start_density": 0.9}, {"final_density": 0.3, "prune_until": 0.7}, resumed=True),
    "one threshold": Case({"start_density": 1}, {"final_density": 0.3, "distribution": "global", "method": BY_SIZE}),
}


class Network(nn.Sequential):
    def __init__(self):
        layers = nn.Linear(13, 18), nn.Tanh(), nn.Unflatten(1, (3, 2, 3)), nn.Conv2d(3, 5, 2, padding=1), nn.Flatten()
        super().__init__(*layers, nn.Linear(60, 6))

    def forward(self, x):
        x = checkpoint(self[3], self[2](self[1](self[0](x))), use_reentrant=False)
        return self[5](self[4](x))


def network(seed=0, **sparsity):
    torch.default_generator.manual_seed(seed)
    model = Network().double()  # so that rounding decides no near tie
    sparsify(model, **{"density": 0.3} | sparsity)
    return model


def shard(model, replicated=False, **options):
    """The last layer is the root's, which FSDP keeps gathered after a forward pass."""
    if dist.is_initialized():
        size = dist.get_world_size()
        mesh = init_device_mesh("cpu", (size,))
        if replicated:  # with so few ranks, one of the two dimensions has only one
            mesh = init_device_mesh("cpu", (2, size // 2) if size % 2 == 0 else (1, size), mesh_dim_names=("a", "b"))
        for module in model[0], model[3], model:
            fully_shard(module, mesh=mesh, **options)
    return model


def loss_at(model, step, micro=0, micros=1):
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    data = torch.randn(BATCH, 19, generator=torch.Generator().manual_seed(step), dtype=torch.float64)
    data = data.chunk(size)[rank].chunk(micros)[micro]
    output = model(data[:, :13])
    return F.mse_loss(output, data[:, 13:].to(output)) / micros


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


class Run:
    def __init__(self, case, seed=0):
        self.case = case
        self.model, self.average = (shard(network(seed, **case.sparsity), case.replicated) for _ in range(2))
        self.optimizer = case.optimizer(self.model.parameters())
        self.regrower = Regrower(self.model, self.optimizer, 10, every=2, **case.regrowth)
        self.listed = [parameter.detach().clone() for parameter in self.model.parameters()]
        self.regrower.follow(self.average)
        self.regrower.follow(self.listed)

    def train(self, steps):
        for step in steps:
            for micro in range(self.case.micros):
                if dist.is_initialized():
                    self.model.set_requires_gradient_sync(micro == self.case.micros - 1)
                loss_at(self.model, step, micro, self.case.micros).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            if step == 1:
                with torch.no_grad():  # scoring leaves a gathered copy, which the regrowth outdates
                    loss_at(self.model, 100)
            self.regrower.step()
        return self

    def state(self):
        weights, moments = states.get_state_dict(self.model, self.optimizer)
        return {"model": weights, "optimizer": moments, "regrower": self.regrower}

    def load(self, folder):
        dcp.load(state := self.state(), checkpoint_id=folder)
        parts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
        states.set_state_dict(self.model, self.optimizer, **parts)
        return self

    def result(self):
        """The model through its full state dict, and all else without its spare slots."""
        plain = network(**self.case.sparsity)
        plain.load_state_dict(states.get_model_state_dict(self.model, options=FULL))
        found = {"model": plain.state_dict(), "optimizer": {}, "averages": {}}
        listed = dict(zip(self.model.parameters(), self.listed, strict=True))
        for name, layer in sparse_layers(self.model).items():
            count, average = len(layer.positions), self.average.get_submodule(name)
            assert not whole(layer.values)[count:].any()
            assert layer.mask().equal(plain.get_submodule(name).mask())
            assert layer.nonzeros == plain.get_submodule(name).nonzeros
            for key, state in self.optimizer.state[layer.values].items():
                found["optimizer"][name, key] = whole(state)[:count] if state.ndim else state
            found["averages"][name] = [whole(each)[:count] for each in (average.values, listed[layer.values])]
            found["averages"][name, "positions"] = average.positions.clone()
        return found


def ranks_that_draw_differently_take_the_first_ones_layers():
    model = shard(network(seed=dist.get_rank(), init="fresh", block=4))
    for name, expected in sparse_layers(network(init="fresh", block=4)).items():
        assert model.get_submodule(name).positions.equal(expected.positions)
        assert whole(model.get_submodule(name).values).equal(expected.values)


def a_model_is_sharded_on_the_meta_device_and_drawn_afterwards():
    model, expected = shard(network().to("meta")).to_empty(device="cpu"), network()
    for each, seed in (model, 5 + dist.get_rank()), (expected, 5):
        torch.default_generator.manual_seed(seed)
        for layer in sparse_layers(each).values():
            layer.reset_parameters()
    torch.testing.assert_close(loss_at(model, 0), loss_at(expected, 0))


def a_full_state_is_broadcast_into_a_sharded_model():
    model, expected = shard(network(seed=1)), network()
    options = states.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    states.set_model_state_dict(model, expected.state_dict() if dist.get_rank() == 0 else {}, options=options)
    torch.testing.assert_close(loss_at(model, 0), loss_at(expected, 0))


def mixed_precision_regrows_and_an_overflow_on_one_rank_stops_all():
    model = shard(network().float(), mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    regrower = Regrower(model, optimizer, 10, every=1)
    loss_at(model, 0).backward()
    optimizer.step()
    assert regrower.step().keys() == {"0", "3", "5"}
    loss_at(model, 1).backward()
    if dist.get_rank() == 1:
        model[5].values.grad.to_local()[0] = torch.inf
    optimizer.step()
    assert regrower.step() == {}
    return {name: layer.positions for name, layer in sparse_layers(model).items()}


def what_cannot_work_is_refused(folder):
    model = network()
    early = optim.SGD(model.parameters())
    shard(model)
    before = model[0].positions.clone()
    refusals = {
        "sparsify the model first, and then call fully_shard": lambda: sparsify(model, 0.1),
        "densify the model first": lambda: regrow.densify(model),
        "make it after sparsify and fully_shard": lambda: Regrower(model, early, 1000),
        "sparse layer '0' is sharded": model[0].dense_weight,
        "0.values is whole, but the layer is under FSDP": lambda: model.load_state_dict(network(1).state_dict()),
        "0.values is sharded, but the layer is not": lambda: network().load_state_dict(model.state_dict()),
        "same weights and arguments on every rank": lambda: shard(network(density=0.5 if dist.get_rank() else 0.3)),
        "the model is sharded by FSDP": lambda: regrow.save(model, folder / "saved"),
    }
    for message, call in refusals.items():
        with pytest.raises(InputError, match=message):
            call()
    assert model[0].positions.equal(before)


def run_rank(rank, size, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store-{size}", rank=rank, world_size=size)
    pattern._TILE_ENTRIES = 100
    found = {}
    for name, case in CASES.items():
        run = Run(case).train(range(HALF))
        if case.resumed and size == 2:
            dcp.save(run.state(), checkpoint_id=folder / name)
        found[name] = run.train(range(HALF, STEPS)).result()
        if not case.replicated:
            for layer in sparse_layers(run.model).values():
                for tensor in layer.values, *(each for each in run.optimizer.state[layer.values].values() if each.ndim):
                    assert len(tensor.to_local()) <= -(-len(tensor) // size)
        if case.resumed:
            found[name, "resumed"] = Run(case, seed=1).load(folder / name).train(range(HALF, STEPS)).result()
    ranks_that_draw_differently_take_the_first_ones_layers()
    a_model_is_sharded_on_the_meta_device_and_drawn_afterwards()
    a_full_state_is_broadcast_into_a_sharded_model()
    found["mixed precision"] = mixed_precision_regrows_and_an_overflow_on_one_rank_stops_all()
    what_cannot_work_is_refused(folder)
    torch.save(found, folder / f"{rank}-of-{size}.pt")
    dist.barrier()


def launch(size, folder):
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    commands = ([sys.executable, __file__, str(rank), str(size), folder] for rank in range(size))
    ranks = [subprocess.Popen(command, env=variables) for command in commands]
    try:
        assert [rank.wait(timeout=600) for rank in ranks] == [0] * size
    finally:
        for rank in ranks:
            rank.kill()
    first, *others = (torch.load(folder / f"{rank}-of-{size}.pt") for rank in range(size))
    torch.testing.assert_close(others, [first] * (size - 1), rtol=0, atol=0)
    return first


def test_two_and_three_ranks_agree_with_one_process_and_resume_from_two(tmp_path):
    found = {size: launch(size, tmp_path) for size in (2, 3)}
    for name, case in CASES.items():
        expected = Run(case).train(range(STEPS)).result()
        assert not expected["model"]["0.positions"].equal(network(**case.sparsity)[0].positions)
        close = partial(torch.testing.assert_close, rtol=0, atol=1e-11, msg=lambda text, name=name: f"{name}: {text}")
        close([found[2][name], found[3][name]], [expected, expected])
        for part in ("model", "optimizer") if case.resumed else ():
            close(found[2][name, "resumed"][part], found[2][name][part], atol=0)
            close(found[3][name, "resumed"][part], expected[part])


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
    os._exit(0)  # gloo's threads live on, and may abort an interpreter that shuts down this soon after a collective
