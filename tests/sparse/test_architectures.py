"""After `sparsify`, a transformers architecture is its masked dense model, and what stays dense is named."""

import copy
import inspect
import re
from contextlib import suppress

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
SIZES = {
    r"(hidden_size|d_model|n_embd|embed_dim|embedding_size|hidden_dim|dim|projection_dim)": 32,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|d_ff|d_inner|n_inner)": 48,
    r"(num|n)_(hidden_|encoder_|decoder_)?layers?|(en|de)coder_layers|depth": 2,
    r"(num|n)_(attention_|key_value_|kv_)?heads?|.*coder_attention_heads|num_conv_pos_embedding_groups": 2,
    r"head_dim|d_kv|d_head|.*_lora_rank|num_conv_pos_embeddings|patch_size": 16,
    r"(num|n)_(local_|routed_)?experts": 4,
    r"num_experts_per_tok": 2,
    r"n_group|topk_group": 1,
    r".*vocab_size": 64,
    r"image_size": 64,
}


def small_settings(config):
    settings = {}
    for key, value in vars(config).items():
        if isinstance(value, transformers.PretrainedConfig):
            settings[key] = type(value)(**small_settings(value))
        elif type(value) is int and key.endswith("token_id"):
            settings[key] = min(value, 2)
        elif type(value) is int:
            for pattern, size in SIZES.items():
                if re.fullmatch(pattern, key):
                    settings[key] = min(value, size)
        elif key in ("conv_dim", "hidden_sizes", "depths") and isinstance(value, list | tuple):
            settings[key] = [1 if key == "depths" else 16] * len(value)
    return settings


def tiny(kind):
    """The model with small sizes, and inputs that it takes."""
    config = transformers.AutoConfig.for_model(kind, **small_settings(transformers.AutoConfig.for_model(kind)))
    with torch.device("meta"):
        outline = transformers.AutoModel.from_config(config)
    if sum(tensor.numel() for tensor in (*outline.parameters(), *outline.buffers())) > 3_000_000:
        raise ValueError("its sizes have other names")
    model = transformers.AutoModel.from_config(config, dtype=torch.float32).eval()
    takes = inspect.signature(model.forward).parameters
    tokens = torch.randint(3, 30, (2, 8))
    given = {"input_ids": tokens, "pixel_values": torch.randn(2, 3, 64, 64), "input_values": torch.randn(2, 1600)}
    main = {model.main_input_name: given[model.main_input_name]}
    if "decoder_input_ids" in takes:
        main["decoder_input_ids"] = tokens
    with suppress(Exception), torch.no_grad():
        model(**main)
        return model, main
    return model, {name: tensor for name, tensor in given.items() if name in takes}


def outputs_after_backward(model, inputs):
    torch.manual_seed(1)
    leaves = tree_leaves(dict(model(**inputs)))
    outputs = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
    sum((output * torch.randn(output.shape)).mean() for output in outputs).backward()
    return outputs


def assert_near(got, expected):
    """Rounding is relative to the largest entry, which a wrong or missing product would also be."""
    got, expected = (torch.cat([tensor.flatten() for tensor in each]) for each in (got, expected))
    torch.testing.assert_close(got, expected, rtol=0, atol=2e-3 * expected.abs().max().item())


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
    try:
        twin, inputs = tiny(kind)
        model = copy.deepcopy(twin)
        assert all(output.isfinite().all() for output in outputs_after_backward(twin, inputs))
    except Exception as error:
        if kind in AWKWARD:
            raise
        pytest.skip(f"the dense model cannot be built tiny and run: {error!r:.100}")
    twin.zero_grad()
    twin.load_state_dict(model.state_dict())

    sparsify(model, 0.5)
    layers = sparse_layers(model)
    assert layers or kind not in AWKWARD
    named = set(re.split(r"[\s,]+", caplog.text))
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(path, recurse=False):
            is_matrix = sum(size > 1 for size in parameter.shape) > 1 and len(parameter) > 1
            if is_matrix and path not in layers and not isinstance(module, nn.Embedding | nn.LayerNorm):
                holders = {name.rsplit(".", cut)[0] for cut in range(name.count(".") + 1)}
                assert holders & named, f"{name} stays dense in silence"

    def oriented(name, tensor):
        return tensor.T if type(twin.get_submodule(name)).__name__ == "Conv1D" else tensor

    for name, layer in layers.items():
        twin.get_submodule(name).weight.data *= oriented(name, layer.mask())
    assert_near(outputs_after_backward(model, inputs), outputs_after_backward(twin, inputs))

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
    assert_near(got, expected)
