"""One run for each checkpoint under a folder, as its pretrained model: `regrow train --each`."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from regrow.base.errors import InputError
from regrow.config.identity import recipe_hash
from regrow.runs.checkpoint import CHECKPOINTS, find_checkpoints, verify
from regrow.runs.state_file import Damaged
from regrow.tasks.recipes import Recipe

log = logging.getLogger("regrow")


def train_each(
    folder: Path, recipe_with: Callable[[Mapping[str, Any]], Recipe], run: Callable[[Recipe], dict[str, Any]]
) -> dict[str, Any]:
    """In turn. A run that has finished only gives its result, so the same call picks up where it stopped."""
    folder = folder.expanduser().absolute()
    whole = recipe_with({"model.pretrained": str(folder)})
    out = whole.config.out or Path("runs", f"{whole.name}-each-{recipe_hash(whole.config)}")
    sources = [path for path in find_checkpoints(folder) if not path.resolve().is_relative_to(out.resolve())]
    if not sources:
        raise InputError(f"--each {folder} has no checkpoint outside {out}, where the new runs go; give another --out")

    runs, damaged = [], []
    for source in sources:
        try:
            verify(source)
        except Damaged as damage:
            log.warning("%s; it gets no run", damage)
            damaged.append({"checkpoint": str(source), "error": str(damage)})
            continue
        # A folder named like a checkpoint would be taken for one.
        parts = [part for part in source.relative_to(folder).parts[:-1] if part != CHECKPOINTS]
        own = out.joinpath(*parts, f"from-{source.name}")
        runs.append({"pretrained": str(source)} | run(recipe_with({"model.pretrained": str(source), "out": own})))
    if not runs:
        raise InputError(f"every checkpoint under {folder} is damaged; restore one from a copy")
    return {"out": str(out), "finished": all(each["finished"] for each in runs), "runs": runs, "damaged": damaged}
