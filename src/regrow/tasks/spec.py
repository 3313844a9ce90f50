"""What jobs know of a task. Each task's folder has the same files for the same jobs.

- `config.py` has the `SCHEMA`. It imports no PyTorch, so that a recipe is checked at once.
- `task.py` makes the `Task` from `model.py` and `data.py`. It ends with the `SPEC`, which is all that jobs use.
- `predict.py` runs the trained model.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from regrow.base.task import Task
from regrow.config.schema import Config
from regrow.runs.checkpoint import Checkpoint

Files = Mapping[str, bytes]
Result = dict[str, Any]

_FINE_TUNING = {
    "batch": {"size": 8},
    "optimizer": {"name": "adamw", "lr": 1e-4, "clip_norm": 1.0},
    "schedule": {"name": "polynomial", "warmup": "5%"},
}


@dataclass(frozen=True)
class Serving:
    """How a trained model is rebuilt and run from its checkpoint alone: with no data, network or code of the user's.

    Attributes:
        model: `model(checkpoint, config)` is the trained module, in eval mode, with its sparse layers.
        example: `example(checkpoint, model, rows)` is a made-up batch of its inputs, for tracing it.
        predict: `predict(checkpoint, config, inputs, stopwatch, *, ...)` yields results. The keywords are options.
        render: The text that the command prints for each result, as soon as that is there.
        takes_pretrained: Whether `predict` also runs a transformers model of this architecture, given these options.
            It then gets no checkpoint, and finds the model in `model.pretrained`.
        input_name: What an exported graph calls an input that is one tensor.
    """

    model: Callable[[Checkpoint, Any], nn.Module]
    example: Callable[[Checkpoint, Any, int], Any]
    predict: Callable[..., Iterator[Result]]
    render: Callable[[Iterable[Result]], Iterator[str]]
    takes_pretrained: Callable[[str, Collection[str]], bool] = lambda architecture, options: False
    input_name: str = "input_ids"


@dataclass(frozen=True)
class TaskSpec:
    """One task.

    Attributes:
        schema: Its settings.
        make: `make(config, files)` builds the task. `files` are empty unless a checkpoint's weights are loaded next.
        serving: None if only the user's own function can build the model.
        files: A checkpoint's files for `make`, with any that an older version did not store.
        fine_tuning: The recipe that `regrow prune` trains a pretrained model with, which has no run's recipe to go by.
        distilling: The keys of `distill` that suit the task's data, for `regrow prune` where labels do not count.
        pixel_layer: The layer whose inputs are an image's pixels, if a run with these dotted settings has one.
    """

    schema: type[Config]
    make: Callable[[Any, Files], Task]
    serving: Serving | None = None
    files: Callable[[Checkpoint], Files] = lambda checkpoint: checkpoint.files
    fine_tuning: Mapping[str, Any] = field(default_factory=lambda: _FINE_TUNING)
    distilling: Callable[[Task], Mapping[str, Any]] = lambda task: {}
    pixel_layer: Callable[[Mapping[str, Any]], str | None] = lambda settings: None
