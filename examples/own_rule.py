"""Your own prune-and-grow rule, against a pattern that never moves.

python examples/own_rule.py
"""

import torch

import regrow


def saliency(active):
    """The lowest go: Optimal Brain Damage's score, with Adam's second moment for the curvature."""
    return (active.weights.square() * active.slots["exp_avg_sq"]).sum((1, 2))


def noisy_gradient(tile):
    """The highest come. Draws from `tile.generator` are the same on any layout."""
    scores = tile.pool(tile.gradient.abs())
    return scores * torch.rand(scores.shape, generator=tile.generator).to(scores.device)


rule = regrow.Rule(drop=saliency, grow=noisy_gradient)

if __name__ == "__main__":
    recipe = {
        "task": "image",
        "model": {"name": "mlp", "hidden": [64, 64]},
        "data": {"name": "digits"},
        "batch": {"size": 64},
        "train": {"epochs": 8},
        "optimizer": {"name": "adam", "lr": 0.01},
        "sparsity": {"density": 0.005, "every": 10, "until": 0.75},
        "compute": {"threads": 1},
    }
    for name, method in {"static": "static", "own rule": f"{__file__}:rule"}.items():
        result = regrow.train(recipe, {"sparsity.method": method})
        print(f"{name}: {result['val']['accuracy']:.3f}")
