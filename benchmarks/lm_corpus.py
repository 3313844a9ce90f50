"""The memory and time that it takes to bring a large corpus to its first step, and to train on it.

Each run is a fresh process with an empty cache. Memory is the peak of all its processes together. The made-up corpus
is a folder of shards, in turn JSON Lines with zstd, JSON Lines with gzip, and Parquet. After the first step a second
run reads enough sequences to touch nearly every part of the token cache.
"""

import argparse
import gzip
import itertools
import json
import multiprocessing
import os
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from engine_runs import QUIET
from harness import machine_line, markdown_table

import regrow
from regrow.data.formats.opening import zstd
from regrow.training.machine import peak_resident

MIB = 2**20
SHARD_WORDS = 2**21
COMMON_WORDS = 10_000
LETTERS = np.frombuffer(b"eeeettaaooiinnsshhrdlcumwfgypbvk", np.uint8)


def draw_ranks(generator: np.random.Generator) -> np.ndarray:
    """Zipf's law for the common words, and a steeper tail without end. The vocabulary grows as the 0.57th power of the
    text, which is what Heaps' law finds in English."""
    share = generator.random(SHARD_WORDS)
    rare = COMMON_WORDS * (1 - share) ** (-1 / 0.75)
    return np.where(generator.random(SHARD_WORDS) < 0.127, rare.clip(max=2**60), COMMON_WORDS**share).astype(np.uint64)


def spelled(ranks: np.ndarray) -> str:
    """A rank always gives the same word, and a rarer word is longer."""
    bits = ranks * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(31)) * np.uint64(0xBF58476D1CE4E5B9)
    letters = np.stack([LETTERS[(bits >> np.uint64(59 - 5 * place)).astype(np.uint8) & 31] for place in range(12)], 1)
    lengths = (2 + np.log(ranks.astype(np.float32)) * 0.6).astype(np.uint8).clip(max=11)
    letters[np.arange(len(ranks)), lengths] = ord(" ")
    return letters[np.arange(12, dtype=np.uint8) <= lengths[:, None]].tobytes().decode()


def write_corpus(folder: Path, size: int) -> int:
    """Write `size` bytes of text, and give about how many different words it has."""
    import duckdb

    folder.mkdir()
    (folder / "README.md").write_text("# Made-up words\n")
    generator, seen = np.random.default_rng(0), set()
    for shard in itertools.count():
        ranks = draw_ranks(generator)
        text = spelled(ranks)[:size]
        seen.update(ranks[ranks >= COMMON_WORDS].tolist())
        cuts = [0, *sorted(generator.integers(len(text), size=len(text) // 3000)), len(text)]
        records = ({"url": f"page/{shard}/{start}", "text": text[start:end]} for start, end in itertools.pairwise(cuts))
        lines, name = "\n".join(map(json.dumps, records)).encode(), folder / f"train-{shard:05}"
        if shard % 3 == 0:
            name.with_suffix(".jsonl.zst").write_bytes(zstd.compress(lines))
        elif shard % 3 == 1:
            name.with_suffix(".json.gz").write_bytes(gzip.compress(lines, 1))
        else:
            name.write_bytes(lines)
            duckdb.read_json(str(name)).write_parquet(f"{name}.parquet")
            name.unlink()
        if not (size := size - len(text)):
            break
    return COMMON_WORDS + len(seen)


def prepare_and_train(folder: Path, data: dict[str, Any], steps: int) -> tuple[float, float, int, int]:
    """The seconds, CPU seconds and peak memory up to the end of the first step, and the peak after `steps`."""
    os.environ["REGROW_CACHE"] = str(folder / "cache")
    children = [0]

    def watch_children() -> None:
        while True:
            with suppress(psutil.Error):
                children[0] = max(children[0], sum(each.memory_info().rss for each in psutil.Process().children(True)))
            time.sleep(0.5)

    def train(steps: int, out: str) -> int:
        recipe = {
            "task": "language",
            "model": {"width": 16, "depth": 1, "heads": 1, "context": 32},
            "data": {"holdout": 1e-5, **data},
            "batch": {"size": 128, "micro": 16},
            "train": {"steps": steps},
            "out": str(folder / out),
        }
        regrow.train(recipe, QUIET)
        return peak_resident() + children[0]

    threading.Thread(target=watch_children, daemon=True).start()
    start, cpu_start = time.perf_counter(), sum(os.times()[:4])
    at_first_step = train(1, "first")
    seconds, cpu_seconds = time.perf_counter() - start, sum(os.times()[:4]) - cpu_start
    return seconds, cpu_seconds, at_first_step, train(steps, "longer")


def in_a_new_process(function: Any, *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def measure(corpus: Path, tokenizer: str, steps: int) -> tuple[Any, ...]:
    with tempfile.TemporaryDirectory() as scratch:
        data = {"path": str(corpus), "tokenizer": tokenizer}
        seconds, cpu_seconds, first, later = in_a_new_process(prepare_and_train, Path(scratch), data, steps)
        cache = sum(file.stat().st_size for file in Path(scratch).glob("cache/**/*") if file.is_file())
    return tokenizer, f"{seconds:.0f}", f"{cpu_seconds:.0f}", first // MIB, later // MIB, cache // MIB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000], help="sizes of the made-up corpus")
    parser.add_argument("--path", type=Path, help="a corpus of your own to use instead")
    parser.add_argument("--tokenizers", nargs="+", default=["bytes", "bpe"])
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        _, cpu_seconds, _, peak = in_a_new_process(prepare_and_train, Path(scratch), {"generated": 10_000}, 10)
    print(f"{machine_line()}\nThe model alone takes {cpu_seconds:.0f} CPU seconds and {peak // MIB} MiB.\n", flush=True)
    header = ("Text", "Tokenizer", "Seconds", "CPU seconds", "MiB at the first step", "MiB in training", "Cache, MiB")
    for megabytes in [0] if args.path else args.megabytes:
        with tempfile.TemporaryDirectory() as scratch:
            label = corpus = args.path or Path(scratch, "corpus")
            if not args.path:
                words = in_a_new_process(write_corpus, corpus, megabytes * 10**6)  # a child starts at its parent's peak
                label = f"{megabytes:,} MB, {words:,} different words"
            rows = [(label, *measure(corpus, tokenizer, args.steps)) for tokenizer in args.tokenizers]
        print(markdown_table(header, rows), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
