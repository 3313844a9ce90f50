# Needs Python 3.11 or newer and a C++17 compiler. Everything else is installed into .venv on first use.

PYTHON ?= python3
PYTEST_ARGS ?= -n auto --maxprocesses 4

VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(shell find csrc)

.PHONY: run test lint docs setup clean

# Trains a sparse language model for about a minute, beside the dense one.
run: $(VENV)/.package
	$(BIN)/python benchmarks/first_run.py

# One thread for each test process, so that they do not fight over the cores.
test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest $(PYTEST_ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.package
	$(BIN)/python -m regrow.cli.reference > $(VENV)/config-reference.md
	mv $(VENV)/config-reference.md docs/

setup: $(VENV)/.package

clean:
	rm -rf $(VENV) build

# PyTorch goes in first and on its own, so that no other package's range decides which build is fetched.
$(VENV)/.torch: constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("regrow needs Python 3.11 or newer: make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(INSTALL) $(shell grep '^torch==' constraints.txt)
	@touch $@

# Installing the package compiles its kernels.
$(VENV)/.package: $(VENV)/.torch $(BUILD_INPUTS)
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.dev: $(VENV)/.torch $(BUILD_INPUTS)
	$(INSTALL) --editable '.[dev]'
	@touch $@ $(VENV)/.package
