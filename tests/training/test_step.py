"""One process's steps against plain PyTorch and against values worked by hand."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset
from training_cases import IN_ORDER, TAGGING, Scale, line, lines_of, token_loss, train, weights_of

import regrow


def against_plain(tmp_path, model, batches, loss, settings, /, **task):
    """Train a copy of `model` in the engine and `model` itself by `loss(model, batch)`, and compare them."""
    ours = copy.deepcopy(model)
    given = {key: value(ours) if key == "loss_of" else value for key, value in task.items()}
    given["loss"] = given.pop("loss_of", given.get("loss"))
    result = train(lambda _: regrow.Task(ours, **given), tmp_path, IN_ORDER | settings)
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0.1)
    for batch in batches:
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()
    torch.testing.assert_close(weights_of(tmp_path), dict(model.state_dict()))
    return result


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("micro", [1, 2, 3, 5, 7, 16, 100])
def test_one_update_gives_minus_186_for_any_micro_batch(tmp_path, micro):
    train(line(), tmp_path, {"batch.size": 16, "batch.micro": micro, "optimizer.lr": 1})
    assert weights_of(tmp_path)["0.weight"].item() == pytest.approx(-186)


def test_micro_batches_are_weighted_by_their_labels(tmp_path):
    losses = torch.tensor([[10.0] + [0] * 8, [1.0] * 9])
    labels = torch.tensor([[0] + [-100] * 8, [0] * 9])

    def loss(output, target):
        return output[target != -100].mean()

    data, settings = TensorDataset(losses, labels), {"batch.size": 2, "batch.micro": 1}
    result = against_plain(
        tmp_path, Scale(), [0], lambda m, _: loss(m(losses), labels), settings, train=data, loss=loss
    )
    assert result["train"]["loss"] == pytest.approx(1.9)


@pytest.mark.parametrize(("drop_last", "sizes"), [(False, [4, 4, 2]), (True, [4, 4])])
def test_the_short_last_batch_is_a_plain_mean_or_is_dropped(tmp_path, drop_last, sizes):
    x, y = torch.randn(10, 3), torch.randn(10, 1)
    batches = list(zip(x.split(4), y.split(4), strict=True))[: len(sizes)]
    settings = {"batch.size": 4, "batch.micro": 3, "batch.drop_last": drop_last}
    task = {"train": TensorDataset(x, y), "loss": F.mse_loss}
    result = against_plain(tmp_path, nn.Linear(3, 1), batches, lambda m, b: F.mse_loss(m(b[0]), b[1]), settings, **task)
    assert result["step"] == len(sizes)


def test_micro_batches_and_steps_without_labels_add_nothing(tmp_path):
    x, labels = torch.randn(6, 2, 3), torch.full((6, 2), -100)
    labels[1, 0] = labels[4, 1] = labels[5, 0] = 1
    batches = [(x[:2], labels[:2]), (x[4:], labels[4:])]
    settings, task = {"batch.size": 2, "batch.micro": 1}, {"train": TensorDataset(x, labels), "loss": token_loss}
    against_plain(tmp_path, nn.Linear(3, 3), batches, lambda m, b: token_loss(m(b[0]), b[1]), settings, **task)
    assert ["loss" in line["train"] for line in lines_of(tmp_path)] == [True, False, True]


def test_each_term_of_the_loss_has_its_own_count(tmp_path):
    x, a, b = torch.randn(4, 3), torch.tensor([0, -100, -100, -100]), torch.tensor([1, 2, -100, 0])

    def terms(output, target):
        return {name: F.cross_entropy(output, labels) for name, labels in target.items()}

    def count(target):
        return {name: (labels != -100).sum() for name, labels in target.items()}

    model, data = nn.Linear(3, 3), [(x[i], {"a": a[i], "b": b[i]}) for i in range(4)]
    expected = {f"{name}_loss": term.item() for name, term in terms(model(x), {"a": a, "b": b}).items()}
    whole = lambda model, _: sum(terms(model(x), {"a": a, "b": b}).values())  # noqa: E731
    result = against_plain(tmp_path, model, [0], whole, {"batch.micro": 1}, train=data, loss=terms, count=count)
    assert result["train"] == pytest.approx(expected | {"loss": sum(expected.values()), "loss_std": 0})


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Bilinear(2, 3, 1)

    def forward(self, left, right):
        return self.layer(left, right)


def test_a_mapping_as_input_is_passed_as_keywords(tmp_path):
    left, right, y = torch.randn(5, 2), torch.randn(5, 3), torch.randn(5, 1)
    task = {"train": [({"right": right[i], "left": left[i]}, y[i]) for i in range(5)], "loss": F.mse_loss}
    against_plain(tmp_path, TwoInputs(), [0], lambda m, _: F.mse_loss(m(left, right), y), {"batch.micro": 2}, **task)


@pytest.mark.parametrize("causal", [True, False])
def test_a_transformers_model_brings_its_own_loss_and_its_labels_are_counted_as_it_counts_them(tmp_path, causal):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 9, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    if causal:
        config = transformers.GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, eos_token_id=0)
        model = transformers.GPT2LMHeadModel(config)
    else:
        config = transformers.BertConfig(**sizes, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
        model = transformers.BertForMaskedLM(config)
    tokens = torch.randint(9, (3, 5))
    labels = tokens.masked_fill(torch.arange(5) >= torch.tensor([[2], [5], [3]]), -100)
    data = [{"input_ids": tokens[i], "labels": labels[i]} for i in range(3)]
    own = lambda model, _: model(input_ids=tokens, labels=labels).loss  # noqa: E731
    against_plain(tmp_path, model.eval(), [0], own, {"batch.micro": 1}, train=data)


def test_blocks_may_work_in_place_repeat_and_share_a_sparse_gradient(tmp_path):
    shared = nn.Linear(4, 4)
    model = nn.Sequential(nn.Embedding(5, 4, sparse=True), shared, nn.ReLU(inplace=True), shared, nn.Identity())
    x, y = torch.randint(5, (6,)), torch.randn(6, 4)
    task = {"train": TensorDataset(x, y), "loss": F.mse_loss}
    against_plain(
        tmp_path, model, [0, 0], lambda m, _: F.mse_loss(m(x), y), {"batch.micro": 2, "train.steps": 2}, **task
    )


class Halves(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Parameter(torch.randn(shape)) for shape in [(2, 2), 4, 4])

    def forward(self, x):
        return x @ (self.a + self.b.view(2, 2) + self.c.view(2, 2))


def test_gradients_that_share_memory_are_each_summed_once(tmp_path):
    x, y = torch.randn(4, 2), torch.randn(4, 2)
    task = {"train": TensorDataset(x, y), "loss": F.mse_loss}
    against_plain(tmp_path, Halves(), [0], lambda m, _: F.mse_loss(m(x), y), {"batch.micro": 1}, **task)


def test_a_weight_that_is_a_view_with_gaps_gets_its_own_update(tmp_path):
    model, x, y = nn.Linear(4, 3), torch.randn(4, 4), torch.randn(4, 3)
    model.weight = nn.Parameter(torch.randn(3, 8)[:, :4])
    expected = model.weight - torch.autograd.grad(F.mse_loss(model(x), y), model.weight)[0]
    train(lambda _: regrow.Task(model, TensorDataset(x, y), loss=F.mse_loss), tmp_path, {"optimizer.lr": 1})
    torch.testing.assert_close(weights_of(tmp_path)["weight"], expected)


def test_channels_last_weights_get_the_update_of_plain_adamw(tmp_path):
    model = nn.Conv2d(3, 4, 2, bias=False).to(memory_format=torch.channels_last)
    ours, x, y = copy.deepcopy(model), torch.randn(4, 3, 2, 2), torch.randn(4, 4, 1, 1)
    settings = IN_ORDER | {"optimizer.name": "adamw", "batch.micro": 2}
    train(lambda _: regrow.Task(ours, TensorDataset(x, y), loss=F.mse_loss), tmp_path, settings)
    F.mse_loss(model(x), y).backward()
    torch.optim.AdamW(model.parameters(), lr=0.1, weight_decay=0).step()
    torch.testing.assert_close(ours.weight, model.weight)


def test_a_loss_that_reads_every_block_makes_the_model_one_block(tmp_path):
    model, x, y = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1)), torch.randn(4, 3), torch.randn(4, 1)

    def loss_of(model):
        return lambda output, target: F.mse_loss(output, target) + model[0].weight.abs().sum()

    task = {"train": TensorDataset(x, y), "loss_of": loss_of}
    against_plain(tmp_path, model, [0], lambda m, _: loss_of(m)(m(x), y), {"batch.micro": 2}, **task)


class Box:
    def __init__(self, value):
        self.value = value


class Wrap(nn.Linear):
    def forward(self, x):
        return Box(super().forward(x))


class Unwrap(nn.Linear):
    def forward(self, box):
        return super().forward(box.value)


def test_a_tensor_hidden_at_a_boundary_makes_the_model_one_block_or_refuses_given_blocks(tmp_path):
    model, x, y = nn.Sequential(Wrap(3, 3), Unwrap(3, 1)), torch.randn(4, 3), torch.randn(4, 1)
    task = {"train": TensorDataset(x, y), "loss": F.mse_loss}
    against_plain(tmp_path / "a", model, [0], lambda m, _: F.mse_loss(m(x), y), {"batch.micro": 2}, **task)
    with pytest.raises(regrow.InputError, match=r"not a chain: block 'unwrap'.* uses the parameter 0\."):
        train(lambda _: regrow.Task(model, **task, blocks={"wrap": model[0], "unwrap": model[1]}), tmp_path / "b")


@pytest.mark.parametrize("momentum", [0.1, None])
def test_batch_norm_on_whole_batches_is_that_of_plain_pytorch(tmp_path, momentum):
    model = nn.Sequential(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3, momentum=momentum), nn.Flatten(), nn.Linear(12, 1))
    x, y = torch.randn(8, 2, 2, 2), torch.randn(8, 1)
    batches, task = zip(x.split(4), y.split(4), strict=True), {"train": TensorDataset(x, y), "loss": F.mse_loss}
    settings = {"batch.size": 4, "layout.recompute": True}
    against_plain(tmp_path, model, batches, lambda m, b: F.mse_loss(m(b[0]), b[1]), settings, **task)


def test_batch_norm_moves_once_a_step_by_its_count_weighted_statistics(tmp_path):
    norm, x = nn.BatchNorm1d(1), torch.tensor([[1.0], [2], [6], [10], [20]])
    train(lambda _: regrow.Task(norm, TensorDataset(x, x), loss=F.mse_loss), tmp_path, IN_ORDER | {"batch.micro": 3})
    # Means 3 and 15, variances 7 and 50, of three rows and of two.
    assert norm.running_mean.item() == pytest.approx(0.1 * 7.8)
    assert norm.running_var.item() == pytest.approx(0.9 + 0.1 * 24.2)
    assert norm.num_batches_tracked == 1
    norm(x)
    assert norm.num_batches_tracked == 2  # and afterwards it is an ordinary module again


def test_a_norm_left_in_eval_mode_stays_so_through_evaluation(tmp_path):
    model, data = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2).eval()), TensorDataset(*torch.randn(2, 4, 2))
    train(lambda _: regrow.Task(model, data, data, F.mse_loss), tmp_path, {"train.steps": 3, "eval.every": 1})
    assert model[1].num_batches_tracked == 0


@pytest.mark.parametrize(("samples", "micro"), [(9, 4), (8, 3), (8, 1)])
def test_a_lone_row_for_batch_norm_is_refused_at_the_start(tmp_path, samples, micro):
    def make(_):
        return regrow.Task(nn.BatchNorm1d(2), TensorDataset(*torch.randn(2, samples, 2)), loss=F.mse_loss)

    with pytest.raises(regrow.InputError, match=r"batch\.drop_last"):
        train(make, tmp_path, {"batch.size": 4, "batch.micro": micro, "log.every": 1})
    assert not (tmp_path / "metrics.jsonl").exists()
    assert train(make, tmp_path, {"batch.size": 4, "batch.drop_last": True})["step"] == 2


def test_recomputation_keeps_only_the_input_of_a_block(tmp_path):
    alive = []

    class Wide(nn.Linear):
        def forward(self, x):
            hidden = super().forward(x).tanh()
            alive.append(torch.multiprocessing.reductions.StorageWeakRef(hidden.untyped_storage()))
            return hidden.sum(1)

    def kept(recompute):
        counts = []

        def loss(output, target):
            counts.append(sum(not reference.expired() for reference in alive))
            return F.mse_loss(output, target)

        task = regrow.Task(
            nn.Sequential(Wide(2, 64), Scale()), TensorDataset(torch.ones(4, 2), torch.ones(4)), loss=loss
        )
        train(lambda _: task, tmp_path / str(recompute), {"layout.recompute": recompute})
        return counts[-1]

    assert (kept(False), kept("Wide"), kept("0"), kept("Scale")) == (1, 0, 0, 1)
    with pytest.raises(regrow.InputError, match="did you mean 'Wide'"):
        kept("Wise")


def test_blocks_and_losses_draw_afresh_for_each_step_and_micro_batch_from_every_generator(tmp_path):
    def draws(out, seed):
        drawn = []

        class Noisy(Scale):
            def forward(self, x):
                drawn.extend([random.random(), np.random.rand(), torch.rand(()).item()])
                return super().forward(x)

        task = regrow.Task(
            nn.Sequential(Noisy(), Noisy()), TensorDataset(torch.ones(2), torch.ones(2)), loss=F.mse_loss
        )
        train(lambda _: task, tmp_path / out, {"batch.micro": 1, "train.steps": 2, "seed": seed})
        return drawn[-24:]

    first = draws("a", 0)
    assert len(set(first)) == 24
    assert draws("b", 0) == first
    assert not set(draws("c", 1)) & set(first)


def test_training_leaves_the_callers_generators_and_threads_alone(tmp_path):
    def state():
        return (
            torch.get_rng_state().tolist(),
            np.random.get_state()[1].tolist(),
            random.getstate(),
            torch.get_num_threads(),
        )

    before = state()
    with torch.no_grad():
        train(line(), tmp_path, {"compute.threads": 3, "batch.size": 16, "optimizer.lr": 1})
    assert state() == before
    assert weights_of(tmp_path)["0.weight"].item() == pytest.approx(-186)


def test_evaluating_and_logging_more_often_gives_the_same_weights(tmp_path):
    seldom = {"eval.enabled": False, "log.metrics": False, "checkpoint.enabled": False}
    often = {"eval.every": 1, "eval.micro": 3, "log.patterns": True, "log.check_finite": True, "checkpoint.every": 1}
    a, b = train(TAGGING, tmp_path / "a", seldom), train(TAGGING, tmp_path / "b", often)
    assert a["weights_sha256"] == b["weights_sha256"]
    assert sorted(path.name for path in (tmp_path / "a").glob("[!.]*")) == ["config.yaml", "result.json"]


@pytest.mark.parametrize("mode", ["bf16-mixed", "fp16-mixed", "bf16", "fp16"])
def test_16_bit_modes_compute_in_16_bits_and_take_the_loss_in_fp32(tmp_path, mode):
    seen, model, half = {}, nn.Linear(4, 1), torch.bfloat16 if "bf16" in mode else torch.float16
    model.register_forward_hook(lambda _, __, output: seen.update(output=output.dtype))
    x, y = torch.randn(8, 4), torch.randn(8, 1)
    expected = copy.deepcopy(model)
    F.mse_loss(expected(x), y).backward()

    def loss(output, target):
        seen["loss"] = output.dtype
        return F.mse_loss(output, target)

    settings = IN_ORDER | {"precision.mode": mode, "precision.loss_scale": 128, "batch.micro": 2}
    train(lambda _: regrow.Task(model, TensorDataset(x, y), loss=loss), tmp_path, settings)
    assert seen == {"output": half, "loss": torch.float32}
    assert weights_of(tmp_path)["weight"].dtype == (torch.float32 if "mixed" in mode else half)
    torch.testing.assert_close(model.weight.float(), expected.weight - 0.1 * expected.weight.grad, atol=6e-3, rtol=0)
    assert lines_of(tmp_path)[0]["loss_scale"] == 128


def test_a_loss_scale_changes_neither_the_clipped_update_nor_the_regrowth(tmp_path):
    plain, scaled = (train(TAGGING, tmp_path / str(scale), {"precision.loss_scale": scale}) for scale in (1, 1024))
    assert plain["weights_sha256"] == scaled["weights_sha256"]


def test_the_log_holds_means_over_a_window(tmp_path):
    def make(_):
        data = TensorDataset(torch.tensor([4.0, 2, 1]), torch.zeros(3))
        return regrow.Task(Scale(), data, loss=lambda output, _: output.mean())

    for window, means, spreads in [(2, [4, 3, 1.5], [0, 1, 0.5]), (1, [4, 2, 1], [0, 0, 0])]:
        train(make, tmp_path / str(window), IN_ORDER | {"optimizer.lr": 0, "batch.size": 1, "log.window": window})
        logged = [line["train"] for line in lines_of(tmp_path / str(window))]
        assert logged == [{"loss": mean, "loss_std": spread} for mean, spread in zip(means, spreads, strict=True)]


def test_the_result_counts_stored_weights_and_training_flops(tmp_path):
    def make(_):
        model = nn.Sequential(nn.Linear(10, 20), nn.Linear(20, 10))
        return regrow.Task(model, TensorDataset(*torch.randn(2, 6, 10)), loss=F.mse_loss)

    result = train(make, tmp_path, {"batch.size": 4, "sparsity.layers": {"1": 0.1}})
    assert result["nonzeros"] == (200 + 20) + (20 + 10)
    assert result["flops"] == 6 * 2 * (2 * 200 + 3 * 20)  # the first layer needs no gradient for its input


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loss": None}, "give Task.loss="),
        ({"loss": lambda output, target: output - target}, r"the loss has shape \(4, 1\)"),
        ({"metrics": lambda output, target: {"error": 0.5}}, r"\(sum, count\)"),
        ({"count": lambda target: -1}, "a count of -1"),
        ({"count": lambda target: target}, "single numbers"),
        ({"count": lambda target: {"other": 1}}, "none for the loss's term 'loss'"),
        ({"model": nn.Linear}, "give an nn.Module"),
        ({"model": nn.LazyLinear(1)}, "lazy"),
        ({"model": nn.Linear(1, 1, device="meta")}, "device meta"),
        ({"model": nn.Linear(1, 1).requires_grad_(False)}, "no parameter to train"),
        ({"blocks": {"stranger": nn.Linear(1, 1)}}, "not in Task.model"),
        ({"blocks": [nn.Identity()]}, "ordered"),
    ],
)
def test_a_task_that_cannot_work_is_refused_with_the_hint(tmp_path, changes, message):
    task = {"model": nn.Linear(1, 1), "train": TensorDataset(*torch.ones(2, 4, 1)), "loss": F.mse_loss} | changes
    with pytest.raises(regrow.InputError, match=message):
        train(lambda _: regrow.Task(**task), tmp_path)
