import os

# `compute.device: auto` would take a GPU, and only the tests in tests/gpu are written for one.
if not os.environ.get("REGROW_TEST_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
