# Needs Python 3.11 or newer and a C++17 compiler. Everything else is installed into .venv on first use.

PYTHON ?= python3
PYTEST_ARGS ?= -n auto --maxprocesses 4 --dist loadfile

VENV := .venv
GPU_VENV := .venv-gpu
BENCH_VENV := .venv-bench
BIN := $(VENV)/bin
PIP := -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
INSTALL := $(BIN)/python $(PIP)
# SparseProp's setup.py runs whichever pip and python3 are on the PATH.
BENCH_INSTALL := PATH="$(CURDIR)/$(BENCH_VENV)/bin:$$PATH" $(BENCH_VENV)/bin/python $(PIP)
TORCH := $(shell grep '^torch==' constraints.txt)
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(shell find csrc)

.PHONY: run test test-all lint docs bench gpu-check setup clean

# Trains a sparse language model for about a minute, beside the dense one.
run: $(VENV)/.package
	$(BIN)/python benchmarks/first_run.py

# One thread for each test process, so that they do not fight over the cores.
test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -m 'not slow' $(PYTEST_ARGS)

test-all: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest $(PYTEST_ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.package
	$(BIN)/python -m regrow.cli.reference > $(VENV)/config-reference.md
	mv $(VENV)/config-reference.md docs/

bench: $(BENCH_VENV)/.package
	$(BENCH_VENV)/bin/python benchmarks/peers.py

# On the PyTorch that $(PYTHON) has, which is likely the one that suits the machine's driver.
gpu-check: $(GPU_VENV)/.package
	$(GPU_VENV)/bin/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("PyTorch sees no GPU")'
	OMP_NUM_THREADS=1 REGROW_TEST_GPU=1 $(GPU_VENV)/bin/python -m pytest -n 8 tests/gpu
	$(GPU_VENV)/bin/python benchmarks/gpu_kernels.py

setup: $(VENV)/.package

clean:
	rm -rf $(VENV) $(GPU_VENV) $(BENCH_VENV) build

# PyTorch goes in first and on its own, so that no other package's range decides which build is fetched.
$(VENV)/.torch: constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("regrow needs Python 3.11 or newer: make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(INSTALL) $(TORCH)
	@touch $@

# Installing the package compiles its kernels.
$(VENV)/.package: $(VENV)/.torch $(BUILD_INPUTS)
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.dev: $(VENV)/.torch $(BUILD_INPUTS)
	$(INSTALL) --editable '.[dev]'
	@touch $@ $(VENV)/.package

# A peer that does not build here is reported as missing.
$(BENCH_VENV)/.package: constraints.txt $(BUILD_INPUTS)
	$(PYTHON) -m venv $(BENCH_VENV)
	$(BENCH_INSTALL) $(TORCH)
	$(BENCH_INSTALL) --editable . matplotlib threadpoolctl pybind11 'setuptools>=70.1'
	-$(BENCH_INSTALL) sparselab==0.2.2
	-$(BENCH_INSTALL) --no-build-isolation sparseprop==0.1.14
	@touch $@

$(GPU_VENV)/.package: $(BUILD_INPUTS)
	$(PYTHON) -m venv $(GPU_VENV)
	$(PYTHON) -c 'import pathlib, torch; print(pathlib.Path(torch.__file__).parents[1])' \
		> $$(echo $(GPU_VENV)/lib/python*/site-packages)/torch.pth
	$(GPU_VENV)/bin/python -m pip install --quiet --editable '.[hub]' pytest pytest-timeout pytest-xdist
	@touch $@
