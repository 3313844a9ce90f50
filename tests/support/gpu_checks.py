"""What must hold on a GPU. tests/gpu checks it on a real one, and test_simulated_gpu.py on a stand-in."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset
from training_cases import PLAIN_TAGGING, QUIET, TAGGING, Scale, line, lines_of, train, untimed, weights_of

import regrow

ON_GPU, ON_CPU = {"compute.device": "cuda"}, {"compute.device": "cpu"}
RECIPES = {
    "adamw": {},
    "bf16": {"precision.mode": "bf16", "precision.first_moment": "bf16"},
    "fp16": {"precision.mode": "fp16", "precision.growth_interval": 1},
    "bf16-mixed": {"precision.mode": "bf16-mixed"},
    "fp16-mixed": {"precision.mode": "fp16-mixed", "precision.growth_interval": 1},
    "rmsprop": {"optimizer.name": "rmsprop", "optimizer.momentum": 0.5, "precision.tf32": True},
    "lars": {"optimizer.name": "lars", "optimizer.momentum": 0.9, "optimizer.lr": 5},
    "lamb": {"optimizer.name": "lamb", "sparsity.method": "set", "sparsity.block": 4},
}


def agrees_with_the_cpu(folder, optimizer):
    settings = {"optimizer.name": optimizer} | (
        {"optimizer.momentum": 0, "optimizer.lr": 0.02} if optimizer == "lamb" else {}
    )
    gpu = train(PLAIN_TAGGING, folder / "gpu", settings | ON_GPU)
    cpu = train(PLAIN_TAGGING, folder / "cpu", settings | ON_CPU)
    torch.testing.assert_close(weights_of(gpu["out"]), weights_of(cpu["out"]), rtol=1e-3, atol=1e-4)
    assert gpu["val"] == pytest.approx(cpu["val"], rel=1e-3)
    assert lines_of(gpu["out"])[-1]["device_memory"] > 0


def resumes_and_offloads_to_the_same_bits(folder, recipe):
    settings = RECIPES[recipe] | ON_GPU | {"train.steps": 5}
    whole = train(TAGGING, folder / "whole", settings)
    train(TAGGING, folder / "broken", settings | {"layout.offload_optimizer": True}, stop_at=3)
    resumed = train(TAGGING, folder / "broken", settings | {"layout.offload_optimizer": True, "layout.recompute": True})
    assert resumed["weights_sha256"] == whole["weights_sha256"]
    assert untimed(folder / "broken") == untimed(folder / "whole")


def logs_the_same_whenever_it_reads_back(folder):
    settings = ON_GPU | {"sparsity.method": "static", "eval.every": None}
    train(TAGGING, folder / "often", settings | {"log.check_finite": True})
    train(TAGGING, folder / "seldom", settings | {"log.every": 4})
    assert untimed(folder / "seldom") == [each for each in untimed(folder / "often") if each["step"] in (4, 8, 9)]


def a_checkpoint_moves_between_devices(folder):
    train(PLAIN_TAGGING, folder / "moved", ON_GPU, stop_at=2)
    train(PLAIN_TAGGING, folder / "moved", ON_CPU, stop_at=4)
    train(PLAIN_TAGGING, folder / "moved", ON_GPU)
    cpu = train(PLAIN_TAGGING, folder / "cpu", ON_CPU)
    torch.testing.assert_close(weights_of(folder / "moved"), weights_of(folder / "cpu"), rtol=1e-3, atol=1e-4)
    scored = regrow.evaluate(folder / "cpu", QUIET | ON_GPU, trust_code=True)
    assert scored["best"]["val"] == pytest.approx(cpu["val"], rel=1e-4)


def _poisoned(config):
    inputs = torch.ones(8).index_fill(0, torch.tensor(4), math.nan)
    return regrow.Task(nn.Sequential(Scale(), Scale()), TensorDataset(inputs, torch.zeros(8)), loss=F.mse_loss)


def a_nan_between_log_lines_is_never_saved(folder):
    settings = ON_GPU | {"batch.size": 1, "data.shuffle": False, "log.every": 100, "checkpoint.every": 3}
    with pytest.raises(regrow.RunError, match=r"step 5: .*NaN.*check_finite"):
        train(_poisoned, folder, settings)
    assert [path.name for path in (folder / "checkpoints").iterdir()] == ["step-00000003"]
    with pytest.raises(regrow.RunError, match=r"step 5: .*in the input data"):
        train(_poisoned, folder, settings | {"log.check_finite": True})


def keeps_frozen_embeddings_on_the_host(folder):
    models = []

    def task(config):
        models.append(nn.Sequential(nn.Embedding(50, 8), nn.Flatten(), nn.Linear(24, 4)))
        data = TensorDataset(torch.randint(50, (16, 3)), torch.randint(4, (16,)))
        return regrow.Task(models[-1], data, data, F.cross_entropy)

    frozen, on_host = ON_GPU | {"batch.size": 4, "optimizer.freeze": ["0"]}, {"layout.host_embedding": True}
    results = [train(task, folder / "gpu", frozen), train(task, folder / "host", frozen | on_host)]
    assert [(model[0].weight.is_cpu, model[2].weight.is_cpu) for model in models] == [(False, False), (True, False)]
    assert results[0]["weights_sha256"] == results[1]["weights_sha256"]
    with pytest.raises(regrow.InputError, match=r"0\.weight trained on the host"):
        train(task, folder / "trained", ON_GPU | on_host)


def sets_the_arithmetic_and_puts_it_back(folder):
    def settings():
        matmul = torch.backends.cuda.matmul
        reduced = matmul.allow_bf16_reduced_precision_reduction
        return torch.are_deterministic_algorithms_enabled(), matmul.allow_tf32, torch.backends.cudnn.allow_tf32, reduced

    def task(config):
        inside.append(settings())
        return regrow.Task(Scale(), TensorDataset(torch.ones(2), torch.zeros(2)), loss=F.mse_loss)

    before, inside = settings(), []
    train(task, folder / "strict", ON_GPU)
    fast = {"compute.exact": False, "precision.tf32": True, "precision.reduced_accumulation": True}
    train(task, folder / "fast", ON_GPU | fast)
    assert inside == [(True, False, False, False), (False, True, True, True)]
    assert settings() == before


def sets_tf32_in_a_program_that_uses_the_newer_settings(folder):
    def settings():
        return torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision

    def task(config):
        inside.append((*settings(), torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32))
        return line()(config)

    inside, matmul = [], torch.backends.cuda.matmul
    before = torch.backends.fp32_precision, matmul.fp32_precision
    torch.backends.fp32_precision = matmul.fp32_precision = "tf32"
    try:
        train(task, folder, ON_GPU)
        assert inside == [("ieee", "ieee", False, False)]
        assert settings() == ("tf32", "tf32")
    finally:
        torch.backends.fp32_precision, matmul.fp32_precision = before


def takes_expanded_data_from_loader_workers_or_without(folder):
    def task(config):
        def collate(items):
            return torch.tensor(items)[:, None].expand(-1, 3), torch.zeros(1).expand(len(items), 3)

        return regrow.Task(Scale(), [1.0, 2.0], loss=F.mse_loss, collate=collate)

    settings = ON_GPU | {"batch.size": 2, "train.steps": 2, "optimizer.name": "sgd", "optimizer.lr": 0.1}
    for workers in 0, 1:  # forked from a process that is using the GPU
        train(task, folder / str(workers), settings | {"optimizer.momentum": 0, "layout.workers": workers})
        assert weights_of(folder / str(workers))["weight"].item() == pytest.approx(0.25)  # the gradient is 5 w


def explains_running_out_of_memory_in_any_library(folder):
    def task(config):
        raise RuntimeError(messages.pop())

    messages = [
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "Triton Error [CUDA]: out of memory",
        "NCCL error\nLast error:\nCuda failure 2 'out of memory'",
    ]
    while messages:
        with pytest.raises(regrow.RunError, match=r"out of memory on the GPU\. .*layout.recompute"):
            train(task, folder, ON_GPU)


CHECKS = {
    **{
        f"agrees with the CPU: {name}": partial(agrees_with_the_cpu, optimizer=name) for name in ("sgd", "lars", "lamb")
    },
    **{f"resumes: {name}": partial(resumes_and_offloads_to_the_same_bits, recipe=name) for name in RECIPES},
    "reads back": logs_the_same_whenever_it_reads_back,
    "moves": a_checkpoint_moves_between_devices,
    "NaN": a_nan_between_log_lines_is_never_saved,
    "host embedding": keeps_frozen_embeddings_on_the_host,
    "arithmetic": sets_the_arithmetic_and_puts_it_back,
    "newer TF32 settings": sets_tf32_in_a_program_that_uses_the_newer_settings,
    "expanded data": takes_expanded_data_from_loader_workers_or_without,
    "out of memory": explains_running_out_of_memory_in_any_library,
}
LAYOUTS = {
    "replicas": (2, {"layout.replicas": 2}),
    "sharded": (2, {"layout.replicas": 2, "layout.shard_optimizer": True, "layout.offload_optimizer": True}),
    "stages": (2, {"layout.stages": 2}),
    "interleaved": (2, {"layout.placement": [0, 1, 0, 1], "layout.schedule": "afab"}),
    "four stages": (4, {"layout.stages": 4}),
    "both": (4, {"layout.replicas": 2, "layout.stages": 2, "layout.shard_optimizer": True}),
}
"""How many GPUs each needs, and its settings."""
