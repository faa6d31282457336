# The linters and the tests, on each pull request. .ci/run has the slower checks besides.
name: Checks

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: sudo apt-get update && sudo apt-get install --yes graphviz
      - run: make lint
      - name: Install PyTorch's CPU build
        run: pipx run uv pip install --python .venv/bin/python --torch-backend cpu --group torch
      - run: make test
        env:
          PLAIT_EXPECTED_SKIPS: needs free threading|needs public data|needs the model hub|needs root
