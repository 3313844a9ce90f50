"""What each process of an evaluation is told."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from regrow.config.schema import Config
from regrow.tasks.recipes import Recipe


@dataclass(frozen=True)
class Request:
    """`given` holds the layout and the logging."""

    source: Path | Recipe
    overrides: Mapping[str, Any]
    given: Config
    trust_code: bool
    pooled: bool
    best: bool
    to: str | os.PathLike[str] | None
