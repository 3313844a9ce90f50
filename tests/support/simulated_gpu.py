"""A stand-in for CUDA, so that the engine's GPU path runs on a machine without one.

It is a real PyTorch device, whose memory is the host's and whose operators are the CPU's. Like CUDA it refuses to mix
its tensors with the host's. It notes each operation at which a host would wait for a GPU, and its sends and receives
block until they meet, which is the worst that NCCL does. It cannot be taken out again: use it in a process of its own.
"""

import ctypes
import traceback
from contextlib import nullcontext
from functools import cache, partial
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

import regrow.training.device
from regrow.base.pytree import map_tensors, tensors_in

NAME = "simulated"
waits = []
"""The functions on the stack at each operation that made the host wait."""

_READS = ("_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique", "unique", "allclose", "bincount")
_CROSSES = ("copy_", "_to_copy", "index", "index_put", "index_put_", "_index_put_impl_")
_VIEWS = ("as_strided", "view", "view_as_complex", "view_as_real", "_reshape_alias", "unfold", "is_set_to")
_TAG = 7
_signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
_pointer_in = _signature(("PyCapsule_GetPointer", ctypes.pythonapi))


class _Gpus(_DummyBackendModule):
    """What the engine uses of `torch.cuda`. Every process is shown one GPU, as under Slurm's --gpus-per-task."""

    shared = False

    def get_device_properties(self, device):
        return SimpleNamespace(uuid=dist.get_rank() if dist.is_initialized() and not self.shared else 0)

    def get_device_name(self):
        return NAME

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def max_memory_allocated(self, device):
        return 1

    def current_stream(self, device):
        return SimpleNamespace(wait_stream=lambda other: None)

    Stream = current_stream
    device = stream = staticmethod(nullcontext)


@cache
def plug_in():
    """Returns the stand-in for `torch.cuda`."""
    gpus = _Gpus()
    _setup_privateuseone_for_python_backend(NAME, gpus)
    gpus.library = library = torch.library.Library("aten", "IMPL")
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for qualified in torch._C._dispatch_get_all_op_names():
        space, _, full = qualified.partition("::")
        name, _, overload = full.partition(".")
        if space != "aten" or has_kernel(qualified, "CompositeImplicitAutograd"):
            continue
        op = getattr(getattr(torch.ops.aten, name), overload or "default")
        if name in _VIEWS:
            library.impl(op, partial(op.redispatch, torch.DispatchKeySet(torch.DispatchKey.CPU)), "PrivateUse1")
        elif not (op.is_view or torch.Tag.inplace_view in op.tags or name == "_unsafe_view"):
            library.impl(op, partial(_run, op, name), "PrivateUse1")
    library.impl("_has_compatible_shallow_copy_type", lambda *_: True, "PrivateUse1")
    library.impl("_has_compatible_shallow_copy_type", lambda *_: True, "AutogradPrivateUse1")
    torch.Tensor.pin_memory = lambda self: self.new_empty_strided(self.shape, self.stride()).copy_(self)
    torch.Tensor.record_stream = torch.accelerator.synchronize = lambda *_: None
    _carry_collectives()
    regrow.training.device.GPU = NAME
    return gpus


def _run(op, name, *args, **kwargs):
    tensors = tensors_in((args, kwargs))
    hosts = [tensor for tensor in tensors if tensor.is_cpu and (tensor.ndim or name.startswith("_fused"))]
    if hosts and name not in _CROSSES:
        raise RuntimeError(f"{op}: expected all tensors to be on the same device")
    leaves = kwargs.get("device", torch.device(NAME)).type != NAME
    crosses = name in ("copy_", "_to_copy") and (leaves or any(tensor.is_cpu for tensor in tensors))
    at_once = not (kwargs.get("non_blocking") or (name == "copy_" and args[2:] == (True,)))
    by_mask = name == "index" and any(tensor.dtype == torch.bool for tensor in tensors[1:])
    if name.startswith(_READS) or (crosses and at_once) or by_mask:
        waits.append([frame.f_code.co_name for frame, _ in traceback.walk_stack(None)])

    on_host = {id(tensor): _on_host(tensor) for tensor in tensors}
    given = {id(on_host[id(tensor)]): tensor for tensor in tensors}
    args, kwargs = map_tensors(lambda tensor: on_host[id(tensor)], (args, kwargs))
    result = op(*args, **kwargs | ({"device": torch.device("cpu")} if "device" in kwargs else {}))
    if leaves:
        return result
    return map_tensors(lambda each: given[id(each)] if id(each) in given else _on_gpu(each), result)


def _on_host(tensor):
    if tensor.device.type != NAME:
        return tensor
    storage = tensor.untyped_storage()
    same = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    return torch.empty(0, dtype=tensor.dtype).set_(same, tensor.storage_offset(), tensor.shape, tensor.stride())


def _on_gpu(tensor):
    """The same memory, handed over through DLPack with another device's number in it."""
    storage = tensor.untyped_storage() if tensor.numel() else torch.UntypedStorage(16)
    capsule = torch.utils.dlpack.to_dlpack(torch.empty(0, dtype=tensor.dtype).set_(storage))
    address = _pointer_in(capsule, b"dltensor")
    ctypes.c_int32.from_address(address + 8).value = 12  # DLTensor.device.device_type = kDLExtDev
    whole = torch.utils.dlpack.from_dlpack(capsule)
    return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).data


def _carry_collectives():
    """Gloo carries the memory behind the stand-in's tensors."""

    def lowered(function):
        return lambda *args, **kwargs: function(*map_tensors(_on_host, args), **kwargs)

    def blocking(function):
        def call(tensor, **kwargs):
            if tensor.is_cpu:
                return function(tensor, **kwargs)
            function(_on_host(tensor), tag=_TAG, **kwargs).wait()
            return SimpleNamespace(wait=lambda: None, is_completed=lambda: True)

        call.original = function
        return call

    for name in ("all_gather", "all_reduce", "broadcast"):
        setattr(dist, name, lowered(getattr(dist, name)))
    dist.isend, dist.irecv, batched = blocking(dist.isend), blocking(dist.irecv), dist.P2POp
    dist.P2POp = lambda function, tensor, **kwargs: batched(function.original, _on_host(tensor), **kwargs)
