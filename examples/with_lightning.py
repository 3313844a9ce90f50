"""Sparse layers and RigL in a LightningModule.

python examples/with_lightning.py
"""

import lightning
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import regrow


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 200), nn.ReLU(), nn.Linear(200, 10))
        regrow.sparsify(self.net, density=0.2, init="fresh")

    def training_step(self, batch):
        pixels, labels = batch
        return F.cross_entropy(self.net(pixels), labels)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


if __name__ == "__main__":
    torch.manual_seed(0)
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    train, val = random_split(TensorDataset(pixels.float() / 16, labels), [0.8, 0.2])
    model = Classifier()
    first_pattern = model.net[0].mask()

    regrowth = regrow.LightningCallback(method="rigl", every=20)
    trainer = lightning.Trainer(max_epochs=8, callbacks=[regrowth], devices=1, logger=False, enable_progress_bar=False)
    trainer.fit(model, DataLoader(train, batch_size=64, shuffle=True))

    pixels, labels = val[:]
    print(f"accuracy: {(model.net(pixels).argmax(1) == labels).float().mean():.3f}")
    print(f"connections in new places: {(model.net[0].mask() & ~first_pattern).sum()}")
