"""Checksums of tensors. They depend on names, dtypes, shapes and values, and never on strides or on the layout."""

import hashlib
from collections.abc import Mapping
from itertools import groupby

import torch
from torch import Tensor, nn

from regrow.base.deferred import values_of


def tensor_digest(tensor: Tensor) -> str:
    digest = hashlib.sha256(f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}".encode())
    digest.update(bytes_of(tensor).numpy().data)
    return digest.hexdigest()


def tensor_digests(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    return {name: tensor_digest(tensor) for name, tensor in tensors.items()}


def model_digests(model: nn.Module) -> dict[str, str]:
    """Those of its state dict. Deferred weights are loaded for one module at a time."""
    digests: dict[str, str] = {}
    for _, own in groupby(model.state_dict(keep_vars=True).items(), key=lambda item: item[0].rpartition(".")[0]):
        tensors = dict(own)
        digests |= zip(tensors, map(tensor_digest, values_of(*tensors.values())), strict=True)
    return digests


def weights_sha256(digests: Mapping[str, str]) -> str:
    """One checksum from those of all the tensors, in any order, so that each process can digest its own."""
    return hashlib.sha256("".join(f"{digests[name]} {name}\n" for name in sorted(digests)).encode()).hexdigest()


def bytes_of(tensor: Tensor) -> Tensor:
    """The elements' bytes in row-major order, without a copy if they already lie so."""
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)  # a lone element is contiguous at any stride
