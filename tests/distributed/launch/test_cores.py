import os

import psutil
import pytest

from regrow.distributed.launch import cores
from regrow.distributed.launch.cores import advice, default_threads, wait_policy


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def machine(physical, allowed, quota="max"):
        monkeypatch.setattr(psutil, "cpu_count", lambda logical=True: physical * (2 if logical else 1))
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(allowed)), raising=False)
        monkeypatch.setattr(cores, "_CPU_QUOTA", tmp_path / "cpu.max")
        monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
        (tmp_path / "cpu.max").write_text(f"{quota} 100000\n")

    return machine


@pytest.mark.parametrize(("physical", "expected"), [(4, 4), (64, 8)])
def test_default_threads_are_the_physical_cores_up_to_eight_however_the_process_is_confined(
    machine, physical, expected
):
    machine(physical, allowed=1, quota=100000)
    assert default_threads() == expected


@pytest.mark.parametrize(
    ("threads", "processes", "expected"),
    [(8, 4, "--compute.threads 2 would be faster"), (1, 9, "fewer processes"), (2, 1, "leaves 6 idle")],
)
def test_advice_says_what_would_be_faster(machine, threads, processes, expected):
    machine(8, allowed=16)
    assert expected in advice(threads, processes)


def test_a_good_fit_gets_no_advice_and_keeps_spinning(machine):
    machine(8, allowed=16)
    assert advice(4, 2) is None
    assert wait_policy(4, 2) == {}


@pytest.mark.parametrize("limit", [{"allowed": 2}, {"allowed": 16, "quota": 200000}])
def test_a_confined_job_counts_only_its_own_cores(machine, limit):
    machine(8, **limit)
    assert "on 2 cores" in advice(8, 1)
    assert wait_policy(8, 1)["OMP_WAIT_POLICY"] == "PASSIVE"


def test_processes_that_mpirun_binds_to_a_core_each_are_not_oversubscribed(machine, monkeypatch):
    machine(8, allowed=1)
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "0")
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "8")
    assert advice(1, 8) is None


def test_the_users_own_wait_policy_stands(machine, monkeypatch):
    machine(2, allowed=2)
    monkeypatch.setenv("OMP_WAIT_POLICY", "ACTIVE")
    assert wait_policy(8, 8) == {}
