"""A user's optimisers in a run, against plain PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.data import TensorDataset
from training_cases import train

import regrow
from regrow.runs.checkpoint import read_checkpoint

DATA = torch.randn(8, 18, generator=torch.Generator().manual_seed(0))
RECIPE = {
    "data.shuffle": False,
    "batch.size": 8,
    "train.steps": 6,
    "optimizer.lr": 0.5,
    "schedule": {"name": "step", "milestones": [3], "gamma": 0.5},
    "sparsity.every": 2,
}


def network():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(12, 16), nn.Tanh(), nn.Linear(16, 9), nn.Tanh(), nn.Linear(9, 6))
    regrow.sparsify(model, layers={"0": 0.3}, init="fresh")
    return model


def task(config):
    return regrow.Task(network(), TensorDataset(DATA[:, :12], DATA[:, 12:]), loss=F.mse_loss)


def run(make, out, settings=None, **options):
    return train(task, out, RECIPE | {"optimizer.name": make} | (settings or {}), **options)


def muon_and_adamw(named_parameters, config):
    matrices = [p for _, p in named_parameters() if p.ndim == 2]
    others = [p for p in dict(named_parameters()).values() if p.ndim != 2]
    return [optim.Muon(matrices, lr=0.02), optim.AdamW([{"params": others[:1], "lr": 0.03}, {"params": others[1:]}])]


def only(kind, **keys):
    return lambda named_parameters, config: kind(named_parameters(), **keys)


class Clipped(optim.SGD):
    def step(self):
        nn.utils.clip_grad_norm_([p for group in self.param_groups for p in group["params"]], 0.1)
        super().step()


@pytest.mark.parametrize(
    "make",
    [muon_and_adamw, only(optim.Rprop), only(optim.Adagrad, initial_accumulator_value=0.1), only(Clipped, lr=0.5)],
    ids=["muon and adamw", "rprop", "adagrad", "coupled"],
)
def test_a_stopped_and_resumed_run_matches_a_plain_loop(make, tmp_path):
    model = network()
    made = make(model.named_parameters, None)
    optimizers = made if isinstance(made, list) else [made]
    schedules = [optim.lr_scheduler.MultiStepLR(optimizer, [3], 0.5) for optimizer in optimizers]
    regrower = regrow.Regrower(model, optimizers, total_steps=6, every=2)
    for _ in range(6):
        model.zero_grad()
        F.mse_loss(model(DATA[:, :12]), DATA[:, 12:]).backward()
        for each in (*optimizers, regrower, *schedules):
            each.step()

    run(make, tmp_path, stop_at=3)
    run(make, tmp_path)
    torch.testing.assert_close(read_checkpoint(tmp_path).model, dict(model.state_dict()))
    assert not torch.equal(model[0].positions, network()[0].positions)


def keeping(where):
    class Odd(optim.SGD):
        count = 0

        def step(self):
            where(self, self.param_groups[0])
            super().step()

    return only(Odd, lr=0.1)


def counting_in_an_attribute(optimizer, group):
    optimizer.count += 1
    for parameter in group["params"]:
        parameter.grad /= optimizer.count


REFUSED = {
    "puts 0.* in no optimiser": lambda named, config: optim.SGD(named[1:]),
    "in two optimisers": lambda named, config: [optim.SGD(named), optim.Adam(named[:1])],
    "not among its named_parameters": only(lambda _: optim.SGD(network().parameters())),
    "returned a NoneType": lambda named, config: None,
    "is no function": optim.SGD,
    "LBFGS needs a closure": only(optim.LBFGS),
    "Adafactor .* cannot follow a regrowth": only(optim.Adafactor),
    "in its groups .'k'": keeping(lambda _, group: group.update(k=group.get("k", 0) + 1)),
    "outside optimizer.state": keeping(counting_in_an_attribute),
    "a list, which no checkpoint can hold": keeping(lambda own, group: own.state[group["params"][0]].update(q=[1])),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_hold_is_refused_before_the_first_step(message, tmp_path):
    with pytest.raises(regrow.InputError, match=message):
        run(REFUSED[message], tmp_path)
    assert not (tmp_path / "metrics.jsonl").exists()


@pytest.mark.parametrize(
    ("key", "value"), [("optimizer.l2", 0.1), ("precision.first_moment", "bf16"), ("optimizer.lr", 0)]
)
def test_settings_of_the_built_in_optimisers_are_refused(key, value, tmp_path):
    with pytest.raises(regrow.InputError, match=key.partition(".")[2]):
        run(muon_and_adamw, tmp_path, {key: value})


def test_a_group_names_the_parameters_that_it_is_shown(tmp_path):
    shapes = {}
    run(keeping(lambda _, group: shapes.update(zip(group["param_names"], group["params"], strict=True))), tmp_path)
    assert {name: p.shape for name, p in shapes.items()} == {name: p.shape for name, p in network().named_parameters()}


def test_a_static_pattern_takes_any_state(tmp_path):
    run(only(optim.Adafactor), tmp_path, {"sparsity.method": "static"})
    assert "row_var" in read_checkpoint(tmp_path).optimizer["0.values"]


def test_16_bit_weights_are_rounded_as_the_built_in_optimisers_round_them(tmp_path):
    ours = run("sgd", tmp_path / "ours", {"precision.mode": "bf16"})
    theirs = run(only(optim.SGD, lr=0.5), tmp_path / "theirs", {"precision.mode": "bf16"})
    assert theirs["weights_sha256"] == ours["weights_sha256"]


def test_a_run_from_a_checkpoint_keeps_the_state_that_fits(tmp_path):
    run("adamw", tmp_path / "first", {"optimizer.lr": 0.01, "train.steps": 2})
    run(muon_and_adamw, tmp_path / "second", from_checkpoint=tmp_path / "first")
    state = read_checkpoint(tmp_path / "second").optimizer
    assert state["2.weight"].keys() == {"momentum_buffer"}
    assert state["2.bias"]["step"].item() == 6


def test_a_file_may_move_but_not_change(tmp_path):
    code = (
        "import torch\n\ndef Make(named_parameters, config):\n    return torch.optim.Adam(named_parameters, lr=0.01)\n"
    )
    for folder, text in {"Here": code, "Moved": code, "Changed": code.replace("0.01", "0.02")}.items():
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "Mine.py").write_text(text)
    run(f"{tmp_path}/Here/Mine.py:Make", tmp_path / "run", stop_at=2)
    assert run(f"{tmp_path}/Moved/Mine.py:Make", tmp_path / "run", stop_at=4)["step"] == 4
    with pytest.raises(regrow.InputError, match=r"other code \(Make\)"):
        run(f"{tmp_path}/Changed/Mine.py:Make", tmp_path / "run")
