import hashlib
import json
import math
import os
import pickle
import shutil

import pytest
import torch
from run_cases import checkpoint_at, make_run, rewrite_state, saved, snapshot
from safetensors.torch import load_file

from regrow.base.errors import InputError
from regrow.runs.checkpoint import find_checkpoints, read_checkpoint, write_checkpoint
from regrow.runs.state_file import Damaged


def test_everything_comes_back_exactly(tmp_path):
    grid = torch.randn(4, 6)
    model = {"a": grid, "tied": grid, "turned": grid.T, "row": grid[1], "half": grid.bfloat16(), "none": grid[:0]}
    model |= {"count": torch.tensor(3), "mask": grid > 0, "learning": torch.nn.Parameter(torch.ones(1))}
    optimizer = {"blocks.0.up/down.weight": {"exp_avg": grid.T, "step": torch.tensor(2.0)}}
    state = {"window": [1e-8, math.inf, -math.inf], "text": "nan", "seed": 2**70, "name": "café"}
    files = {"tokenizer.json": b"\xff", "state.json": b"the task's", "deep/er.txt": b""}
    written = checkpoint_at(500, model=model, optimizer=optimizer, state=state | {"loss": math.nan}, files=files)
    write_checkpoint(tmp_path / "best", written)

    read = read_checkpoint(tmp_path / "best")
    torch.testing.assert_close((read.model, read.optimizer), (model, optimizer), rtol=0, atol=0)
    assert math.isnan(read.state.pop("loss"))
    assert (read.step, read.config, read.state, read.files) == (500, {"task": "image"}, state, files)
    assert all(tensor.data_ptr() % 64 == 0 for tensor in read.model.values())
    assert read_checkpoint(tmp_path / "best", optimizer=False).optimizer == {}

    torch.testing.assert_close(load_file(tmp_path / "best/model.safetensors"), model, rtol=0, atol=0)
    stored = json.loads((tmp_path / "best/state.json").read_text(), parse_constant=pytest.fail)
    assert stored["format"] == 1
    assert stored["files"]["files/tokenizer.json"] == hashlib.sha256(b"\xff").hexdigest()


def test_a_flipped_bit_or_a_cut_anywhere_is_damage(tmp_path):
    folder = saved(make_run(tmp_path, checkpoint_at(1)), 1)
    paths = [path for path in folder.rglob("*") if path.is_file()]
    assert len(paths) == 4
    for path in paths:
        whole = path.read_bytes()
        flips = [whole[:at] + bytes([byte ^ bit]) + whole[at + 1 :] for at, byte in enumerate(whole) for bit in (2, 32)]
        for content in [*flips, whole[:-1], b"", whole + b"\n"]:
            path.write_bytes(content)
            with pytest.raises(Damaged, match=path.name):
                read_checkpoint(folder, optimizer=False)
        path.unlink()
        with pytest.raises(Damaged, match=f"{path.name} is missing"):
            read_checkpoint(folder)
        path.write_bytes(whole)
    assert read_checkpoint(folder).step == 1


def test_a_run_means_its_last_whole_checkpoint_and_the_log_says_so(tmp_path, caplog):
    run = make_run(tmp_path, *map(checkpoint_at, (1, 2, 10)))
    assert read_checkpoint(run).step == read_checkpoint(run / "checkpoints").step == 10
    os.truncate(saved(run, 10) / "model.safetensors", 20)
    before = snapshot(run)
    assert read_checkpoint(run).path == saved(run, 2)
    assert "step-00000010 is damaged: model.safetensors" in caplog.text
    assert snapshot(run) == before
    for step in (1, 2):
        (saved(run, step) / "state.json").write_text("[]")
    with pytest.raises(InputError, match=r"every checkpoint in .* is damaged"):
        read_checkpoint(run)


@pytest.mark.parametrize("checksum_fits", [True, False])
def test_a_newer_format_is_refused_and_never_passed_over(tmp_path, checksum_fits):
    run = make_run(tmp_path, checkpoint_at(1), checkpoint_at(2))
    if checksum_fits:
        rewrite_state(saved(run, 2), format=2)
    else:
        (saved(run, 2) / "state.json").write_text('{"format": 2, "blake3": "abc"}')
    with pytest.raises(InputError, match=r"format 2.*upgrade regrow"):
        read_checkpoint(run)


def test_file_names_cannot_leave_the_folder(tmp_path):
    folder = saved(make_run(tmp_path, checkpoint_at(1)), 1)
    outside = tmp_path / "notes.txt"
    outside.write_bytes(b"notes")
    files = json.loads((folder / "state.json").read_text())["files"]
    for name in ("files/../../../notes.txt", str(outside)):
        rewrite_state(folder, files=files | {name: hashlib.sha256(b"notes").hexdigest()})
        with pytest.raises(InputError, match="outside"):
            read_checkpoint(folder)
    with pytest.raises(InputError, match="cannot hold a file named"):
        write_checkpoint(tmp_path / "new", checkpoint_at(1, files={"../../notes.txt": b"overwritten"}))
    assert outside.read_bytes() == b"notes"


def test_a_pickle_in_place_of_the_weights_is_never_run(tmp_path):
    class Marks:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder, content = saved(make_run(tmp_path, checkpoint_at(1)), 1), pickle.dumps(Marks())
    (folder / "model.safetensors").write_bytes(content)
    files = json.loads((folder / "state.json").read_text())["files"]
    rewrite_state(folder, files=files | {"model.safetensors": hashlib.sha256(content).hexdigest()})
    with pytest.raises(InputError, match="tensors cannot be read"):
        read_checkpoint(folder)
    assert not (tmp_path / "ran").exists()


def test_state_that_is_not_a_tensor_is_refused_by_name(tmp_path):
    with pytest.raises(InputError, match=r"head\._extra_state is a dict"):
        write_checkpoint(tmp_path / "new", checkpoint_at(1, model={"head._extra_state": {}}))
    assert not list(tmp_path.iterdir())


def test_checkpoints_are_found_run_by_run_in_step_order(tmp_path):
    late, early = (make_run(tmp_path / name, *map(checkpoint_at, (9, 10**8))) for name in ("seed-10", "seed-2"))
    for name in ("step-00000011.damaged", ".partial-1"):
        shutil.copytree(saved(late, 9), late / "checkpoints" / name)
    best = shutil.copytree(saved(late, 9), tmp_path / "best")
    (late / "loop").symlink_to(tmp_path)
    assert find_checkpoints(tmp_path) == [best, *(saved(run, step) for run in (early, late) for step in (9, 10**8))]
    assert find_checkpoints(str(early)) == [saved(early, 9), saved(early, 10**8)]
    assert find_checkpoints(best) == [best]
    with pytest.raises(InputError, match=r"neither a run nor a checkpoint.*such as"):
        read_checkpoint(tmp_path)


@pytest.mark.parametrize("job", [find_checkpoints, read_checkpoint])
@pytest.mark.parametrize(
    ("name", "message"), [("", "holds no checkpoint"), ("config.yaml", "is a file"), ("gone", "does not exist")]
)
def test_a_path_without_a_checkpoint_is_refused(tmp_path, job, name, message):
    with pytest.raises(InputError, match=message):
        job(make_run(tmp_path) / name)
