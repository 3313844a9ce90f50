"""The command itself, in real processes: signals, kills, restarts and two hosts."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil
import pytest
import yaml
from training_cases import QUIET, TAGGING, train, untimed

import regrow
from regrow.runs.folder import newest_step

# The task of the other tests, but that one process waits in the fifth step for as long as a file tells it to.
TASK = """
import os, pathlib, time
import training_cases, regrow

def make(config):
    task, folder = training_cases.tagging(config), pathlib.Path(__file__).parent

    def loss(output, target):
        if (config.out / "checkpoints/step-00000004").exists() and (folder / "hold").exists():
            (folder / "pid").write_text(str(os.getpid()))
            (folder / "pid").rename(folder / "waiting")
            while (folder / "hold").exists():
                time.sleep(0.02)
            if (folder / "raise").exists():
                raise ZeroDivisionError("the loss has failed")
        return task.loss(output, target)

    return regrow.Task(task.model, task.train, task.val, loss, metrics=task.metrics, collate=task.collate)
"""


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(TAGGING, tmp_path_factory.mktemp("unbroken"))


@pytest.fixture
def recipe(tmp_path):
    (tmp_path / "task.py").write_text(TASK)
    (tmp_path / "hold").touch()
    config = TAGGING | {"task": "task.py:make", "checkpoint": {"every": 4}, "compute": {"threads": 1}}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(config))
    return tmp_path / "recipe.yaml"


@pytest.fixture
def port():
    """It stays bound, so the system gives it to nobody else, but without listening, so torchrun can take it too."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@contextmanager
def running(recipe, *flags, launcher=(), out="run"):
    command = [sys.executable, *launcher, "-m", "regrow", "train", recipe, "--out", recipe.parent / out, *flags]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(list(map(str, command)), env=environment, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for_the_fifth_step(process, recipe):
    """The process that waits there, and all that the command has started."""
    while not (recipe.parent / "waiting").exists():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.05)
    return int((recipe.parent / "waiting").read_text()), psutil.Process(process.pid).children(recursive=True)


def assert_gone(processes):
    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 30
    while any(map(alive, processes)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def assert_resumes(recipe, unbroken):
    (recipe.parent / "hold").unlink(missing_ok=True)
    result = regrow.train(recipe, QUIET | {"out": recipe.parent / "run"})
    assert result["weights_sha256"] == unbroken["weights_sha256"]
    assert untimed(result["out"]) == untimed(unbroken["out"])


@pytest.mark.parametrize(
    ("number", "flags"),
    [(signal.SIGINT, []), (signal.SIGUSR1, ["--layout.workers", 1]), (signal.SIGTERM, ["--layout.stages", 2])],
)
def test_a_signal_saves_at_the_end_of_the_step_and_exits_with_75(recipe, unbroken, number, flags):
    with running(recipe, *flags) as process:
        waiting, children = wait_for_the_fifth_step(process, recipe)
        os.kill(waiting, number)  # under stages, that is one rank alone
        (recipe.parent / "hold").unlink()
        _, said = process.communicate()
    assert process.returncode == 75, said
    assert f"stopped by {number.name} and saved at step 5" in said
    assert newest_step(recipe.parent / "run") == 5
    assert_gone(children)
    assert_resumes(recipe, unbroken)


@pytest.mark.slow
def test_when_the_launcher_is_killed_no_process_remains_and_the_run_resumes(recipe, unbroken):
    with running(recipe, "--layout.stages", 2, "--layout.workers", 1) as process:
        _, children = wait_for_the_fifth_step(process, recipe)
        process.kill()
        assert len(children) == 5  # two ranks, their loader workers and their parent
        assert_gone(children)
    assert_resumes(recipe, unbroken)


@pytest.mark.slow
def test_when_a_rank_raises_its_error_is_shown_and_all_exit(recipe):
    with running(recipe, "--layout.stages", 2) as process:
        _, children = wait_for_the_fifth_step(process, recipe)
        (recipe.parent / "raise").touch()
        (recipe.parent / "hold").unlink()
        _, said = process.communicate(timeout=30)
    assert process.returncode == 1
    assert "ZeroDivisionError: the loss has failed" in said
    assert "Connection" not in said
    assert_gone(children)


@pytest.mark.slow
def test_a_killed_rank_is_restarted_from_the_last_checkpoint(recipe, unbroken):
    with running(recipe, "--layout.stages", 2, "--layout.restarts", 1) as process:
        waiting, _ = wait_for_the_fifth_step(process, recipe)
        os.kill(waiting, signal.SIGKILL)
        (recipe.parent / "hold").unlink()
        printed, said = process.communicate()
    assert process.returncode == 0, said
    assert "Resuming at step 4" in said
    assert "leaked" not in said
    assert json.loads(printed)["weights_sha256"] == unbroken["weights_sha256"]
    assert untimed(recipe.parent / "run") == untimed(unbroken["out"])


@pytest.mark.slow
def test_a_disk_that_fills_up_as_stages_save_leaves_the_last_checkpoint(recipe, unbroken):
    run = recipe.parent / "run"
    with running(recipe, "--layout.stages", 2) as process:
        _, children = wait_for_the_fifth_step(process, recipe)
        room = (run / "checkpoints/step-00000004/model.safetensors").stat().st_size - 1
        for child in children:
            child.rlimit(psutil.RLIMIT_FSIZE, (room, room))
        (recipe.parent / "hold").unlink()
        _, said = process.communicate()
    assert process.returncode == 1
    assert "could not write" in said
    assert "step-00000008" in said
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["step-00000004"]
    assert_resumes(recipe, unbroken)


@pytest.mark.slow
def test_two_torchrun_nodes_with_separate_folders_go_on_from_whichever_has_the_run(recipe, unbroken, port):
    (recipe.parent / "hold").unlink()
    regrow.train(recipe, QUIET | {"out": recipe.parent / "second"}, stop_at=3)

    def node(rank, out):
        torchrun = (
            f"-m torch.distributed.run --nnodes 2 --node-rank {rank} --master-addr 127.0.0.1 --master-port {port}"
        )
        return running(recipe, "--layout.shard_optimizer", "true", launcher=torchrun.split(), out=out)

    with node(0, "first") as first, node(1, "second") as second:
        (printed, said), (more_printed, more_said) = first.communicate(), second.communicate()
    assert (first.returncode, second.returncode) == (0, 0), said + more_said
    assert json.loads(printed + more_printed)["weights_sha256"] == unbroken["weights_sha256"]
    assert (said + more_said).count("2 replicas x 1 stage") == 1
    assert untimed(recipe.parent / "second") == untimed(unbroken["out"])
    assert not (recipe.parent / "first").exists()
