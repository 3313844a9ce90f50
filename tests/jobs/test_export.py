import os

import pytest
import torch
from run_cases import checkpoint_at, make_run, room_for, saved, snapshot
from safetensors.torch import load_file
from torch import nn

from regrow.base.errors import InputError, RunError
from regrow.jobs.export import export
from regrow.sparse.sparsify import sparsify
from regrow.sparse.stored import describe


def plain_model():
    model = nn.Sequential(nn.Embedding(9, 6), nn.Linear(6, 10), nn.BatchNorm1d(10), nn.Linear(10, 6), nn.Linear(6, 9))
    model[4].weight = model[0].weight
    return model.eval()


@pytest.fixture
def run(tmp_path):
    return make_run(tmp_path / "run", checkpoint_at(1), checkpoint_at(2))


@pytest.mark.parametrize("block", [1, 4])
def test_the_plain_model_loads_it_strictly_and_no_code_is_imported(tmp_path, block):
    sparse = plain_model()
    sparsify(sparse, 0.4, block=block, exclude=["4"])
    (tmp_path / "mine.py").write_text("raise SystemExit('imported')")
    config = {"task": f"{tmp_path}/mine.py:make"}
    run = make_run(
        tmp_path / "run", checkpoint_at(1, config=config, model=sparse.state_dict(), sparse=describe(sparse))
    )

    dense = plain_model()
    dense.load_state_dict(load_file(export(run, tmp_path / "dense.safetensors")), strict=True)
    torch.testing.assert_close(dense(torch.arange(9)), sparse(torch.arange(9)))
    assert dense[1].weight.count_nonzero() == sparse[1].nonzeros


def test_a_pattern_out_of_range_is_refused(tmp_path):
    sparse = plain_model()
    sparsify(sparse, 0.4, exclude=["4"])
    model = sparse.state_dict() | {"1.positions": sparse[1].positions + 60}
    with pytest.raises(InputError, match=r"1\.positions"):
        export(make_run(tmp_path / "run", checkpoint_at(1, model=model, sparse=describe(sparse))), tmp_path)
    assert not (tmp_path / "model.safetensors").exists()


def test_the_destination_is_a_file_or_a_folder(run, tmp_path):
    assert export(run, tmp_path) == tmp_path / "model.safetensors"
    assert export(run, f"{tmp_path}/step-00000002/") == tmp_path / "step-00000002/model.safetensors"
    assert load_file(export(run, run / "new/weights"))["weight"][0, 0] == 2
    assert load_file(export(saved(run, 1), run / "new/weights"))["weight"][0, 0] == 1


@pytest.mark.parametrize(
    "to", ["config.yaml", "result.json", "checkpoints", "checkpoints/step-00000001", "../link/model.safetensors"]
)
def test_a_runs_own_files_are_never_overwritten(run, to):
    (run.parent / "link").symlink_to(saved(run, 2))
    before = snapshot(run)
    with pytest.raises(InputError, match="a run's own files"):
        export(run, run / to)
    assert snapshot(run) == before


def test_an_unknown_format_and_an_impossible_destination_are_refused(run, tmp_path):
    with pytest.raises(InputError, match="did you mean 'safetensors'"):
        export(run, tmp_path, format="safetensor")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="not an ordinary file"):
        export(run, tmp_path / "pipe")
    with pytest.raises(InputError, match="cannot export to"):
        export(run, tmp_path / "pipe/weights")


def test_a_failed_export_leaves_the_earlier_one(run, tmp_path):
    file = export(run, tmp_path / "out/weights")
    make_run(run, checkpoint_at(3, model={"weight": torch.zeros(10**6)}))
    with pytest.raises(RunError, match="could not write"), room_for(2 * 10**6):
        export(run, file)
    assert list(file.parent.iterdir()) == [file]
    assert load_file(file)["weight"][0, 0] == 2
