import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import regrow
from regrow import InputError, SparseLinear, sparsify
from regrow.sparse import pattern
from regrow.sparse.sparsify import pruned_layers, sparse_layers


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def mlp(**options):
    body = nn.Sequential(nn.Linear(40, 50, **options), nn.ReLU(), nn.Linear(50, 50, **options))
    return nn.ModuleDict({"body": body, "head": nn.Linear(50, 2, **options)})


def counts(model):
    return {name: layer.nonzeros for name, layer in sparse_layers(model).items()}


def masked_twin(model, *arguments, **options):
    """Sparsifies the model, and returns a dense copy whose weights are masked in the same places."""
    twin = copy.deepcopy(model)
    sparsify(model, *arguments, **options)
    for name, layer in sparse_layers(model).items():
        dense = twin.get_submodule(name)
        dense.weight.data *= layer.mask() if isinstance(dense, nn.Linear | nn.Conv2d) else layer.mask().T
    return twin


@pytest.mark.parametrize("block", [1, (4, 1), 4, 16])
def test_the_blocks_of_largest_magnitude_are_kept_as_they_are(block, monkeypatch):
    monkeypatch.setattr(pattern, "_TILE_ENTRIES", 300)
    model = nn.Linear(70, 45)
    weight, bias = model.weight.detach().clone(), model.bias
    sparsify(model, 0.2, block=block)
    sums = F.avg_pool2d(weight.abs()[None], block, ceil_mode=True, divisor_override=1)[0]
    kept = sums >= sums.flatten().topk(-(-sums.numel() // 5)).values[-1]
    assert torch.equal(model.dense_weight(), weight * kept.kron(torch.ones(pattern.block_shape(block)))[:45, :70])
    assert model.bias is bias


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"density": 0.1}, {"body.0": 200, "body.2": 250, "head": 10}),
        ({"density": 0.001}, {"body.0": 2, "body.2": 3, "head": 1}),
        ({"density": 0.1, "exclude": "head"}, {"body.0": 200, "body.2": 250}),
        ({"density": 0.1, "exclude": ["b*"]}, {"head": 10}),
        ({"density": 0.1, "layers": {"body.2": 0.02, "body": 0.5, "head": 1}}, {"body.0": 1000, "body.2": 50}),
        ({"layers": {"*.0": 0.5, "head": 0.5}, "exclude": ["head"]}, {"body.0": 1000}),
        ({"density": 0.1, "distribution": "erk"}, {"body.0": 172, "body.2": 191, "head": 99}),  # 460 as 90 : 100 : 52
        ({"density": 1}, {}),
    ],
)
def test_densities_are_uniform_by_pattern_or_erk(options, expected, caplog):
    sparsify(model := mlp(), **options)
    assert counts(model) == expected
    assert not caplog.text


def test_a_layer_that_erk_fills_stays_dense_and_is_named(caplog):
    sparsify(model := mlp(), 0.5, distribution="erk")
    assert counts(model) == {"body.0": 1043, "body.2": 1158}  # 2,300 less the head's 100, as 90 : 100
    assert "head (erk" in caplog.text


def test_erk_counts_the_sizes_of_a_kernel():
    model = nn.Sequential(nn.Conv2d(16, 32, 1), nn.Conv2d(32, 32, 3), nn.Conv2d(16, 32, 3))
    sparsify(model, 0.2, distribution="erk")
    assert type(model[0]) is nn.Conv2d  # all of its 512
    assert counts(model) == pytest.approx({"1": 1329, "2": 1026}, abs=1)


@pytest.mark.parametrize("block", [1, (4, 1), 4])
def test_a_convolution_keeps_its_largest_blocks_of_channels_at_each_tap(block, monkeypatch):
    monkeypatch.setattr(pattern, "_TILE_ENTRIES", 300)
    model = nn.Conv2d(10, 15, (3, 2))
    taps = model.weight.detach().clone().permute(2, 3, 0, 1)
    sparsify(model, 0.25, block=block)
    sums = F.avg_pool2d(taps.abs(), block, ceil_mode=True, divisor_override=1)
    kept = sums >= sums.flatten().topk(sums.numel() // 4).values[-1]
    down, across = pattern.block_shape(block)
    mask = kept.repeat_interleave(down, 2).repeat_interleave(across, 3)[..., :15, :10]
    assert torch.equal(model.dense_weight(), (taps * mask).permute(2, 3, 0, 1))


@pytest.mark.parametrize("init", ["magnitude", "fresh"])
def test_convolutions_keep_their_strides_padding_and_dilation(init):
    model = nn.Sequential(nn.Conv2d(3, 9, 3, 2, (2, 1)), nn.Conv2d(9, 5, (3, 5), padding="same", dilation=2))
    twin = copy.deepcopy(model.to(memory_format=torch.channels_last))
    sparsify(model, 0.3, block=4, init=init)
    for dense, layer in zip(twin, model, strict=True):
        dense.weight.data = layer.dense_weight().detach()
    x = torch.randn(2, 3, 8, 9)
    torch.testing.assert_close(model(x), twin(x))


def test_with_a_seed_a_layer_depends_on_its_name_alone():
    whole, part, other = mlp(), mlp(device="meta"), mlp()
    state = torch.get_rng_state()
    sparsify(whole, 0.1, init="fresh", seed=1)
    sparsify(part, 0.1, init="fresh", seed=1, exclude="body.0")
    sparsify(other, 0.1, init="fresh", seed=2)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(whole.body[2].dense_weight(), part.body[2].dense_weight())
    assert not torch.equal(whole.body[2].positions, other.body[2].positions)
    assert 0 < part.body[2].bias.abs().max() <= 50**-0.5


def test_fresh_layers_of_one_shape_differ_and_are_widened():
    model = nn.Sequential(nn.Linear(100, 100), nn.Linear(100, 100))
    sparsify(model, 0.25, init="fresh", seed=0)
    assert not torch.equal(model[0].positions, model[1].positions)
    assert model[0].values.abs().max().item() == pytest.approx(0.2, rel=0.01)


def test_a_layer_keeps_its_identity_dtype_mode_hooks_and_frozenness():
    layer = nn.Linear(8, 8, dtype=torch.float64).eval()
    layer.weight.requires_grad_(False)
    layer.register_forward_hook(lambda *_: "hooked")
    model = nn.Sequential(layer, nn.ReLU(), layer)
    sparsify(model, 0.5)
    assert model[0] is model[2] is layer
    assert isinstance(layer, SparseLinear)
    assert (layer.values.dtype, layer.training) == (torch.float64, False)
    assert [(name, p.requires_grad) for name, p in model.named_parameters()] == [("0.values", False), ("0.bias", True)]
    assert layer(torch.ones(8, dtype=torch.float64)) == "hooked"


def test_a_shared_layer_is_excluded_by_either_name():
    shared = nn.Linear(8, 8)
    sparsify(model := nn.Sequential(shared, nn.Linear(8, 8), shared), 0.5, exclude="2")
    assert counts(model) == {"1": 32}


def test_a_second_call_prunes_further_and_adds_no_connection():
    sparsify(model := mlp(), layers={"head": 0.5, "body.0": 0.05})
    sparsify(model, 0.1)
    assert counts(model) == {"body.0": 100, "body.2": 250, "head": 10}


@pytest.mark.parametrize("make", [lambda: nn.Linear(70, 45), lambda: nn.Conv2d(10, 15, 3)])
@pytest.mark.parametrize("block", [1, (4, 1), 4])
@pytest.mark.parametrize("again", [{"density": 0.1}, {"layers": {"0": 0.1}}])
def test_two_rounds_keep_what_one_would(make, block, again):
    once = copy.deepcopy(twice := nn.Sequential(make()))
    sparsify(once, 0.1, block=block)
    sparsify(twice, 0.5, block=block)
    sparsify(twice, **again)
    torch.testing.assert_close(twice.state_dict(), once.state_dict(), rtol=0, atol=0)


def test_a_layer_that_shrank_goes_on_training_while_an_earlier_graph_lives():
    sparsify(layer := nn.Linear(8, 8), 0.5)
    optimizer, x = torch.optim.SGD(layer.parameters(), lr=1), torch.randn(8)
    earlier = layer(x).sum()
    earlier.backward()
    sparsify(layer, 0.25)
    before = layer.values.detach().clone()
    layer(x).sum().backward()
    optimizer.step()
    torch.testing.assert_close((before - layer.values).flatten(), 2 * x[layer.positions % 8])


def test_a_sparse_layer_does_not_change_its_block():
    sparsify(model := mlp(), 0.5)
    with pytest.raises(InputError, match=r"'body\.0' has blocks of 1.*densify"):
        sparsify(model, 0.1, block=4)


def pruned(density=0.1, block=1):
    """Its body has zeros, as pruning leaves them, and its head has none."""
    model = mlp()
    sparsify(model, density, block=block, exclude="head")
    regrow.densify(model)
    return model


@pytest.mark.parametrize(("density", "block"), [(0.1, 1), (0.9, 1), (0.3, 4)])
def test_nonzero_keeps_the_stored_zeros_and_leaves_the_other_layers_dense(density, block, caplog):
    twin = copy.deepcopy(model := pruned(density, block))
    assert pruned_layers(model) == (["body.0", "body.2"] if density < 0.8 else [])
    sparsify(model, init="nonzero", block=block)
    assert list(counts(model)) == ["body.0", "body.2"]
    for name, layer in sparse_layers(model).items():
        assert torch.equal(layer.dense_weight(), twin.get_submodule(name).weight)
        assert torch.equal(layer.mask(), twin.get_submodule(name).weight != 0)
    assert not caplog.text


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"density": 0.5}, {"body.0": 200, "body.2": 250, "head": 50}),
        ({"density": 0.5, "init": "nonzero"}, {"body.0": 200, "body.2": 250, "head": 50}),
        ({"density": 0.02, "init": "nonzero"}, {"body.0": 40, "body.2": 50, "head": 2}),
        ({"init": "nonzero", "exclude": "body.0"}, {"body.2": 250}),
    ],
)
def test_a_stored_zero_never_becomes_a_connection(options, expected):
    sparsify(model := pruned(), **options)
    assert counts(model) == expected


def test_nonzero_refuses_blocks_that_would_fill_in():
    with pytest.raises(InputError, match="smaller block"):
        sparsify(pruned(), init="nonzero", block=4)


@pytest.mark.parametrize("fill", [nn.init.zeros_, nn.init.eye_, lambda w: w.data.normal_(std=2).round_()])
def test_the_zeros_of_initialisation_and_quantisation_are_not_taken_for_pruning(fill):
    fill((model := mlp()).body[2].weight)
    assert pruned_layers(model) == []


INITIALISATIONS = {
    "rows": lambda w: w[::2].zero_(),
    "new inputs": lambda w: w[:, 8:].zero_(),
    "rows and columns": lambda w: (w[::3].zero_(), w[:, ::3].zero_()),
    "taps": lambda w: w[..., ::2].zero_(),
    "a corner": lambda w: w[20:, 10:].zero_(),
    "a triangle": lambda w: w.movedim((0, 1), (-2, -1)).tril_(),
    "stacked triangles": lambda w: [part.movedim((0, 1), (-2, -1)).tril_() for part in w.chunk(2)],
    "a chequerboard": lambda w: (w[::2, ::2].zero_(), w[1::2, 1::2].zero_()),
    "a small share": lambda w: w.mul_(torch.rand_like(w) > 0.1),
}


@pytest.mark.parametrize("make", [lambda: nn.Linear(32, 64), lambda: nn.Conv2d(32, 64, 3)])
@pytest.mark.parametrize("zeros", INITIALISATIONS)
def test_regular_or_few_zeros_are_kept_only_when_that_is_asked_for(make, zeros):
    INITIALISATIONS[zeros]((layer := make()).weight.data)
    assert pruned_layers(layer) == []
    sparsify(layer, init="nonzero")
    assert sparse_layers(layer)


def test_in_a_pruned_model_narrow_and_lightly_pruned_layers_keep_their_zeros_and_new_inputs_do_not():
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.Linear(64, 2), nn.Linear(64, 64), nn.Linear(64, 64))
    for layer, share in zip(model, (0.5, 0.5, 0.1, 0), strict=True):
        layer.weight.data *= torch.rand_like(layer.weight) >= share
    model[3].weight.data[:, 32:] = 0
    sparsify(model, init="pruned")
    assert list(sparse_layers(model)) == ["0", "1", "2"]


def test_a_layer_that_starts_at_zero_has_connections_to_all_its_outputs():
    nn.init.zeros_((layer := nn.Linear(100, 10)).weight)
    sparsify(layer, 0.3)
    assert layer.nonzeros == 300
    assert layer.mask().any(1).all()


class Spelt(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


def gpt2_layer():
    return pytest.importorskip("transformers.pytorch_utils").Conv1D(nf=10, nx=6)


@pytest.mark.parametrize(
    "make", [lambda: nn.Linear(6, 10, bias=False), lambda: Spelt(6, 10), gpt2_layer, lambda: nn.Conv2d(3, 5, 3, 2, 1)]
)
def test_densify_gives_back_the_layer_that_was_there(make):
    model, x = nn.Sequential(make()).double().requires_grad_(False), torch.randn(2, 3, 6, 6).double()
    twin = masked_twin(model, 0.5, block=4)
    assert counts(model)
    torch.testing.assert_close(model(x), twin(x))
    regrow.densify(model)
    assert type(model[0]) is type(twin[0])
    assert list(model.state_dict()) == list(twin.state_dict())
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(model(x), twin(x))
    assert not model[0].weight.requires_grad


def test_layers_that_were_never_dense_become_those_of_pytorch():
    model = nn.Sequential(regrow.SparseConv2d(3, 5, 2, padding=1, density=0.5), SparseLinear(7, 4, density=0.5))
    expected = model(x := torch.randn(2, 3, 6, 6))
    regrow.densify(model)
    assert repr(model) == repr(nn.Sequential(nn.Conv2d(3, 5, 2, padding=1), nn.Linear(7, 4)))
    torch.testing.assert_close(model(x), expected)


def test_densify_does_not_drop_a_forward():
    class Negated(SparseLinear):
        def forward(self, x):
            return -super().forward(x)

    model = nn.Sequential(SparseLinear(4, 4, density=0.5), Negated(4, 4, density=0.5))
    with pytest.raises(InputError, match="forward or parametrisation of 1"):
        regrow.densify(model)
    assert len(counts(model)) == 2


def test_a_frozen_teacher_is_left_alone_unless_it_is_asked_for(caplog):
    model = nn.ModuleDict({"student": nn.Linear(10, 10), "teacher": mlp().requires_grad_(False)})
    sparsify(model, 0.1)
    assert counts(model) == {"student": 10}
    assert "teacher.body.0, teacher.body.2, teacher.head (frozen" in caplog.text
    sparsify(model, layers={"teacher.head": 0.5})
    assert counts(model) == {"student": 10, "teacher.head": 50}


def test_every_matrix_outside_a_layer_is_named_and_can_be_excluded(caplog):
    experts = nn.ParameterDict({f"stack{index}": torch.ones(4, 8, 8) for index in range(6)})
    model = nn.ModuleDict({"experts": experts, "table": nn.Embedding(8, 8), "plain": nn.Linear(8, 8)})
    sparsify(model, 0.5, exclude="experts.stack5")
    (message,) = caplog.messages
    assert message.startswith(f"Left dense: {', '.join(f'experts.stack{index}' for index in range(5))} (a bare")


@pytest.mark.parametrize("exclude", [(), "layers.0"])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_transformer_encoder_trains_and_evaluates_sparsely(exclude, caplog):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True), 2)
    twin = masked_twin(model, 0.25, exclude=exclude)
    assert {"layers.1.linear1": 128, "layers.1.linear2": 128}.items() <= counts(model).items()
    assert "layers.1.self_attn.out_proj (nn.MultiheadAttention" in caplog.text

    x, padding = torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[5], [3]])
    torch.testing.assert_close(model(x), twin(x))
    with torch.no_grad():
        for mask in (None, padding):
            got, expected = (m.eval()(x, src_key_padding_mask=mask)[~padding] for m in (model, twin))
            torch.testing.assert_close(got, expected)


def test_gpt2_becomes_sparse_but_for_its_tied_head(caplog):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=30, n_positions=8, n_embd=16, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config).eval()
    twin = masked_twin(model, 0.25, block=4)
    assert list(counts(model).values()) == [192, 64, 256, 256]
    assert "lm_head (the weight is tied" in caplog.text
    tokens = torch.randint(30, (2, 8))
    torch.testing.assert_close(model(tokens).logits, twin(tokens).logits)


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Backwards(nn.Linear):
    def forward(self, x):
        return x @ self.weight + self.bias


class Dropping(nn.Linear):
    def forward(self, x):
        return F.linear(F.dropout(x, training=self.training), self.weight, self.bias)


class Standardised(nn.Conv2d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x, weight / weight.std(), bias)


def patched():
    layer = nn.Linear(8, 8)
    layer.forward = lambda x: x
    return layer


def tied(share):
    pair = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    pair[1].weight = share(pair[0].weight)
    return pair


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Doubling(8, 8), "forward of its own"),
        (lambda: Backwards(8, 8), "forward of its own"),
        (lambda: Dropping(8, 8).eval(), "forward of its own"),
        (patched, "forward of its own"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)), "parametrisation"),
        (lambda: nn.utils.spectral_norm(nn.Linear(8, 8)), "parametrisation"),
        (lambda: nn.LazyLinear(8), "no size"),
        (lambda: nn.Linear(8, 8, dtype=torch.complex64), "floating-point"),
        (lambda: nn.Conv1d(8, 8, 3), "only linear layers and nn.Conv2d"),
        (lambda: nn.ConvTranspose2d(8, 8, 3), "only linear layers and nn.Conv2d"),
        (lambda: nn.Conv2d(8, 8, 3, groups=2), "no groups"),
        (lambda: nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect"), "only with zeros"),
        (lambda: Standardised(8, 8, 3), "forward of its own"),
        (lambda: nn.LazyConv2d(8, 3), "no size"),
        (lambda: tied(lambda weight: weight), "tied"),
        (lambda: tied(lambda weight: nn.Parameter(weight.T)), "tied"),
    ],
)
def test_a_layer_that_cannot_be_sparse_stays_dense_and_the_user_is_told_why(make, reason, caplog):
    model = nn.ModuleDict({"odd": make(), "plain": nn.Linear(8, 8)})
    sparsify(model, 0.5)
    assert counts(model) == {"plain": 32}
    (message,) = caplog.messages
    assert "Left dense: odd" in message
    assert reason in message


def test_a_subclass_that_only_initialises_differently_becomes_sparse():
    class Ones(nn.Linear):
        def reset_parameters(self):
            nn.init.ones_(self.weight)

    sparsify(layer := Ones(4, 4, bias=False), 0.25)
    assert layer(torch.ones(4)).tolist() == [4, 0, 0, 0]


def test_a_layer_too_small_for_its_blocks_is_named(caplog):
    sparsify(nn.ModuleDict({"small": nn.Conv2d(16, 16, 3), "large": nn.Linear(128, 128)}), 0.1, block=64)
    assert "store more than if dense: small." in caplog.text  # 4,096 for 2,304


def test_a_state_dict_is_not_taken_for_a_model():
    with pytest.raises(InputError, match=r"give an nn\.Module"):
        sparsify(mlp().state_dict(), 0.1)


def test_dense_weights_that_come_too_late_are_refused():
    sparsify(model := mlp(), 0.1)
    with pytest.raises(InputError, match=r"body\.0\.weight is dense.*load the weights first"):
        model.load_state_dict(mlp().state_dict(), strict=False)


def test_a_model_that_ends_up_wholly_dense_gets_a_warning(caplog):
    sparsify(nn.Embedding(4, 4), 0.5)
    assert "No layer of the model is sparse" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"density": 90}, "density is 90; give a fraction"),
        ({"density": None}, "give a density"),
        ({"exclude": [nn.ReLU()]}, "holds a ReLU; give names"),
        ({"block": 2}, "block is 2"),
        ({"distribution": "ERK"}, "did you mean 'erk'"),
        ({"init": "random"}, "magnitude, fresh"),
        ({"exclude": ["haed"]}, "exclude: 'haed' matches nothing; did you mean 'head'"),
        ({"layers": {"body.1": 0.5}}, "layers: 'body.1' matches nothing"),
        ({"layers": {"head": 0}}, r"layers\['head'\] is 0"),
    ],
)
def test_bad_settings_are_refused_before_anything_changes(options, message):
    with pytest.raises(InputError, match=message):
        sparsify(model := mlp(), **{"density": 0.1, **options})
    assert not counts(model)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [(lambda head: head.to("meta"), "meta device"), (lambda head: head.weight.data.fill_(torch.nan), "not finite")],
)
def test_a_last_layer_without_magnitudes_is_refused_before_the_first_changes(spoil, message):
    spoil((model := mlp()).head)
    with pytest.raises(InputError, match=f"'head' .*{message}"):
        sparsify(model, 0.1)
    assert not counts(model)
