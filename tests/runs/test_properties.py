"""Whatever has happened to a run's files, they are read as written or refused with an InputError."""

import hashlib
import json
from contextlib import suppress
from random import Random

import pytest
import torch
from mutations import mutated, with_odd_value
from run_cases import checkpoint_at, make_run, rewrite_state, saved

import regrow
from regrow.base.errors import InputError
from regrow.runs.checkpoint import read_checkpoint
from regrow.runs.config_file import read_config
from regrow.runs.metrics import read_records
from regrow.sparse.stored import densify, describe, restore

ROUNDS = 300


@pytest.fixture
def written():
    torch.manual_seed(0)
    model = torch.nn.Sequential(regrow.SparseLinear(9, 6, density=0.5, block=4))
    return checkpoint_at(1, model=model.state_dict(), sparse=describe(model))


@pytest.fixture
def folder(tmp_path, written):
    return saved(make_run(tmp_path, written), 1)


def dense_weights(folder):
    """None if the checkpoint is refused."""
    with suppress(InputError):
        checkpoint = read_checkpoint(folder)
        restore(torch.nn.Sequential(torch.nn.Linear(9, 6)), checkpoint.sparse)
        return densify(checkpoint.model, checkpoint.sparse)
    return None


def test_a_mutated_checkpoint_is_always_refused(folder):
    random, paths = Random(0), sorted(path for path in folder.rglob("*") if path.is_file())
    for path in random.choices(paths, k=ROUNDS):
        whole = path.read_bytes()
        path.write_bytes(content := mutated(whole, random))
        assert (dense_weights(folder) is not None) == (content == whole), (path, content)
        path.write_bytes(whole)


def test_mutated_tensors_with_a_fitting_checksum_raise_nothing_else(folder):
    random, path, refused = Random(1), folder / "model.safetensors", 0
    whole, files = path.read_bytes(), json.loads((folder / "state.json").read_text())["files"]
    for _ in range(ROUNDS):
        content = bytearray(whole)
        content[random.randrange(len(whole))] = random.choice(b'0123456789FIU[]",\xff')
        path.write_bytes(content)
        rewrite_state(folder, files=files | {path.name: hashlib.sha256(content).hexdigest()})
        refused += dense_weights(folder) is None
    assert 0 < refused < ROUNDS


def test_odd_state_with_a_fitting_checksum_is_refused_or_changes_no_weight(folder, written):
    random, refused = Random(2), 0
    state = json.loads((folder / "state.json").read_text())
    clean = densify(written.model, written.sparse)["0.weight"]
    for _ in range(ROUNDS):
        (folder / "state.json").write_text(json.dumps(odd := with_odd_value(state, random)))
        rewrite_state(folder)
        if (weights := dense_weights(folder)) is None:
            refused += 1
        elif odd["sparse"] == state["sparse"]:
            assert torch.equal(weights["0.weight"], clean), odd
            assert type(odd["step"]) is int, odd
            assert odd["step"] >= 0, odd
    assert ROUNDS / 2 < refused < ROUNDS


def test_mutated_metrics_lose_only_the_lines_that_were_hit(tmp_path):
    records = [{"step": step, "train": {"loss": 1 / step}} for step in range(1, 30)]
    random, path = Random(3), make_run(tmp_path, records=records) / "metrics.jsonl"
    whole = path.read_bytes()
    for _ in range(ROUNDS):
        path.write_bytes(content := mutated(whole, random))
        intact = [json.loads(line) for line in content.split(b"\n")[:-1] if line in whole.splitlines()]
        read = list(read_records(tmp_path))
        assert all(record in read for record in intact)


@pytest.mark.parametrize("content", ["a: &a [1]\nb: *a", "a: 2020-01-01", "a: 2020-13-45", "a: !!bool x", "[" * 5000])
def test_settings_that_no_run_wrote_are_refused(tmp_path, content):
    (tmp_path / "config.yaml").write_text(content)
    with pytest.raises(InputError, match="cannot be read as a run's settings"):
        read_config(tmp_path)
