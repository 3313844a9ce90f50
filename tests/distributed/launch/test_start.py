"""Processes that regrow starts itself."""

import atexit
import ctypes
import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil
import pytest
import torch

from regrow import InputError, Interrupted, RunError
from regrow.config.layout import LayoutSection
from regrow.distributed.launch.start import lazily, run_on_layout
from regrow.distributed.launch.supervisor import supervise
from regrow.distributed.mailbox import Mailbox

TWO = LayoutSection(replicas=2)
SLEEPER = [sys.executable, "-c", "import time; time.sleep(600)"]

# With no main guard, as in a notebook. The job waits for signals in the way that its argument names.
SCRIPT = f"""
import json, os, pathlib, subprocess, sys, time
import regrow
from regrow.config.layout import LayoutSection
from regrow.distributed.launch.start import run_on_layout
from regrow.distributed.launch.signals import on_stop_signals

manner = sys.argv[1]

def announce(rank):
    pathlib.Path(f"partial{{rank}}").write_text(f"{{os.getpid()}} {{subprocess.Popen({SLEEPER}).pid}}")
    os.rename(f"partial{{rank}}", f"pids{{rank}}")

def job(topology):
    rank, signals = topology.world.rank, []
    if manner == "unprepared":
        announce(rank)
        time.sleep(600)
    if manner in ("fails when orphaned", "returns when orphaned"):
        parent = os.getppid()
        announce(rank)
        while os.getppid() == parent:
            time.sleep(0.001)
        assert manner == "returns when orphaned"
        return
    with on_stop_signals(signals.append):
        announce(rank)
        while not all(topology.world.all_gather_object(bool(signals))):
            time.sleep(0.01)
        if rank == 0:
            pathlib.Path("saving").touch()
            time.sleep({{"saves": 0, "saves slowly": 4, "hangs": 600}}[manner])
            pathlib.Path("saved").write_text(str(signals[0]))
        raise regrow.Interrupted("saved step 7")

try:
    run_on_layout(job, LayoutSection(replicas=2, restarts=int("orphaned" not in manner)), threads=1)
except (regrow.Interrupted, regrow.RunError) as error:
    print(json.dumps({{"message": str(error), "imported torch": "torch" in sys.modules}}))
"""


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def assert_none_remains(folder):
    pids = [int(pid) for path in folder.glob("pids*") for pid in path.read_text().split()]
    assert len(pids) == 4
    wait_until(lambda: not any(map(is_alive, pids)))


def announce(topology, folder):
    """Start a child, as a loader would, and wait until every rank has."""
    (folder / f"pids{topology.world.rank}").write_text(f"{os.getpid()} {subprocess.Popen(SLEEPER).pid}")
    topology.world.all_gather_object(None)


@pytest.fixture
def running(start, tmp_path):
    def running(manner):
        (tmp_path / "script.py").write_text(SCRIPT)
        (tmp_path / "scratch").mkdir()
        process = start("script.py", manner, env=os.environ | {"TMPDIR": str(tmp_path / "scratch")})
        wait_until(lambda: len(list(tmp_path.glob("pids*"))) == 2 or process.poll() is not None)
        return process

    return running


def test_one_process_runs_the_job_in_place_and_leaves_the_thread_count_as_found():
    def job(topology):
        return os.getpid(), torch.get_num_threads(), topology.stages

    before = torch.get_num_threads()
    assert run_on_layout(job, LayoutSection(placement=(0, 0)), before + 1) == (os.getpid(), before + 1, (0, 1))
    assert torch.get_num_threads() == before


def test_one_process_can_be_run_from_any_thread():
    found = []
    thread = threading.Thread(target=lambda: found.append(run_on_layout(lambda _: 5, LayoutSection())))
    thread.start()
    thread.join()
    assert found == [5]


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGUSR1"])
def test_a_signal_that_one_process_is_not_ready_for_ends_it_as_interrupted(name):
    number = signal.Signals[name]
    before = signal.getsignal(number)

    def job(_):
        with suppress(Exception):
            signal.raise_signal(number)

    with pytest.raises(Interrupted, match=f"{name}, with nothing new saved"):
        run_on_layout(job, LayoutSection())
    assert signal.getsignal(number) == before


def test_workers_form_the_groups_on_loopback_and_import_what_the_caller_can(tmp_path, monkeypatch):
    (tmp_path / "only_here.py").write_text("VALUE = 42")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    threads = os.cpu_count()

    def job(topology):
        import only_here

        rank = topology.world.rank
        listening = {c.laddr.ip for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN}
        groups = topology.replicas.all_gather_object(rank), topology.pipeline.all_gather_object(rank), topology.stages
        same = only_here.VALUE, topology.local_size, torch.get_num_threads(), os.environ["OMP_WAIT_POLICY"]
        return topology.world.all_gather_object((groups, same, listening))

    found = run_on_layout(job, LayoutSection(replicas=2, placement=(0, 1, 0)), threads)
    groups, same, listening = zip(*found, strict=True)
    assert groups == (
        ([0, 2], [0, 1], (0, 2)),
        ([1, 3], [0, 1], (1,)),
        ([0, 2], [2, 3], (0, 2)),
        ([1, 3], [2, 3], (1,)),
    )
    assert set(same) == {(42, 4, threads, "PASSIVE")}
    assert all(addresses and addresses <= {"127.0.0.1", "::1"} for addresses in listening)


PAIRS = [(0, 1), (16_200, 16_300), (16_300, 16_400), (100_000, 3), (3, 100_000), (70_000, 100_000)]

# Imported before the jobs' modules. CUDA does not survive a fork, and even asking for a GPU starts it.
SPY = """
import os, torch
importer, asked = os.getpid(), []
for name in ("is_available", "device_count", "_lazy_init"):
    setattr(torch.cuda, name, lambda name=name: asked.append((name, os.getpid())) or 0)
"""


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """What rank 0 of two found, after a check. The tests share these processes, since starting them is slow."""
    folder, changed = tmp_path_factory.mktemp("seen"), []
    (folder / "spy.py").write_text(SPY)

    def check(_):
        changed.append("by the check")
        (folder / "checker").write_text(str(os.getpid()))

    def job(topology):
        import spy

        world = topology.world
        atexit.register((folder / f"exited{world.rank}").touch)
        return {
            "folder": folder,
            "changed": changed,
            "pids": world.all_gather_object(os.getpid()),
            "importers": world.all_gather_object(spy.importer),
            "asked for a GPU": [name for name, pid in spy.asked if pid == os.getppid()],
            "threaded sum": torch.ones(1_000_000).sum().item(),
            "stdin": sys.stdin.read(),
            "gathered": world.all_gather_object(
                [world.all_gather_object(bytes([world.rank + 1]) * lengths[world.rank]) for lengths in PAIRS]
            ),
            "policies": sys.platform == "linux"
            and (os.sched_getscheduler(0), {os.sched_getscheduler(thread.id) for thread in psutil.Process().threads()}),
        }

    preload = ["spy", "regrow.jobs.train.run", "regrow.jobs.evaluate.scoring"]
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setenv("OMP_NUM_THREADS", "2")
        return supervise(job, TWO, 2, 2, check, preload)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere each worker imports its own")
def test_the_workers_share_one_import_which_leaves_openmp_and_cuda_to_them(seen):
    (importer,) = set(seen["importers"])
    assert importer not in [*seen["pids"], os.getpid()]
    assert seen["threaded sum"] == 1_000_000  # it would hang if the parent had started OpenMP's threads
    assert seen["asked for a GPU"] == []


def test_the_check_has_a_process_of_its_own(seen):
    assert int((seen["folder"] / "checker").read_text()) not in [*seen["pids"], *seen["importers"], os.getpid()]
    assert seen["changed"] == []


def test_workers_have_an_empty_input_and_run_their_exit_handlers(seen):
    assert seen["stdin"] == ""
    assert sorted(path.name for path in seen["folder"].glob("exited*")) == ["exited0", "exited1"]


def test_a_gather_carries_values_of_any_lengths(seen):
    assert seen["gathered"] == [[[b"\1" * a, b"\2" * b] for a, b in PAIRS]] * 2


@pytest.mark.skipif(sys.platform != "linux", reason="scheduling policies are Linux's")
def test_gloos_threads_are_batch_threads_and_the_jobs_own_is_not(seen):
    probe = "import os; os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))"
    if os.sched_getscheduler(0) != os.SCHED_OTHER or subprocess.run([sys.executable, "-c", probe]).returncode:
        pytest.skip("this process may not choose its policy")
    assert seen["policies"] == (os.SCHED_OTHER, {os.SCHED_OTHER, os.SCHED_BATCH})


def test_the_first_error_is_raised_with_its_traceback_and_not_its_echoes(tmp_path):
    def job(topology):
        announce(topology, tmp_path)
        if topology.world.rank == 1:
            Mailbox(topology.world).send(0, "never received", torch.zeros(1 << 23))
            raise KeyError("the cause")
        topology.world.all_gather_object(None)

    with pytest.raises(KeyError, match="the cause") as caught:
        run_on_layout(job, TWO, threads=1)
    assert "rank 1" in caught.value.__notes__[0]
    assert "in job" in caught.value.__notes__[0]
    assert_none_remains(tmp_path)


def test_a_killed_rank_is_named_and_a_busy_peer_is_ended(tmp_path):
    def job(topology):
        announce(topology, tmp_path)
        if topology.world.rank == 1:
            signal.raise_signal(signal.SIGKILL)
        time.sleep(600)

    with pytest.raises(RunError, match="rank 1 was killed by SIGKILL"):
        run_on_layout(job, TWO, threads=1)
    assert_none_remains(tmp_path)


@pytest.mark.slow
def test_a_signal_that_comes_while_the_workers_exit_is_not_lost():
    caller = os.getpid()

    def job(_):
        atexit.register(os.kill, caller, signal.SIGUSR1)

    with pytest.raises(Interrupted, match="stopped by SIGUSR1"):
        supervise(job, LayoutSection(), 1, 1)


@pytest.mark.slow
def test_a_caller_that_ignores_sigchld_learns_why_a_rank_died():
    before = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        with pytest.raises(RunError, match="rank 0 exited with status 3"):
            supervise(lambda _: os._exit(3), LayoutSection(), 1, 1)
    finally:
        signal.signal(signal.SIGCHLD, before)


@pytest.mark.slow
def test_a_silent_rank_ends_the_job_and_a_slow_one_does_not(tmp_path):
    def job(topology):
        announce(topology, tmp_path)
        if topology.world.rank == 1:
            ctypes.PyDLL(None).sleep(5)  # it holds the GIL all the while
            (tmp_path / "slow").touch()
            signal.raise_signal(signal.SIGSTOP)  # like a host without power, it closes no connection
        topology.world.all_gather_object(None)

    with pytest.raises(RunError, match=r"rank 1, on .*, has not answered for 3 seconds \(layout.timeout\)"):
        run_on_layout(job, LayoutSection(replicas=2, timeout=3), threads=1)
    assert (tmp_path / "slow").exists()
    assert_none_remains(tmp_path)


def test_more_processes_than_the_memory_could_hold_are_refused(monkeypatch):
    monkeypatch.setattr("regrow.distributed.launch.start.supervise", lambda *_: pytest.fail("processes were started"))
    with pytest.raises(InputError, match=r"1000000 processes.*fewer layout\.replicas"):
        run_on_layout(print, LayoutSection(replicas=1_000_000))


@pytest.mark.slow
def test_all_ranks_restart_after_a_failure_but_not_after_bad_input(tmp_path, caplog):
    def job(topology):
        attempts = tmp_path / str(topology.world.rank)
        with attempts.open("a") as file:
            file.write("x")
        topology.world.all_gather_object(None)
        if topology.world.rank == 1:
            if attempts.read_text() == "x":
                signal.raise_signal(signal.SIGKILL)
            raise InputError("no such file")
        topology.world.all_gather_object(None)

    def check(_):
        (tmp_path / "checked").touch(exist_ok=False)  # a restart does not check again

    with pytest.raises(InputError, match=r"^no such file$"):
        run_on_layout(job, LayoutSection(replicas=2, restarts=5), threads=1, check=check)
    assert [(tmp_path / rank).read_text() for rank in "01"] == ["xx", "xx"]
    assert "rank 1 was killed by SIGKILL" in caplog.text
    assert "restart 1 of 5" in caplog.text


def test_one_process_is_restarted_only_as_often_as_allowed(tmp_path):
    def job(_):
        (tmp_path / str(os.getpid())).touch()
        raise RunError("disk full")

    with pytest.raises(RunError, match="disk full"):
        run_on_layout(job, LayoutSection(restarts=1))
    assert len(list(tmp_path.iterdir())) == 2


def test_a_job_can_come_from_the_script_of_a_spawned_pool(start, tmp_path):
    (tmp_path / "sweep.py").write_text("""
import multiprocessing
from regrow.config.layout import LayoutSection
from regrow.distributed.launch.start import run_on_layout

def job(_):
    return 42

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply(run_on_layout, (job, LayoutSection(restarts=1))))
""")
    assert start("sweep.py").communicate() == ("42\n", "")


def test_a_job_that_cannot_be_pickled_is_refused():
    lock = threading.Lock()
    with pytest.raises(InputError, match="cannot be sent to other processes"):
        run_on_layout(lambda _: lock.locked(), TWO)


@pytest.mark.parametrize(
    ("number", "manner"),
    [
        (signal.SIGINT, "saves"),
        pytest.param(signal.SIGUSR1, "saves", marks=pytest.mark.slow),
        (signal.SIGTERM, "saves slowly"),
    ],
)
def test_a_signal_reaches_every_rank_and_the_save_is_waited_for(running, tmp_path, number, manner):
    process = running(manner)
    process.send_signal(number)
    output, errors = process.communicate()
    assert errors == ""
    assert json.loads(output) == {"message": "saved step 7", "imported torch": False}
    assert (tmp_path / "saved").read_text() == str(int(number))
    assert_none_remains(tmp_path)


@pytest.mark.slow
def test_a_signal_before_the_job_has_handlers_ends_it_as_interrupted(running, tmp_path):
    process = running("unprepared")
    process.send_signal(signal.SIGINT)
    output, errors = process.communicate()
    assert errors == ""
    assert "SIGINT, with nothing new saved" in output
    assert_none_remains(tmp_path)


@pytest.mark.slow
def test_a_second_ctrl_c_does_not_wait_for_the_save(running, tmp_path):
    process = running("hangs")
    process.send_signal(signal.SIGINT)
    wait_until((tmp_path / "saving").exists)
    process.send_signal(signal.SIGINT)
    assert "second Ctrl-C" in process.communicate()[0]
    assert_none_remains(tmp_path)


def test_a_signal_does_not_wait_for_the_imports(tmp_path, monkeypatch):
    (tmp_path / "stuck.py").write_text("import os, time; os.kill(os.getppid(), 15); time.sleep(600)")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(Interrupted, match="SIGTERM, with nothing new saved"):
        run_on_layout(lazily("stuck:job"), TWO, threads=1)


@pytest.mark.slow
def test_nothing_outlives_a_killed_supervisor(running, tmp_path):
    process = running("saves")
    assert list((tmp_path / "scratch").glob("regrow-*"))
    (server,) = psutil.Process(process.pid).children()
    process.kill()
    assert_none_remains(tmp_path)
    wait_until(lambda: not is_alive(server.pid))
    assert not list((tmp_path / "scratch").glob("regrow-*"))


@pytest.mark.parametrize(
    "manner", ["fails when orphaned", pytest.param("returns when orphaned", marks=pytest.mark.slow)]
)
def test_nothing_outlives_the_workers_killed_parent(running, tmp_path, manner):
    """A rank may end before it has noticed, as when a peer has noticed first and closed their connection."""
    process = running(manner)
    (server,) = psutil.Process(process.pid).children()
    server.kill()
    assert "the workers' parent process was killed by SIGKILL" in process.communicate()[0]
    assert_none_remains(tmp_path)
    assert not list((tmp_path / "scratch").glob("regrow-*"))
