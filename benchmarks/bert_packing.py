"""What packing gains in BERT's pretraining, on real text: whole steps of the engine, on the same sequences.

The gain depends on how many of the text's documents are shorter than a row, so the share of padding is given too.
"""

import argparse
from statistics import fmean
from typing import Any

from engine_runs import WARM_UP, step_seconds
from harness import machine_line, markdown_table

from regrow.data.batches import training_batches
from regrow.distributed.launch.cores import default_threads
from regrow.tasks.building import task_of
from regrow.tasks.recipes import resolve


def recipe(args: argparse.Namespace, length: int, pack: bool) -> dict[str, Any]:
    return {
        "task": "bert-pretrain",
        "model": {
            "hidden_size": args.width,
            "num_hidden_layers": args.layers,
            "num_attention_heads": args.width // 64,
            "intermediate_size": 4 * args.width,
        },
        "data": {"path": args.text, "length": length, "pack": pack},
        "batch": {"size": args.batch, "drop_last": True},
        "optimizer": {"name": "adamw", "lr": 1e-4},
        "compute": {"device": "cpu", "threads": args.threads},
    }


def padding(settings: dict[str, Any], steps: int) -> float:
    """Its share of the positions that the timed steps compute."""
    config = resolve(settings).config
    task = task_of(config, None)
    batches, _ = training_batches(task, config)
    rows = [batches.fetch(step, 0).inputs["input_ids"] for step in range(WARM_UP, WARM_UP + steps)]
    return sum(int((each == task.train.pad).sum()) for each in rows) / sum(each.numel() for each in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="a text file, JSON Lines or a folder of them")
    parser.add_argument("--lengths", type=int, nargs="+", default=[128, 512])
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--batch", type=int, default=16, help="sequences in the one micro-batch of a step")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()

    rows = []
    for length in args.lengths:
        peers = [recipe(args, length, pack) for pack in (False, True)]
        rounds = [[fmean(step_seconds(peer, {}, args.steps)) for peer in peers] for _ in range(args.rounds)]
        unpacked, packed = map(min, zip(*rounds, strict=True))
        shares = (f"{padding(peer, args.steps):.0%}" for peer in peers)
        rows.append((length, *shares, f"{1000 * unpacked:.0f}", f"{1000 * packed:.0f}", f"{unpacked / packed:.2f}x"))

    print(f"{machine_line()}, {args.threads} thread(s)")
    print(f"{args.layers} layers, width {args.width}, {args.batch} sequences a step, fp32, AdamW\n")
    print(markdown_table(("Length", "Padding, unpacked", "packed", "Step, unpacked ms", "packed ms", "Speed-up"), rows))


if __name__ == "__main__":
    main()
