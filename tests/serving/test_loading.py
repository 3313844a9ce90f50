import gzip
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from language_cases import prose, reference_logits, tiny_recipe
from safetensors.torch import load_file

import regrow

OWN_TASK = """
import random, numpy, torch, regrow

def make(config):
    torch.set_num_threads(torch.get_num_threads() + 1)
    random.random(), numpy.random.rand()
    dtype = getattr(torch, config.model.args["dtype"])
    model = torch.nn.Sequential(torch.nn.Linear(4, 6, dtype=dtype), torch.nn.Dropout())
    rows = torch.randn(8, 4, dtype=torch.promote_types(dtype, torch.float32))
    return regrow.Task(model, [(row, 0) for row in rows], loss=torch.nn.functional.cross_entropy)
"""


@pytest.fixture(autouse=True)
def _same_threads_afterwards():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def process_state():
    return torch.get_rng_state().tolist(), str(np.random.get_state()), random.getstate(), torch.get_num_threads()


def test_a_built_in_tasks_model_needs_no_data_and_stays_sparse(tmp_path, monkeypatch):
    monkeypatch.setenv("REGROW_CACHE", str(tmp_path / "cache"))
    (text := tmp_path / "text.txt").write_text(prose(), encoding="utf-8")
    regrow.train(tiny_recipe(text, out=str(tmp_path / "run")))
    text.unlink()
    tokens, before = torch.randint(256, (2, 12)), process_state()
    model = regrow.load(tmp_path / "run")
    assert process_state() == before
    assert isinstance(model.layer0.ffn_in, regrow.SparseLinear)
    weights = load_file(regrow.export(tmp_path / "run", tmp_path))
    torch.testing.assert_close(model(tokens), reference_logits(weights, tokens, heads=2))


@pytest.mark.parametrize(
    ("built_in", "mode", "loaded"),
    [("bfloat16", "fp32", torch.float32), ("float32", "bf16", torch.float32), ("float64", "fp32", torch.float64)],
)
def test_a_users_model_needs_trust_and_loses_no_bits(tmp_path, built_in, mode, loaded):
    (tmp_path / "mine.py").write_text(OWN_TASK)
    settings = {"model.args.dtype": built_in, "precision.mode": mode, "sparsity.density": 0.5, "compute.threads": 1}
    run = regrow.train({"task": f"{tmp_path}/mine.py:make", "out": str(tmp_path / "run")}, settings)["out"]
    with pytest.raises(regrow.InputError, match="trust_code=True"):
        regrow.load(run)

    rows, before = torch.randn(3, 4, dtype=loaded), process_state()
    model = regrow.load(run, trust_code=True)
    assert process_state() == before
    weight, bias = (load_file(regrow.export(run, tmp_path))[name].to(loaded) for name in ("0.weight", "0.bias"))
    torch.testing.assert_close(model[0].dense_weight(), weight, rtol=0, atol=0)
    torch.testing.assert_close(model(rows), F.linear(rows, weight, bias))


@pytest.mark.parametrize("kind", ["mlp", "resnet", "hub-image", "language"])
def test_a_whole_model_that_version_0_1_loaded_and_pickled_gives_the_same_output(kind):
    file = Path(__file__).parents[1] / f"data/format-1-pickles/{kind}.pickle.gz"
    model, inputs, expected = pickle.loads(gzip.decompress(file.read_bytes()))
    torch.testing.assert_close(model(inputs), expected, rtol=1e-4, atol=1e-4)
