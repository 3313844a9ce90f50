"""Your own model and data in the engine, which makes the model sparse, trains it, saves it and resumes.

python examples/own_task.py
"""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset, random_split

import regrow


def make(config: regrow.Config) -> regrow.Task:
    """Called in every process, already seeded. A YAML recipe names it as `task: own_task.py:make`."""
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    train, val = random_split(TensorDataset(pixels.float() / 16, labels), [0.8, 0.2])
    width = config.model.args["width"]
    model = nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10))
    return regrow.Task(model, train, val, loss=F.cross_entropy, metrics=accuracy)


def accuracy(logits, labels):
    return {"accuracy": ((logits.argmax(1) == labels).sum(), len(labels))}


if __name__ == "__main__":
    result = regrow.train(
        {
            "task": f"{__file__}:make",
            "model": {"args": {"width": 200}},
            "batch": {"size": 64},
            "train": {"epochs": 8},
            "optimizer": {"name": "adamw", "lr": 0.01},
            "sparsity": {"density": 0.2, "init": "fresh", "method": "rigl", "every": 20},
            "compute": {"threads": 1},
        }
    )
    model = regrow.load(result["out"], trust_code=True)
    print(f"accuracy: {result['val']['accuracy']:.3f}")
    print(f"weights in the first layer: {model[0].nonzeros}")
