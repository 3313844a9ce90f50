"""Reading back where a run's connections were, from its files in `patterns/` or else from its checkpoints."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from regrow.base.errors import InputError
from regrow.runs.checkpoint import by_step, checkpoints_of, read_some_tensors, verify
from regrow.runs.state_file import read_state

PATTERNS = "patterns"
SUFFIX = ".safetensors"


def patterns_of(run: Path) -> dict[int, Path]:
    """The files and checkpoints that hold a pattern, in step order."""
    return dict(sorted((checkpoints_of(run) | by_step(run / PATTERNS, SUFFIX)).items()))


def may_be_sparse(run: Path) -> bool:
    """A quick look, which reads no tensors. A model may have sparse layers that its run's settings do not mention."""
    for path in reversed(patterns_of(run).values()):
        with suppress(InputError, OSError):
            return path.suffix == SUFFIX or bool(read_state(path).get("sparse"))
    return False


def read_pattern(path: Path) -> dict[str, tuple[Any, Tensor]]:
    """Each sparse layer's description and positions, by name. Whether the two agree is not checked."""
    try:
        descriptions, positions = _from_file(path) if path.suffix == SUFFIX else _from_checkpoint(path)
        return {name: (description, positions[name]) for name, description in descriptions.items()}
    except InputError:
        raise
    except (OSError, SafetensorError, ValueError, LookupError, TypeError, AttributeError):
        raise InputError(f"{path} is damaged: it cannot be read as a pattern") from None


def _from_file(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    with safe_open(path, "pt") as file:
        descriptions = json.loads(file.metadata()["sparse"])
        return descriptions, {name: file.get_tensor(name) for name in descriptions}


def _from_checkpoint(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    descriptions = verify(folder)["sparse"]
    layers = {f"{name}.positions" if name else "positions": name for name in descriptions}
    return descriptions, {layers[key]: tensor for key, tensor in read_some_tensors(folder, layers).items()}
