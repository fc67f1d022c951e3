PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-clients lint bench docs

demo: $(VENV)/.demo
	$(BIN)/python examples/detect_coins.py

# The workers share the cores, so a thread that spins while it waits would take time from the others.
test: lint
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal

test-clients: $(VENV)/.mmdet3d
	$(BIN)/pytest tests/clients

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
