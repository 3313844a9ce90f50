"""The C++ kernels: choosing a variant, threads, and the checks that guard memory."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from kernel_problems import assert_matches_dense, assert_same_bits_on_any_threads, random_problem
from torch.utils.dlpack import to_dlpack

from regrow import InputError
from regrow.sparse.kernels import Plan, backend_name, cpu, gpu, sparse_linear


def run_python(code):
    environment = {name: value for name, value in os.environ.items() if name != "REGROW_KERNELS"}
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def test_the_kernels_are_built_and_the_fastest_is_the_default(use_backend):
    use_backend("")
    expected = {"AVX512": "avx512", "AVX2": "avx2"}.get(torch.backends.cpu.get_cpu_capability(), "portable")
    assert expected in cpu.VARIANTS
    assert backend_name() == backend_name(torch.bfloat16) == backend_name(torch.float16) == cpu.VARIANTS[0]
    assert backend_name(torch.float64) == backend_name(device="meta") == "reference"


@pytest.mark.parametrize(("available", "name"), [(True, "triton"), (False, "reference")])
def test_a_gpu_gets_the_triton_kernels_if_they_can_run(monkeypatch, available, name):
    monkeypatch.setattr(gpu, "available", lambda: available)
    assert backend_name(torch.bfloat16, "cuda:1") == name
    assert backend_name(torch.float64, "cuda") == "reference"


def test_asking_for_a_variant_that_cannot_run_names_those_that_can(use_backend):
    use_backend("sve")
    with pytest.raises(InputError, match=r"REGROW_KERNELS is 'sve'.*portable, reference"):
        random_problem(4, 8, 8, 1).sparse()


def test_without_the_extension_layers_run_on_the_reference():
    code = """
import sys, torch
sys.modules["regrow.sparse.kernels._native"] = None
from regrow.sparse.kernels import Plan, backend_name, sparse_linear
y = sparse_linear(torch.tensor([2.0, 3.0]), torch.tensor([[[5.0]]]), None, Plan(torch.tensor([1]), 1, 2, 1))
print(backend_name(), y.item())
"""
    assert run_python(code) == ["reference", "15.0"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_kernels_use_the_threads_of_pytorchs_own_openmp():
    code = """
import os, re, torch
def runtimes():
    return set(re.findall(r"\\S*/lib[gi]?omp\\S*", open("/proc/self/maps").read()))
def threads():
    return len(os.listdir("/proc/self/task"))
before = runtimes()
from regrow.sparse.kernels import Plan, sparse_linear
torch.set_num_threads(1)
plan, x, values = Plan(torch.arange(512 * 512), 512, 512, 1), torch.ones(256, 512), torch.ones(512 * 512, 1, 1)
torch.set_num_threads(3)
at_first = threads()
sparse_linear(x, values, None, plan)
with_ours = threads()
torch.ones(1 << 20).exp()
print(runtimes() == before, with_ours - at_first, threads() - with_ours)
"""
    assert run_python(code) == ["True", "2", "0"]


@pytest.mark.parametrize(("block", "density"), [(1, 0.1), (1, 0.9), ((4, 1), 0.3), (4, 0.3), (16, 0.3), (64, 0.3)])
@pytest.mark.parametrize("rows", [2, 4, 70, 1100])
def test_the_bits_do_not_depend_on_the_thread_count(variant, block, density, rows):
    assert_same_bits_on_any_threads(random_problem(rows, 380, 630, block, density).sparse)


@pytest.mark.parametrize("block", [1, (4, 1), 4, 16])
@pytest.mark.parametrize("rows", [1, 7, 20])
def test_nor_do_those_of_filled_strips(variant, block, rows):
    assert_same_bits_on_any_threads(random_problem(rows, 752, 624, block, 0.9).sparse)


def test_a_pattern_is_compared_by_its_content():
    positions = torch.arange(1000, dtype=torch.int32)
    assert cpu.equal(positions, positions.clone())
    assert cpu.equal(positions, positions.long())
    assert cpu.equal(positions[::2], positions[::2].contiguous())
    assert not cpu.equal(positions, positions.clamp(max=998))
    assert not cpu.equal(positions, positions[:-1])


@pytest.mark.parametrize("changed", [0, 65_535, 65_536, 200_000, -1])
def test_a_change_is_found_in_any_threads_part_of_a_large_pattern(variant, changed):
    positions = torch.arange(300_001, dtype=torch.int32)
    other = positions.clone()
    other[changed] += 1

    def compare():
        answers = cpu.equal(positions, positions.clone()), cpu.equal(positions, other)
        assert answers == (True, False)
        return [torch.tensor(answers)]

    assert_same_bits_on_any_threads(compare)


def test_python_threads_can_share_a_new_plan(variant):
    problem = random_problem(200, 300, 300, 1)
    with ThreadPoolExecutor(3) as pool:
        for results in pool.map(lambda _: problem.sparse(), range(6)):
            assert_matches_dense(problem, results)


@pytest.mark.parametrize("positions", [[-1, 2], [2, 2], [3, 2], [0, 12]])
def test_a_bad_pattern_is_refused_before_any_kernel_runs(variant, positions):
    with pytest.raises(ValueError, match="sorted, distinct and inside"):
        sparse_linear(torch.ones(5, 4), torch.ones(2, 1, 1), None, Plan(torch.tensor(positions), 3, 4, 1))


@pytest.mark.parametrize(
    ("entry", "shapes"),
    [
        ("forward", [(5, 4), (2, 1, 1), (3,), (5, 3)]),
        ("backward", [(5, 3), (5, 4), (2, 1, 1), (5, 4), (2, 1, 1), (3,)]),
    ],
)
def test_each_array_must_have_the_right_size_dtype_and_layout(variant, entry, shapes):
    layer = cpu._native.Layer(to_dlpack(torch.tensor([1, 11])), 3, 4, (1, 1), variant)

    def call(tensors):
        getattr(layer, entry)(*map(to_dlpack, tensors), 1)

    good = [torch.ones(shape) for shape in shapes]
    call(good)
    for i, tensor in enumerate(good):
        strided = torch.ones(2 * tensor.numel())[::2]
        for bad in tensor[1:], tensor.flatten()[1:], tensor.half(), tensor.double(), strided:
            with pytest.raises((ValueError, TypeError)):
                call([*good[:i], bad, *good[i + 1 :]])
