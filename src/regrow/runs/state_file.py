"""A checkpoint's `state.json`: strict JSON that carries its format's version and its own checksum."""

import hashlib
import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from regrow.base.errors import InputError

STATE = "state.json"
FORMAT = 1
_BLANK = b"0" * 64
_FLOAT = "$float"


class Damaged(InputError):
    """A checkpoint is not as it was written."""

    def __init__(self, folder: Path, fault: str) -> None:
        super().__init__(folder, fault)

    def __str__(self) -> str:
        return "{} is damaged: {}".format(*self.args)


def write_state(folder: Path, content: Mapping[str, Any]) -> None:
    """The checksum is that of the file's bytes, with zeros in its own place."""
    tagged = map_non_finite(lambda value: {_FLOAT: str(value)}, content)
    text = json.dumps({"format": FORMAT, "sha256": _BLANK.decode(), **tagged}, indent=1).encode()
    (folder / STATE).write_bytes(text.replace(_BLANK, hashlib.sha256(text).hexdigest().encode(), 1))


def read_state(folder: Path) -> dict[str, Any]:
    text = (folder / STATE).read_bytes()
    try:
        content = json.loads(text, object_hook=lambda item: float(item[_FLOAT]) if set(item) == {_FLOAT} else item)
        version, checksum = content["format"], str(content.get("sha256")).encode()
    except (ValueError, TypeError, KeyError, RecursionError):
        raise Damaged(folder, f"{STATE} cannot be read as a checkpoint's") from None
    if version == FORMAT and _has_checksum(text, checksum):
        return content
    if isinstance(version, int) and version > FORMAT:
        # A later format may be checked in some other way. But if the number alone spoils the sum, a bit has flipped.
        as_written = text.replace(b'"format": %d' % version, b'"format": %d' % FORMAT, 1)
        if not _has_checksum(as_written, checksum):
            raise InputError(
                f"{folder} is in checkpoint format {version}, and this regrow reads up to {FORMAT}; upgrade regrow"
            )
    raise Damaged(folder, f"{STATE} does not match its checksum")


def map_non_finite(fn: Callable[[float], Any], value: Any) -> Any:
    """`value` with something else in place of each NaN and infinity, which JSON does not have."""
    if isinstance(value, Mapping):
        return {key: map_non_finite(fn, part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [map_non_finite(fn, part) for part in value]
    return fn(value) if isinstance(value, float) and not math.isfinite(value) else value


def _has_checksum(text: bytes, checksum: bytes) -> bool:
    return hashlib.sha256(text.replace(checksum, _BLANK, 1)).hexdigest().encode() == checksum
