"""The file that lists a checkpoint or a shipped folder: strict JSON with its format's version and its own checksum."""

import hashlib
import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from regrow.base.errors import InputError

STATE = "state.json"
FORMAT = 1
_BLANK = b"0" * 64
_FLOAT = "$float"


class Format(NamedTuple):
    file: str
    kind: str
    version: int


_CHECKPOINT = Format(STATE, "checkpoint", FORMAT)


class Damaged(InputError):
    """A checkpoint or a shipped folder is not as it was written."""

    def __init__(self, folder: Path, fault: str) -> None:
        super().__init__(folder, fault)

    def __str__(self) -> str:
        return "{} is damaged: {}".format(*self.args)


def write_state(folder: Path, content: Mapping[str, Any], format: Format = _CHECKPOINT) -> None:
    """The checksum is that of the file's bytes, with zeros in its own place."""
    tagged = map_non_finite(lambda value: {_FLOAT: str(value)}, content)
    text = json.dumps({"format": format.version, "sha256": _BLANK.decode(), **tagged}, indent=1).encode()
    (folder / format.file).write_bytes(text.replace(_BLANK, hashlib.sha256(text).hexdigest().encode(), 1))


def read_state(folder: Path, format: Format = _CHECKPOINT) -> dict[str, Any]:
    text = (folder / format.file).read_bytes()
    try:
        content = json.loads(text, object_hook=lambda item: float(item[_FLOAT]) if set(item) == {_FLOAT} else item)
        version, checksum = content["format"], str(content.get("sha256")).encode()
    except (ValueError, TypeError, KeyError, RecursionError):
        raise Damaged(folder, f"{format.file} cannot be read as a {format.kind}'s") from None
    if version == format.version and _has_checksum(text, checksum):
        return content
    if isinstance(version, int) and version > format.version:
        # A later format may be checked in some other way. But if the number alone spoils the sum, a bit has flipped.
        as_written = text.replace(b'"format": %d' % version, b'"format": %d' % format.version, 1)
        if not _has_checksum(as_written, checksum):
            raise InputError(
                f"{folder} is in {format.kind} format {version}, and this regrow reads up to {format.version}; "
                "upgrade regrow"
            )
    raise Damaged(folder, f"{format.file} does not match its checksum")


def map_non_finite(fn: Callable[[float], Any], value: Any) -> Any:
    """`value` with something else in place of each NaN and infinity, which JSON does not have."""
    if isinstance(value, Mapping):
        return {key: map_non_finite(fn, part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [map_non_finite(fn, part) for part in value]
    return fn(value) if isinstance(value, float) and not math.isfinite(value) else value


def _has_checksum(text: bytes, checksum: bytes) -> bool:
    return hashlib.sha256(text.replace(checksum, _BLANK, 1)).hexdigest().encode() == checksum
