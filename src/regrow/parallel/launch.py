"""Running a job on a layout, whoever starts the processes. PyTorch is imported only where the job itself runs."""

import logging
import os
import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING, TypeVar

from regrow.base.errors import InputError
from regrow.base.wording import counted
from regrow.config.layout import LayoutSection
from regrow.parallel.cores import default_threads, wait_policy
from regrow.parallel.launchers import Launcher, find_launcher
from regrow.parallel.orphans import ending_with
from regrow.parallel.signals import interruptible
from regrow.parallel.supervisor import supervise

if TYPE_CHECKING:
    from regrow.parallel.topology import Topology

T = TypeVar("T")
log = logging.getLogger("regrow")


def run_on_layout(job: Callable[["Topology"], T], layout: LayoutSection, threads: int | None = None) -> T:
    """Call `job` in every process of the layout, on `threads` threads each, and return rank 0's value.

    The job runs in this process if that is one of a launcher's or of an initialised `torch.distributed` world, or if
    it needs only one and no restarts. Otherwise it is pickled and runs in new processes: stop signals are passed on to
    them, and the first error among them is raised here. A stop signal that the job has no handler for ends it with
    `Interrupted`.
    """
    threads = threads or default_threads()
    callers_world = _initialised_world()
    launcher = callers_world or find_launcher()
    if launcher is not None:
        _check_layout(layout, launcher)
    size = launcher.size if launcher else (layout.replicas or 1) * len(set(layout.stage_processes))
    if launcher is None and (size > 1 or layout.restarts):
        return supervise(job, layout, size, threads)

    with interruptible(), ending_with(os.getppid()) if launcher and launcher.is_parent else nullcontext():
        if "torch" not in sys.modules:
            os.environ.update(wait_policy(threads, launcher.local_size if launcher else 1))
        from regrow.parallel import world

        if launcher is None or size == 1:
            return world.run_alone(job, layout, threads)
        if callers_world:
            return world.run_in_default_group(job, layout, threads)
        return world.run_under(launcher, job, layout, threads)


def _initialised_world() -> Launcher | None:
    dist = sys.modules.get("torch.distributed")
    if dist is None or not (dist.is_available() and dist.is_initialized()):
        return None
    return Launcher("torch.distributed", dist.get_rank(), dist.get_world_size(), local_size=1)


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
