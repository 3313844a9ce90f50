"""The memory and time that it takes to prepare a large corpus and train on it.

Each run is a fresh process with an empty cache. What the corpus costs is the peak resident memory beyond that of the
same model on generated tokens. The run reads enough sequences to touch nearly every part of the token cache.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from engine_runs import QUIET
from harness import machine_line, markdown_table

import regrow
from regrow.training.machine import peak_resident

MIB = 2**20


def write_corpus(path: Path, size: int) -> None:
    """One endless line of made-up words, with Zipf's frequencies: there are always more words that are new."""
    generator = np.random.default_rng(0)
    letters = generator.choice(np.frombuffer(b"eeeettaaooiinnsshrdlcumwfgypbvk", np.uint8), (2**21, 12))
    lengths = 1 + np.log(np.arange(2, len(letters) + 2)).astype(int) * 2 // 3
    letters[np.arange(len(letters)), lengths] = ord(" ")
    with path.open("wb") as file:
        while file.tell() < size:
            ranks = (len(letters) ** generator.random(2**18)).astype(int) - 1
            file.write(letters[ranks][np.arange(12) <= lengths[ranks, None]].tobytes()[: size - file.tell()])


def prepare_and_train(folder: Path, data: dict[str, Any], steps: int) -> tuple[int, float]:
    os.environ["REGROW_CACHE"] = str(folder / "cache")
    recipe = {
        "task": "language",
        "model": {"width": 16, "depth": 1, "heads": 1, "context": 32},
        "data": {"holdout": 1e-5, **data},
        "batch": {"size": 128, "micro": 16},
        "train": {"steps": steps},
        "out": str(folder / "run"),
    }
    start = time.perf_counter()
    result = regrow.train(recipe, QUIET)
    return peak_resident(), time.perf_counter() - start - result["seconds"]


def in_a_new_process(function: Any, *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1000, help="the size of the made-up corpus")
    parser.add_argument("--path", type=Path, help="a text file of your own to use instead")
    parser.add_argument("--tokenizers", nargs="+", default=["bytes", "bpe"])
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()

    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        corpus = args.path or Path(scratch, "corpus.txt")
        if not args.path:
            in_a_new_process(write_corpus, corpus, args.megabytes * 10**6)  # a child starts from its parent's peak
        size = corpus.stat().st_size
        alone, _ = in_a_new_process(prepare_and_train, Path(scratch, "alone"), {"generated": 10_000}, 10)
        for index, tokenizer in enumerate(args.tokenizers):
            folder, data = Path(scratch, str(index)), {"path": str(corpus), "tokenizer": tokenizer}
            peak, seconds = in_a_new_process(prepare_and_train, folder, data, args.steps)
            cache = sum(file.stat().st_size for file in folder.glob("cache/**/*") if file.is_file())
            rows.append((tokenizer, f"{seconds:.0f}", cache // MIB, peak // MIB, (peak - alone) // MIB))

    print(f"{machine_line()}\n{size / 1e6:,.0f} MB of text; the model alone peaks at {alone // MIB} MiB\n")
    print(markdown_table(("Tokenizer", "Seconds to prepare", "Cache, MiB", "Peak, MiB", "Beyond the model, MiB"), rows))


if __name__ == "__main__":
    main()
