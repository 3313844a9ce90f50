"""The file in which a worker leaves its value or its failure for the supervisor. It holds data, and never code."""

from pathlib import Path
from typing import Any

from regrow.base.encoding import Unsendable, decode, encode

_PLAIN, _WITH_TENSORS = b"p", b"t"


def write_report(path: Path, outcome: object) -> None:
    """The file appears whole."""
    try:
        content = _PLAIN + encode(outcome)
    except Unsendable:
        from regrow.base.serialization import pack

        content = _WITH_TENSORS + pack(outcome).numpy().tobytes()
    partial = path.with_suffix(".partial")
    partial.write_bytes(content)
    partial.rename(path)


def read_report(path: Path) -> Any:
    """PyTorch takes seconds to load, so only a report with tensors or arrays in it does that."""
    content = path.read_bytes()
    if content.startswith(_PLAIN):
        return decode(content[1:])
    import torch

    from regrow.base.serialization import unpack

    return unpack(torch.frombuffer(bytearray(content), dtype=torch.uint8)[1:].clone())
