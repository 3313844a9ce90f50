"""Reading a job's size, this process's rank and the meeting place from the variables that a launcher sets."""

import os
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

from regrow.base.errors import InputError

LOOPBACK = "127.0.0.1"
_PORTS = range(20000, 30000)  # below those that systems hand out to outgoing connections
_SLURM_SPECIAL_STEPS = 0xFFFFFFF0  # ids from here up are the batch script, salloc's shell and the like
_JOB_NAMES = ("SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid")


@dataclass(frozen=True)
class Launcher:
    """What started this process. `local_size` counts the job's processes on this host, or is 1 if it does not say."""

    name: str
    rank: int
    size: int
    local_size: int

    @property
    def is_parent(self) -> bool:
        """Whether it is known to stay as long as the job. Variables set by hand may come from a shell that exits."""
        return self.name in ("torchrun", "mpirun", "srun")


def find_launcher(environ: Mapping[str, str] = os.environ) -> Launcher | None:
    """The launcher of this process, if any. Slurm comes late, since the others also run inside its steps."""
    if "RANK" in environ and "WORLD_SIZE" in environ:
        name = "torchrun" if "TORCHELASTIC_RUN_ID" in environ else "the launcher"
        return _read(environ, name, "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
    if "OMPI_COMM_WORLD_RANK" in environ:
        return _read(environ, "mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")
    # srun can set the PMI variables too, but only MPICH's and Intel's mpirun set MPI_LOCALNRANKS.
    if "PMI_RANK" in environ and ("MPI_LOCALNRANKS" in environ or "SLURM_STEP_ID" not in environ):
        return _read(environ, "mpirun", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS")
    return _srun(environ)


def meeting_place(launcher: Launcher, environ: Mapping[str, str] = os.environ) -> tuple[str, int]:
    """The host and port where the processes find each other: MASTER_ADDR and MASTER_PORT, or what all can work out."""
    job = " ".join(environ.get(name, "") for name in _JOB_NAMES)
    port = _number(environ, "MASTER_PORT", default=_PORTS[zlib.crc32(job.encode()) % len(_PORTS)])
    if not 0 < port < 65536:
        raise InputError(f"MASTER_PORT is {port}; give a port from 1 to 65535")
    if host := environ.get("MASTER_ADDR"):
        return host, port
    if launcher.local_size == launcher.size:
        return LOOPBACK, port
    if launcher.name == "srun" and (nodes := environ.get("SLURM_STEP_NODELIST") or environ.get("SLURM_JOB_NODELIST")):
        return _first_host(nodes), port
    raise InputError(
        f"{launcher.name} does not say where rank 0 runs; set MASTER_ADDR to that host in every process, "
        "as with Open MPI's `mpirun -x MASTER_ADDR=HOST`"
    )


def _srun(environ: Mapping[str, str]) -> Launcher | None:
    """A batch script and an interactive shell see the allocation's task count too, although they run only once."""
    step = _number(environ, "SLURM_STEP_ID", default=-1)
    in_pty_shell = "SLURM_PTY_PORT" in environ and os.isatty(0)  # an srun from that shell inherits only the variable
    if not 0 <= step < _SLURM_SPECIAL_STEPS or in_pty_shell:
        return None
    size = "SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in environ else "SLURM_NTASKS"
    tasks = _number(environ, size, default=1)
    if tasks == 1:  # one task is how Slurm's users reach a node, and it may start processes of its own there
        return None
    hosts = _number(environ, "SLURM_STEP_NUM_NODES", default=_number(environ, "SLURM_JOB_NUM_NODES", default=1))
    return Launcher("srun", _rank(environ, "SLURM_PROCID", size), tasks, max(tasks // max(hosts, 1), 1))


def _read(environ: Mapping[str, str], name: str, rank: str, size: str, local_size: str) -> Launcher:
    return Launcher(name, _rank(environ, rank, size), _number(environ, size), _number(environ, local_size, default=1))


def _rank(environ: Mapping[str, str], rank: str, size: str) -> int:
    if not 0 <= _number(environ, rank) < _number(environ, size):
        raise InputError(f"{rank} is {environ[rank]} and {size} is {environ[size]}; ranks go from 0 to the size less 1")
    return _number(environ, rank)


def _number(environ: Mapping[str, str], name: str, default: int | None = None) -> int:
    if default is not None and not environ.get(name):
        return default
    try:
        return int(environ[name])
    except (KeyError, ValueError):
        found = repr(environ[name]) if name in environ else "not set"
        raise InputError(f"the launcher's variable {name} is {found}; it must be a whole number") from None


def _first_host(nodes: str) -> str:
    """The first name in one of Slurm's host lists: `gpu[07-09,12],cpu1` starts with `gpu07`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]
