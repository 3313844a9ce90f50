"""Checkpoints and runs made by hand, for tests that need no engine."""

import hashlib
import json
import resource
from contextlib import contextmanager

import torch

from regrow.runs.checkpoint import Checkpoint
from regrow.runs.folder import RunFolder


def checkpoint_at(step, **changes):
    fields = {
        "config": {"task": "image"},
        "model": {"weight": torch.full((2, 3), float(step))},
        "optimizer": {"weight": {"momentum": torch.ones(2, 3)}},
        "sparse": {},
        "state": {"data": {"train": "abc"}},
        "files": {"tokenizer.json": b"{}"},
    }
    return Checkpoint(step, **fields | changes)


def make_run(path, *checkpoints, records=(), result=None):
    with RunFolder(path) as run:
        run.write_config(checkpoints[0].config if checkpoints else {"task": "image"})
        for record in records:
            run.log(record)
        for checkpoint in checkpoints:
            run.save(checkpoint, keep=None)
        if result:
            run.write_result(result)
    return path


def saved(run, step):
    return run / "checkpoints" / f"step-{step:08}"


def snapshot(folder):
    paths = [folder, *folder.rglob("*")]
    return {path: (path.stat().st_mtime_ns, path.read_bytes() if path.is_file() else None) for path in paths}


def rewrite_state(checkpoint, **changes):
    """Edit state.json and put its checksum right, by the rule that the docs give."""
    path = checkpoint / "state.json"
    text = json.dumps(json.loads(path.read_text()) | changes | {"sha256": "0" * 64})
    path.write_text(text.replace("0" * 64, hashlib.sha256(text.encode()).hexdigest(), 1))


@contextmanager
def room_for(size):
    """As on a full disk, writes fail once a file has `size` bytes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
