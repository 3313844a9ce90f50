import pytest
import torch


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("REGROW_CACHE", str(folder))
    return folder


@pytest.fixture(autouse=True)
def seeded():
    """A task draws its weights from the global generator, which would be wherever the test before left it."""
    torch.manual_seed(0)
