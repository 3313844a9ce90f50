"""A BERT-base fine-tuning step of the recipe `squad-sparse`, against the dense one in a plain transformers loop.

Both have the same windows, micro-batches, clipping and AdamW, and our quicker dropout. The sparse time holds all of
the engine's own work, and its share of a regrowth at the recipe's interval. The dense loop is timed before and after.
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
from engine_runs import WARM_UP, step_seconds
from harness import machine_line, markdown_table
from transformers import BertConfig, BertForQuestionAnswering, BertTokenizer
from transformers.utils import logging

from regrow.distributed.launch.cores import default_threads
from regrow.model.hub.bert import SPECIAL_TOKENS
from regrow.model.kernels.functions import native_functions
from regrow.tasks.recipes import resolve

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


def dense_seconds(folder: Path, batch: int, length: int, steps: int) -> list[float]:
    model, settings = BertForQuestionAnswering.from_pretrained(folder).train(), RECIPE.optimizer
    optimizer = torch.optim.AdamW(model.parameters(), settings.lr, weight_decay=settings.weight_decay, fused=True)
    seconds = []
    for tokens in torch.randint(model.config.vocab_size, (1 + steps, batch, length)):
        start = time.perf_counter()
        for rows in tokens.split(RECIPE.batch.micro_size):
            first, last = torch.randint(length, (2, len(rows)))
            with native_functions(model.qa_outputs.bias.data):
                loss = model(rows, start_positions=first, end_positions=last).loss
            (loss * len(rows) / batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), settings.clip_norm)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
    return seconds[1:]


def sparse_seconds(folder: Path, batch: int, length: int, block: int, threads: int) -> tuple[float, float]:
    """What a usual step takes, and what one regrowth adds, with the kernels' new plans after it."""
    overrides = {
        "model.pretrained": str(folder),
        "data.path": folder / "questions.jsonl",
        "data.length": length,
        "batch.size": batch,
        "sparsity.block": block,
        "sparsity.every": WARM_UP + 2,
        "compute.threads": threads,
    }
    seconds = step_seconds("squad-sparse", overrides, SPARSE_STEPS)
    return median(seconds), sum(seconds) - len(seconds) * median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--blocks", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=384)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--dense-steps", type=int, default=2)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    logging.disable_progress_bar()

    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_problem(folder, args.layers, args.length, 16 * args.batch)
        before = dense_seconds(folder, args.batch, args.length, args.dense_steps)
        for block in args.blocks:
            usual, regrowth = sparse_seconds(folder, args.batch, args.length, block, args.threads)
            after = dense_seconds(folder, args.batch, args.length, args.dense_steps)
            dense, sparse, before = median(before + after), usual + regrowth / RECIPE.sparsity.every, after
            rows.append((block, *(f"{each:.2f}" for each in (dense, sparse, regrowth)), f"{dense / sparse:.2f}x"))

    print(f"{machine_line()}, {args.threads} thread(s)")
    print(f"{args.layers} layers of BERT-base, {args.batch} x {args.length} tokens, fp32, dropout 0.1", end=", ")
    print(f"density {RECIPE.sparsity.density}, RigL every {RECIPE.sparsity.every} steps\n")
    print(markdown_table(("Block", "Dense step, s", "Sparse step, s", "One regrowth, s", "Speed-up"), rows))


if __name__ == "__main__":
    main()
