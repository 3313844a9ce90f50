"""Reading and writing a safetensors file one tensor at a time.

The library writes only tensors that are all in memory. It reads by mapping the file, whose pages then stay resident, or
into memory at addresses that could change a kernel's rounding. So it checks the header here, and the bytes are moved by
plain reads and writes.
"""

import hashlib
import json
import os
import weakref
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from regrow.base.errors import InputError
from regrow.base.lazy_tensors import LazyTensor, LazyTensors, lazy
from regrow.runs.digests import bytes_of
from regrow.runs.state_file import Damaged

_LENGTH_BYTES = 8  # the file starts with the length of its header
_LONGEST_READ = 1 << 30  # macOS refuses one of 2 GiB
_MOST_HELD_OPEN = 100  # a process may have as few as 256 open files, and an average may span more checkpoints
_METADATA = "__metadata__"
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_held_open: "weakref.WeakSet[_File]" = weakref.WeakSet()


def open_tensors(path: Path) -> LazyTensors:
    """The file's tensors in order of name. It is held open while any is in use, so a live run may delete it.

    Raises `SafetensorError` if it is not such a file.
    """
    file = _File(path)
    with safe_open(path, "pt", backend="pread"), path.open("rb") as opened:
        length = int.from_bytes(opened.read(_LENGTH_BYTES), "little")
        header = json.loads(opened.read(length))
    entries = {}
    for name in sorted(header.keys() - {_METADATA}):
        stored = header[name]
        if stored["dtype"] not in _DTYPES:
            raise SafetensorError(f"{name} has the dtype {stored['dtype']}, which regrow does not read")
        dtype, shape = _DTYPES[stored["dtype"]], torch.Size(stored["shape"])
        start = _LENGTH_BYTES + length + stored["data_offsets"][0]
        entries[name] = LazyTensor(dtype, shape, partial(file.read, start, dtype, shape))
    return LazyTensors(entries)


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None) -> str:
    """Returns the file's SHA-256. The format has no views, so a tied tensor is stored under each of its names."""
    entries = lazy(tensors).entries
    names = sorted(entries, key=lambda name: (-entries[name].dtype.itemsize, name))  # so that each one is aligned
    header: dict[str, object] = {_METADATA: {"format": "pt", **(metadata or {})}}
    end = 0
    for name in names:
        entry = entries[name]
        if entry.dtype not in _CODES:
            raise InputError(f"{name} is {entry.dtype}, which safetensors cannot hold; store it in another dtype")
        start, end = end, end + entry.nbytes
        header[name] = {"dtype": _CODES[entry.dtype], "shape": list(entry.shape), "data_offsets": [start, end]}
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)

    digest = hashlib.sha256()
    with path.open("wb") as file:

        def write(content: bytes | memoryview) -> None:
            file.write(content)
            digest.update(content)

        write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
        for name in names:
            write(_content(entries[name]))
    return digest.hexdigest()


def _content(entry: LazyTensor) -> memoryview:
    tensor = entry.load()
    assert (tensor.dtype, tensor.shape) == (entry.dtype, entry.shape), "the header is written already"
    return bytes_of(tensor).numpy().data


class _File:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._held: int | None = None
        if len(_held_open) < _MOST_HELD_OPEN:
            self._held = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._held)
            _held_open.add(self)

    def read(self, start: int, dtype: torch.dtype, shape: torch.Size) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        rest = bytes_of(tensor).numpy().data
        try:
            with open(self._path if self._held is None else self._held, "rb", 0, closefd=self._held is None) as file:
                while rest and (count := os.preadv(file.fileno(), [rest[:_LONGEST_READ]], start)):
                    rest, start = rest[count:], start + count
        except OSError as error:
            raise InputError(f"cannot read {self._path}: {error.strerror}; see that it is still there") from None
        if rest:
            raise Damaged(self._path.parent, f"{self._path.name} was cut short while it was being read")
        return tensor
