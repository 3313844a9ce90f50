import warnings
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from gpu_checks import CHECKS, LAYOUTS, ON_GPU
from gpu_tasks import TASKS, recipe_of, trains_resumes_and_predicts
from torch import nn
from torch.utils.data import TensorDataset
from training_cases import TAGGING, train

import regrow
from regrow.training import loop


@pytest.mark.parametrize("name", CHECKS)
def test_one_gpu(tmp_path, name):
    CHECKS[name](tmp_path)


@pytest.mark.parametrize("mode", ["fp32", "bf16", "bf16-mixed", "fp16", "fp16-mixed"])
@pytest.mark.parametrize("task", TASKS)
def test_every_task_in_every_precision(tmp_path, task, mode):
    trains_resumes_and_predicts(tmp_path, task, mode)


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_gives_the_same_bits(tmp_path, name):
    needed, layout = LAYOUTS[name]
    if torch.cuda.device_count() < needed:
        pytest.skip(f"needs {needed} GPUs")
    alone, together = train(TAGGING, tmp_path / "a", ON_GPU), train(TAGGING, tmp_path / "b", ON_GPU | layout)
    assert together["weights_sha256"] == alone["weights_sha256"]


@pytest.mark.parametrize("task", TASKS)
def test_the_host_never_waits_within_a_step(tmp_path, task):
    """By CUDA's own account, which takes in the waits inside PyTorch's operators."""

    def watched(function):
        def call(trainer, step, *arguments, **options):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Synchronization debug mode")
                torch.cuda.set_sync_debug_mode("error" if step >= 2 else "default")  # the first build what is kept
            steps.add(step)
            try:
                return function(trainer, step, *arguments, **options)
            finally:
                torch.cuda.set_sync_debug_mode("default")

        return call

    steps = set()
    settings = {"train.steps": 4, "batch.size": 4, "batch.micro": 2, "log.every": 100, "log.samples": False}
    static = {"sparsity": {"density": 0.5, "method": "static"}, "precision.mode": "bf16-mixed"}
    with patch.multiple(loop, **{name: watched(getattr(loop, name)) for name in ("forward_backward", "update")}):
        train(recipe_of(task, tmp_path)[0], tmp_path / "run", ON_GPU | settings | static)
    assert steps == {0, 1, 2, 3}


def test_compiled_blocks_resume_to_the_same_bits(tmp_path):
    settings = ON_GPU | {"compute.compile": True, "train.steps": 8, "sparsity.every": 3, "eval.enabled": False}
    whole = train({"base": "digits-rigl"}, tmp_path / "whole", settings)
    train({"base": "digits-rigl"}, tmp_path / "broken", settings, stop_at=4)
    assert train({"base": "digits-rigl"}, tmp_path / "broken", settings)["weights_sha256"] == whole["weights_sha256"]


def test_an_operation_that_cannot_repeat_is_named(tmp_path):
    def task(config):
        model = nn.Sequential(nn.Conv2d(1, 2, 1), nn.AdaptiveAvgPool2d(2), nn.Flatten())
        return regrow.Task(model, TensorDataset(torch.randn(4, 1, 5, 5), torch.randn(4, 8)), loss=F.mse_loss)

    with pytest.raises(regrow.InputError, match="adaptive_avg_pool2d_backward"):
        train(task, tmp_path, ON_GPU)
