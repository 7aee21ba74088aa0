name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - run: make test test-long wheel

  oldest-versions:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: |
          echo "transformers==5.17.0" > "$RUNNER_TEMP/oldest.txt"
          PIP_CONSTRAINT="$RUNNER_TEMP/oldest.txt" make quick TORCH=torch==2.11.0

  # The rest of the suite needs Linux: DeepSpeed, signals, control groups and network namespaces.
  other-systems:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - run: python -m pip install ".[gguf,dev]"
      - run: python -m pytest -m "not slow and not sweep and not hub" tests/engine tests/kernels tests/optim
      - name: The Trainer and every command
        run: python -m pytest tests/systems/tour.py
      - name: The same on MPS
        if: runner.os == 'macOS'
        continue-on-error: true # A hosted runner is a virtual machine, whose GPU may be unusable.
        env:
          STOKER_TEST_DEVICE: mps
        run: python -m pytest tests/systems/tour.py
