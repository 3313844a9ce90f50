import gc
import hashlib
import os
import weakref

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from regrow.base.errors import InputError
from regrow.base.lazy_tensors import LazyTensor, LazyTensors, in_batches
from regrow.runs.digests import tensor_digests
from regrow.runs.state_file import Damaged
from regrow.runs.tensor_file import open_tensors, write_tensors

NAMES = "float64 float32 float16 bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"
NAMES += " complex64 int64 int32 int16 int8 uint64 uint32 uint16 uint8 bool"


def every_kind():
    tensors = {name: torch.arange(1, 16).view(3, 5).to(getattr(torch, name)) for name in NAMES.split()}
    return tensors | {"scalar": torch.tensor(2.5), "empty": torch.empty(0, 3), 'café "x"': torch.ones(1)}


def test_the_library_reads_what_is_written_and_the_other_way_round(tmp_path):
    tensors, ours, theirs = every_kind(), tmp_path / "ours", tmp_path / "theirs"
    assert write_tensors(ours, tensors) == hashlib.sha256(ours.read_bytes()).hexdigest()
    save_file(tensors, theirs)
    assert tensor_digests(load_file(ours)) == tensor_digests(open_tensors(theirs)) == tensor_digests(tensors)


def test_writing_holds_one_tensor_at_a_time(tmp_path):
    alive = weakref.WeakSet()

    def load():
        assert not alive
        alive.add((tensor := torch.ones(4)).untyped_storage())
        return tensor

    write_tensors(tmp_path / "file", LazyTensors(dict.fromkeys("abc", LazyTensor(torch.float32, (4,), load))))
    assert {name: tensor.sum() for name, tensor in load_file(tmp_path / "file").items()} == dict.fromkeys("abc", 4)


def test_a_file_outlasts_its_deletion_and_closes_with_its_last_tensor(tmp_path):
    write_tensors(tmp_path / "file", {"a": torch.ones(2), "b": torch.zeros(2)})
    gc.collect()
    before = psutil.Process().num_fds()
    part = open_tensors(tmp_path / "file").only(["a"])
    (tmp_path / "file").unlink()
    assert part["a"].tolist() == [1, 1]
    del part
    assert psutil.Process().num_fds() == before


def test_a_file_that_is_cut_while_open_is_damaged(tmp_path):
    write_tensors(tmp_path / "file", {"a": torch.ones(100)})
    tensors = open_tensors(tmp_path / "file")
    os.truncate(tmp_path / "file", 200)
    with pytest.raises(Damaged, match="file was cut short"):
        tensors["a"]


def test_a_dtype_that_the_format_lacks_is_refused_by_name(tmp_path):
    with pytest.raises(InputError, match=r"phase is torch\.complex128"):
        write_tensors(tmp_path / "file", {"phase": torch.zeros(1, dtype=torch.complex128)})


def test_batches_are_bounded_and_keep_a_module_together():
    sizes = {"a.values": 10, "b.weight": 5, "a.positions": 10, "c.weight": 5, "d.weight": 7}
    state = LazyTensors({name: LazyTensor(torch.uint8, (size << 20,), pytest.fail) for name, size in sizes.items()})
    batches = [list(batch) for batch in in_batches(state)]
    assert batches == [["a.values", "a.positions"], ["b.weight", "c.weight"], ["d.weight"]]


def test_more_files_can_be_in_use_than_a_process_may_hold_open(tmp_path):
    write_tensors(tmp_path / "file", {"a": torch.ones(1)})
    before = psutil.Process().num_fds()
    files = [open_tensors(tmp_path / "file") for _ in range(300)]
    assert sum(int(file["a"]) for file in files) == 300
    assert psutil.Process().num_fds() - before <= 100
