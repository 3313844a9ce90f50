import torch
import torch.nn.functional as F
from torch.utils.data import TensorDataset
from torch.utils.flop_counter import flop_registry
from training_cases import train

import regrow
from regrow.model.profiling import FlopMeter


def test_grouped_queries_are_counted_by_our_formula_since_pytorchs_may_raise(monkeypatch):
    def as_in_2_11(*_, **__):
        raise AssertionError

    monkeypatch.setitem(flop_registry, torch.ops.aten._scaled_dot_product_flash_attention_for_cpu, as_in_2_11)
    queries, keys = torch.randn(1, 4, 5, 8, requires_grad=True), torch.randn(1, 2, 7, 8)
    with FlopMeter() as meter:
        F.scaled_dot_product_attention(queries, keys, keys, enable_gqa=True).sum().backward()
    assert meter.flops == (2 + 4) * 2 * (4 * 5 * 7 * 8)  # two products forward, and four backward


def test_scoring_runs_no_backward_pass_which_cudnn_refuses_in_eval_mode(tmp_path):
    class LikeCudnn(torch.nn.Linear):
        def forward(self, x):
            output, training = super().forward(x), self.training
            if output.requires_grad:
                output.register_hook(lambda _: None if training else 1 / 0)
            return output

    def make(config):
        data = TensorDataset(torch.ones(2, 1), torch.ones(2, 1))
        return regrow.Task(LikeCudnn(1, 1), data, data, F.mse_loss)

    assert train(make, tmp_path)["val"]["count"] == regrow.evaluate({"task": make})["results"][0]["val"]["count"] == 2
