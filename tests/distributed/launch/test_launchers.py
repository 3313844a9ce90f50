"""Processes that something else starts."""

import json
import os
import random
import shutil
import socket
import sys
from contextlib import suppress

import pytest

from regrow import InputError, RunError
from regrow.config.layout import LayoutSection
from regrow.distributed.launch.launchers import Launcher, find_launcher, meeting_place
from regrow.distributed.launch.start import run_on_layout

SBATCH = {"SLURM_JOB_ID": "77", "SLURM_PROCID": "0", "SLURM_NTASKS": "16", "SLURM_JOB_NODELIST": "n[01-08]"}
SRUN = SBATCH | {
    "SLURM_PROCID": "3",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "8",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_STEP_NODELIST": "n[03-04]",
}
TORCHRUN = {"RANK": "1", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "none"}
OPEN_MPI = {"OMPI_COMM_WORLD_RANK": "2", "OMPI_COMM_WORLD_SIZE": "3", "OMPI_COMM_WORLD_LOCAL_SIZE": "3"}
MPICH = {"PMI_RANK": "5", "PMI_SIZE": "6", "MPI_LOCALNRANKS": "2"}

# Two jobs in a row. With "fail", rank 1 breaks the first attempt; with "own", the script makes the process group.
SCRIPT = """
import json, os, pathlib, sys
import psutil, torch, torch.distributed as dist
from regrow.config.layout import LayoutSection
from regrow.distributed.launch.start import run_on_layout

def job(topology):
    topology.world.all_gather_object(None)
    if "fail" in sys.argv and not os.path.exists("failed"):
        topology.world.all_gather_object(None)
        if topology.world.rank == 1:
            pathlib.Path("failed").touch()
            raise KeyError("the cause")
        topology.world.all_gather_object(None)
    listening = {c.laddr.ip for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN}
    ranks = topology.world.all_gather_object(topology.world.rank)
    return [topology.describe(), ranks, listening <= {"127.0.0.1", "::1"}]

if "own" in sys.argv:
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=int(sys.argv[-1]), world_size=2)
found = [run_on_layout(job, layout, threads=1) for layout in (LayoutSection(), LayoutSection(stages=2))]
assert dist.is_initialized() == ("own" in sys.argv)
if "own" in sys.argv:
    dist.barrier()
    dist.destroy_process_group()
pathlib.Path(f"found{os.getpid()}").write_text(json.dumps(found))
"""
SLEEPING_SCRIPT = """
import time
from regrow.config.layout import LayoutSection
from regrow.distributed.launch.start import run_on_layout

run_on_layout(lambda _: [print("running", flush=True), time.sleep(30), print("outlived")], LayoutSection())
"""
FOUND = [["2 replicas x 1 stage on 2 processes", [0, 1], True], ["1 replica x 2 stages on 2 processes", [0, 1], True]]
LOOPBACK_INTERFACE = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({}, None),
        (TORCHRUN, Launcher("torchrun", 1, 4, 2)),
        (OPEN_MPI, Launcher("mpirun", 2, 3, 3)),
        (MPICH, Launcher("mpirun", 5, 6, 2)),
        (SRUN, Launcher("srun", 3, 8, 4)),
        (SRUN | {"PMI_RANK": "3", "PMI_SIZE": "8"}, Launcher("srun", 3, 8, 4)),
        (SRUN | TORCHRUN, Launcher("torchrun", 1, 4, 2)),
        (SRUN | OPEN_MPI, Launcher("mpirun", 2, 3, 3)),
        (SRUN | MPICH, Launcher("mpirun", 5, 6, 2)),
        (SBATCH, None),
        (SBATCH | {"SLURM_STEP_ID": "4294967290"}, None),
        (SRUN | {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"}, None),
    ],
)
def test_the_innermost_launcher_gives_the_world(environ, expected):
    assert find_launcher(environ) == expected


@pytest.mark.parametrize(("terminal", "expected"), [(True, None), (False, Launcher("srun", 3, 8, 4))])
def test_an_interactive_slurm_shell_is_no_launcher_but_an_srun_from_it_is(monkeypatch, terminal, expected):
    monkeypatch.setattr(os, "isatty", lambda _: terminal)
    assert find_launcher(SRUN | {"SLURM_PTY_PORT": "40000"}) == expected


@pytest.mark.parametrize(
    ("environ", "message"),
    [
        (TORCHRUN | {"RANK": "x"}, "RANK is 'x'"),
        (TORCHRUN | {"RANK": "4"}, "RANK is 4 and WORLD_SIZE is 4"),
        ({"PMI_RANK": "0"}, "PMI_SIZE is not set"),
        (OPEN_MPI | {"MASTER_PORT": "70000"}, "MASTER_PORT is 70000"),
        (MPICH, "set MASTER_ADDR"),
    ],
)
def test_broken_or_missing_variables_are_refused(environ, message):
    with pytest.raises(InputError, match=message):
        meeting_place(find_launcher(environ), environ)


@pytest.fixture
def variables(monkeypatch):
    def variables(environ):
        for name, value in environ.items():
            monkeypatch.setenv(name, value)

    return variables


def place(environ):
    return meeting_place(find_launcher(environ), environ)


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("n[03-04]", "n03"),
        ("a,b", "a"),
        ("gpu[7,9-11],cpu1", "gpu7"),
        ("r[1-2]n[08-10].ib", "r1n08.ib"),
        ("x,y[1-2]", "x"),
    ],
)
def test_slurm_tasks_meet_on_the_first_host_of_their_step(nodes, first):
    assert place(SRUN | {"SLURM_STEP_NODELIST": nodes})[0] == first


def test_one_host_meets_on_loopback_unless_told_otherwise():
    assert place(OPEN_MPI)[0] == "127.0.0.1"
    assert place(OPEN_MPI | {"MASTER_ADDR": "head", "MASTER_PORT": "1234"}) == ("head", 1234)


def test_the_default_port_is_shared_by_a_steps_tasks_and_differs_between_jobs_and_steps():
    assert place(SRUN) == place(SRUN | {"SLURM_PROCID": "0"})
    assert len({place(SRUN | change) for change in ({}, {"SLURM_JOB_ID": "78"}, {"SLURM_STEP_ID": "1"})}) == 3


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        (LayoutSection(replicas=3, stages=2), "torchrun has 4 processes, but the layout needs 3 x 2 = 6"),
        (LayoutSection(stages=3), "each replica needs 3 processes for 3 stages; start a multiple of 3"),
    ],
)
def test_a_layout_that_disagrees_with_the_launcher_is_refused_with_the_arithmetic(variables, layout, message):
    variables(TORCHRUN)
    with pytest.raises(InputError, match=message):
        run_on_layout(print, layout)


def test_restarts_are_left_to_the_launcher_with_a_warning(variables, caplog):
    variables({"RANK": "0", "WORLD_SIZE": "1"})
    assert run_on_layout(lambda _: os.getpid(), LayoutSection(restarts=2)) == os.getpid()
    assert "layout.restarts has no effect under the launcher" in caplog.text


def test_a_taken_port_is_explained(variables):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        variables(OPEN_MPI | {"OMPI_COMM_WORLD_RANK": "0", "MASTER_PORT": str(taken.getsockname()[1])})
        with pytest.raises(RunError, match="MASTER_PORT to a free port"):
            run_on_layout(print, LayoutSection())


@pytest.fixture
def port():
    """It is bound only seconds from now, so it lies below those that the system hands out to other tests meanwhile."""
    for number in random.SystemRandom().sample(range(10000, 20000), 100):
        with suppress(OSError), socket.create_server(("127.0.0.1", number)):
            return str(number)
    pytest.fail("no port is free")


@pytest.fixture
def finish(tmp_path):
    """Waits for the launchers, checks that both ranks found the same right world twice, and returns their stderr."""
    (tmp_path / "script.py").write_text(SCRIPT)

    def finish(*processes):
        errors = "".join(process.communicate()[1] for process in processes)
        assert [process.returncode for process in processes] == [0] * len(processes), errors
        assert [json.loads(path.read_text()) for path in tmp_path.glob("found*")] == [FOUND, FOUND]
        return errors

    return finish


def torchrun(port, *options):
    return "-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}", *options, "script.py"


def test_under_torchrun_through_a_restart(start, finish, port):
    errors = finish(start(*torchrun(port, "--nproc-per-node=2", "--max-restarts=1"), "fail"))
    assert "KeyError: 'the cause'" in errors


@pytest.mark.slow  # the quick tests train on two nodes
def test_under_torchrun_on_two_nodes(start, finish, port):
    finish(*[start(*torchrun(port, "--nnodes=2", f"--node-rank={node}")) for node in range(2)])


def test_nothing_outlives_a_killed_torchrun(start, tmp_path, port):
    (tmp_path / "script.py").write_text(SLEEPING_SCRIPT)
    launcher = start(*torchrun(port))
    assert launcher.stdout.readline() == "running\n"
    launcher.kill()
    assert launcher.stdout.read() == ""  # the pipe closes with the last process that holds it


@pytest.mark.skipif(not shutil.which("ompi_info"), reason="needs Open MPI")
def test_under_mpirun(start, finish):
    options = ["--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", LOOPBACK_INTERFACE]
    finish(start(*options, "-n", 2, sys.executable, "script.py", program="mpirun"))


def test_under_sruns_variables(start, finish, port):
    step = SRUN | {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "localhost,localhost", "MASTER_PORT": port}
    finish(*[start("script.py", env=os.environ | step | {"SLURM_PROCID": rank}) for rank in "01"])


def test_in_the_callers_own_process_group(start, finish):
    environ = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE}
    finish(*[start("script.py", "own", rank, env=environ) for rank in range(2)])
