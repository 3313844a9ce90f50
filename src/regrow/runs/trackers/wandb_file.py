"""Reading the file in which W&B keeps one start of a run. It is in the format of LevelDB's logs."""

import struct
from collections.abc import Iterator
from pathlib import Path

_BLOCK = 32768
_FILE_HEADER = 7
_PIECE = struct.Struct("<IHB")  # a checksum, the length, and which part of a record follows
_ENDS_A_RECORD = (1, 4)


def last_step_in(file: Path) -> int:
    """That of its last whole row of history, or 0. A kill may have cut the file anywhere."""
    from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined]

    step = 0
    for record in map(Record.FromString, _records(file)):
        if record.HasField("history"):
            step = record.history.step.num
    return step


def _records(file: Path) -> Iterator[bytes]:
    record, at = b"", _FILE_HEADER
    with file.open("rb") as opened:
        while block := opened.read(_BLOCK):
            while at + _PIECE.size <= len(block):
                _, length, part = _PIECE.unpack_from(block, at)
                at += _PIECE.size + length
                if at > len(block):
                    return
                record += block[at - length : at]
                if part in _ENDS_A_RECORD:
                    yield record
                    record = b""
            at = 0
