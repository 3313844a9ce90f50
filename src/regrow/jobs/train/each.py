"""Several runs in turn, as in a sweep, and one for each checkpoint under a folder: `regrow train --each`."""

import copy
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from regrow.base.callback import Callback
from regrow.base.errors import InputError
from regrow.config.identity import recipe_hash
from regrow.distributed.launch.signals import interruptible
from regrow.runs.checkpoint import CHECKPOINTS, find_checkpoints, verify
from regrow.runs.state_file import Damaged
from regrow.tasks.recipes import Recipe

T = TypeVar("T")
log = logging.getLogger("regrow")


def in_turn(runs: Iterable[T], shared: Iterable[object]) -> Iterator[T]:
    """Gives the runs one by one. The callbacks among `shared` start each of them with the state that they have now."""
    callbacks = {id(each): each for each in shared if isinstance(each, Callback)}.values()
    states = [(callback, copy.deepcopy(state)) for callback in callbacks if (state := callback.state_dict())]
    for run in runs:
        for callback, state in states:
            callback.load_state_dict(copy.deepcopy(state))
        yield run


def train_each(
    folder: Path,
    recipe_with: Callable[[Mapping[str, Any]], Recipe],
    run: Callable[[Recipe], dict[str, Any]],
    callbacks: Iterable[object],
) -> dict[str, Any]:
    """A run that has finished only gives its result, so the same call picks up where it stopped."""
    folder = folder.expanduser().absolute()
    whole = recipe_with({"model.pretrained": str(folder)})
    out = whole.config.out or Path("runs", f"{whole.name}-each-{recipe_hash(whole.config)}")
    sources = [path for path in find_checkpoints(folder) if not path.resolve().is_relative_to(out.resolve())]
    if not sources:
        raise InputError(f"--each {folder} has no checkpoint outside {out}, where the new runs go; give another --out")

    runs, damaged = [], []
    with interruptible():
        for source in in_turn(sources, [*callbacks, *whole.objects.values()]):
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
