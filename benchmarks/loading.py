"""The peak memory of loading a shipped transformers model, above that of the imports. It needs Linux."""

import argparse
import json
import re
import time
from pathlib import Path

import torch
import transformers

from regrow import load


def megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    getattr(transformers, json.loads((folder / "config.json").read_text())["architectures"][0])
    transformers.AutoModel  # noqa: B018 (this imports it)
    size, before = sum(file.stat().st_size for file in folder.rglob("*")) / 1e6, megabytes("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    started = time.perf_counter()
    model = load(folder)
    seconds, loaded = time.perf_counter() - started, megabytes("VmHWM") - before
    model(torch.tensor([[5] * 16]))
    print(f"A folder of {size:.1f} MB loads in {seconds:.2f} s and peaks at {loaded:.1f} MB: {loaded / size:.2f}x.")
    print(f"After the first call the peak is {megabytes('VmHWM') - before:.1f} MB.")


if __name__ == "__main__":
    main()
