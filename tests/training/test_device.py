import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import TensorDataset
from training_cases import Scale, line, train

import regrow


@pytest.mark.parametrize(
    ("device", "message"),
    [("cuda", "cuda, but .* give --compute.device cpu"), ("mps", "Apple's GPUs"), ("cuda:1", "CUDA_VISIBLE_DEVICES")],
)
def test_a_device_that_cannot_be_had_is_refused(tmp_path, device, message):
    with pytest.raises(regrow.InputError, match=message):
        train(line(), tmp_path, {"compute.device": device})


def test_settings_for_a_gpu_change_nothing_on_the_cpu(tmp_path):
    moving = {"optimizer.momentum": 0.9, "optimizer.lr": 1e-3, "batch.size": 4}
    for_a_gpu = {"layout.offload_optimizer": True, "layout.host_embedding": True, "precision.tf32": True}
    plain, other = train(line(), tmp_path / "a", moving), train(line(), tmp_path / "b", moving | for_a_gpu)
    assert plain["weights_sha256"] == other["weights_sha256"]


def failing_in(action):
    class Failing(Scale):
        def forward(self, x):
            action()

    return lambda config: regrow.Task(Failing(), TensorDataset(torch.ones(2), torch.ones(2)), loss=F.mse_loss)


def test_running_out_of_memory_names_the_settings_that_help(tmp_path):
    with pytest.raises(regrow.RunError, match=r"out of memory\. .*layout.recompute.*batch.micro"):
        train(failing_in(lambda: torch.empty(2**60, dtype=torch.uint8)), tmp_path)


def test_an_operation_without_a_deterministic_form_is_named(tmp_path):
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.raises(regrow.InputError, match=r"the model uses put_, .*compute.exact: false"):
            train(failing_in(lambda: torch.ones(2).put_(torch.tensor([0]), torch.ones(1))), tmp_path)
    finally:
        torch.use_deterministic_algorithms(False)
