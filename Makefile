PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The workers share the cores, so a thread that spins while it waits would take time from the others.
PARALLEL_PYTEST := OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal

.PHONY: demo demo-lidar test test-slow test-cuda test-clients test-versions test-pyinstaller lint bench docs

demo: $(VENV)/.demo
	$(BIN)/python examples/detect_coins.py

demo-lidar: $(VENV)/.demo
	$(BIN)/python examples/detect_cars.py

# Warming first keeps the workers from each compiling the same kernels.
test: lint
	$(BIN)/mmops warm
	$(PARALLEL_PYTEST) --ignore=tests/cuda -m "not slow"

test-slow: $(VENV)/.dev
	$(PARALLEL_PYTEST) --ignore=tests/cuda -m slow

# On the GPU if there is one, and else in the PTX emulator, which needs g++.
test-cuda: $(VENV)/.dev
	$(PARALLEL_PYTEST) tests/cuda

test-clients: $(VENV)/.mmdet3d
	$(BIN)/pytest tests/clients

# It needs python3.10, python3.12 and python3.13 on the PATH, and keeps an environment for each in .venvs/.
test-versions:
	$(PYTHON) scripts/version_matrix.py

test-pyinstaller:
	$(PYTHON) -m venv .venvs/pyinstaller
	.venvs/pyinstaller/bin/python -m pip install pyinstaller .
	.venvs/pyinstaller/bin/python scripts/check_pyinstaller.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench
	$(BIN)/mmops bench

docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# These three ask for old NumPy and for viewers that nothing here uses. The extra has what they import.
$(VENV)/.mmdet3d: $(VENV)/.dev $(VENV)/.clients
	$(BIN)/python -m pip install --no-deps mmdet3d==1.4.0 nuscenes-devkit==1.2.0 lyft-dataset-sdk==0.0.8
	touch $@

# A stamp for each extra, so that pip runs again only when the dependencies change.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable ".[$*]"
	touch $@
