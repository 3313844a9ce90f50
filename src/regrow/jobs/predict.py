"""Running a trained model on new inputs: `regrow predict` and `regrow.predict`."""

import inspect
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from regrow.base.errors import InputError
from regrow.jobs.recipes import stored_config
from regrow.runs.checkpoint import read_checkpoint
from regrow.tasks.latency import Stopwatch

# Each has `predict(checkpoint, config, inputs, stopwatch, *, ...)`, which yields results. Its keywords are its options.
_PREDICTORS = {
    "language": "regrow.tasks.language.predict",
}


def predict(path: str | os.PathLike[str], inputs: Sequence[Any], **options: Any) -> dict[str, Any]:
    """Run the model of a checkpoint, or of a run's last checkpoint, on `inputs`. Nothing else is needed.

    What an input is, and which `options` there are, depends on the task that the model was trained on:

    - `language` continues prompts, with `max_tokens`, `temperature`, `top_k` and `seed`.

    Returns:
        `results`; the throughput, such as `tokens_per_second`; and `latency_ms`, the mean, min, max, p50, p99 and
        p99.9 of the time that a request took.
    """
    stopwatch = Stopwatch()
    _, results = start_predicting(path, inputs, options, stopwatch)
    return {"results": list(results), **stopwatch.report()}


def start_predicting(
    path: str | os.PathLike[str], inputs: Sequence[Any], options: Mapping[str, Any], stopwatch: Stopwatch
) -> tuple[str, Iterator[dict[str, Any]]]:
    """The checkpoint's task, and its results, each made when it is asked for. An option that is None is not given."""
    checkpoint = read_checkpoint(Path(path), optimizer=False)
    task = str(checkpoint.config.get("task"))
    if task not in _PREDICTORS:
        raise InputError(
            f"{path} was trained on the task {task!r}, and predict serves only {', '.join(_PREDICTORS)}; "
            "use `regrow eval` to score it, or `regrow export` to run it in your own code"
        )
    predictor = import_module(_PREDICTORS[task]).predict
    given = {name: value for name, value in options.items() if value is not None}
    _check_options(given, predictor, f"{path} was trained on the task {task!r}")
    # No rule or task is imported here, so a checkpoint that names one needs no trust.
    config = stored_config(checkpoint.config, trust_code=True)
    inputs = [inputs] if isinstance(inputs, str | os.PathLike | Mapping) else list(inputs)
    return task, predictor(checkpoint, config, inputs, stopwatch, **given)


def _check_options(given: Collection[str], predictor: Callable[..., Any], subject: str) -> None:
    parameters = inspect.signature(predictor).parameters.values()
    taken = [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
    if foreign := [name for name in given if name not in taken]:
        raise InputError(f"{subject}, which does not take {_flags(foreign)}; its options are {_flags(taken)}")


def _flags(names: Collection[str]) -> str:
    return ", ".join(f"--{name.replace('_', '-')}" for name in names)
