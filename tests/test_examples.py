import math
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from squad_cases import model_folder

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def printed(tmp_path, monkeypatch, capsys):
    """Runs an example as a script, in an empty folder."""
    monkeypatch.setenv("REGROW_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return by_label(capsys.readouterr().out)

    return run


def by_label(output):
    return dict(line.split(": ", 1) for line in output.splitlines() if ": " in line)


def test_own_task(printed):
    found = printed("own_task.py")
    assert float(found["accuracy"]) > 0.9
    assert int(found["weights in the first layer"]) == 64 * 200 // 5


@pytest.mark.slow
def test_own_blocks(printed):
    found = printed("own_blocks.py")
    assert float(found["loss"]) < math.log(8) / 2  # half that of guessing among 8 tokens
    assert found["same bits on two stages"] == "True"


def test_own_optimizer(printed):
    found = printed("own_optimizer.py")
    assert found["stopped by"] == "good enough"
    assert int(found["steps"]) < 20 * math.ceil(1442 / 64)
    assert float(found["accuracy"]) > 0.9


def test_own_transformer(printed):
    assert printed("own_transformer.py")["counted"] == "2 5 8 11 14 1 4"


def test_own_rule(printed):
    found = printed("own_rule.py")
    assert float(found["own rule"]) > float(found["static"]) + 0.1


def test_own_loop(printed):
    assert printed("own_loop.py") == {"connections": "10", "inputs that matter": "3 141 592 653 897"}


def under_torchrun(ranks, name, *arguments):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [*torchrun, "--nproc-per-node", str(ranks), EXAMPLES / name, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return by_label(done.stdout)


def test_ddp():
    found = under_torchrun(2, "ddp.py")
    # Of 205 connections, 62 times the cosine at a quarter, a half and three quarters of the run.
    assert found == {"connections moved": str(53 + 31 + 10), "ranks with the same weights": "2"}


@pytest.mark.slow
def test_fsdp(tmp_path):
    # Of 205 and 410 connections, 62 and 123 times the cosine at each fifth of the run.
    first = under_torchrun(2, "fsdp.py", tmp_path, "--stop-at", "20")
    assert list(first.values()) == ["0", str(57 + 112 + 41 + 81), "103 of 205"]
    assert list(under_torchrun(3, "fsdp.py", tmp_path).values()) == ["20", str(22 + 43 + 6 + 12), "69 of 205"]


def test_lightning(printed):
    found = printed("with_lightning.py")
    assert float(found["accuracy"]) > 0.9
    assert int(found["connections in new places"]) > 500


def test_hub_model(printed, tmp_path):
    folder = model_folder(tmp_path / "tiny")
    layers = [
        each for each in transformers.AutoModel.from_pretrained(folder).modules() if type(each) is torch.nn.Linear
    ]
    found, similarities = printed("hub_model.py", str(folder)), []
    for density in (0.9, 0.5, 0.1):
        weights, *_, similarity = found[f"density {density}"].split()
        assert int(weights) == sum(math.ceil(density * layer.weight.numel()) for layer in layers)
        similarities.append(float(similarity))
    assert 1 >= similarities[0] >= similarities[1] > similarities[2]
