import os

# Tests run side by side, and an idle OpenMP thread that spins takes the core of another.
os.environ.setdefault("GOMP_SPINCOUNT", "0")

# `compute.device: auto` would take a GPU, and only the tests in tests/gpu are written for one.
if not os.environ.get("REGROW_TEST_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
