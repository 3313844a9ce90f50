"""Reading TensorFlow's TFRecord files of `tf.train.Example`, without TensorFlow.

A record is its length (8 bytes), a checksum of the length (4), its content, and a checksum of the content (4).
"""

import struct
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

from regrow.base.errors import InputError
from regrow.base.extras import library
from regrow.data.formats.opening import Tracker, opened
from regrow.data.paths import has_suffix

Features = dict[str, Sequence[float]]

_HEADER = struct.Struct("<QI")
_LONGEST_RECORD = 2**22
_AGAIN = "copy or download the file again"

# As much of TensorFlow's example.proto as numbers need: each message's fields, by their number.
_MESSAGES: dict[str, dict[int, tuple[str, str, str]]] = {
    "Example": {1: ("optional", "Features", "features")},
    "Features": {1: ("repeated", "Entry", "entries")},
    "Entry": {1: ("optional", "bytes", "name"), 2: ("optional", "Feature", "feature")},
    "Feature": {2: ("optional", "Floats", "floats"), 3: ("optional", "Integers", "integers")},
    "Floats": {1: ("repeated", "float", "values")},
    "Integers": {1: ("repeated", "int64", "values")},
}


def is_tfrecord(path: Path) -> bool:
    """Whether it has TFRecord's suffix, or starts with a small 64-bit number, as no text does."""
    with opened(path) as content:
        head = content.read(8)
    return has_suffix(path, (".tfrecord", ".tfrecords")) or head[4:] == bytes(4)


def read_features(path: Path, track: Tracker | None = None) -> Iterator[tuple[str, Features]]:
    """Each record's place, for messages, and its lists of numbers by name."""
    checksum = library("google_crc32c").value
    example, undecodable = _example_class(), library("google.protobuf.message").DecodeError
    with opened(path, track) as content:
        for number in count(1):
            where = f"{path}, record {number}"
            if not (header := content.read(_HEADER.size)):
                return
            length, expected = _HEADER.unpack(_whole(header, _HEADER.size, where))
            if _masked(checksum(header[:8])) != expected:
                raise InputError(f"{where} has a length that fails its checksum; if this is a TFRecord file, {_AGAIN}")
            if length > _LONGEST_RECORD:
                raise InputError(f"{where} claims {length:,} bytes, far more than a sequence takes; give BERT's files")
            body = _whole(content.read(length + 4), length + 4, where)
            if _masked(checksum(body[:length])) != int.from_bytes(body[length:], "little"):
                raise InputError(f"{where} fails its checksum; {_AGAIN}")
            try:
                entries = example.FromString(body[:length]).features.entries
            except undecodable:
                raise InputError(f"{where} is not a tf.train.Example; give BERT's files") from None
            yield where, {entry.name.decode(errors="replace"): _numbers(entry.feature) for entry in entries}


def _whole(content: bytes, size: int, where: str) -> bytes:
    if len(content) < size:
        raise InputError(f"{where} is cut short; {_AGAIN}")
    return content


def _masked(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _numbers(feature: Any) -> Sequence[float]:
    return feature.integers.values[:] or feature.floats.values[:]


@cache
def _example_class() -> Any:
    file = library("google.protobuf.descriptor_pb2").FileDescriptorProto(name="example.proto")
    for message, fields in _MESSAGES.items():
        described = file.message_type.add(name=message)
        for number, (label, kind, name) in fields.items():
            typed = {"type_name": kind} if kind in _MESSAGES else {"type": f"TYPE_{kind.upper()}"}
            described.field.add(name=name, number=number, label=f"LABEL_{label.upper()}", **typed)
    return library("google.protobuf.message_factory").GetMessages([file])["Example"]
