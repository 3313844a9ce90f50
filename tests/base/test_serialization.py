import json
import math
import pickle
import sys
import tempfile
import threading
from collections import Counter, OrderedDict, UserDict, defaultdict, namedtuple
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

import numpy as np
import pytest
import torch

from regrow import InputError, RunError
from regrow.base.encoding import decode
from regrow.base.serialization import pack, unpack
from regrow.config.layout import ComputeSection
from regrow.runs.state_file import Damaged

DTYPES = [torch.bool, torch.uint8, torch.int32, torch.int64, torch.bfloat16, torch.float16, torch.float64, torch.cfloat]


@pytest.mark.parametrize("dtype", DTYPES)
def test_tensors_arrive_equal_contiguous_and_aligned(dtype):
    grid = torch.arange(35).view(5, 7).to(dtype)
    sent = [grid, grid.T, grid[1:, ::3], grid[2, 3], grid[:0], grid[0].expand(3, 7)]
    for before, after in zip(sent, unpack(pack(sent)), strict=True):
        torch.testing.assert_close(after, before, rtol=0, atol=0)
        assert after.is_contiguous()
        assert after.data_ptr() % 64 == 0


def test_the_structure_survives_and_bytes_after_the_end_are_ignored():
    value = {"a": (1, None, [2.5, "text"]), 3: {b"bytes"}}
    assert unpack(torch.cat([pack(value), torch.full((100,), 7, dtype=torch.uint8)])) == value


def test_only_the_elements_of_a_view_travel():
    assert len(pack(torch.zeros(1000, 1000)[3, :10])) < 1000


def test_requires_grad_arrives_without_the_graph():
    tracked, plain = unpack(pack([torch.ones(2, requires_grad=True) * 2, torch.ones(2)]))
    assert tracked.requires_grad
    assert tracked.is_leaf
    assert not plain.requires_grad


def test_writing_to_one_tensor_does_not_spoil_a_backward_through_another():
    saved, other = unpack(pack([torch.full((3,), 2.0), torch.zeros(3)]))
    weight = torch.ones(3, requires_grad=True)
    loss = (weight * saved).sum()
    other.add_(1)
    loss.backward()
    assert weight.grad.tolist() == [2, 2, 2]


def test_a_class_that_cannot_be_imported_travels():
    local = namedtuple("local", "x")
    assert unpack(pack(local(torch.tensor(4)))).x.item() == 4


@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_sparse_tensor_travels():
    assert torch.equal(unpack(pack(torch.eye(3).to_sparse())).to_dense(), torch.eye(3))


def test_images_that_lie_channels_last_arrive_so():
    images = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    arrived, plain = unpack(pack([images, images.transpose(2, 3)]))
    assert arrived.equal(images)
    assert arrived.stride() == images.stride()
    assert plain.is_contiguous()


@dataclass(frozen=True, slots=True)
class Pair:
    left: object
    right: object


class Colour(IntEnum):
    RED = 3


@pytest.mark.parametrize(
    "value",
    [
        [-0.0, math.inf, math.nan, 0.1 + 0.2, 2**80, 1j, "\udc80é", ...],
        {(1, "a"): range(1, 9, 2), None: slice(2, None), "tuple": [frozenset({1})]},
        [OrderedDict(b=1, a=2), Counter("aab"), defaultdict(list, a=[1]), UserDict(a=1)],
        [Pair(Colour.RED, Path("a/b")), ComputeSection(threads=3)],
        [torch.Size([2, 3]), torch.bfloat16, torch.device("cpu"), torch.tensor([[1, 5]]).max(1)],
        [np.float32(1.5), np.float64(2), np.arange(6).reshape(2, 3).T, np.array(["ab", "c"]), np.zeros((0, 2))],
    ],
    ids=["numbers", "keys", "mappings", "records", "torch", "numpy"],
)
def test_data_arrives_with_its_types(value):
    assert repr(unpack(pack(value))) == repr(value)


def test_a_section_of_the_config_remembers_what_was_given():
    assert unpack(pack(ComputeSection(threads=3))).model_dump(exclude_unset=True) == {"threads": 3}


def test_a_tensor_of_an_odd_size_is_not_padded_with_old_memory(monkeypatch):
    monkeypatch.setattr(torch, "empty", lambda size, dtype: torch.full((size,), 255, dtype=dtype))
    assert 255 not in pack(torch.ones(3, dtype=torch.uint8)).tolist()


@pytest.mark.parametrize(
    "error", [KeyError("k"), FileNotFoundError(2, "No such file", "x"), Damaged(Path("run"), "cut short")], ids=repr
)
def test_an_error_arrives_as_it_was_raised(error):
    arrived = unpack(pack(error))
    assert (type(arrived), str(arrived)) == (type(error), str(error))


@pytest.mark.parametrize("value", [print, Pair, threading.Lock(), np.array([None])], ids=lambda v: type(v).__name__)
def test_what_is_not_data_is_refused_by_the_sender(value):
    with pytest.raises(InputError, match="cannot be sent to another process"):
        pack({"value": value})


def test_a_neighbouring_modules_dataclass_travels_and_its_plain_class_is_refused_with_the_remedy(tmp_path, monkeypatch):
    (tmp_path / "neighbour.py").write_text(
        "from dataclasses import *\nclass Plain: ...\n@dataclass\nclass Data: x: int"
    )
    monkeypatch.syspath_prepend(tmp_path)
    import neighbour

    assert unpack(pack(neighbour.Data(3))) == neighbour.Data(3)
    with pytest.raises(InputError, match=r"neighbour\.Plain cannot be sent.*dataclasses"):
        pack(neighbour.Plain())


def test_a_value_cannot_have_the_receiver_call_anything(tmp_path):
    @dataclass
    class Marking:
        path: Path

        def __reduce__(self):
            return Path.touch, (self.path,)

    assert unpack(pack(Marking(tmp_path / "mark"))) == Marking(tmp_path / "mark")
    with pytest.raises(RunError, match="cannot be read"):
        decode(pickle.dumps(Marking(tmp_path / "mark")))
    assert not (tmp_path / "mark").exists()


def test_a_message_imports_nothing_and_makes_only_classes_that_hold_data(tmp_path, monkeypatch):
    def instance_of(module, name):
        return decode(json.dumps({"instance": [[module, name, [], None], None, [], []]}).encode())

    (tmp_path / "not_imported.py").write_text("class Data(dict): ...")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match="a class that this one does not have"):
        instance_of("not_imported", "Data")
    assert "not_imported" not in sys.modules
    with pytest.raises(RunError, match="not a class that holds data"):
        instance_of(tempfile.__name__, "TemporaryDirectory")


@pytest.mark.parametrize("kept", [10, 70, -3])
def test_a_message_that_is_cut_short_is_a_clear_error(kept):
    with pytest.raises(RunError, match="cannot be read"):
        unpack(pack([torch.ones(100), "text"])[:kept])
