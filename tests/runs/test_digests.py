import hashlib
import struct

import torch

from regrow.runs.digests import tensor_digest, tensor_digests, weights_sha256


def test_the_checksum_follows_the_documented_rule():
    a = hashlib.sha256(b"float32[1, 2]" + struct.pack("<2f", 1, 2)).hexdigest()
    b = hashlib.sha256(b"int64[]" + struct.pack("<q", 7)).hexdigest()
    digests = tensor_digests({"b": torch.tensor(7)}) | tensor_digests({"a": torch.tensor([[1.0, 2.0]])})
    assert weights_sha256(digests) == hashlib.sha256(f"{a} a\n{b} b\n".encode()).hexdigest()


def test_strides_and_autograd_do_not_count():
    grid = torch.randn(4, 6, requires_grad=True).bfloat16()
    for view in (grid.T, grid[1:, ::2], grid[:1, 2], grid[:0], grid[0].expand(2, 6), grid > 0):
        assert tensor_digest(view) == tensor_digest(torch.empty(view.shape, dtype=view.dtype).copy_(view))


def test_shape_dtype_and_the_sign_of_zero_count():
    zeros = torch.zeros(2, 2)
    assert len({tensor_digest(tensor) for tensor in (zeros, zeros.flatten(), zeros.int(), -zeros)}) == 4
