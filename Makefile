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
# For a GPU machine without a package index: its Python, and the large packages that it must have already.
GPU_PYTHON ?= 3.12
GPU_HAS ?= torch numpy scikit-learn transformers tokenizers
GPU_PLATFORMS := $(foreach tag,manylinux2014 manylinux_2_17 manylinux_2_27 manylinux_2_28,--platform $(tag)_x86_64)
GPU_INSTALL := $(GPU_VENV)/bin/python -m pip install --quiet --disable-pip-version-check \
	$(if $(wildcard wheels),--no-index --find-links wheels)
# Prints what gpu-check needs to build and to run, but for the packages given as arguments.
GPU_REQUIREMENTS := $(PYTHON) -c 'import re, sys, tomllib; \
	settings = tomllib.load(open("pyproject.toml", "rb")); extras = settings["project"]["optional-dependencies"]; \
	needs = settings["build-system"]["requires"] + settings["project"]["dependencies"] + extras["hub"]; \
	needs += [need for need in extras["dev"] if need.startswith("pytest")]; \
	print(*(need for need in needs if re.match(r"[\w.-]+", need)[0] not in sys.argv), sep="\n")'
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(shell find csrc)

.PHONY: run test test-all lint docs bench bench-quality gpu-check gpu-wheels setup clean

# Trains a dense and a sparse language model for half a minute each, and shows their losses against time.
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
	$(BENCH_VENV)/bin/python benchmarks/serving.py

# Loss against seconds, for the best dense and the best sparse model on your text. It takes hours, and resumes.
bench-quality: $(VENV)/.dev
	@test -n "$(CORPUS)" || { echo "Give the text: make bench-quality CORPUS=FILE_OR_FOLDER" >&2; exit 2; }
	$(BIN)/python benchmarks/lm_quality.py "$(CORPUS)" --retime

# On the PyTorch that $(PYTHON) has, which is likely the one that suits the machine's driver.
gpu-check: $(GPU_VENV)/.package
	$(GPU_VENV)/bin/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("PyTorch sees no GPU")'
	OMP_NUM_THREADS=1 REGROW_TEST_GPU=1 $(GPU_VENV)/bin/python -m pytest -n 8 tests/gpu
	$(GPU_VENV)/bin/python benchmarks/gpu_kernels.py

# Fills wheels/, from which gpu-check then installs instead of an index.
gpu-wheels:
	rm -rf wheels && mkdir wheels
	$(GPU_REQUIREMENTS) $(GPU_HAS) > wheels/requirements.txt
	$(PYTHON) -m pip download --quiet --disable-pip-version-check --requirement wheels/requirements.txt --dest wheels \
		--only-binary :all: --python-version $(GPU_PYTHON) $(GPU_PLATFORMS)

setup: $(VENV)/.package

clean:
	rm -rf $(VENV) $(GPU_VENV) $(BENCH_VENV) build wheels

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
	$(BENCH_INSTALL) --editable '.[hub,onnx]' matplotlib threadpoolctl pybind11 'setuptools>=70.1'
	-$(BENCH_INSTALL) openvino nncf
	-$(BENCH_INSTALL) sparselab==0.2.2
	-$(BENCH_INSTALL) --no-build-isolation sparseprop==0.1.14
	@touch $@

# It sees the packages of $(PYTHON), pip among them, even if that is a virtual environment too.
$(GPU_VENV)/.package: $(BUILD_INPUTS)
	$(PYTHON) -m venv --without-pip $(GPU_VENV)
	$(PYTHON) -c 'import sys; print(*sys.path[1:], sep="\n")' > $$(echo $(GPU_VENV)/lib/python*/site-packages)/outer.pth
	$(GPU_REQUIREMENTS) $(if $(wildcard wheels),$(GPU_HAS)) > $(GPU_VENV)/requirements.txt
	$(GPU_INSTALL) --requirement $(GPU_VENV)/requirements.txt
	$(GPU_INSTALL) --no-deps --no-build-isolation --editable . \
		--config-settings cmake.define.nanobind_DIR=$$($(GPU_VENV)/bin/python -m nanobind --cmake_dir)
	@touch $@
