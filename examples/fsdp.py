"""RigL under FSDP2. Weights and optimiser state are sharded, and all ranks keep one pattern.

It stops half way, and then goes on from its checkpoint on another number of ranks:

torchrun --standalone --nproc-per-node 2 examples/fsdp.py runs/fsdp --stop-at 20
torchrun --standalone --nproc-per-node 3 examples/fsdp.py runs/fsdp
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import regrow

STEPS, BATCH = 40, 96

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("--stop-at", type=int, default=STEPS)
args = parser.parse_args()

dist.init_process_group("gloo")  # on GPUs: "nccl", and "cuda" for the mesh
rank, ranks = dist.get_rank(), dist.get_world_size()
mesh = init_device_mesh("cpu", (ranks,))
torch.manual_seed(0)

model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))
regrow.sparsify(model, density=0.1, init="fresh", exclude=["4"])  # first sparsify, then shard, then the optimiser
for module in model[0], model[2], model:
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
regrower = regrow.Regrower(model, optimizer, total_steps=STEPS, every=8)


def training_state() -> dict:
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "regrower": regrower}


# A checkpoint's metadata is written last, so a folder that has it is whole.
if saved := sorted(args.folder.glob("step-*/.metadata")):
    state = training_state()
    dcp.load(state, checkpoint_id=saved[-1].parent)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])

start, moved = regrower.state_dict()["step"], 0
for step in range(start, args.stop_at):
    inputs = torch.randn(BATCH, 32, generator=torch.Generator().manual_seed(step)).chunk(ranks)[rank]
    F.mse_loss(model(inputs), inputs[:, :1] * inputs[:, 1:2]).backward()
    optimizer.step()
    moved += sum(regrower.step().values())  # on every rank
    optimizer.zero_grad()
if args.stop_at > start:
    dcp.save(training_state(), checkpoint_id=args.folder / f"step-{args.stop_at:08d}")

if rank == 0:
    print("began at step:", start)
    print("connections moved:", moved)
    print(f"first layer's weights on this rank: {len(model[0].values.to_local())} of {model[0].nonzeros}", flush=True)
dist.destroy_process_group()
os._exit(0)  # gloo's threads live on, and may abort an interpreter that shuts down this soon after a collective
