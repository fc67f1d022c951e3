name: test

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

defaults:
  run:
    shell: bash

env:
  PIP_NO_CACHE_DIR: "1" # Torch's CUDA wheels would fill a hosted runner's disk twice.

jobs:
  suite:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make test
      - run: make test-slow
      - run: make test-export
      - run: make test-cuda # In the PTX emulator.

  versions:
    name: ${{ matrix.row }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { row: torch2.5, python: "3.10" }
          - { row: torch2.8, python: "3.13" }
          - { row: newest, python: "3.12" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python scripts/version_matrix.py ${{ matrix.row }}

  platforms:
    name: ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04-arm, macos-latest, windows-latest]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install --editable ".[bench,demo]" pytest
      - run: mmops info
      - run: mmops check cpu
      - run: mmops check reference --device cpu
        if: ${{ !cancelled() }}
      - run: python -m pytest tests/core tests/ops tests/layout tests/cli
        if: ${{ !cancelled() }}

  # It needs a runner with the label `gpu`, and the repository variable GPU_RUNNER set to `true`.
  # A pull request never runs here, since that would run a stranger's code on the runner.
  gpu:
    if: ${{ vars.GPU_RUNNER == 'true' && github.event_name != 'pull_request' }}
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make lint
      - run: .venv/bin/mmops info
      # Unlike the tests, which would skip, this fails where torch finds no GPU.
      - run: .venv/bin/mmops check cuda --device cuda
      - run: make test-cuda
      - run: .venv/bin/pytest tests/parallel
      - run: .venv/bin/mmops bench --device cuda --json bench.json
      - uses: actions/upload-artifact@v4
        with:
          name: bench-cuda
          path: bench.json
