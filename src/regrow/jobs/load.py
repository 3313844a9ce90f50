"""A trained model for inference: `regrow.load`."""

import os
from pathlib import Path

from torch import nn

from regrow.jobs.trained import trained_module
from regrow.runs.checkpoint import read_checkpoint


def load(path: str | os.PathLike[str], *, best: bool = False, trust_code: bool = False) -> nn.Module:
    """The model of a checkpoint, or of a run's last or `best`: in eval mode and fp32, on the CPU, and still sparse.

    A built-in task's model needs only the checkpoint. That of your own task is built by your function, which needs
    `trust_code`. The global generators and the number of threads stay as they were.
    """
    return trained_module(read_checkpoint(Path(path), optimizer=False, best=best), trust_code=trust_code)
