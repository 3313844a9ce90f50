import pytest
import torch
import torch.distributed as dist

from regrow.base.group import Group


@pytest.mark.parametrize(("config", "device"), [("cuda:nccl", "cuda"), ("cpu:gloo,cuda:nccl", "cpu")])
def test_values_go_by_a_device_that_the_group_has_a_backend_for(monkeypatch, config, device):
    """After a plain `init_process_group()` on a GPU machine, the backend has no name and no CPU side."""
    moved_to = ["cpu"]
    monkeypatch.setattr(dist, "get_backend", lambda _: "undefined")
    monkeypatch.setattr(dist, "get_backend_config", lambda _: config)
    monkeypatch.setattr(dist, "all_gather", lambda parts, tensor, group: [part.copy_(tensor) for part in parts])
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, where: moved_to.append(where) or tensor)
    assert Group(0, 2).all_gather_object({"a": 1}) == [{"a": 1}, {"a": 1}]
    assert moved_to[-1] == device
