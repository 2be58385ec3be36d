name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", requirements: jax==0.10.2 }
          - { python: "3.12", requirements: "" }
    env:
      RRCONV_REQUIRE: cpu-build
      REQUIREMENTS: ${{ matrix.requirements }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: make lint
        if: matrix.python == '3.12'
      - run: make test

  # Wheels for Linux with the CPU and CUDA kernels. That of Python 3.12 serves later versions too.
  wheels:
    runs-on: ubuntu-22.04
    container: nvidia/cuda:13.0.0-devel-ubuntu22.04
    strategy:
      matrix:
        python: ["3.11", "3.12"]
    env:
      RRCONV_CUDA: "ON"
      CUDAARCHS: 80-real;89-real;90-real;100-real;120
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
      - run: uv build --python ${{ matrix.python }}
      - name: Import the wheel without a driver
        working-directory: dist
        run: >
          uv run --no-project --python ${{ matrix.python }} --with ./*.whl
          python -c 'import jax_rrconv._cuda_kernels'
      - uses: actions/upload-artifact@v4
        with:
          name: python-${{ matrix.python }}
          path: dist/
