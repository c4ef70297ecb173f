name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  cpu:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        python: ["3.10", "3.13"]
        torch: ["2.11.0", "2.13.0"]
    env:
      TORCH: torch==${{ matrix.torch }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
      - run: scripts/test --long -q -rs --junitxml=reports/junit.xml
      - name: Lint, and hit a run with faults
        if: matrix.python == '3.13' && matrix.torch == '2.13.0'
        run: |
          source .venv/bin/activate
          ruff check .
          ruff format --check .
          mypy
          python -m scripts.faults --faults 8 --launches 10
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: junit-python${{ matrix.python }}-torch${{ matrix.torch }}
          path: reports/

  gpus:
    # Set the repository variable GPU_RUNNER to true once there is such a runner, with 8 GPUs.
    # Pull requests stay off it, since they would run a stranger's code on your machine.
    if: vars.GPU_RUNNER == 'true' && github.event_name != 'pull_request'
    runs-on: [self-hosted, linux]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: scripts/test -q -rs -k "cuda or mnist_on_8_slots" --require-gpus --junitxml=reports/junit.xml
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: junit-gpus
          path: reports/
