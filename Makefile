VENV ?= .venv
BIN := $(VENV)/bin
# The GPU targets take a PYTHON that is given as it is, and install nothing.
GPU_PYTHON := $(or $(PYTHON),$(BIN)/python)
GPU_INSTALL := $(if $(PYTHON),,$(VENV)/.dev)
DEVICE := cuda
PYTHON ?= python3
# uv is over twice as quick as pip, and keeps no second copy of each package. It does not read pip's settings.
UV := $(BIN)/uv pip install --quiet --system-certs --compile-bytecode --python $(BIN)/python
INSTALLER ?= uv
install_with_uv := $(UV)
install_with_pip := $(BIN)/python -m pip install --quiet --disable-pip-version-check
USERS_EXTRAS := atari,box2d,dmc,envpool,export,minigrid,mujoco,pettingzoo,ray,robotics,tune,video
# The tests start many processes, and without cached bytecode each would compile its imports anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run install test test-unit test-heavy test-slow test-lowest test-gpu lint docs bench bench-gpu

run: install
	$(BIN)/python run.py $(ARGS)

install: $(VENV)/.base

test: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m "not slow and not heavy" $(ARGS)

test-unit: $(VENV)/.dev
	$(BIN)/python -m pytest -q tests/unit $(ARGS)

test-heavy: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m "heavy and not slow" $(ARGS)

test-slow: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m slow $(ARGS)

# The quick tests with the lowest versions that setup.cfg allows, in an environment of their own.
test-lowest:
	$(MAKE) VENV=.venv-lowest .venv-lowest/.lowest
	$(MAKE) VENV=.venv-lowest --assume-old=.venv-lowest/.dev test

test-gpu: $(GPU_INSTALL)
	LIGHTNING_RL_TEST_DEVICE=$(DEVICE) $(GPU_PYTHON) -m pytest -q -n auto --maxprocesses 6 --dist worksteal -m gpu tests/gpu $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	$(BIN)/python -m tools.generate
	$(BIN)/python -m mkdocs build --strict

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks.speed $(ARGS)

bench-gpu: $(GPU_INSTALL)
	$(GPU_PYTHON) -m benchmarks.gpu --device $(DEVICE) $(ARGS)

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	@$(install_with_pip) -c constraints.txt uv

# A stamp per set of packages, so that they are installed again only when their lists change.
$(VENV)/.base: setup.cfg constraints.txt | $(BIN)/uv
	@echo "Installing into $(VENV). The first time, torch is a large download."
	@$(install_with_$(INSTALLER)) -c constraints.txt -e .
	@touch $@

$(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: setup.cfg constraints.txt | $(BIN)/uv
	@echo "Installing into $(VENV). The first time, torch is a large download."
	@$(install_with_$(INSTALLER)) -c constraints.txt -e ".[$*]"
	@touch $@ $(VENV)/.base

# The tools come first, since some would raise a version that users need not.
$(VENV)/.lowest: setup.cfg | $(BIN)/uv
	@$(UV) -c constraints.txt -e ".[dev]"
	@$(UV) --upgrade --resolution lowest-direct -e ".[$(USERS_EXTRAS)]"
	@touch $@
