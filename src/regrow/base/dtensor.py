"""Tensors that FSDP shards over ranks (`DTensor`). A function that needs the whole of one is collective.

Most take a plain tensor too, as its own only shard. `torch.distributed.tensor` takes a second to import, so it is
imported only once there is a `DTensor`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from regrow.base.group import Group


def is_sharded(tensor: object) -> bool:
    return hasattr(tensor, "device_mesh")


def is_under_fsdp(module: nn.Module) -> bool:
    """Whether `fully_shard` was called on this module or on one that holds it."""
    return "_is_fsdp_managed_module" in vars(module)


def reshard(model: nn.Module) -> None:
    """Put the sharded parameters in their places. After a forward pass alone, the root still shows gathered copies."""
    for module in model.modules():
        if is_under_fsdp(module) and (method := getattr(module, "reshard", None)):
            method()


def group_of(sharded: Any) -> Group:
    """All the ranks that hold a shard of this tensor, or a replica of one."""
    mesh = sharded.device_mesh
    return Group.of((mesh if mesh.ndim == 1 else mesh._flatten()).get_group())


def memory_of(tensor: Any) -> int:
    """Equal for tensors that share their memory. A shard may be empty, and then has no address."""
    return id(tensor.detach().to_local().untyped_storage()) if is_sharded(tensor) else int(tensor.data_ptr())


def whole(tensor: Any) -> Tensor:
    """All of a tensor, to be read. Shards that are offloaded to the host are gathered on the mesh's device."""
    data = tensor.detach()
    gathered: Tensor = data.to(data.device_mesh.device_type).full_tensor() if is_sharded(data) else data
    return gathered


def assign(tensor: Any, content: Tensor) -> None:
    """Overwrite a tensor in place. Each rank takes its own part of `content`, and nothing travels."""
    data = tensor.detach()
    if is_sharded(data):
        from torch.distributed.tensor import distribute_tensor

        content = distribute_tensor(content, data.device_mesh, data.placements, src_data_rank=None).to_local()
        data = data.to_local()
    data.copy_(content)


@contextmanager
def editing(tensor: Tensor) -> Iterator[Tensor]:
    """All of a tensor, to be changed in place, in the same way on every rank."""
    content = whole(tensor)
    yield content
    if is_sharded(tensor):
        assign(tensor, content)


def keep_rows(tensor: Tensor, rows: Tensor) -> Tensor:
    """`tensor[rows]`. A sharded tensor cannot change its size, so it gets these rows first, and zeros after them."""
    if not is_sharded(tensor):
        return tensor[rows.to(tensor.device)]
    with editing(tensor) as content:
        content[: len(rows)] = content[rows.to(content.device)]
        content[len(rows) :] = 0
    return tensor


def from_first_rank(content: Tensor, sharded: Any) -> Tensor:
    """The `content` of the first of the ranks that share a tensor. It may overwrite the others'."""
    if not is_sharded(sharded):
        return content
    from torch.distributed.tensor import Replicate, distribute_tensor

    mesh = sharded.device_mesh
    return distribute_tensor(content.detach(), mesh, [Replicate()] * mesh.ndim).to_local()
