"""A layout that cannot work is refused before its processes start."""

import os

import pytest
import torch
from layout_cases import with_spectral_norm
from torch import nn
from training_cases import QUIET, TAGGING, line, train

import regrow
from regrow.config.layout import LayoutSection
from regrow.distributed.launch import start as launch
from regrow.distributed.launch.world import run_alone

MANY = {"layout.stages": 99}


@pytest.fixture
def checked_here(monkeypatch):
    """The check runs in this process, which is quicker, and the start of a layout's processes fails the test."""

    def supervise(job, layout, size, threads, check, preload):
        run_alone(check, LayoutSection(), threads)
        pytest.fail("the layout's processes were started")

    monkeypatch.setattr(launch, "supervise", supervise)


def synchronised(_):
    return regrow.Task(
        nn.Sequential(nn.Linear(2, 2), nn.SyncBatchNorm(2)), [(torch.ones(2), 0)] * 4, loss=nn.CrossEntropyLoss()
    )


@pytest.mark.parametrize(
    ("task", "settings", "message"),
    [
        (TAGGING, MANY, "99 stages, but the model has only 4 blocks"),
        (TAGGING, {"layout.split": [3, 3]}, "adds up to 6"),
        (TAGGING, {"layout.split": ["secnod"]}, "no block is named 'secnod'"),
        (TAGGING, {"layout.stages": 2, "layout.memory": 100}, "layout.memory is 100 B"),
        (TAGGING, {"layout.replicas": 2, "layout.recompute": ["nothing"]}, "no block and no layer type"),
        (with_spectral_norm, {"layout.replicas": 2}, "changes its own state"),
        (synchronised, {"layout.replicas": 2}, "is a SyncBatchNorm"),
    ],
)
def test_training_refuses_what_the_model_rules_out(checked_here, tmp_path, task, settings, message):
    with pytest.raises(regrow.InputError, match=message):
        train(task, tmp_path / "run", settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("option", ["data_only", "compile_only"])
def test_so_do_the_other_ways_to_train(checked_here, tmp_path, option):
    with pytest.raises(regrow.InputError, match="99 stages"):
        train(TAGGING, tmp_path, MANY, **{option: True})


def test_so_does_scoring(checked_here, tmp_path):
    train(TAGGING, tmp_path / "run", stop_at=0)
    for source in (tmp_path / "run", TAGGING):
        with pytest.raises(regrow.InputError, match="99 stages"):
            regrow.evaluate(source, QUIET | MANY, trust_code=True)
    with pytest.raises(regrow.InputError, match="missing"):
        regrow.evaluate(tmp_path / "missing", QUIET, pool=99)


def test_more_processes_than_gpus_are_refused(checked_here, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(regrow.InputError, match="3 processes and this machine has 2 GPUs"):
        train(line(), tmp_path, {"layout.replicas": 3})


def test_the_check_takes_one_process(tmp_path):
    def make(config):
        (tmp_path / f"built by {os.getpid()}").touch()
        return line()(config)

    with pytest.raises(regrow.InputError, match="3 stages"):
        train(make, tmp_path / "run", {"layout.stages": 3})
    assert len(list(tmp_path.glob("built by *"))) == 1
