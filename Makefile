# The GPU targets take a PYTHON that is given as it is, and install nothing.
GPU_PYTHON := $(or $(PYTHON),.venv/bin/python)
GPU_INSTALL := $(if $(PYTHON),,.venv/.dev)
DEVICE := cuda
PYTHON ?= python3
BIN := .venv/bin

.PHONY: run install test test-unit test-heavy test-slow test-gpu lint docs bench bench-gpu

run: install
	$(BIN)/python run.py $(ARGS)

install: .venv/.base

test: .venv/.dev
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m "not slow and not heavy" $(ARGS)

test-unit: .venv/.dev
	$(BIN)/python -m pytest -q tests/unit $(ARGS)

test-heavy: .venv/.dev
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m "heavy and not slow" $(ARGS)

test-slow: .venv/.dev
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m slow $(ARGS)

test-gpu: $(GPU_INSTALL)
	LIGHTNING_RL_TEST_DEVICE=$(DEVICE) $(GPU_PYTHON) -m pytest -q -n auto --maxprocesses 6 --dist worksteal -m gpu tests/gpu $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.dev
	$(BIN)/python -m tools.generate

bench: .venv/.bench
	$(BIN)/python -m benchmarks.speed $(ARGS)

bench-gpu: $(GPU_INSTALL)
	$(GPU_PYTHON) -m benchmarks.gpu --device $(DEVICE) $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

# A stamp per set of packages, so that they are installed again only when their lists change.
.venv/.base: setup.cfg constraints.txt | $(BIN)/python
	@echo "Installing into .venv. The first time, torch takes some minutes."
	@$(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt -e .
	@touch $@

.venv/.dev .venv/.bench: .venv/.%: setup.cfg constraints.txt | $(BIN)/python
	@echo "Installing into .venv. The first time, torch takes some minutes."
	@$(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt -e ".[$*]"
	@touch $@ .venv/.base
