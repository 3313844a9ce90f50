"""Blocks whose chain is not the model are refused before step 1."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from training_cases import train

import regrow


class Attend(nn.Module):
    def __init__(self, layer, masked):
        super().__init__()
        self.layer, self.masked = layer, masked

    def forward(self, x):
        return self.layer(x, nn.Transformer.generate_square_subsequent_mask(x.shape[1]) if self.masked else None)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.layer = nn.Embedding(7, 8), nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
        self.norm, self.head = nn.LayerNorm(8), nn.Linear(8, 7)

    def forward(self, tokens):
        return self.head(self.norm(Attend(self.layer, masked=True)(self.embed(tokens))))


def decoder(masked=True, leave_out=None):
    def make(config):
        model, tokens = Decoder(), torch.randint(7, (4, 5))
        blocks = {"embed": model.embed, "layer": Attend(model.layer, masked), "norm": model.norm, "head": model.head}
        blocks.pop(leave_out, None)
        data = torch.utils.data.TensorDataset(tokens, tokens.roll(-1, 1))
        return regrow.Task(model, data, loss=lambda logits, y: F.cross_entropy(logits.mT, y), blocks=blocks)

    return make


def test_a_true_chain_trains(tmp_path):
    assert train(decoder(), tmp_path, {"sparsity.density": 0.5, "precision.mode": "bf16-mixed"})["step"] == 1


def test_attention_without_its_mask_is_refused(tmp_path):
    with pytest.raises(regrow.InputError, match=r"another output than Task\.model"):
        train(decoder(masked=False), tmp_path)
    assert not list(tmp_path.glob("checkpoints/*"))


def test_a_missing_last_norm_is_refused_although_it_changes_nothing_yet(tmp_path):
    with pytest.raises(regrow.InputError, match=r"no block holds norm\.weight"):
        train(decoder(leave_out="norm"), tmp_path)


@pytest.mark.parametrize(("left_out", "message"), [("1", "another output"), ("2", r"dropout at the rates \[\]")])
def test_a_chain_that_ends_in_a_sparse_layer_or_lacks_only_dropout_is_checked_too(tmp_path, left_out, message):
    def make(config):
        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Dropout(0.5), nn.Linear(4, 4))
        blocks = {name: module for name, module in model.named_children() if name != left_out}
        return regrow.Task(model, [(torch.arange(4.0), torch.ones(4))], loss=F.mse_loss, blocks=blocks)

    with pytest.raises(regrow.InputError, match=message):
        train(make, tmp_path, {"sparsity.density": 0.5})


def test_the_bare_layers_of_a_transformers_model_are_explained(tmp_path):
    def make(config):
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=7, **sizes))
        blocks = {"embed": model.model.embed_tokens, "layer": model.model.layers[0], "head": model.lm_head}
        return regrow.Task(model, [(torch.arange(5), torch.arange(5))], loss=F.cross_entropy, blocks=blocks)

    with pytest.raises(regrow.InputError, match=r"block 'layer' \(LlamaDecoderLayer\) fails on what block 'embed'"):
        train(make, tmp_path)
