"""What the GPU back end decides on the host: whether it can run, a layer's route, and the forms of its pattern."""

import importlib.util
import shutil
import subprocess
import sys
import sysconfig
from types import SimpleNamespace

import pytest
import torch

from regrow.sparse.kernels import Plan, gpu
from regrow.sparse.kernels.gpu import forms, table


@pytest.mark.slow
def test_the_back_end_imports_without_triton():
    code = "import sys; sys.modules['triton'] = None; from regrow.sparse.kernels import gpu; gpu.available()"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Seems to have all that the kernels need."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 0))
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: object())
    monkeypatch.setattr(shutil, "which", lambda name: name)
    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(__version__="3.10.0+git1234"))
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: tmp_path)
    (tmp_path / "Python.h").touch()
    monkeypatch.delenv("CC", raising=False)
    gpu.available.cache_clear()
    yield
    gpu.available.cache_clear()


def test_a_recent_card_with_triton_and_a_compiler_will_do(machine, caplog):
    assert gpu.available()
    assert not caplog.text


@pytest.mark.parametrize(
    ("module", "name", "answer", "advice"),
    [
        (torch.cuda, "get_device_capability", (7, 5), "compute capability 8.0"),
        (importlib.util, "find_spec", None, "regrow[gpu]"),
        (shutil, "which", None, "C compiler"),
        (sysconfig, "get_path", "no such folder", "Python.h"),
    ],
)
def test_what_is_missing_is_named(machine, monkeypatch, caplog, module, name, answer, advice):
    monkeypatch.setattr(module, name, lambda *_: answer)
    assert not gpu.available()
    assert advice in caplog.text


def test_a_triton_that_is_too_old_is_named(machine, caplog):
    sys.modules["triton"].__version__ = "3.5.1"
    assert not gpu.available()
    assert "Triton 3.6 or later, not 3.5.1" in caplog.text


@pytest.mark.parametrize("name", ["sparse_linear", "sparse_linear_backward", "sparse_conv2d", "sparse_conv2d_backward"])
def test_the_compiler_keeps_an_operator_that_reads_a_pattern_out_of_cuda_graphs(name):
    assert torch.Tag.cudagraph_unsafe in getattr(torch.ops.regrow, name).default.tags


@pytest.mark.parametrize(
    ("block", "density", "rows", "dtype", "expands"),
    [
        (16, 0.1, 4096, torch.bfloat16, False),
        (64, 0.1, 4096, torch.bfloat16, False),
        (64, 0.9, 4096, torch.bfloat16, True),
        (1, 0.03, 4096, torch.bfloat16, True),
        (1, 0.03, 4096, torch.float32, False),
        (1, 0.03, 8, torch.bfloat16, False),
        (1, 0.001, 4096, torch.bfloat16, False),
    ],
)
def test_the_route_follows_from_shapes_and_density(block, density, rows, dtype, expands):
    plan = Plan(torch.arange(int(density * (1024 // block) ** 2)), 1024, 1024, block)
    assert table.expands(plan, rows, dtype) == expands


@pytest.mark.parametrize(("setting", "precision"), [("tf32", "tf32"), ("ieee", "ieee"), ("none", "ieee")])
def test_fp32_follows_pytorchs_tf32_setting(setting, precision):
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, setting
    try:
        assert table.dot_precision(torch.float32) == precision
    finally:
        matmul.fp32_precision = before


def test_the_forms_of_a_worked_pattern_are_built_once():
    # x x . x
    # . . . .
    # . x . .
    plan = Plan(torch.tensor([0, 1, 3, 9]), 11, 15, 4)
    rows, columns = forms.lines(plan, transposed=False), forms.lines(plan, transposed=True)
    assert [part.tolist() for part in rows[:2]] == [[0, 3, 3, 4], [0, 1, 3, 1]]
    assert [part.tolist() for part in columns] == [[0, 1, 3, 3, 4], [0, 0, 2, 0], [0, 1, 3, 2]]
    assert forms.groups(plan, 2).tolist() == [0, 2, 3, 4]
    assert forms.lines(plan, transposed=True) is columns
