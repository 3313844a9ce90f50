"""How much of a pretrained model is in memory while `regrow prune --train.steps 0` cuts it by SparseGPT.

    python benchmarks/one_shot_memory.py TEXT

It follows every tensor that is read from the model's files, through scoring, calibration, saving and timing. The exit
status is 1 if more of them are ever alive than the weights outside the layers and those of one layer.
"""

import argparse
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

from harness import machine_line, markdown_table
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

import regrow
from regrow.model.hub.origin import Origin
from regrow.runs import tensor_file
from regrow.training.machine import peak_resident

MIB = 1 << 20


def part_sizes(files: list[Path]) -> Counter[str]:
    """The bytes of each layer by its number, and of all else under the empty name. Stored masks are no weights."""
    sizes = Counter[str]()
    for file in files:
        for name, entry in tensor_file.open_tensors(file).entries.items():
            layer = re.search(r"\.(\d+)\.", name)
            sizes[layer[1] if layer else ""] += entry.nbytes * (len(entry.shape) <= 2)
    return sizes


def follow_reads(files: list[Path]) -> list[int]:
    """A list that gets the bytes of these files' matrices that are alive, each time that one is read."""
    read, alive, totals = tensor_file._File.read, [], []

    def followed(file: tensor_file._File, *arguments: object) -> Tensor:
        tensor = read(file, *arguments)
        if file._path in files and tensor.ndim > 1:
            alive[:] = [each for each in alive if not each[0].expired()]
            alive.append((StorageWeakRef(tensor.untyped_storage()), tensor.nbytes))
            totals.append(sum(size for _, size in alive))
        return tensor

    tensor_file._File.read = followed
    return totals


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="openai-community/gpt2", help="one that is stored in fp32")
    parser.add_argument("--density", type=float, default=0.5)
    parser.add_argument("--calibration", type=int, default=8, help="windows of 128 tokens")
    args = parser.parse_args()
    files = [*map(Path, Origin.named(args.model)._weight_files())]
    sizes, totals = part_sizes(files), follow_reads(files)
    outside, layer = sizes.pop(""), max(sizes.values())

    with tempfile.TemporaryDirectory() as scratch:
        text = args.text.read_text(encoding="utf-8")
        Path(scratch, "val.txt").write_text(text[:2_000], encoding="utf-8")
        Path(scratch, "train.txt").write_text(text[2_000:50_000], encoding="utf-8")
        settings = {
            "task": "language",
            "model.context": 128,
            "data": {"path": f"{scratch}/train.txt", "val_path": f"{scratch}/val.txt"},
            "batch.size": 1,
            "train.steps": 0,
            "sparsity.calibration": args.calibration,
            "compute.device": "cpu",
            "log.level": "warning",
            "out": f"{scratch}/pruned",
        }
        dense, pruned = regrow.prune(args.model, args.density, settings)["results"]

    rows = [
        ["All dense weights", outside + sum(sizes.values())],
        ["The embeddings and one layer", outside + layer],
        ["The most dense weights in memory at once", max(totals)],
        ["The pruned model", pruned["bytes"]],
        ["The process's peak, with PyTorch and transformers", peak_resident()],
    ]
    print(f"{machine_line()}\n")
    print(markdown_table([args.model, "MiB"], [[what, round(size / MIB)] for what, size in rows]))
    print(f"\nPerplexity {dense['val']['perplexity']:.1f} before, and {pruned['val']['perplexity']:.1f} after.")
    sys.exit(max(totals) > outside + layer)


if __name__ == "__main__":
    main()
