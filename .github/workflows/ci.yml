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
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        python: ["3.10", "3.13"]
        torch: ["2.11.0", "2.13.0"]
    env:
      # Simulated GPUs need the CPU build of torch. Set the repository variable TORCH_CPU_INDEX to the index URL that
      # PyTorch's install page gives for "CPU". Without it, pip takes the CUDA build, and the CUDA tests skip.
      TORCH: torch==${{ matrix.torch }} ${{ vars.TORCH_CPU_INDEX && format('--index-url {0}', vars.TORCH_CPU_INDEX) || '' }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
      - run: scripts/test --long -q -rs --junitxml=reports/junit.xml
      - name: Lint, build the manual, and hit a run with faults
        if: matrix.python == '3.13' && matrix.torch == '2.13.0'
        run: |
          source .venv/bin/activate
          ruff check .
          ruff format --check .
          mypy
          mkdocs build --strict
          python -m scripts.faults --faults 24 --per-run 3 --launches 4
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: junit-python${{ matrix.python }}-torch${{ matrix.torch }}
          path: reports/

  gpus:
    # Set the repository variable GPU_RUNNER to true once there is such a runner, with 8 GPUs.
    # Use it only in a private repository. This condition is no protection, because a pull request can edit it.
    if: vars.GPU_RUNNER == 'true' && github.event_name != 'pull_request'
    runs-on: [self-hosted, linux]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: scripts/test -q -rs --long -m "gpus or slots" --require-gpus --junitxml=reports/junit.xml
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: junit-gpus
          path: reports/
