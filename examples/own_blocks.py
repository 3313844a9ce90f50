"""A small transformer that is cut into blocks, so that it trains on two pipeline stages.

python examples/own_blocks.py
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import regrow

TOKENS, LENGTH, WIDTH = 8, 4, 32


class Embedding(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(TOKENS, WIDTH)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH))

    def forward(self, tokens):
        return self.tokens(tokens) + self.positions


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = Embedding()
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(WIDTH, 2, 64, 0.0, batch_first=True) for _ in range(2))
        self.head = nn.Linear(WIDTH, TOKENS)

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        for layer in self.layers:
            hidden = layer(hidden)
        return self.head(hidden)


def loss(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def make(config: regrow.Config) -> regrow.Task:
    """The model learns to reverse a sequence. Calling its blocks in order does what its `forward` does."""
    model, tokens = Transformer(), torch.randint(TOKENS, (1024, LENGTH))
    blocks = {"embedding": model.embedding, "layer0": model.layers[0], "layer1": model.layers[1], "head": model.head}
    return regrow.Task(model, TensorDataset(tokens, tokens.flip(1)), loss=loss, blocks=blocks)


if __name__ == "__main__":
    recipe = {
        "task": f"{__file__}:make",
        "batch": {"size": 64, "micro": 32},
        "train": {"steps": 60},
        "optimizer": {"name": "adamw", "lr": 0.01},
        "sparsity": {"density": 0.25, "init": "fresh", "every": 10, "exclude": ["*.self_attn", "head"]},
        "compute": {"device": "cpu", "threads": 1},
    }
    whole = regrow.train(recipe, {"out": "runs/whole"})
    staged = regrow.train(recipe, {"out": "runs/staged", "layout.split": ["layer1"]})
    print(f"loss: {staged['train']['loss']:.3f}")
    print("same bits on two stages:", staged["weights_sha256"] == whole["weights_sha256"])
