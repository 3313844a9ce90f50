"""Running a trained model on new inputs: `regrow predict` and `regrow.predict`."""

import inspect
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from regrow.base.errors import InputError
from regrow.model.hub.origin import Origin
from regrow.optim.precision import Precision
from regrow.runs.outputs import refuse_if_read
from regrow.runs.shipped import Shipped, is_shipped, read_model
from regrow.tasks.recipes import for_another_job, resolve, stored_config
from regrow.tasks.registry import BUILT_IN_TASKS, spec_of
from regrow.tasks.requests import Stopwatch
from regrow.tasks.spec import Result, Serving
from regrow.training.device import first_device, gpu_arithmetic

_PLACING = {"device": "compute.device", "host_embedding": "layout.host_embedding"}


def predict(path: str | os.PathLike[str], inputs: Any, *, best: bool = False, **options: Any) -> dict[str, Any]:
    """Run a shipped folder, a checkpoint, or a run's last or `best` checkpoint, on `inputs`. Nothing else is needed.

    `path` may also be the hub name or the folder of a transformers model that answers questions, or with `output`
    of any text encoder. What an input is, and which `options` there are, depends on the model's task:

    - `image` classifies image files, with `top_k`.
    - `language` continues prompts, with `max_tokens`, `temperature`, `top_k` and `seed`.
    - `squad` answers questions about a `context`, files of questions, or mappings with a `question` and a `context`,
      with `no_answer_threshold`, `batch`, `output` and `to`.
    - `bert-pretrain` gives the vectors of texts, with `output`, `batch` and `to`.

    Every task takes `device` and `host_embedding`, which are the settings of those names. The model computes in its
    run's precision, as it does when it is scored.

    Returns:
        `results`; the throughput, such as `tokens_per_second`; and `latency_ms`, the mean, min, max, p50, p99 and
        p99.9 of the time that a request took.
    """
    stopwatch = Stopwatch()
    with predicting(path, inputs, options, stopwatch, best=best) as (_, results):
        return {"results": list(results), **stopwatch.report()}


@contextmanager
def predicting(
    path: str | os.PathLike[str],
    inputs: Any,
    options: Mapping[str, Any],
    stopwatch: Stopwatch,
    *,
    best: bool,
    stream: IO[Any] | None = None,
) -> Iterator[tuple[Serving, Iterator[Result]]]:
    """The task's `Serving` and the results, each made when it is asked for. An option that is None is not given.

    An iterator of inputs is read no further than the result that is asked for needs. `stream` is what it reads.
    """
    given = {name: value for name, value in options.items() if value is not None}
    placing = {key: given.pop(option) for option, key in _PLACING.items() if option in given}
    is_pretrained = not (best or is_shipped(path)) and _is_pretrained(Path(path).expanduser())
    checkpoint = None if is_pretrained else read_model(path, best=best)
    if isinstance(checkpoint, Shipped) and "task" not in checkpoint.config:
        raise InputError(f"{path} is of no built-in task, so its inputs are unknown; call what regrow.load gives")
    if isinstance(checkpoint, Shipped) and checkpoint.int8:
        placing.setdefault("compute.device", "cpu")  # a GPU has no int8 kernels
    task = str(checkpoint.config.get("task")) if checkpoint else _task_of_pretrained(str(path), given)
    if not (serving := spec_of(task).serving):
        raise InputError(
            f"{path} was trained on the task {task!r}, and predict serves only {', '.join(BUILT_IN_TASKS)}; "
            "use `regrow eval` to score it, or `regrow export` to run it in your own code"
        )
    _check_options(given, serving.predict, f"{path} was trained on the task {task!r}")
    if checkpoint:  # no rule or task is imported here, so a checkpoint that names one needs no trust
        config = stored_config(for_another_job(checkpoint.config), placing, trust_code=True)
    else:
        config = resolve({"task": task, "model": {"pretrained": str(path)}}, placing).config
    if not isinstance(inputs, Iterator):
        is_one = isinstance(inputs, str | bytes | Mapping) or not isinstance(inputs, Iterable)
        inputs = [inputs] if is_one else list(inputs)
    if "to" in given:
        refuse_if_read(given["to"], given.get("context"), stream, inputs)
        checked = _other_than(given["to"], inputs)
        inputs = checked if isinstance(inputs, Iterator) else list(checked)
    with gpu_arithmetic(config), Precision.of(config.precision, first_device(config.compute)).autocast():
        yield serving, serving.predict(checkpoint, config, inputs, stopwatch, **given)


def _is_pretrained(path: Path) -> bool:
    """Whether it is a transformers folder, or could be a hub name. `runs/typo` is none where there is a `runs`."""
    could_be_a_name = 0 < len(path.parts) <= 2 and not os.path.lexists(path.parts[0])
    return could_be_a_name or os.path.lexists(path / "config.json")


def _task_of_pretrained(name: str, options: Collection[str]) -> str:
    architectures = Origin.named(name, "the model").config().architectures or ["base model"]
    for task in BUILT_IN_TASKS:
        if (serving := spec_of(task).serving) and serving.takes_pretrained(architectures[0], options):
            return task
    raise InputError(
        f"{name} is a {architectures[0]}, which answers no questions; fine-tune it as model.pretrained and give the "
        "run, or ask for a text encoder's vectors with --output encoder"
    )


def _check_options(given: Collection[str], predictor: Callable[..., Any], subject: str) -> None:
    parameters = inspect.signature(predictor).parameters.values()
    taken = [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
    if foreign := [name for name in given if name not in taken]:
        raise InputError(f"{subject}, which does not take {_flags(foreign)}; its options are {_flags(taken)}")


def _other_than(file: str | os.PathLike[str], inputs: Iterable[Any]) -> Iterator[Any]:
    for each in inputs:
        refuse_if_read(file, each)
        yield each


def _flags(names: Collection[str]) -> str:
    return ", ".join(f"--{name.replace('_', '-')}" for name in names)
