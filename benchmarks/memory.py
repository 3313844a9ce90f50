"""The peak memory of the largest process, in training on 4 stages against one process, and in the jobs on a checkpoint.

    python benchmarks/memory.py
    python benchmarks/memory.py --cap

Each run trains a language model for two steps, saves, resumes for a third and saves again. A peak is the largest
resident set of any process that a command starts, mapped files included, less that of the same command on a model of
almost no weights. The exit status is 1 if 4 stages take over 35% of one process's memory, or give other bits.

With `--cap`, every process gets a limit on its memory (`ulimit -d`, on Linux) that the weights alone exceed. The model
trains on 12 stages, is killed during a save, resumes on 8 stages on two simulated hosts, and is exported.

A child starts from its parent's peak, so this script imports PyTorch only once it has measured.
"""

import argparse
import filecmp
import json
import os
import resource
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

MIB = 1 << 20
TARGET = 0.35
CAP_SHARE = 0.7  # of the weights' bytes, above what an empty run takes
RIGL = {"density": 0.1, "method": "rigl", "every": 2}
MODELS = {
    "dense": {"width": 768, "depth": 16},
    "sparse": {"width": 768, "depth": 48, "sparsity": RIGL},
}
EMPTY = {"width": 8, "depth": 12}
CAPPED = {"width": 512, "depth": 64, "optimizer": {"name": "sgd", "lr": 1e-3, "momentum": 0.9}}


def write_recipe(path: Path, width: int, depth: int, **sections: dict) -> Path:
    """Few tokens, so that activations take little memory and the steps little time."""
    recipe = {
        "task": "language",
        "model": {"width": width, "depth": depth, "context": 8},
        "data": {"generated": 4096, "vocab_size": 1024},
        "batch": {"size": 1},
        "train": {"steps": 3},
        "optimizer": {"name": "adamw", "lr": 1e-4},
        "eval": {"enabled": False},
        "checkpoint": {"every": None, "keep": 2},
        "compute": {"device": "cpu", "threads": 1},
        "log": {"every": 1, "level": "warning", "progress": False},
    }
    path.write_text(json.dumps(recipe | sections))
    return path


@contextmanager
def started(*arguments: object, cap: int | None = None) -> Iterator[psutil.Popen]:
    """Python with these arguments. The cap holds for each process that it starts, too. None of them is left running."""

    def limit() -> None:
        if cap:
            resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))

    with tempfile.TemporaryFile("w+") as said:
        command = [sys.executable, *map(str, arguments)]
        process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=said, preexec_fn=limit)
        process.said = lambda: (said.seek(0), said.read())[1]
        try:
            yield process
        finally:
            kill(process)


def family(process: psutil.Process) -> list[psutil.Process]:
    with suppress(psutil.NoSuchProcess):
        return [process, *process.children(recursive=True)]
    return []


def kill(process: psutil.Process) -> None:
    everyone = family(process)
    for each in everyone:
        with suppress(psutil.NoSuchProcess):
            each.kill()
    psutil.wait_procs(everyone, timeout=10)


def require_success(process: psutil.Popen, status: int) -> None:
    if status:
        raise SystemExit(f"{' '.join(process.args)} ended with status {status}:\n{process.said()}")


def peak_of(*arguments: object, cap: int | None = None) -> int:
    """Run a regrow command. The system keeps the peak of the largest process that it and its children waited for."""
    with started("-m", "regrow", *arguments, cap=cap) as process:
        _, status, usage = os.wait4(process.pid, 0)
        require_success(process, os.waitstatus_to_exitcode(status))
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{peak / MIB:6.0f} MiB: regrow", *(getattr(each, "name", each) for each in arguments), file=sys.stderr)
    return peak


def result_of(run: Path) -> dict:
    return json.loads((run / "result.json").read_text())


def training_peak(recipe: Path, run: Path, stages: int) -> int:
    command = "train", recipe, "--out", run, "--layout.stages", stages
    return max(peak_of(*command, "--stop-at", 2), peak_of(*command))


def empty_training_peak(recipe: Path, run: Path, stages: int) -> int:
    """That of the workers. The process that forks them has more of PyTorch's files mapped, and would flatter stages."""
    peak_of("train", recipe, "--out", run, "--layout.stages", stages)
    return max(json.loads(line).get("memory", 0) for line in (run / "metrics.jsonl").read_text().splitlines())


def job_peaks(run: Path, other: Path) -> dict[str, int]:
    return {
        "average": peak_of("average", run, "--to", run.with_name(f"{run.name}-average")),
        "compare": peak_of("compare", run, other),
        "export": peak_of("export", run, "--to", run.with_suffix(".safetensors")),
        "export --format sparse": peak_of("export", run, "--format", "sparse", "--to", f"{run}-shipped"),
    }


def measure(name: str, scratch: Path) -> tuple[list[list[object]], bool]:
    """Rows of the table, and whether the target is met."""
    recipe = write_recipe(scratch / "model.yaml", **MODELS[name])
    empty = write_recipe(scratch / "empty.yaml", **MODELS[name] | EMPTY)
    peaks = {
        stages: training_peak(recipe, scratch / f"model{stages}", stages)
        - empty_training_peak(empty, scratch / f"empty{stages}", stages)
        for stages in (1, 4)
    }
    one, four = result_of(scratch / "model1"), result_of(scratch / "model4")
    same, share = one["weights_sha256"] == four["weights_sha256"], peaks[4] / peaks[1]
    label = f"{name}, {one['nonzeros'] / 1e6:.0f}M weights"
    rows = [
        [label, "train, one process", round(peaks[1] / MIB), ""],
        [label, "train, 4 stages", round(peaks[4] / MIB), f"{share:.1%}, {'the same' if same else 'OTHER'} bits"],
    ]
    idle = job_peaks(scratch / "empty1", scratch / "empty4")
    for job, peak in job_peaks(scratch / "model1", scratch / "model4").items():
        rows.append([label, job, round((peak - idle[job]) / MIB), ""])
    return rows, same and share <= TARGET


def wait_until(condition: Callable[[], object], process: psutil.Popen) -> None:
    while not condition():
        if process.poll() is not None:
            raise SystemExit(f"{' '.join(process.args)} ended too soon:\n{process.said()}")
        time.sleep(0.01)


def most_data(*arguments: object) -> int:
    """The most memory, as `ulimit -d` counts it, that any process of a regrow command is seen to have."""
    most = 0
    with started("-m", "regrow", *arguments) as process:
        while process.poll() is None:
            for each in family(process):
                with suppress(psutil.NoSuchProcess):
                    most = max(most, each.memory_info().data)
            time.sleep(0.05)
        require_success(process, process.returncode)
    return most


def require_out_of_memory(what: str, *arguments: object, cap: int) -> None:
    with started(*arguments, cap=cap) as process:
        if not (process.wait() and any(words in process.said() for words in ("allocate memory", "out of memory"))):
            raise SystemExit(f"{what} did not run out of memory under the cap:\n{process.said()}")
    print(f"{what} runs out of memory.", flush=True)


def resume_on_two_hosts(recipe: Path, folders: list[Path], cap: int) -> None:
    """Two torchrun nodes of four stages each, which meet on loopback."""
    with socket.socket() as holder:  # it keeps the port free for torchrun
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        torchrun = "-m torch.distributed.run --nnodes 2 --nproc-per-node 4 --master-addr 127.0.0.1 --master-port"
        train = "-m", "regrow", "train", recipe, "--layout.stages", 8, "--out"
        first, second = (
            started(*torchrun.split(), holder.getsockname()[1], "--node-rank", node, *train, folder, cap=cap)
            for node, folder in enumerate(folders)
        )
        with first as one, second as other:
            if any([one.wait(), other.wait()]):
                raise SystemExit(f"The two hosts failed:\n{one.said()}\n{other.said()}")


def under_cap(scratch: Path) -> bool:
    recipe, empty = write_recipe(scratch / "model.yaml", **CAPPED), write_recipe(scratch / "empty.yaml", **EMPTY)
    free, run, other_host = scratch / "free", scratch / "host1" / "run", scratch / "host0" / "run"
    peak_of("train", recipe, "--out", free)
    peak_of("export", free, "--to", scratch / "free.safetensors")
    weights = 4 * result_of(free)["nonzeros"]
    idle = most_data("train", empty, "--out", scratch / "empty", "--layout.stages", 12)
    cap = idle + round(CAP_SHARE * weights)
    print(f"The weights take {weights / MIB:.0f} MiB, and an empty run {idle / MIB:.0f}. The cap is {cap / MIB:.0f}.")
    require_out_of_memory("Loading the weights", "-c", f"import regrow; regrow.load({str(free)!r})", cap=cap)
    require_out_of_memory("One process", "-m", "regrow", "train", recipe, "--out", scratch / "alone", cap=cap)

    flags = "--out", run, "--layout.stages", 12, "--checkpoint.every", 1
    with started("-m", "regrow", "train", recipe, *flags, cap=cap) as process:
        wait_until((run / "checkpoints/step-00000001").exists, process)
        wait_until(lambda: any(run.glob("checkpoints/.partial-*/optimizer.safetensors")), process)
    print(f"12 stages were killed, and left {sorted(path.name for path in run.glob('checkpoints/*'))}.", flush=True)

    resume_on_two_hosts(recipe, [other_host, run], cap)
    peak_of("compare", run, free, cap=cap)
    peak_of("export", run, "--to", scratch / "capped.safetensors", cap=cap)
    checks = {
        "8 stages on two hosts went on from step 1": (run / "checkpoints/step-00000001").exists(),
        "Only the host that had the run wrote to its disk": not other_host.exists(),
        "The bits are those of one process without a cap": result_of(run)["weights_sha256"]
        == result_of(free)["weights_sha256"],
        "So is the export": filecmp.cmp(scratch / "capped.safetensors", scratch / "free.safetensors", shallow=False),
    }
    for what, holds in checks.items():
        print(f"{what}: {'yes' if holds else 'NO'}.")
    return all(checks.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cap", action="store_true", help="train, kill, resume and export under a memory cap")
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    args = parser.parse_args()
    rows, passed = [], True
    for name in ["cap"] if args.cap else args.models:
        with tempfile.TemporaryDirectory() as scratch:
            more, met = ([], under_cap(Path(scratch))) if args.cap else measure(name, Path(scratch))
        rows, passed = rows + more, passed and met

    from harness import machine_line, markdown_table

    print(f"\n{machine_line()}")
    if rows:
        print("\n" + markdown_table(["Model", "Command", "MiB above an empty one", "Of one process"], rows))
    sys.exit(not passed)


if __name__ == "__main__":
    main()
