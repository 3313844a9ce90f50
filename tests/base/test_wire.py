from collections import namedtuple

import pytest
import torch

from regrow.base.wire import pack, unpack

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
