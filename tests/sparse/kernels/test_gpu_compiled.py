"""The Triton kernels, compiled for real cards with the table's launch parameters. Nothing here runs one.

A kernel takes half a second, so only the table's entries are crossed with the cards. Other choices take turns.
"""

import re
from itertools import cycle, product

import pytest
import torch
import triton_workers
from kernel_problems import random_problem

from regrow.sparse.pattern import SQUARES
from regrow.sparse.regrowth.rules import POOLINGS
from tests.sparse.kernels import test_conv as conv_cases

pytest.importorskip("triton")

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "tf32": torch.float32, "fp32": torch.float32}
CARDS = [80, 90]
SHARED_BYTES = 99 * 1024  # sm_86 and sm_89 have the least


@pytest.fixture(scope="module")
def compile_calls(tmp_path_factory):
    def compile_calls(capability, arithmetic, calls):
        binaries = process.submit(triton_workers.compiled, capability, arithmetic == "tf32", calls).result()
        for binary in binaries:
            assert f".target sm_{capability}" in binary.ptx
            assert binary.shared_bytes <= SHARED_BYTES, binary.name
            assert binary.spilled_bytes == 0, binary.name
            assert not re.search(r"\b(atom|red)\.", binary.ptx), binary.name
            multiplies_tiles = binary.name.startswith(("block", "scores")) and arithmetic != "fp32"
            assert bool(re.search(r"mma\.(sync|mma_async)", binary.ptx)) == multiplies_tiles, binary.name
        return binaries

    with triton_workers.compiler(tmp_path_factory.mktemp("triton")) as process:
        yield compile_calls


def both_passes(problem, expands):
    x, values, plan, settings = problem.x, problem.values, problem.plan, {"expands": expands}
    return [
        ("forward", (x, values, problem.bias, plan), settings),
        ("backward", (problem.grad, x, values, plan, (True, True, True)), settings),
    ]


def slow_but(fast, cases):
    return [pytest.param(*case, marks=() if case in fast else pytest.mark.slow) for case in cases]


def aligned_problem(arithmetic, block):
    return random_problem(256, 256, 256, block, dtype=DTYPES[arithmetic])


@pytest.mark.parametrize(
    ("capability", "arithmetic", "block"),
    slow_but(
        {(90, "bf16", 16), (80, "bf16", 1)},
        [*product(CARDS, ["bf16", "tf32", "fp32"], SQUARES), *product(CARDS, ["fp16"], [1, 16])],  # fp16 has bf16's
    ),
)
def test_each_entry_of_the_table_fits_and_reads_16_bytes_at_a_time(compile_calls, capability, arithmetic, block):
    binaries = compile_calls(capability, arithmetic, both_passes(aligned_problem(arithmetic, block), expands=False))
    streaming = (
        {"gather_spmm_kernel", "gather_sddmm_kernel"} if block == 1 else {"block_spmm_kernel", "block_sddmm_kernel"}
    )
    copies = {"copy_kernel"} if block * DTYPES[arithmetic].itemsize < 64 else set()
    assert {binary.name for binary in binaries} == streaming | copies
    if arithmetic != "tf32":  # sm_90 takes TF32 tiles one way round only, and turns the others 4 bytes at a time
        for name in streaming:
            ptx = next(binary.ptx for binary in binaries if binary.name == name)
            assert re.search(r"cp\.async\.cg|ld\.global\.v4", ptx), name


@pytest.mark.parametrize(
    ("capability", "arithmetic", "block"),
    slow_but(
        {(80, "bf16", 1)},
        [(*pair, block) for pair, block in zip(product(CARDS, ["bf16", "fp16", "fp32"]), cycle(SQUARES))],
    ),
)
def test_the_expanded_route_fits(compile_calls, capability, arithmetic, block):
    binaries = compile_calls(capability, arithmetic, both_passes(aligned_problem(arithmetic, block), expands=True))
    assert {binary.name for binary in binaries} == {"move_kernel", "gather_spmm_kernel"}


@pytest.mark.parametrize(
    ("capability", "arithmetic", "block", "pooling"),
    slow_but(
        {(80, "bf16", 1, POOLINGS[0])},
        [(*pair, *rest) for pair, *rest in zip(product(CARDS, DTYPES), cycle(SQUARES), cycle(POOLINGS))],
    ),
)
def test_growth_scores_fit(compile_calls, capability, arithmetic, block, pooling):
    problem = aligned_problem(arithmetic, block)
    binaries = compile_calls(capability, arithmetic, [("growth_scores", (problem.x, problem.grad, block, pooling), {})])
    assert [binary.name for binary in binaries] == ["scores_kernel"]


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "arithmetic", "block"), [(80, "fp32", 1), (90, "bf16", 16)])
def test_the_repair_of_a_convolution_fits(compile_calls, capability, arithmetic, block):
    geometry = conv_cases.GEOMETRIES["3x3"]
    plan, leaves = conv_cases.problem(geometry, block, DTYPES[arithmetic])
    x, values, bias = (leaf.detach() for leaf in leaves)
    y = x.new_empty(len(x), plan.out_features, *x.shape[2:])
    passes = (x, values, bias, y, plan, geometry.window, False), (y, values, None, x, plan, geometry.window, True)
    binaries = compile_calls(capability, arithmetic, [("repair_convolution", each, {}) for each in passes])
    assert [binary.name for binary in binaries] == 2 * ["repair_kernel"]


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "arithmetic", "block"), [(80, "tf32", 1), (90, "tf32", 4), (90, "bf16", 64)])
@pytest.mark.parametrize(
    "sizes",
    [
        pytest.param((1, 1, 1), id="ones"),  # Triton turns an argument of 1 into a constant
        pytest.param((1100, 131, 77), id="ragged-and-shared-out"),
    ],
)
def test_awkward_sizes_compile(compile_calls, capability, arithmetic, block, sizes):
    problem = random_problem(*sizes, block, dtype=DTYPES[arithmetic])
    scores = "growth_scores", (problem.x, problem.grad, block, "avg"), {}
    calls = [*both_passes(problem, expands=False), *both_passes(problem, expands=True), scores]
    assert compile_calls(capability, arithmetic, calls)
