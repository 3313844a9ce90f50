import pytest
import torch
from torch import nn

from regrow.config.precision import PrecisionSection
from regrow.optim.precision import Precision

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16


def precision_of(mode):
    return Precision.of(PrecisionSection(mode=mode))


@pytest.mark.parametrize(
    ("mode", "weights", "compute"),
    [
        ("fp32", FP32, FP32),
        ("bf16-mixed", FP32, BF16),
        ("fp16-mixed", FP32, FP16),
        ("bf16", BF16, BF16),
        ("fp16", FP16, FP16),
    ],
)
def test_a_model_with_every_kind_of_norm_trains_in_each_mode(mode, weights, compute):
    norms = [nn.BatchNorm2d(4), nn.InstanceNorm2d(4, affine=True, track_running_stats=True), nn.GroupNorm(2, 4)]
    model = nn.Sequential(nn.Conv2d(3, 4, 1), *norms, nn.LayerNorm(5), nn.Linear(5, 2))
    precision = precision_of(mode)
    precision.cast_model(model)
    for training in (False, True):
        with precision.autocast():
            output = model.train(training)(precision.cast_input(torch.randn(2, 3, 5, 5)))
    output.sum().backward()
    assert (model[0].weight.dtype, model[0].weight.grad.dtype, output.dtype) == (weights, weights, compute)
    assert (model[1].running_var.dtype, model[1].num_batches_tracked.dtype) == (FP32, torch.int64)


def test_casting_keeps_ties_strides_and_integer_buffers():
    model = nn.Sequential(*(nn.Conv2d(3, 3, 2) for _ in range(3))).to(memory_format=torch.channels_last)
    weight = model[1].weight = model[0].weight
    model[2].weight = nn.Parameter(weight.data)
    model.register_buffer("positions", torch.tensor([70_001], dtype=torch.int32))
    model.register_buffer("table", torch.ones(2))
    precision_of("bf16").cast_model(model)
    assert model[0].weight is model[1].weight is weight
    assert model[2].weight.data_ptr() == weight.data_ptr()
    assert weight.is_contiguous(memory_format=torch.channels_last)
    assert (weight.dtype, model.table.dtype, model.positions.tolist()) == (BF16, BF16, [70_001])


@pytest.mark.parametrize(
    ("mode", "before", "after"),
    [("fp32", torch.float64, torch.float64), ("fp32", BF16, FP32), ("bf16-mixed", torch.float64, FP32)],
)
def test_only_fp32_mode_leaves_float64_alone(mode, before, after):
    model = nn.Linear(2, 2, dtype=before)
    precision_of(mode).cast_model(model)
    assert model.weight.dtype == after


def test_inputs_that_are_not_floats_keep_their_dtype():
    assert precision_of("bf16").cast_input(torch.tensor([70_001])).tolist() == [70_001]
    assert precision_of("fp32").cast_input(torch.ones(1, dtype=torch.float64)).dtype == torch.float64


def test_a_hub_model_keeps_its_rotary_frequencies_exact():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 8, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
    model = transformers.LlamaModel(transformers.LlamaConfig(num_attention_heads=1, **sizes))
    frequencies = model.rotary_emb.inv_freq.tolist()
    precision_of("bf16").cast_model(model)
    assert model.rotary_emb.inv_freq.tolist() == frequencies
    assert model(torch.tensor([[1, 2]])).last_hidden_state.dtype == BF16


def test_the_notice_is_only_for_a_format_that_the_processor_lacks(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True, "avx512_fp16": False})
    assert precision_of("fp32").notice() is precision_of("bf16").notice() is None
    assert "save memory but not time" in precision_of("fp16-mixed").notice()
