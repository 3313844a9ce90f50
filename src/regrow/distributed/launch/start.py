"""Running a job on a layout, whoever starts the processes. A caller that starts them does not import PyTorch."""

import logging
import os
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, TypeVar

import psutil

from regrow.base.errors import InputError
from regrow.base.wording import counted
from regrow.config.layout import LayoutSection, readable_size
from regrow.distributed.launch.cores import default_threads, wait_policy
from regrow.distributed.launch.launchers import Launcher, find_launcher
from regrow.distributed.launch.signals import ParentWatch, interruptible
from regrow.distributed.launch.supervisor import supervise

if TYPE_CHECKING:
    from regrow.distributed.topology import Topology

T = TypeVar("T")
log = logging.getLogger("regrow")

_LEAST_PROCESS_BYTES = 100 << 20  # less than PyTorch alone takes


def run_on_layout(
    job: Callable[["Topology"], T],
    layout: LayoutSection,
    threads: int | None = None,
    check: Callable[["Topology"], None] | None = None,
) -> T:
    """Call `job` in every process of the layout, on `threads` threads each, and return rank 0's value.

    The job runs in this process if that is one of a launcher's or of an initialised `torch.distributed` world, or if
    it needs only one and no restarts. Otherwise it is shipped to new processes: stop signals are passed on to
    them, and the first error among them is raised here. A stop signal that the job has no handler for ends it with
    `Interrupted`.

    Before several processes are started, `check` runs in one and may refuse the layout. It gets a process of its own
    because it builds the model, which takes memory and may change objects that the job shares with the caller.
    """
    threads = threads or default_threads()
    callers_world = _initialised_world()
    launcher = callers_world or find_launcher()
    if launcher is not None:
        _check_layout(layout, launcher)
    size = launcher.size if launcher else layout.process_count
    if launcher is None and (size > 1 or layout.restarts):
        if check is None:
            _require_memory(size)
        first = partial(_check_before, size, check) if check and size > 1 else None
        preload = [job.args[0].partition(":")[0]] if isinstance(job, partial) and job.func is _call else []
        return supervise(job, layout, size, threads, first, preload)

    with interruptible(), ParentWatch(os.getppid()) if launcher and launcher.is_parent else nullcontext():
        if "torch" not in sys.modules:
            os.environ.update(wait_policy(threads, launcher.local_size if launcher else 1))
        from regrow.distributed.launch import world

        if launcher is None or size == 1:
            return world.run_alone(job, layout, threads)
        if callers_world:
            return world.run_in_default_group(job, layout, threads)
        return world.run_under(launcher, job, layout, threads)


def lazily(function: str, *args: object, **options: object) -> Callable[["Topology"], Any]:
    """The job `function(*args, topology, **options)`, named as `module:name`. The caller does not import the module."""
    return partial(_call, function, args, options)


def _call(function: str, args: tuple[object, ...], options: dict[str, object], topology: "Topology") -> Any:
    return resolve_name(function)(*args, topology, **options)


def _check_before(processes: int, check: Callable[["Topology"], None], alone: "Topology") -> None:
    check(alone)  # first, since a layout that the model rules out would not work with more memory either
    _require_memory(processes)


def _initialised_world() -> Launcher | None:
    dist = sys.modules.get("torch.distributed")
    if dist is None or not (dist.is_available() and dist.is_initialized()):
        return None
    return Launcher("torch.distributed", dist.get_rank(), dist.get_world_size(), local_size=1)


def _require_memory(processes: int) -> None:
    total = psutil.virtual_memory().total + psutil.swap_memory().total
    if processes * _LEAST_PROCESS_BYTES > total:
        raise InputError(
            f"the layout has {processes} processes, each of which needs over {readable_size(_LEAST_PROCESS_BYTES)}, "
            f"but this machine has {readable_size(total)}; give fewer layout.replicas or layout.stages"
        )


def _check_layout(layout: LayoutSection, launcher: Launcher) -> None:
    depth = len(set(layout.stage_processes))
    started = f"{launcher.name} has {counted(launcher.size, 'process', 'es')}"
    each = f"{counted(depth, 'process', 'es')} for {counted(layout.stage_count, 'stage')}"
    if layout.replicas is not None and layout.replicas * depth != launcher.size:
        needed = layout.replicas * depth
        raise InputError(
            f"{started}, but the layout needs {layout.replicas} x {depth} = {needed} (layout.replicas x {each}); "
            f"start {needed}, or leave layout.replicas out"
        )
    if launcher.size % depth:
        raise InputError(f"{started}, but each replica needs {each}; start a multiple of {depth}")
    if layout.restarts and launcher.rank == 0:
        log.warning(
            "layout.restarts has no effect under %s; have the launcher restart the command, "
            "as with torchrun --max-restarts or sbatch --requeue",
            launcher.name,
        )
