import pytest

from regrow.sparse.kernels import cpu


@pytest.fixture
def use_backend(monkeypatch):
    def use(name):
        monkeypatch.setenv("REGROW_KERNELS", name)
        cpu.variant.cache_clear()

    yield use
    cpu.variant.cache_clear()


@pytest.fixture(params=[*cpu.VARIANTS, "reference"])
def backend(request, use_backend):
    use_backend(request.param)
    return request.param


@pytest.fixture(params=cpu.VARIANTS)
def variant(request, use_backend):
    use_backend(request.param)
    return request.param
