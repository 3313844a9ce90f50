"""After `sparsify`, a transformers architecture is its masked dense model, and what stays dense is named."""

import copy
import inspect
import re

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from regrow import sparsify
from regrow.sparse.sparsify import sparse_layers

transformers = pytest.importorskip("transformers")
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES  # noqa: E402

# A subclass of nn.Linear, Conv1D, stacked experts, and parents that read a layer's weight or its dtype.
AWKWARD = ["falcon", "gpt2", "mixtral", "mamba", "wavlm", "beit", "t5"]
# These fetch a backbone or its config, or need a package that may do so.
FETCHING = re.compile("timm|edgetam|detr|table-transformer")
TOLERANCE = 2e-3
LAYERS = r"(num|n)_(hidden_|encoder_|decoder_)?layers?|(en|de)coder_layers|depth"
SIZES = {  # the most that a setting may be, by the first pattern that fits its name
    LAYERS: 2,
    r".*_heads?|num_conv_pos_embedding_groups|num_experts_per_tok": 2,
    r"(num|n)_(local_|routed_)?experts": 4,
    r".*n_groups?|topk_group": 1,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r".*head_dim|d_kv|d_head|.*_lora_rank|num_conv_pos_embeddings|patch_size": 16,
    r".*(hidden_size|d_model|n_embd|embed_dim|embedding_size|hidden_dim|projection_dim)|dim": 32,
    r".*(intermediate_size|intermediate_dim|ffn_dim|mlp_dim|d_ff|d_inner|n_inner).*": 48,
    r".*vocab_size.*|image_size": 64,
    r"max_position_embeddings|n_positions": 512,
}


def small_settings(config, spared):
    settings = {}
    for key, value in vars(config).items():
        pattern = next((pattern for pattern in SIZES if re.fullmatch(pattern, key)), None)
        if isinstance(value, transformers.PretrainedConfig):
            settings[key] = type(value)(**small_settings(value, spared))
        elif re.fullmatch(spared, key):
            continue
        elif type(value) is int and key.endswith("token_id"):
            settings[key] = min(value, 2)
        elif type(value) is int and pattern:
            settings[key] = min(value, SIZES[pattern])
        elif key in ("conv_dim", "hidden_sizes", "depths", "num_heads") and isinstance(value, list | tuple):
            settings[key] = [{"depths": 1, "num_heads": 2}.get(key, 16)] * len(value)
        elif key == "use_cache":
            settings[key] = False
    return settings


def inputs_for(model):
    """Its main input alone, and then all that it takes."""
    takes, tokens = inspect.signature(model.forward).parameters, torch.randint(3, 30, (2, 8))
    given = {
        "input_ids": tokens,
        "decoder_input_ids": tokens,
        "pixel_values": torch.randn(2, 3, 64, 64),
        "input_values": torch.randn(2, 1600),
        "input_features": torch.randn(2, 32, getattr(model.config, "num_mel_bins", 80)),
    }
    given = {name: tensor for name, tensor in given.items() if name in takes}
    return {name: given[name] for name in given if name in (model.main_input_name, "decoder_input_ids")}, given


def tiny(kind):
    """The model with small sizes, and inputs that it runs on. Some need their own layer count, or their own stages."""
    fault = "its sizes have other names"
    for spared in ("", LAYERS, "hidden_sizes|num_heads|embed_dim|embedding_size"):
        try:
            settings = small_settings(transformers.AutoConfig.for_model(kind), spared)
            config = transformers.AutoConfig.for_model(kind, **settings)
            with torch.device("meta"):
                outline = transformers.AutoModel.from_config(config)
            if sum(tensor.numel() for tensor in (*outline.parameters(), *outline.buffers())) > 5_000_000:
                break
            model = transformers.AutoModel.from_config(config, dtype=torch.float32).eval()
        except Exception as error:
            fault = repr(error)
            continue
        for inputs in inputs_for(model):
            try:
                if all(output.isfinite().all() for output in outputs_after_backward(model, inputs)):
                    model.zero_grad()
                    return copy.deepcopy(model), inputs
            except Exception as error:
                fault = repr(error)
    assert kind not in AWKWARD, fault
    return pytest.skip(f"the dense model cannot be built tiny and run: {fault:.100}")


def outputs_after_backward(model, inputs):
    torch.manual_seed(1)
    leaves = tree_leaves(dict(model(**inputs)))
    outputs = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
    sum((output * torch.randn(output.shape)).mean() for output in outputs).backward()
    return outputs


def distance(got, expected):
    """The largest difference, as a share of the largest entry."""
    got, expected = (torch.cat([tensor.detach().flatten() for tensor in each]) for each in (got, expected))
    return float((got - expected).abs().max() / expected.abs().max().clamp(min=1e-30))


@pytest.mark.parametrize(
    "kind",
    [
        kind if kind in AWKWARD else pytest.param(kind, marks=pytest.mark.slow)
        for kind in MODEL_MAPPING_NAMES
        if not FETCHING.search(kind)
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_a_sparse_architecture_is_its_masked_dense_model(kind, caplog, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    torch.manual_seed(0)
    twin, inputs = tiny(kind)
    model = copy.deepcopy(twin)
    sparsify(model, 0.5)
    layers = sparse_layers(model)
    assert layers or kind not in AWKWARD
    named = {name for names in re.findall(r"Left dense: (.*?) \(", caplog.text) for name in names.split(", ")}
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(path, recurse=False):
            is_matrix = sum(size > 1 for size in parameter.shape) > 1 and len(parameter) > 1
            if is_matrix and path not in layers and not isinstance(module, nn.Embedding | nn.LayerNorm):
                assert {name, path.partition(".parametrizations")[0]} & named, f"{name} stays dense in silence"

    def oriented(name, tensor):
        return tensor.T if type(twin.get_submodule(name)).__name__ == "Conv1D" else tensor

    for name, layer in layers.items():
        twin.get_submodule(name).weight.data *= oriented(name, layer.mask())
    nudged, expected = copy.deepcopy(twin), outputs_after_backward(twin, inputs)
    for parameter in nudged.parameters():
        parameter.data *= 1 + 1e-6 * torch.randn(parameter.shape)
    if kind not in AWKWARD and distance(outputs_after_backward(nudged, inputs), expected) > TOLERANCE:
        pytest.skip("rounding alone changes the dense model's outputs, as it may where experts are chosen")
    assert distance(outputs_after_backward(model, inputs), expected) <= TOLERANCE

    got, expected = [], []
    for name, parameter in twin.named_parameters():
        path, _, attribute = name.rpartition(".")
        layer = layers.get(path) if attribute == "weight" else None
        grad = (model.get_parameter(name) if layer is None else layer.values).grad
        assert (grad is None) == (parameter.grad is None), name
        if grad is not None and layer is not None:
            dense = oriented(path, parameter.grad).movedim(1, -1)  # positions count a convolution's taps first
            got.append(grad), expected.append(dense.flatten()[layer.positions])
        elif grad is not None:
            got.append(grad), expected.append(parameter.grad)
    assert distance(got, expected) <= TOLERANCE
