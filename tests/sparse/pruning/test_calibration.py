"""Calibrating a whole model block by block."""

import copy
import random
from collections import Counter

import pytest
import torch
from torch import nn

import regrow

WIDTH = 8


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 12), nn.Linear(12, WIDTH)

    def forward(self, x, scale=1.0):
        return x + scale * self.down(self.up(x).tanh())


class Stack(nn.Module):
    def __init__(self, depth=4, wiring="chain"):
        super().__init__()
        self.head, self.stem = nn.Linear(WIDTH, 4), nn.Linear(WIDTH, WIDTH)  # not in the order of their calls
        self.blocks, self.wiring = nn.ModuleList(Residual() for _ in range(depth)), wiring

    def forward(self, x, attention_mask=None):
        x = first = self.stem(x)
        for index, block in enumerate(self.blocks):
            y = block(x, scale=index + 1.0)
            x = {"chain": y, "outer sums": x + y, "gated": y * (first > 0)}[self.wiring]
        return self.head(x)


def batches_of(count=3):
    return list(torch.randn(count, 4, 5, WIDTH, dtype=torch.float64))


def pruned_by_hand(model, groups, batches):
    """For each group of layers, runs the whole model, and prunes each layer alone on what it was given."""
    model = copy.deepcopy(model).eval()
    for group in groups:
        seen = {layer: [] for layer in map(model.get_submodule, group)}
        hooks = [
            layer.register_forward_pre_hook(lambda m, args, s=seen: s[m].append(args[0].detach())) for layer in seen
        ]
        for batch in batches:
            model(**batch) if isinstance(batch, dict) else model(batch)
        for hook, (layer, inputs) in zip(hooks, seen.items(), strict=True):
            hook.remove()
            regrow.sparsify(layer, 0.5, init="sparsegpt", calibration=inputs)
    return model


@pytest.mark.parametrize("wiring", ["chain", "outer sums", "gated"])
def test_each_block_is_pruned_on_what_the_pruned_blocks_before_it_give(wiring):
    model, batches = Stack(wiring=wiring).double(), batches_of()
    groups = [["stem"], *([f"blocks.{index}.up", f"blocks.{index}.down"] for index in range(4)), ["head"]]
    expected = pruned_by_hand(model, groups, batches)
    regrow.sparsify(model, 0.5, init="sparsegpt", calibration=(batch for batch in batches))
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


def test_gpt2_is_pruned_block_by_block_in_spite_of_its_cache():
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=8, n_layer=3, n_head=2, n_positions=9)).double()
    batches = [{"input_ids": ids} for ids in torch.randint(50, (2, 6, 9))]
    names = ["attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"]
    expected = pruned_by_hand(model, [[f"transformer.h.{i}.{name}" for name in names] for i in range(3)], batches)
    calls = []
    model.transformer.h[0].ln_1.register_forward_hook(lambda *_: calls.append(None))
    regrow.sparsify(model, 0.5, init="sparsegpt", calibration=batches, exclude="lm_head")
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    assert len(calls) == 2 * len(batches) + 2


def test_a_block_runs_twice_for_each_batch_however_deep_the_model():
    model, calls = Stack(depth=9).double(), Counter()
    for block in model.blocks:
        block.up.register_forward_hook(lambda layer, *_: calls.update([layer]))
    regrow.sparsify(model, 0.5, init="wanda", calibration=batches_of(5))
    assert list(calls.values()) == [2 * 5 + 2] * 9  # the first batch also goes through two trials


def test_a_block_that_is_called_twice_is_pruned_on_both_calls():
    shared = Residual()
    model, batches = nn.Sequential(shared, shared, nn.Linear(WIDTH, 4)).double(), batches_of()
    expected = pruned_by_hand(model, [["0.up", "0.down"], ["2"]], batches)
    regrow.sparsify(model, 0.5, init="sparsegpt", calibration=batches)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


def test_a_transformer_encoder_is_calibrated_in_spite_of_its_fused_path():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 16, batch_first=True)
    model, batches = nn.TransformerEncoder(layer, 2).double(), batches_of()
    expected = pruned_by_hand(model, [[f"layers.{i}.linear1", f"layers.{i}.linear2"] for i in range(2)], batches)
    regrow.sparsify(model, 0.5, init="sparsegpt", calibration=batches, exclude="*.self_attn")
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    assert torch.backends.mha.get_fastpath_enabled()


def test_under_one_threshold_magnitudes_set_the_sizes_and_the_method_chooses_within_them():
    model = Stack().double()
    by_magnitude, settings = copy.deepcopy(model), {"start_density": 0.4, "distribution": "global"}
    regrow.sparsify(by_magnitude, 0.1, **settings)
    regrow.sparsify(model, 0.1, init="wanda", calibration=batches_of(), **settings)
    pairs = [pair for pair in zip(model.modules(), by_magnitude.modules(), strict=True) if hasattr(pair[0], "mask")]
    assert [ours.nonzeros for ours, _ in pairs] == [theirs.nonzeros for _, theirs in pairs]
    assert not torch.equal(model.stem.mask(), by_magnitude.stem.mask())


def test_padding_is_left_out():
    padded, x = Stack().double(), torch.randn(6, 5, WIDTH, dtype=torch.float64)
    plain, mask = copy.deepcopy(padded), torch.arange(5) < torch.tensor([5, 1, 3, 4, 2, 5])[:, None]
    x[~mask] = 100
    regrow.sparsify(padded, 0.5, init="sparsegpt", calibration=[{"x": x, "attention_mask": mask.long()}])
    regrow.sparsify(plain, 0.5, init="sparsegpt", calibration=[x[mask]])
    torch.testing.assert_close(padded.state_dict(), plain.state_dict())


def test_modes_statistics_generators_and_batches_stay_as_they_were():
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 4))
    model[3].eval()
    model[1].register_forward_hook(lambda _, __, y: y + torch.rand(1) + random.random())
    data = torch.randn(10, 4)
    before = copy.deepcopy((data, model[2].state_dict(), torch.get_rng_state())), random.getstate()
    loader = torch.utils.data.DataLoader(data.split(5), batch_size=None, shuffle=True)
    regrow.sparsify(model, 0.5, init="sparsegpt", calibration=loader)
    torch.testing.assert_close((data, model[2].state_dict(), torch.get_rng_state()), before[0], rtol=0, atol=0)
    assert random.getstate() == before[1]
    assert [module.training for module in model] == [True, True, True, False, True]


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        (torch.full((2, WIDTH), torch.nan), regrow.InputError, "'stem' gets inputs that are not finite"),
        ([torch.ones(2, WIDTH), torch.ones(2)], TypeError, "batch 0 of the calibration"),
    ],
)
def test_a_bad_batch_is_named_and_changes_nothing(bad, error, message):
    model = Stack()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(error, match=message):
        regrow.sparsify(model, 0.5, init="sparsegpt", calibration=[bad])
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_an_error_in_the_last_block_leaves_the_earlier_ones_as_they_were():
    model, x = Stack(), torch.randn(9, WIDTH)
    regrow.sparsify(model, layers={"stem": 0.8})
    before, output = copy.deepcopy(model.state_dict()), model(x)
    hook = model.blocks[-1].register_forward_hook(lambda _, __, y: y / 0)
    with pytest.raises(regrow.InputError, match="'head' gets inputs that are not finite"):
        regrow.sparsify(model, 0.5, init="sparsegpt", calibration=[x])
    hook.remove()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(model(x), output)
    assert all(module.training and not module._forward_pre_hooks for module in model.modules())


def test_a_layer_without_inputs_is_pruned_by_magnitude_with_a_warning(caplog):
    model = Stack()
    model.spare = nn.Linear(6, 6)
    expected = copy.deepcopy(model.spare)
    regrow.sparsify(expected, 0.5)
    regrow.sparsify(model, 0.5, init="sparsegpt", calibration=[torch.randn(9, WIDTH)])
    assert torch.equal(model.spare.dense_weight(), expected.dense_weight())
    assert "no input but zeros: spare." in caplog.text


@pytest.mark.parametrize(
    ("init", "calibration", "message"),
    [
        ("wanda", None, "needs sample inputs"),
        ("wanda", iter([]), "is empty"),
        ("sparsegpt", torch.ones(3, WIDTH), r"is a Tensor.*\[batch\]"),
        ("sparsegpt", {"x": torch.ones(3, WIDTH)}, r"is a dict.*\[batch\]"),
        ("sparsegpt", 128, "give a list of batches"),
        ("magnitude", [torch.ones(3, WIDTH)], "uses no calibration"),
    ],
)
def test_calibration_of_the_wrong_form_is_refused(init, calibration, message):
    with pytest.raises(regrow.InputError, match=message):
        regrow.sparsify(Stack(), 0.5, init=init, calibration=calibration)
