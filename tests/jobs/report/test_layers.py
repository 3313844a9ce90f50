"""A report's sparse layers, against their dense masks."""

import json
import shutil

import numpy as np
import pytest
import torch
from report_cases import Page, logged_run
from run_cases import checkpoint_at, make_run, saved

import regrow
from regrow.jobs.report import layers
from regrow.runs.folder import RunFolder
from regrow.sparse.stored import describe

MLP = {"task": "image", "model": {"name": "mlp", "hidden": [5], "permute": None}}


def save_pattern(run, step, positions, outputs=2, inputs=4, name="fc"):
    shape = {"out_features": outputs, "in_features": inputs, "block": 1, "blocks": len(positions)}
    description = {"kind": "linear", **shape, "transposed": False, "aliases": []}
    RunFolder(run).save_pattern(step, {name: torch.tensor(positions)}, {name: description})


def checkpoint_of(model, step=1, **changes):
    return checkpoint_at(step, model=model.state_dict(), sparse=describe(model), **changes)


def test_density_turnover_and_pictures_follow_the_patterns(tmp_path):
    moves = [{"step": step, "regrowth": {"layers": {"fc": share}}} for step, share in [(10, 0.5), (20, 0.25)]]
    run = logged_run(tmp_path / "a", records=moves)
    for step, positions in {0: [0, 1, 2, 3], 10: [0, 1, 4, 5], 20: [0, 4, 5, 7]}.items():
        save_pattern(run, step, positions)
    page = Page(run, tmp_path)
    assert page.row("fc")[1:] == ["1", "4", "50%", "37.5%", "75%"]
    assert list(page.pictures) == ["fc at step 0", "fc at step 10", "fc at step 20"]
    assert page.pictures["fc at step 20"].tolist() == [[15, 0, 0, 0], [15, 15, 0, 15]]


@pytest.mark.parametrize("block", [1, 4])
def test_a_checkpoint_serves_where_no_patterns_were_saved(tmp_path, block):
    torch.manual_seed(0)
    linear = regrow.SparseLinear(9, 6, density=0.6, block=block)
    model = torch.nn.ModuleDict({"fc": linear, "conv": regrow.SparseConv2d(5, 7, 3, density=0.3, block=block)})
    page = Page(make_run(tmp_path / "a", checkpoint_of(model, config={"sparsity": None})), tmp_path)
    for name, layer in model.items():
        assert page.row(name)[2:4] == [str(int(layer.mask().sum())), f"{100 * layer.mask().double().mean():.3g}%"]
    assert np.array_equal(page.pictures["fc at step 1"] > 0, linear.mask()[::block, ::block])


@pytest.mark.parametrize("block", [1, 4])
def test_input_pixels_have_their_permutation_undone(tmp_path, block):
    torch.manual_seed(0)
    shape, order = [3, 2, 5], torch.randperm(30)
    layer = regrow.SparseLinear(30, 5, density=0.4, block=block)
    model = torch.nn.ModuleDict({"hidden1": torch.nn.ModuleDict({"permute": torch.nn.Module(), "linear": layer})})
    model.hidden1.permute.register_buffer("order", order)
    image = torch.zeros(shape, requires_grad=True)
    (layer.mask().float() @ image.flatten()[order]).sum().backward()  # each connection adds one to its pixel's gradient
    counts = image.grad.sum(0).double().numpy()

    files = {"pixels.json": json.dumps({"shape": shape}).encode()}
    page = Page(make_run(tmp_path / "a", checkpoint_of(model, config=MLP, files=files)), tmp_path)
    assert np.array_equal(page.pictures["Input pixels at step 1"], np.rint(counts / counts.max() * 15))


@pytest.mark.parametrize(("permute", "expected"), [(None, [[15, 0], [0, 8]]), ("random", [])])
def test_before_a_checkpoint_only_pixels_in_a_known_order_are_pictured(tmp_path, permute, expected):
    run = logged_run(tmp_path / "a", model=MLP["model"] | {"permute": permute})
    save_pattern(run, 0, [0, 3, 4], name="hidden1.linear")
    assert np.array_equal(Page(run, tmp_path).pictures.get("Input pixels at step 0", []), expected)


def test_a_real_run_has_its_pixels_pictured_and_its_connections_counted(tmp_path):
    settings = {"train.steps": 4, "sparsity.every": 2, "model.permute": "random", "log.patterns": True}
    regrow.train("digits-rigl", settings | {"out": tmp_path / "a", "log.progress": False, "compute.threads": 1})
    page = Page(tmp_path / "a", tmp_path)
    assert page.row("hidden1.linear")[2:4] == ["1,639", "10%"]
    assert [page.pictures[f"Input pixels at step {step}"].shape for step in (0, 2, 4)] == [(8, 8)] * 3


def test_a_huge_layer_is_binned_and_a_long_history_sampled(tmp_path):
    side, run = 2**20, logged_run(tmp_path / "a")
    for step in range(11):
        save_pattern(run, step, [0, 1, 2, side * side - 1], side, side)
    pictures = Page(run, tmp_path).pictures
    assert list(pictures) == [f"fc at step {step}" for step in (0, 2, 4, 6, 8, 10)]
    expected = np.zeros((128, 128))
    expected[0, 0], expected[-1, -1] = 15, 5
    assert np.array_equal(pictures["fc at step 10"], expected)


def test_with_many_runs_every_group_is_still_pictured(tmp_path):
    for number in range(15):
        save_pattern(logged_run(tmp_path / f"r{number}", seed=number, batch={"size": 1 + number // 14}), 0, [1])
    page = Page(tmp_path, tmp_path)
    assert sum(element["tag"] == "img" for element in page.elements) == 12
    assert "<option>r14</option>" in page.file.read_text()
    assert "Runs left out here: 3." in page.text


def test_a_checkpoint_removed_meanwhile_is_passed_over_in_silence(tmp_path, monkeypatch, caplog):
    model = torch.nn.Sequential(regrow.SparseLinear(4, 4, density=0.5))
    run, read_pattern = make_run(tmp_path / "a", checkpoint_of(model, 1), checkpoint_of(model, 2)), layers.read_pattern

    def read_late(path):
        shutil.rmtree(saved(run, 1), ignore_errors=True)
        return read_pattern(path)

    monkeypatch.setattr(layers, "read_pattern", read_late)
    assert list(Page(run, tmp_path).pictures) == ["0 at step 2"]
    assert not caplog.text


def test_a_damaged_pattern_is_left_out_with_a_warning(tmp_path, caplog):
    run = logged_run(tmp_path / "a")
    for step, positions in enumerate([[1], [8], [2], [3]]):
        save_pattern(run, step, positions)
    save_pattern(run, 4, [1], name="other")
    (run / "patterns/step-00000002.safetensors").write_bytes(b"cut")
    assert list(Page(run, tmp_path).pictures) == ["fc at step 0", "fc at step 3"]
    assert [f"step-0000000{step}" in caplog.text for step in range(5)] == [False, True, True, False, True]
