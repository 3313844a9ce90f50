"""`fashion-rigl` in pure bf16 against fp32, and the bytes that each precision mode really holds.

    python benchmarks/precision.py [FOLDER OF FASHION-MNIST]

Without a folder the data is downloaded.
"""

import argparse
from collections.abc import Iterable
from pathlib import Path
from statistics import mean
from unittest.mock import patch

from engine_runs import train_quietly
from harness import machine_line, markdown_table
from torch import Tensor

from regrow.training.history import Regrown
from regrow.training.step import Totals, Trainer

ALLOWED_POINTS = 0.5
MODES = ("fp32", "bf16-mixed", "fp16-mixed", "bf16", "fp16")
ROUNDINGS = {
    "fp32": {},
    "bf16, stochastic rounding": {"precision.mode": "bf16"},
    "bf16, rounded to nearest": {"precision.mode": "bf16", "precision.stochastic_rounding": False},
}
OPTIMIZERS = {"SGD with momentum": {}, "AdamW": {"optimizer.name": "adamw", "optimizer.lr": 1e-3}}
NARROW_MOMENTS = {"precision.first_moment": "bf16", "precision.second_moment": "bf16"}
MEMORY_STEPS = 20  # enough for a dynamic loss scale to come down to where updates are made


def train(settings: dict) -> dict:
    return train_quietly("fashion-rigl", {"log.level": "error", **settings})


def accuracy_table(settings: dict, seeds: int) -> str:
    scores = {
        name: [100 * train(settings | rounding | {"seed": seed})["val"]["accuracy"] for seed in range(seeds)]
        for name, rounding in ROUNDINGS.items()
    }
    rows = []
    for name, found in scores.items():
        gap, target = mean(found) - mean(scores["fp32"]), ""
        if "stochastic" in name:
            target = f"within {ALLOWED_POINTS}: {'yes' if abs(gap) <= ALLOWED_POINTS else 'NO'}"
        rows.append([name, ", ".join(f"{score:.2f}" for score in found), f"{mean(found):.2f}", f"{gap:+.2f}", target])
    return markdown_table(["mode", "test accuracy by seed, %", "mean", "against fp32", "target"], rows)


def held_bytes(settings: dict) -> dict[str, int]:
    """The engine's live tensors at an update."""
    held = {}

    update = Trainer.update

    def measuring(trainer: Trainer, step: int, totals: Totals) -> Regrown | None:
        regrown, state = update(trainer, step, totals), trainer.state
        held["weights"] = storage_bytes(state.pipeline.parameters.values())
        held["positions"] = storage_bytes(layer.positions for layer in state.pipeline.layers.values())
        held["gradients"] = storage_bytes(totals.gradients.values())
        held["state"] = storage_bytes(
            s for name in state.pipeline.updated for s in state.optimizer.per_weight(name).values()
        )
        return regrown

    with patch.object(Trainer, "update", measuring):
        train(settings | {"train.steps": MEMORY_STEPS, "eval.enabled": False})
    return held


def storage_bytes(tensors: Iterable[Tensor]) -> int:
    return sum({tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}.values())


def memory_table(settings: dict) -> str:
    rows = []
    for name, optimizer in OPTIMIZERS.items():
        cases = {mode: {"precision.mode": mode} for mode in MODES}
        cases |= {f"{mode}, bf16 moments": cases[mode] | NARROW_MOMENTS for mode in ("fp32", "bf16", "fp16")}
        found = {case: held_bytes(settings | optimizer | precision) for case, precision in cases.items()}
        for case, held in found.items():
            share = sum(held.values()) / sum(found["fp32"].values())
            rows.append([name, case, *(f"{size:,}" for size in held.values()), f"{share:.0%}"])
    header = ["optimiser", "mode", "weights, B", "positions, B", "gradients, B", "state, B", "total against fp32"]
    return markdown_table(header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", nargs="?", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=float, help="instead of the recipe's")
    args = parser.parse_args()
    given = {"data.path": args.data and str(args.data), "train.epochs": args.epochs}
    settings = {key: value for key, value in given.items() if value}
    print(machine_line(), accuracy_table(settings, args.seeds), sep="\n\n", flush=True)
    settings.pop("train.epochs", None)
    print(f"\n{memory_table(settings)}")


if __name__ == "__main__":
    main()
