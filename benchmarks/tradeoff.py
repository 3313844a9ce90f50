"""Score, size and latency of trained encoders: each run shipped in int8, and the first also in the peers.

The runs are text classifiers or SQuAD models with the same validation data, and the first is the dense one. A latency
is that of one validation sample on one thread, as a mean over evenly spaced samples.
"""

import argparse
import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import matplotlib.pyplot as plt
import torch
from harness import machine_line, markdown_table
from serving import milliseconds
from serving_peers import Inputs, Peer, encoder_files, encoder_peer
from torch import Tensor, nn

import regrow
from regrow.data.batches import Batches
from regrow.runs.checkpoint import read_trained
from regrow.serving.loading import trained_task
from regrow.serving.scoring import micro_batches, score
from regrow.tasks.recipes import stored_config

TIMED, CALIBRATION = 16, 128


class AsModel(nn.Module):
    def __init__(self, peer: Peer) -> None:
        super().__init__()
        self.peer = peer

    def forward(self, input_ids: Tensor, attention_mask: Tensor, **_: Tensor) -> dict[str, Tensor]:
        output = torch.from_numpy(self.peer({"input_ids": input_ids, "attention_mask": attention_mask}))
        return {"logits": output} if output.ndim == 2 else {"start_logits": output[0], "end_logits": output[1]}


def samples_of(data: Any, count: int) -> list[Inputs]:
    batches = Batches(data, None, size=1, micro=1, shuffle=False, purpose="val")
    return [batches.fetch(step, 0).inputs for step in range(0, batches.samples, batches.samples // count)]


def call_each(model: nn.Module, samples: list[Inputs]) -> None:
    for sample in samples:
        model(**sample)


def plot(rows: list[dict[str, Any]], metric: str, title: str, file: Path) -> None:
    figure, axes = plt.subplots(figsize=(6.4, 3.6), layout="constrained")
    for row in rows:
        marker = "o" if row["runtime"].startswith("regrow") else "x"
        axes.plot(row["ms"], row["score"], marker, label=f"{row['model']}, {row['runtime']}")
    axes.set(xlabel="milliseconds a sample", ylabel=metric, title=title, xlim=0)
    axes.grid(alpha=0.3)
    axes.legend(fontsize=7)
    figure.savefig(file, dpi=100)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", metavar="NAME=RUN")
    parser.add_argument("--plot", type=Path, help="a picture to write")
    parser.add_argument("--title", default="")
    parser.add_argument("--keep", type=Path, help="a folder in which models and scores stay for the next run")
    args = parser.parse_args()
    runs = dict(each.split("=") for each in args.runs)

    dense = read_trained(next(iter(runs.values())))
    config = stored_config(dense.config, {"eval.micro": 1}, trust_code=False)
    task, rows, models = trained_task(dense, config), [], []
    torch.set_num_threads(1)
    with TemporaryDirectory() as scratch:
        kept = args.keep or Path(scratch)
        files = encoder_files(task.model, kept / "peers", samples_of(task.train, CALIBRATION))
        for runtime, file in ((name, file) for name, file in files.items() if "int8" in name):
            models.append(AsModel(encoder_peer(runtime, file, 1)))
            if not (scores := file.with_name(f"{runtime}.json")).exists():
                peer_task = replace(task, model=models[-1], blocks=None)
                scores.write_text(json.dumps(score(peer_task, config, micro_batches(task, config))))
            size = (file.with_suffix(".bin") if file.suffix == ".xml" else file).stat().st_size
            value = json.loads(scores.read_text())[task.score]
            rows.append({"model": next(iter(runs)), "runtime": runtime, "before": None, "score": value, "bytes": size})
        for name, run in runs.items():
            if not (folder := kept / name).exists():
                regrow.export(run, folder, format="sparse", quantize="int8")
            models.append(regrow.load(folder))
            card = json.loads((folder / "regrow.json").read_text())["card"]
            before, after = (card["scores"][key][task.score] for key in ("run", "folder"))
            size = sum(file.stat().st_size for file in folder.rglob("*"))
            rows.append({"model": name, "runtime": "regrow int8", "before": before, "score": after, "bytes": size})

        samples = samples_of(task.val, TIMED)
        times = milliseconds({str(index): partial(call_each, model, samples) for index, model in enumerate(models)}, 3)
    for row, total in zip(rows, times.values(), strict=True):
        row["ms"] = total / len(samples)

    header = ["Model", "Runtime", f"{task.score} in fp32", "in int8", "MB", "ms"]
    cells = [[*map(row.get, ("model", "runtime", "before", "score")), row["bytes"] / 1e6, row["ms"]] for row in rows]
    shown = [[f"{cell:.4g}" if isinstance(cell, float) else cell or "" for cell in line] for line in cells]
    print(machine_line(), markdown_table(header, shown), sep="\n\n")
    if args.plot:
        plot(rows, task.score, args.title, args.plot)


if __name__ == "__main__":
    main()
