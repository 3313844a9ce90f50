"""Sparse layers and RigL in a plain PyTorch loop. Of 1,000 inputs only 5 matter, and regrowth finds them.

python examples/own_loop.py
"""

import torch
import torch.nn.functional as F

import regrow

STEPS = 300

torch.manual_seed(0)
model = regrow.SparseLinear(1000, 1, density=0.01)  # or regrow.sparsify(model, 0.01) for one that you have
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
regrower = regrow.Regrower(model, optimizer, total_steps=STEPS, method="rigl", every=20, ratio=0.3)

for _ in range(STEPS):
    inputs = torch.randn(128, 1000)
    targets = inputs[:, [3, 141, 592, 653, 897]].sum(1, keepdim=True)
    F.mse_loss(model(inputs), targets).backward()
    optimizer.step()
    regrower.step()
    optimizer.zero_grad()

print("connections:", model.nonzeros)
print("inputs that matter:", *(model.dense_weight()[0].abs() > 0.5).nonzero().flatten().tolist())
