PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PEERS ?= .venvs/peers
# The workers share the cores, so a thread that spins while it waits would take time from the others.
PARALLEL_PYTEST := OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=worksteal
export ORT_DISABLE_TELEMETRY := 1

.PHONY: demo demo-lidar test test-slow test-export test-cuda test-clients test-older-clients test-mmcv-lite test-versions test-pyinstaller lint bench docs

demo: $(VENV)/.demo
	$(BIN)/python examples/detect_coins.py

demo-lidar: $(VENV)/.demo
	$(BIN)/python examples/detect_cars.py

# Warming first keeps the workers from each compiling the same kernels.
test: lint $(VENV)/.openvino
	$(BIN)/mmops warm
	$(PARALLEL_PYTEST) --ignore=tests/cuda --ignore=tests/onnx -m "not slow"

test-slow: $(VENV)/.dev $(VENV)/.openvino
	$(PARALLEL_PYTEST) --ignore=tests/cuda -m slow

test-export: $(VENV)/.dev $(VENV)/.openvino
	$(PARALLEL_PYTEST) tests/onnx

# On the GPU if there is one, and else in the PTX emulator, which needs g++.
test-cuda: $(VENV)/.dev
	$(PARALLEL_PYTEST) tests/cuda

test-clients: test-mmcv-lite $(VENV)/.mmdet3d $(VENV)/.mmdeploy
	$(BIN)/pytest tests/clients

# MMRotate, MMOCR, MMAction2 and MMagic. They and their older MMDetection lie in a folder over the environment.
test-older-clients: $(VENV)/.dev $(VENV)/.clients .venvs/older-clients/.installed
	PYTHONPATH=$(CURDIR)/.venvs/older-clients $(BIN)/pytest tests/older_clients

# The oldest and the newest mmcv-lite, each in front of the one that MMDetection needs.
test-mmcv-lite: $(VENV)/.dev
	for version in 2.0.1 2.2.0; do \
	  folder=$(CURDIR)/.venvs/mmcv-lite-$$version; \
	  test -d $$folder || $(BIN)/python -m pip install --no-deps --target $$folder mmcv-lite==$$version || exit; \
	  PYTHONPATH=$$folder $(BIN)/pytest -k "not detector and not spawned" \
	    $(addprefix tests/compat/test_,against_mmcv.py copied_wrappers.py helpers.py install.py) || exit; \
	done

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

bench: $(VENV)/.bench $(VENV)/.transformers $(VENV)/.openvino $(PEERS)/.installed
	$(PEERS)/bin/python -m mmops bench $(ARGS)

docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# These three ask for old NumPy and for viewers that nothing here uses. The extra has what they import.
$(VENV)/.mmdet3d: $(VENV)/.dev $(VENV)/.clients
	$(BIN)/python -m pip install --no-deps mmdet3d==1.4.0 nuscenes-devkit==1.2.0 lyft-dataset-sdk==0.0.8
	touch $@

# It pins a protobuf that ONNX no longer takes.
$(VENV)/.mmdeploy: $(VENV)/.dev
	$(BIN)/python -m pip install aenum multiprocess prettytable
	$(BIN)/python -m pip install --no-deps mmdeploy==1.3.1
	touch $@

# In no extra, since one of its dependencies reports every import to its maker. It runs without that one.
$(VENV)/.openvino: | $(BIN)/python
	$(BIN)/python -m pip install --no-deps openvino
	touch $@

# An environment that also sees the first. MMDetection3D would use spconv if the tests could import it.
# Open3D needs libusb and libGL from the system.
$(PEERS)/.installed: | $(VENV)/.bench
	$(BIN)/python -m venv $(PEERS)
	$(BIN)/python -c "import site; print(f'import site; site.addsitedir({site.getsitepackages()[0]!r})')" \
		> "$$($(PEERS)/bin/python -c 'import site; print(site.getsitepackages()[0])')/first.pth"
	$(PEERS)/bin/python -m pip install spconv torch-quickfps open3d-cpu
	touch $@

.venvs/older-clients/.installed: tests/older_clients/requirements.txt | $(BIN)/python
	rm -rf $(@D)
	$(BIN)/python -m pip install --no-deps --no-compile --target $(@D) --requirement $<
	touch $@

# A stamp for each extra, so that pip runs again only when the dependencies change.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable ".[$*]"
	touch $@
