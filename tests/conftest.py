import gc
import os

import pytest

# Tests run side by side, and an idle OpenMP thread that spins takes the core of another.
os.environ.setdefault("GOMP_SPINCOUNT", "0")

# `compute.device: auto` would take a GPU, and only the tests in tests/gpu are written for one.
if not os.environ.get("REGROW_TEST_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

from regrow.base.seeding import seed_all  # only now, since PyTorch reads those variables
from regrow.sparse.kernels import cpu

SEED = int(os.environ.get("REGROW_TEST_SEED", 0))


@pytest.fixture(autouse=True)
def seeded(request):
    """No test hangs on what ran before it."""
    seed_all(SEED, request.node.nodeid)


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


def pytest_configure():
    """`REGROW_TEST_SEED=1 make test` shows which tests pass only by the luck of their seed."""
    if SEED:
        import torch

        manual_seed = torch.manual_seed
        torch.manual_seed = lambda seed: manual_seed(seed + 1000 * SEED)


def pytest_collection_finish():
    """Otherwise each full garbage collection walks through all of PyTorch and transformers."""
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or extension modules report their objects as leaked
