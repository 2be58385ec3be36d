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
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: make lint
        if: matrix.python == '3.12'
      - run: make test

  arm:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v6
      - run: sudo apt-get update && sudo apt-get install --yes g++-aarch64-linux-gnu qemu-user
      - run: make test-arm
