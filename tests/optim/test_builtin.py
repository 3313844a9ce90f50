import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from regrow.base.errors import InputError
from regrow.config.optimizer import OptimizerSection
from regrow.config.precision import PrecisionSection
from regrow.optim.builtin import BuiltinOptimizer, bytes_per_weight
from regrow.optim.rounding import WINDOW
from regrow.optim.settings import parameter_settings

STEPS = 20
NARROW = {"first_moment": "bf16", "second_moment": "bf16"}
EVERY_OPTIMIZER = [
    {"name": "sgd", "momentum": 0.9, "dampening": 0.1},
    {"name": "adam"},
    {"name": "adamw"},
    {"name": "rmsprop", "momentum": 0.9},
    {"name": "lars", "momentum": 0.9},
    {"name": "lamb"},
]
every_optimizer = pytest.mark.parametrize("keys", EVERY_OPTIMIZER, ids=lambda keys: keys["name"])
every_storage = pytest.mark.parametrize(
    ("dtype", "storage"), [(torch.float32, {}), (torch.bfloat16, NARROW), (torch.float16, {"first_moment": "fp16"})]
)


def make_model(dtype=torch.float32):
    """Odd sizes leave the kernels a tail after their last whole vector."""
    torch.manual_seed(0)
    model = nn.ParameterDict({"matrix": torch.randn(7, 19), "kernel": torch.randn(5, 3, 3, 3), "gain": torch.randn(37)})
    return model.to(dtype, memory_format=torch.channels_last)


def holding(**tensors):
    return nn.ParameterDict(tensors)


def make_optimizer(model, keys, storage=None, names=None, seed=0):
    section = OptimizerSection(**keys)
    held = {name: model[name] for name in (model if names is None else names)}
    return BuiltinOptimizer(held, parameter_settings(model, section), section, PrecisionSection(**storage or {}), seed)


def gradients_at(model, step):
    """The kernel has no gradient on some steps, the first among them."""
    generator = torch.Generator().manual_seed(step)
    return {
        name: torch.empty_like(weight, dtype=torch.promote_types(weight.dtype, torch.float32)).copy_(
            torch.randn(weight.shape, generator=generator)
        )
        for name, weight in model.items()
        if name != "kernel" or step % 3
    }


def rate(step):
    return 0.02 / (1 + step / 10)


def train(model, optimizer, steps=range(STEPS), arrange=lambda gradient: gradient, names=None):
    for step in steps:
        gradients = gradients_at(model, step).items()
        held = {name: arrange(gradient) for name, gradient in gradients if names is None or name in names}
        optimizer.step(held, step, rate(step))
    return model


def trained(keys, dtype=torch.float32, storage=None, seed=0, **how):
    model = make_model(dtype)
    return train(model, make_optimizer(model, keys, storage, seed=seed), **how)


def assert_same(model, expected, tolerance=0.0):
    torch.testing.assert_close(dict(model), dict(expected), rtol=tolerance, atol=tolerance, check_dtype=False)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.float64, 1e-12)])
@pytest.mark.parametrize("decay", [{}, {"weight_decay": 0.1}, {"weight_decay": 0.1, "decoupled": True, "l2": 0.3}])
@pytest.mark.parametrize(
    ("peer", "keys"),
    [
        (torch.optim.SGD, {}),
        (torch.optim.SGD, {"momentum": 0.9, "dampening": 0.3}),
        (torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
        (torch.optim.Adam, {}),
        (torch.optim.AdamW, {"betas": (0.8, 0.95), "eps": 1e-3}),
        (torch.optim.RMSprop, {}),
        (torch.optim.RMSprop, {"momentum": 0.5, "alpha": 0.9, "eps": 1e-3}),
    ],
)
def test_matches_torch_optim(peer, keys, decay, dtype, tolerance):
    expected = make_model(dtype)
    by_hand = "decoupled" in decay
    weight_decay = 0 if by_hand else decay.get("weight_decay", 0)
    groups = [{"params": [weight], "weight_decay": weight_decay * (weight.ndim > 1)} for weight in expected.values()]
    optimizer = peer(groups, **keys)
    for step in range(STEPS):
        gradients = gradients_at(expected, step)
        for (name, weight), group in zip(expected.items(), optimizer.param_groups, strict=True):
            weight.grad, group["lr"] = gradients.get(name), rate(step) * (0.5 if name == "kernel" else 1)
            if by_hand and weight.ndim > 1 and name in gradients:
                weight.grad += decay["l2"] * weight.data
                weight.data -= group["lr"] * decay["weight_decay"] * weight.data
        optimizer.step()
    ours = {"name": peer.__name__, "groups": {"kernel": {"lr_scale": 0.5}}, **keys, **decay}
    assert_same(trained(ours, dtype), expected, tolerance)


@pytest.mark.parametrize("decoupled", [False, True])
@pytest.mark.parametrize(
    "keys",
    [{"name": "lars", "momentum": 0.9, "eta": 0.2}, {"name": "lamb"}, {"name": "lamb", "bias_correction": False}],
)
def test_lars_and_lamb_match_their_formulas_in_float64(keys, decoupled):
    expected = {name: weight.detach() for name, weight in make_model(torch.float64).items()}
    moments = dict.fromkeys(expected, (0, 0, 0))
    for step in range(STEPS):
        for name, g in gradients_at(expected, step).items():
            w, (m, v, t) = expected[name], moments[name]
            matrix = w.ndim > 1
            g = g + 0.3 * matrix * w
            inside, outside = (0, 0.1 * matrix) if decoupled else (0.1 * matrix, 0)
            if keys["name"] == "lars":
                trust = 0.2 * w.norm() / (g.norm() + inside * w.norm() + 1e-3) if matrix else 1
                u = m = 0.9 * m + trust * (g + inside * w)
            else:
                m, v, t = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2, t + 1
                c1, c2 = (1 - 0.9**t, 1 - 0.999**t) if keys.get("bias_correction", True) else (1, 1)
                u = (m / c1) / ((v / c2).sqrt() + 1e-3) + inside * w
                u = u * (w.norm() / u.norm() if matrix else 1)
            expected[name], moments[name] = w - rate(step) * (u + outside * w), (m, v, t)
    ours = {"weight_decay": 0.1, "decoupled": decoupled, "l2": 0.3, "eps": 1e-3, **keys}
    assert_same(trained(ours), expected, 2e-6)


def test_the_worked_trust_ratio_of_lars():
    model = holding(w=torch.tensor([[3.0, 4.0]], dtype=torch.float64))
    gradient = torch.tensor([[1.0, 0.0]], dtype=torch.float64)
    make_optimizer(model, {"name": "lars", "weight_decay": 0.1, "eta": 0.001}).step({"w": gradient}, 0, 1.0)
    assert (3 - model.w[0, 0].item()) / (1 + 0.1 * 3) == pytest.approx(0.00333333, abs=1e-8)


@pytest.mark.parametrize("name", ["lars", "lamb"])
def test_the_trust_ratio_is_one_when_either_norm_is_zero(name):
    model = holding(zero=torch.zeros(2, 2), idle=torch.ones(2, 2))
    make_optimizer(model, {"name": name}).step({"zero": torch.ones(2, 2), "idle": torch.zeros(2, 2)}, 0, 0.5)
    assert_same(model, {"zero": torch.full((2, 2), -0.5), "idle": torch.ones(2, 2)}, 1e-6)


@every_optimizer
@every_storage
def test_sharding_and_resuming_on_other_shards_keep_the_bits(keys, dtype, storage):
    keys, model, saved = {"weight_decay": 0.1, **keys}, make_model(dtype), {}
    for names in (["gain", "kernel"], ["matrix"], []):
        optimizer = make_optimizer(model, keys, storage, names)
        train(model, optimizer, range(7), names=names)
        for name, state in optimizer.state_dict().items():
            saved[name] = {key: tensor.contiguous() for key, tensor in state.items()}
    for names in (["kernel"], ["gain", "matrix"]):
        optimizer = make_optimizer(model, keys, storage, names)
        optimizer.load_state_dict(saved)
        train(model, optimizer, range(7, STEPS), names=names)
    assert_same(model, trained(keys, dtype, storage))


@every_optimizer
@every_storage
def test_where_a_gradient_lies_in_memory_does_not_change_the_bits(keys, dtype, storage):
    def misaligned(gradient):
        return torch.empty(gradient.numel() + 1).as_strided(gradient.shape, gradient.stride(), 1).copy_(gradient)

    for arrange in (misaligned, torch.Tensor.contiguous):
        assert_same(trained(keys, dtype, storage, arrange=arrange), trained(keys, dtype, storage))


@every_optimizer
@every_storage
def test_slots_are_live_so_a_regrown_weight_starts_afresh(keys, dtype, storage):
    model = make_model(dtype)
    optimizer = make_optimizer(model, keys, storage)
    assert optimizer.per_weight("matrix") == optimizer.per_weight("elsewhere") == {}
    train(model, optimizer, steps=range(3))
    for tensor in (model.matrix.data, *optimizer.per_weight("matrix").values()):
        tensor[0] = 0
    survivors = model.matrix[1:].clone()
    optimizer.step({"matrix": torch.zeros(7, 19)}, 3, 0.5)
    assert not model.matrix[0].any()
    assert not torch.equal(model.matrix[1:], survivors)


@every_optimizer
@every_storage
def test_the_state_is_as_large_as_the_planner_is_told(keys, dtype, storage):
    model = make_model(dtype)
    train(model, optimizer := make_optimizer(model, keys, storage), steps=range(1))
    held = sum(tensor.nbytes for key, tensor in optimizer.state_dict()["matrix"].items() if key != "step")
    assert held == 7 * 19 * bytes_per_weight(OptimizerSection(**keys), PrecisionSection(**storage))


def test_each_moment_has_its_own_format_and_loading_converts():
    model = make_model()
    train(model, wide := make_optimizer(model, {"name": "adam"}), steps=range(1))
    narrow = make_optimizer(model, {"name": "adam"}, {"second_moment": "bf16"})
    narrow.load_state_dict(wide.state_dict())
    expected = {
        "exp_avg": wide.per_weight("gain")["exp_avg"],
        "exp_avg_sq": wide.per_weight("gain")["exp_avg_sq"].bfloat16(),
    }
    torch.testing.assert_close(narrow.per_weight("gain"), expected, rtol=0, atol=0)


def test_another_optimisers_state_is_set_aside_with_a_warning(caplog):
    model = make_model()
    train(model, sgd := make_optimizer(model, {"momentum": 0.9}), steps=range(1))
    adam = make_optimizer(model, {"name": "adam"})
    adam.load_state_dict(sgd.state_dict())
    assert adam.state_dict() == {}
    assert "adam starts without it" in caplog.text


def test_state_of_another_shape_is_refused_and_not_broadcast():
    optimizer = make_optimizer(make_model(), {"momentum": 0.9})
    with pytest.raises(InputError, match=r"momentum_buffer of gain has shape \[1\]"):
        optimizer.load_state_dict({"gain": {"momentum_buffer": torch.ones(1), "step": torch.tensor(1)}})


def test_a_complex_parameter_is_refused():
    with pytest.raises(InputError, match="real numbers"):
        make_optimizer(holding(w=torch.ones(2, dtype=torch.complex64)), {})


@pytest.mark.parametrize(("stochastic", "mean"), [(True, 1.1), (False, 1.0)])
def test_small_updates_to_bf16_weights_add_up_only_with_stochastic_rounding(stochastic, mean):
    model = holding(w=torch.ones(10_000, dtype=torch.bfloat16))
    optimizer = make_optimizer(model, {}, {"stochastic_rounding": stochastic})
    for step in range(100):
        optimizer.step({"w": torch.full((10_000,), -0.001)}, step, 1.0)
    weights = model.w.detach().double()
    assert weights.mean().item() == pytest.approx(mean, abs=0.002)
    # Independent draws make each weight a binomial count of spacings. Draws that repeat would spread much further.
    odds = 0.001 / 2**-7
    assert weights.std().item() == pytest.approx(stochastic * 2**-7 * (100 * odds * (1 - odds)) ** 0.5, rel=0.05)


def test_rounding_noise_differs_by_seed_name_and_piece():
    def pieces(seed):
        model = holding(a=torch.ones(2 * WINDOW), b=torch.ones(2 * WINDOW)).bfloat16()
        make_optimizer(model, {}, seed=seed).step({name: torch.ones(2 * WINDOW) for name in model}, 0, 2**-9)
        return [piece for weight in model.values() for piece in weight.detach().float().split(WINDOW)]

    correlations = torch.stack(pieces(0) + pieces(1)).corrcoef()
    assert (correlations - torch.eye(8)).abs().max() < 0.01


@pytest.mark.parametrize("name", ["adamw", "lamb"])
def test_a_large_bf16_weight_lands_beside_its_fp32_update(name):
    start = torch.randn(WINDOW // 8 + 1, 2, 2, 3, generator=torch.Generator().manual_seed(5)).bfloat16()
    models = [holding(w=start.to(dtype, memory_format=torch.channels_last)) for dtype in (torch.bfloat16, torch.float)]
    for model in models:
        make_optimizer(model, {"name": name}).step(gradients_at(model, 0), 0, 0.5)
    torch.testing.assert_close(models[0].w.float(), models[1].w, rtol=2**-7, atol=1e-6)


def test_a_bf16_second_moment_decays_at_its_true_rate_even_when_weights_round_to_nearest():
    model = holding(w=torch.ones(2000))
    optimizer = make_optimizer(model, {"name": "adam"}, {"stochastic_rounding": False, **NARROW})
    for step in range(301):
        optimizer.step({"w": torch.full((2000,), 1e-6 * (step == 0))}, step, 0.0)
    expected = 0.001 * 1e-12 * 0.999**300
    assert optimizer.per_weight("w")["exp_avg_sq"].double().mean().item() / expected == pytest.approx(1, abs=0.005)


@every_optimizer
@pytest.mark.parametrize(("dtype", "storage"), [(torch.bfloat16, NARROW), (torch.float16, {"first_moment": "fp16"})])
def test_the_large_batches_of_a_gpu_give_the_bits_of_a_cpus_pieces(keys, dtype, storage, monkeypatch, use_backend):
    use_backend("reference")

    def after_two_steps():
        model = make_model(dtype)
        model["long"] = torch.randn(2 * WINDOW + 5).to(dtype)
        model["wide"] = torch.randn(3, WINDOW // 2).to(dtype)
        return train(model, make_optimizer(model, keys, storage), steps=range(2))

    expected = after_two_steps()
    monkeypatch.setattr("regrow.optim.builtin._CPU_BATCH", 2 * WINDOW)
    assert_same(after_two_steps(), expected)


@every_storage
@pytest.mark.parametrize(
    "keys", [{"name": "adam", "weight_decay": 0.1}, {"name": "adamw", "weight_decay": 0.1, "l2": 0.2}]
)
def test_the_fused_16_bit_adam_rounds_pytorchs_update_with_the_same_noise(variant, use_backend, keys, dtype, storage):
    def after_two_steps(backend):
        torch.manual_seed(0)
        model = holding(w=(torch.randn(101, 99) * 10 ** torch.linspace(-7, 4, 99)).to(dtype))
        optimizer = make_optimizer(model, keys, storage or NARROW)
        for step, name in enumerate(["reference", backend]):
            use_backend(name)
            optimizer.step(gradients_at(model, step), step, 0.01)
        return model.w.detach(), *optimizer.per_weight("w").values()

    for got, expected in zip(after_two_steps(variant), after_two_steps("reference"), strict=True):
        # The last bits of an fp32 result may differ, and now and then tip its rounding.
        assert got.isclose(expected, rtol=2e-6, atol=1e-8).float().mean() > 0.995
        torch.testing.assert_close(got, expected, rtol=2**-6, atol=1e-4)


class Launches(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += not (function.is_view or "empty" in function.__name__)
        return function(*args, **kwargs or {})


def test_off_the_cpu_a_16_bit_update_takes_few_launches():
    shapes = 4 * [(1024, 1024)] + 2 * [(4096, 1024)] + 10 * [(1024,)]  # a layer of BERT-large
    model = holding(**{f"p{n}": torch.empty(shape, device="meta") for n, shape in enumerate(shapes)}).bfloat16()
    optimizer = make_optimizer(model, {"name": "adamw"})
    for step in range(2):  # the first also makes the state
        gradients = {name: torch.empty_like(weight, dtype=torch.float32) for name, weight in model.items()}
        with Launches() as launches:
            optimizer.step(gradients, step, 0.1)
    assert launches.count <= 20
