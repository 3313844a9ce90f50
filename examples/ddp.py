"""Regrowth under DistributedDataParallel. Each rank sees its own data, and all keep one pattern.

torchrun --standalone --nproc-per-node 2 examples/ddp.py
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import regrow

STEPS = 40

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())

model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 1))
regrow.sparsify(model, density=0.1, init="fresh", exclude=["2"])  # before DDP, which copies rank 0's pattern to all
wrapped = DistributedDataParallel(model)
optimizer = torch.optim.AdamW(wrapped.parameters(), lr=0.01)
regrower = regrow.Regrower(wrapped, optimizer, total_steps=STEPS, every=10)

moved = 0
for _ in range(STEPS):
    inputs = torch.randn(32, 32)
    F.mse_loss(wrapped(inputs), inputs[:, :1] * inputs[:, 1:2]).backward()
    optimizer.step()
    moved += sum(regrower.step().values())  # on every rank
    optimizer.zero_grad()

weight = model[0].dense_weight().detach()
everyones = [torch.empty_like(weight) for _ in range(dist.get_world_size())]
dist.all_gather(everyones, weight)
if dist.get_rank() == 0:
    print("connections moved:", moved)
    print("ranks with the same weights:", sum(weight.equal(theirs) for theirs in everyones), flush=True)
dist.destroy_process_group()
os._exit(0)  # gloo's threads live on, and may abort an interpreter that shuts down this soon after a collective
