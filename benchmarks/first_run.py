"""What `make run` runs: the best dense and the best sparse language model that we found, each for half a minute."""

import argparse
import time
from pathlib import Path
from statistics import fmean

from engine_runs import step_seconds
from harness import machine_line

import regrow
from regrow.runs.metrics import read_records

DENSE, SPARSE = "lm-small", "lm-set"
TIMED_STEPS, POINTS = 100, 5
PROMPT = "The return value of a function is"


def train_for(recipe: str, seconds: float, out: Path) -> list[str]:
    """A column of the table: its size, and then its losses as it goes."""
    print(f"Timing {recipe} on this machine ...", flush=True)
    every = max(round(seconds / POINTS / fmean(step_seconds(recipe, {}, TIMED_STEPS))), 1)
    settings = {"train.steps": POINTS * every, "eval.every": every, "out": str(out), "compute.device": "cpu"}
    result = regrow.train(recipe, settings)
    scores = [f"{line['seconds']:4.0f} s  {line['val']['loss']:.3f}" for line in read_records(out) if "val" in line]
    return [f"{recipe}, {'sparse' if recipe == SPARSE else 'dense'}", f"{result['nonzeros']:,} weights", *scores]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30, help="about how long to train each")
    seconds = parser.parse_args().seconds

    folder = Path(time.strftime("runs/first-run-%Y%m%d-%H%M%S"))
    columns = [train_for(recipe, seconds, folder / recipe) for recipe in (DENSE, SPARSE)]
    [sample] = regrow.predict(folder / SPARSE, [PROMPT], max_tokens=300, temperature=0.7, device="cpu")["results"]

    print(f"\n{machine_line()}\n\nLoss on text that they have not seen, in nats a byte, by seconds of training:\n")
    for dense, sparse in zip(*columns, strict=True):
        print(f"  {dense:22}{sparse}")
    print(f'\n$ .venv/bin/regrow predict {folder / SPARSE} "{PROMPT}"\n{PROMPT}{sample["text"]}')


if __name__ == "__main__":
    main()
