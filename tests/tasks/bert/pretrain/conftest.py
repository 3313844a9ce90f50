import pytest
from pretrain_cases import write_corpus


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("REGROW_CACHE", str(folder))
    return folder


@pytest.fixture
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus"))
