"""Deferred weights give the run that a whole model gives, and no process holds more than its part."""

from functools import partial

import deferred_cases
import pytest
import torch
from deferred_cases import DEPTH, LAYER, SETTINGS, WIDTH, Peak, bits, initialize, make, meta_model
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from training_cases import QUIET, on_processes, train

import regrow
from regrow.base.deferred import deferring, is_absent, value_of
from regrow.model import shapes_only
from regrow.model.hub import weights
from regrow.optim.adapter import TorchOptimizers

WHOLE = {"model.args.whole": True}
SPARSE = {"sparsity.density": 0.4, "sparsity.every": 1, "sparsity.calibration": 20}
CASES = {
    "dense": {},
    "bf16": SPARSE | {"precision.mode": "bf16"},
    "fresh": SPARSE | {"sparsity.init": "fresh", "sparsity.block": 4},
    "global": SPARSE | {"sparsity.distribution": "global", "sparsity.start_density": 0.8},
    "sparsegpt": SPARSE | {"sparsity.init": "sparsegpt"},
}


@pytest.mark.parametrize("case", CASES)
def test_a_deferred_model_trains_as_the_whole_one_does(tmp_path, case):
    assert bits(tmp_path / "deferred", CASES[case]) == bits(tmp_path / "whole", CASES[case] | WHOLE)


@pytest.mark.slow
def test_stages_hold_only_their_own_part_and_give_the_bits_of_one_process(tmp_path):
    bits(tmp_path / "teacher", {})
    cases = CASES | {
        "taught": {"distill.teacher": str(tmp_path / "teacher"), "distill.blocks": 1, "train.ema": 0.5},
        "changed by the trial": {"model.args.max_norm": 0.5, "train.steps": 0, "eval.enabled": False},
    }

    def on_stages(name, split, **options):
        return partial(bits, tmp_path / name, cases[name] | {"layout.split": split}, **options)

    calls = {f"start of {name}": on_stages(name, [1, 3, 2], stop_at=1) for name in ("global", "sparsegpt")}
    calls |= {name: on_stages(name, [2, 2, 2], callbacks=[Peak(tmp_path / name)]) for name in cases}
    staged = on_processes(3, calls)
    for name, settings in cases.items():
        assert staged[name] == bits(tmp_path / f"one-{name}", settings), name
    for name in ("dense", "taught"):  # the teacher's weights come from its checkpoint, and are not counted
        held = [(tmp_path / f"{name}-rank{rank}.txt").read_text().split() for rank in range(3)]
        assert [[int(count) / LAYER for count in each] for each in held] == [[1, 1], [2, 2], [1, 1]]


def test_sparsegpt_holds_the_dense_weights_of_one_block(tmp_path):
    bits(tmp_path, CASES["sparsegpt"] | {"train.steps": 0})
    assert 0 < max(deferred_cases.peaks) <= LAYER


def test_a_sparse_run_is_cut_further_as_a_whole_model_is(tmp_path):
    bits(tmp_path / "first", SPARSE)
    for init in ("magnitude", "sparsegpt"):
        again = SPARSE | {"sparsity.density": 0.2, "sparsity.init": init, "train.start_from": str(tmp_path / "first")}
        assert bits(tmp_path / init, again) == bits(tmp_path / f"whole-{init}", again | WHOLE)


def test_outside_a_run_the_model_is_filled_at_once():
    model = meta_model()
    regrow.defer_weights(model, initialize)
    assert model[-1].table.weight is model[0].weight
    assert torch.equal(model[1].gain, torch.linspace(0.5, 1, WIDTH))
    matrices = torch.stack([layer.up.weight for layer in model[1:-1]])
    assert len(matrices.unique(dim=0)) == DEPTH
    assert float(matrices.detach().std()) == pytest.approx(0.3, rel=0.2)
    assert model(torch.tensor([1, 2])).isfinite().all()


@pytest.mark.parametrize("left", ["weight", "running_var", "num_batches_tracked"])
def test_a_tensor_that_is_left_unset_is_named(left):
    with pytest.raises(regrow.InputError, match=f"left {left} unset"):
        regrow.defer_weights(nn.BatchNorm1d(3, device="meta"), lambda name, tensor: name == left or tensor.zero_())


@pytest.mark.parametrize("change", [nn.Module.double, lambda model: nn.init.zeros_(model[0].weight)])
def test_a_model_that_is_changed_afterwards_is_refused(tmp_path, change):
    def changed(config):
        task = make(config)
        change(task.model)
        return task

    with pytest.raises(regrow.InputError, match=r"0\.weight was changed after it was deferred"):
        train(changed, tmp_path, SETTINGS)


def test_a_deferred_model_beside_the_tasks_own_is_made_whole(tmp_path):
    others = []

    def with_another(config):
        others.append(make(config).model)
        return make(config)

    train(with_another, tmp_path, SETTINGS)
    assert others[0](torch.arange(3)).isfinite().all()


def test_a_model_that_the_top_of_a_file_loads_is_whole(tmp_path):
    train({"base": "digits-rigl"}, tmp_path / "digits", {"train.steps": 1, "sparsity": None})
    (tmp_path / "top.py").write_text(
        "import regrow\nfrom deferred_cases import make\n"
        f"assert all(each.isfinite().all() for each in regrow.load({str(tmp_path / 'digits')!r}).parameters())\n"
    )
    assert train({"task": f"{tmp_path / 'top.py'}:make"}, tmp_path / "run", SETTINGS)["step"] == 3


def test_an_optimisers_function_reads_the_weights_of_other_stages():
    with deferring():
        regrow.defer_weights(model := meta_model(), initialize)
    parameters, seen = dict(model.named_parameters()), {}

    def reading(named):
        seen.update((name, weight.detach().norm()) for name, weight in named)
        return torch.optim.SGD([weight for _, weight in named])

    TorchOptimizers(reading, parameters)
    assert all(map(is_absent, parameters.values()))
    assert seen == {name: value_of(weight).norm() for name, weight in parameters.items()}


def test_a_large_models_plan_keeps_its_stored_zeros(tmp_path, monkeypatch):
    def pruned(config):
        task = make(config)
        model = meta_model()
        regrow.defer_weights(model, lambda name, tensor: tensor.bernoulli_(0.25 if tensor.ndim > 1 else 1))
        return regrow.Task(model, task.train, loss=task.loss)

    monkeypatch.setattr(shapes_only, "MOST_WEIGHTS_RUN", 10)
    settings = {"sparsity.init": "nonzero", "optimizer.freeze": ["1.up.values"], "out": str(tmp_path / "run")}
    assert regrow.plan({"task": pruned}, SETTINGS | settings)["shapes_only"]  # and the pattern found a sparse layer


def test_a_plan_holds_one_block_at_a_time(tmp_path):
    deferred_cases.alive.clear()
    deferred_cases.peaks.clear()
    regrow.plan({"task": make}, SETTINGS | {"out": str(tmp_path / "run")})
    assert max(deferred_cases.peaks) == LAYER


def test_a_single_cut_scores_and_times_the_dense_model_block_by_block(tmp_path, monkeypatch):
    bits(tmp_path / "dense", {})
    alive, peaks = [], []

    def counted(entry):
        tensor = entry.load()
        if tensor.shape == (WIDTH, WIDTH):
            alive.append(StorageWeakRef(tensor.untyped_storage()))
            peaks.append(sum(not storage.expired() for storage in alive) * tensor.numel())
        return [tensor]

    score = regrow.evaluate(tmp_path / "dense", trust_code=True)["results"][-1]["val"]
    monkeypatch.setattr(weights, "read_one", counted)
    settings = QUIET | {"task": make, "train.steps": 0, "out": str(tmp_path / "cut"), "sparsity.calibration": 20}
    dense, pruned = regrow.prune(tmp_path / "dense", 0.5, settings)["results"]
    assert max(peaks) == LAYER
    assert dense["val"] == score
    assert dense["nonzeros"] - pruned["nonzeros"] == DEPTH * LAYER // 2


def test_a_model_that_a_task_loads_for_itself_is_whole(tmp_path):
    train({"base": "digits-rigl"}, tmp_path / "digits", {"train.steps": 1, "sparsity": None})
    outputs = []

    def loading(config):
        outputs.append(regrow.load(tmp_path / "digits")(torch.ones(1, 1, 8, 8)))
        return make(config)

    regrow.plan({"task": loading}, SETTINGS | {"out": str(tmp_path / "run")})
    assert torch.equal(outputs[0], regrow.load(tmp_path / "digits")(torch.ones(1, 1, 8, 8)))
