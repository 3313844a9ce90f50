"""The time of a text classifier's pruning run, beside that of the same recipe with masks in plain PyTorch.

A masked step takes the same time at any density, so some steps are timed and stand for all. They have the run's
micro-batches, teacher, loss terms, frozen embeddings and threads, and no cuts or validation.
"""

import argparse
import copy
import json
import time
from pathlib import Path
from statistics import mean

import torch
import torch.nn.functional as F
from harness import machine_line
from torch import Tensor, nn
from torch.nn.utils import prune

import regrow
from regrow.runs.checkpoint import read_trained
from regrow.tasks.building import task_of
from regrow.tasks.recipes import stored_config


def distillation_loss(student: nn.Module, teacher: nn.Module, inputs: dict[str, Tensor]) -> Tensor:
    with torch.no_grad():
        taught = teacher(**inputs, output_hidden_states=True)
    output, real = student(**inputs, output_hidden_states=True), inputs["attention_mask"].bool()
    ours, theirs = ((each.logits / 2).log_softmax(1) for each in (output, taught))
    loss = 4 * F.kl_div(ours, theirs, reduction="batchmean", log_target=True)
    for ours, theirs in zip(output.hidden_states, taught.hidden_states, strict=True):
        loss = loss + F.mse_loss(ours[real], theirs[real]) / theirs[real].square().mean()
    return loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a finished `regrow prune`")
    parser.add_argument("--steps", type=int, default=40)
    args = parser.parse_args()

    checkpoint = read_trained(args.run)
    config = stored_config(checkpoint.config, trust_code=False)
    data, teacher = task_of(config, checkpoint).train, regrow.load(config.distill.teacher)
    student = copy.deepcopy(teacher).train(config.distill.dropout)
    for name, module in student.named_modules():
        if name in checkpoint.sparse:
            prune.l1_unstructured(module, "weight", 1 - config.sparsity.density)
        elif isinstance(module, nn.Embedding):
            module.requires_grad_(False)
    optimizer = torch.optim.AdamW([each for each in student.parameters() if each.requires_grad], fused=True)

    seconds = []
    for rows in torch.randperm(len(data)).split(config.batch.size)[: args.steps + 1]:
        micros = [data.fetch(part, 0)[0] for part in rows.split(config.batch.micro_size)]
        started = time.perf_counter()
        for inputs in micros:
            distillation_loss(student, teacher, inputs).backward()
        nn.utils.clip_grad_norm_(student.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - started)

    masked, own = mean(seconds[1:]) * checkpoint.step, json.loads((args.run / "result.json").read_text())["seconds"]
    print(machine_line())
    print(f"{checkpoint.step} steps: regrow took {own:.0f} s, and masks would take {masked:.0f} s: {masked / own:.1f}x")


if __name__ == "__main__":
    main()
