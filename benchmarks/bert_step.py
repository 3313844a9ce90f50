"""A BERT-base fine-tuning step of the recipe `squad-sparse`, against the quickest dense one in a plain loop.

Both have the same windows, micro-batches, dropout rate, clipping and AdamW. The dense candidates are transformers' own
model, and regrow's form of it with our attention and dropout. The sparse time holds all of the engine's own work, and
its share of a regrowth at the recipe's interval. The dense loop is timed before and after.
"""

import argparse
import json
import random
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import baseline
import torch
import torch.nn.functional as F
from engine_runs import WARM_UP, step_seconds
from harness import machine_line, markdown_table
from torch import Tensor, nn
from transformers import BertConfig, BertForQuestionAnswering, BertTokenizer
from transformers.models.bert.modeling_bert import BertLayer
from transformers.utils import logging

from regrow.distributed.launch.cores import default_threads
from regrow.model.hub.bert import SPECIAL_TOKENS
from regrow.model.hub.bert_blocks import encoder_blocks
from regrow.tasks.recipes import resolve
from regrow.tasks.squad.model import SIDES, SpanHead
from regrow.training.machine import keeping_freed_memory

RECIPE = resolve("squad-sparse").config
QUESTION_TOKENS, SPARSE_STEPS = 12, 7


def write_problem(folder: Path, layers: int, length: int, count: int) -> None:
    """A model of random weights, and questions that each fill one window exactly."""
    config = BertConfig(num_hidden_layers=layers)
    words = [f"w{index}" for index in range(config.vocab_size - len(SPECIAL_TOKENS))]
    BertTokenizer(vocab={token: at for at, token in enumerate([*SPECIAL_TOKENS, *words])}).save_pretrained(folder)
    BertForQuestionAnswering(config).save_pretrained(folder)
    draw = random.Random(0)
    with (folder / "questions.jsonl").open("w") as file:
        for _ in range(count):
            question, context = (
                draw.choices(words, k=QUESTION_TOKENS),
                draw.choices(words, k=length - QUESTION_TOKENS - 3),
            )
            record = {"question": " ".join(question), "context": " ".join(context), "answers": [draw.choice(context)]}
            print(json.dumps(record), file=file)


def in_way(model: BertForQuestionAnswering, way: baseline.Way) -> nn.Module:
    if way.own:
        return way.apply(nn.Sequential(*encoder_blocks(model).values(), SpanHead(model.qa_outputs)))
    return way.apply(model, repeated=BertLayer)


def loss_on(tokens: Tensor, model: nn.Module) -> Tensor:
    """The first two tokens decide where the answer starts and ends."""
    logits, places = model(tokens), tokens.T % tokens.shape[1]
    return sum(F.cross_entropy(logits[side].float(), places[index]) for index, side in enumerate(SIDES)) / 2


def dense_contest(args: argparse.Namespace) -> baseline.Contest:
    """Of one micro-batch through one layer. The layers are alike, and the optimiser is the same for all."""
    model = BertForQuestionAnswering(BertConfig(num_hidden_layers=1))
    tokens = torch.randint(model.config.vocab_size, (min(args.batch, RECIPE.batch.micro_size), args.length))
    work = partial(baseline.loss_and_gradients, partial(loss_on, tokens))
    with keeping_freed_memory():
        return baseline.hold_contest(baseline.ways(args, own=True), partial(in_way, model), work)


def dense_seconds(folder: Path, way: baseline.Way, args: argparse.Namespace) -> list[float]:
    plain, settings = BertForQuestionAnswering.from_pretrained(folder), RECIPE.optimizer
    model = in_way(plain, way).train()
    optimizer = torch.optim.AdamW(model.parameters(), settings.lr, weight_decay=settings.weight_decay, fused=True)
    seconds = []
    with keeping_freed_memory():
        for tokens in torch.randint(plain.config.vocab_size, (1 + args.dense_steps, args.batch, args.length)):
            start = time.perf_counter()
            for rows in tokens.split(RECIPE.batch.micro_size):
                (loss_on(rows, model) * len(rows) / args.batch).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), settings.clip_norm)
            optimizer.step()
            optimizer.zero_grad()
            seconds.append(time.perf_counter() - start)
    return seconds[1:]


def sparse_seconds(folder: Path, block: int, args: argparse.Namespace) -> tuple[float, float]:
    """What a usual step takes, and what one regrowth adds, with the kernels' new plans after it."""
    overrides = {
        "model.pretrained": str(folder),
        "data.path": folder / "questions.jsonl",
        "data.length": args.length,
        "batch.size": args.batch,
        "sparsity.block": block,
        "sparsity.every": WARM_UP + 2,
        "compute.threads": torch.get_num_threads(),
        "precision.mode": baseline.our_mode(args),
    }
    seconds = step_seconds("squad-sparse", overrides, SPARSE_STEPS)
    return median(seconds), sum(seconds) - len(seconds) * median(seconds)


def compare(folder: Path, args: argparse.Namespace) -> None:
    contest, rows = dense_contest(args), []
    print(f"Dense candidates, a micro-batch forward and backward with one layer:\n\n{contest}\n", flush=True)
    before = dense_seconds(folder, contest.winner, args)
    for block in args.blocks:
        usual, regrowth = sparse_seconds(folder, block, args)
        after = dense_seconds(folder, contest.winner, args)
        dense, sparse, before = median(before + after), usual + regrowth / RECIPE.sparsity.every, after
        rows.append((block, *(f"{each:.2f}" for each in (dense, sparse, regrowth)), f"{dense / sparse:.2f}x"))
    print(markdown_table(("Block", "Dense step, s", "Sparse step, s", "One regrowth, s", "Speed-up"), rows), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[default_threads()])
    parser.add_argument("--blocks", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=384)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--dense-steps", type=int, default=2)
    baseline.add_arguments(parser)
    args = parser.parse_args()
    logging.disable_progress_bar()

    print(machine_line())
    print(f"{args.layers} layers of BERT-base, {args.batch} x {args.length} tokens, dropout 0.1", end="; ")
    print(f"ours in {baseline.our_mode(args)} at density {RECIPE.sparsity.density}", end=", ")
    print(f"RigL every {RECIPE.sparsity.every} steps")
    with tempfile.TemporaryDirectory() as scratch:
        write_problem(Path(scratch), args.layers, args.length, 16 * args.batch)
        for threads in args.threads:
            torch.set_num_threads(threads)
            print(f"\n## {threads} thread(s)\n")
            compare(Path(scratch), args)


if __name__ == "__main__":
    main()
