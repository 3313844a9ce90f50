"""From a checkpoint to a shipped folder, with its scores."""

import json
import logging
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from regrow.base.deferred import deferring
from regrow.base.errors import InputError
from regrow.base.lazy_tensors import lazy
from regrow.base.seeding import keeping_generators
from regrow.base.task import Task
from regrow.config.schema import Config
from regrow.model.hub.origin import Origin, is_transformers
from regrow.runs.checkpoint import RESULT, Checkpoint
from regrow.serving.loading import trained_module, trained_task
from regrow.serving.quantizing import all_in_int8, checked_int8
from regrow.serving.scoring import micro_batches
from regrow.serving.shipping import ship, shipped_of
from regrow.sparse.packing import pack_state, unsaved_buffers
from regrow.tasks.recipes import for_another_job, stored_config
from regrow.tasks.registry import spec_of
from regrow.training.console import speaking

log = logging.getLogger("regrow")


def ship_checkpoint(checkpoint: Checkpoint, folder: Path, quantize: str | None, *, trust_code: bool) -> None:
    """Without int8 or trust, a user's task is shipped as its tensors, and none of its code is run."""
    is_own = not spec_of(checkpoint.config.get("task")).serving
    with nullcontext() if quantize else deferring():  # only int8 computes with the model
        model = trained_module(checkpoint, trust_code=trust_code) if quantize or trust_code or not is_own else None
    if is_own and is_transformers(model) and not checkpoint.files:
        checkpoint = replace(checkpoint, files=files_of_pretrained(checkpoint))
    if model is None or not quantize:
        packed = pack_state(checkpoint.model, checkpoint.sparse)  # in the run's own dtypes
        if model is not None:
            packed = packed._replace(tensors=lazy(packed.tensors) | unsaved_buffers(model))
        return ship(folder, shipped_of(packed, checkpoint, model), _recorded_scores(checkpoint))

    config = stored_config(for_another_job(checkpoint.config), {"precision.mode": "fp32"}, trust_code=True)
    with speaking(config.log, aloud=True), keeping_generators():
        if task := _task_to_score(checkpoint, config):
            packed, scores, floats = checked_int8(task, config)
            return ship(folder, shipped_of(packed, checkpoint, model), scores, floats)
        return ship(folder, shipped_of(all_in_int8(model), checkpoint, model))


def _task_to_score(checkpoint: Checkpoint, config: Config) -> Task | None:
    try:
        task = trained_task(checkpoint, config)
        micro_batches(task, config)  # a task may read its data only now
    except InputError as error:
        log.warning("The int8 model is not scored, so all its layers are quantised unchecked: %s", error)
        return None
    return task


def _recorded_scores(checkpoint: Checkpoint) -> dict[str, Any]:
    """What a finished run noted for this step. Without int8 they are the folder's too."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        result = json.loads((Path(str(checkpoint.path)).parent.parent / RESULT).read_bytes())
        for each in (result, result.get("sweep", {}).get("best", {})):
            if each.get("step") == checkpoint.step and "val" in each:
                val = {name: score for name, score in each["val"].items() if isinstance(score, int | float)}
                return {"run": val, "folder": val}
    return {}


def files_of_pretrained(checkpoint: Checkpoint) -> dict[str, bytes]:
    """A user's task stores no tokenizer or image processor, but the model that it started from may have one."""
    name = checkpoint.config.get("model", {}).get("pretrained")
    try:
        files = Origin.named(name).companions() if name else {}
    except InputError:
        files = {}
    if not files:
        log.warning("model.pretrained leads to no tokenizer or image processor; add yours with its save_pretrained.")
    return files
