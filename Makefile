# Each target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
# More for pip to install there, such as jax==0.10.2.
REQUIREMENTS ?=
# ON, OFF, or AUTO: build the CUDA kernels if this machine has a GPU that can run them.
export RRCONV_CUDA ?= AUTO

BIN := $(VENV)/bin
JAX_EXTRA = $(shell $(PYTHON) tools/toolchain.py jax-extra)
NATIVE := $(shell find core cpu cuda ffi -type f ! -name '*.cmake')

# The build runs outside pip's isolation, whose ever-new folders would make it start from nothing.
# So this Makefile installs the build's requirements itself. jaxlib and nvcc go into a folder apart,
# since JAX needs other versions of them.
setting = $(shell $(PYTHON) -c "import tomllib; p = tomllib.load(open('pyproject.toml', 'rb')); $1")
BUILD_NEEDS = $(call setting,print(*map(repr, p['build-system']['requires'])))
export RRCONV_BUILD_PACKAGES := $(abspath $(VENV))/build-packages
INSTALL_APART := $(BIN)/python -m pip install --upgrade --target $(RRCONV_BUILD_PACKAGES)
export PATH := $(abspath $(BIN)):$(PATH)
INSTALL := $(BIN)/python -m pip install --no-build-isolation
# Files that record what is done: the build, and the installation of an extra.
BUILT := $(VENV)/built-cuda-$(RRCONV_CUDA)
with = $(BUILT) $(1:%=$(VENV)/extra-%)

.PHONY: build demo example test test-all test-arm sanitize sanitize-cuda benchmark dist wheel \
  reference lint format clean

build: $(BUILT)

demo: $(call with,demo)
	$(BIN)/python examples/smooth_superpixels.py

example: $(call with,examples)
	$(BIN)/python -m examples.$(NAME) $(ARGS)

test test-all: $(call with,test)
	$(BIN)/python -m pytest -q -n auto --maxprocesses 16 --dist worksteal $(ARGS)
test-all: export RRCONV_EXHAUSTIVE = 1

# The CPU kernels for 64-bit Arm, in an emulator. Debian has both tools, in the packages
# g++-aarch64-linux-gnu and qemu-user.
ARM_CXX ?= aarch64-linux-gnu-g++
test-arm:
	mkdir -p build
	$(ARM_CXX) -std=c++17 -O2 -static -ffp-contract=fast -fopenmp-simd -I. -DRRCONV_ISA=baseline \
	  -DRRCONV_VECTOR_BYTES=16 $(wildcard core/*.cc cpu/*.cc cpu/*/*.cc tests/native/*.cc) -o build/test-arm
	qemu-aarch64 build/test-arm $(ARGS)

# The CPU kernels' tests on every instruction set, under AddressSanitizer and UBSan. It needs Linux
# and GCC, and keeps its own environment and build.
sanitize:
	RRCONV_SANITIZE=ON SKBUILD_BUILD_DIR=build/sanitize \
	  $(MAKE) VENV=$(VENV)-sanitize RRCONV_CUDA=OFF build $(VENV)-sanitize/extra-test
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0 RRCONV_EXHAUSTIVE=1 RRCONV_REQUIRE=cpu-build JAX_PLATFORMS=cpu \
	  $(VENV)-sanitize/bin/python -m pytest -q -n auto --capture=sys -m cpu_kernels $(ARGS)

# Every CUDA family under each tool of compute-sanitizer. The platform allocator has no pool, so each
# buffer gets exactly its size. XLA probes the driver with calls that fail, which are not reported.
# pytest-xdist's workers do not start under the sanitizer, so `split` deals out the tests.
SANITIZER ?= compute-sanitizer
SANITIZER_TOOLS ?= memcheck racecheck synccheck initcheck
sanitize-cuda: export RRCONV_EXHAUSTIVE = 1
sanitize-cuda: $(call with,test)
	mkdir -p build && rm -f build/sanitize-cuda-*
	RRCONV_REQUIRE=gpu $(BIN)/python -m pytest -q --co tests/kernels/test_memory.py $(ARGS) \
	  > build/collected
	grep :: build/collected | split -e -n r/$$(nproc) - build/sanitize-cuda-
	set -e; for tool in $(SANITIZER_TOOLS); do \
	  ls build/sanitize-cuda-* | XLA_PYTHON_CLIENT_ALLOCATOR=platform RRCONV_REQUIRE=gpu \
	    xargs -P 0 -I % $(SANITIZER) --tool $$tool --error-exitcode 1 --report-api-errors no \
	    --show-backtrace device --target-processes application-only $(BIN)/python -m pytest -q @%; \
	done

benchmark: $(BUILT)
	$(BIN)/python -m benchmarks $(ARGS)

# An sdist, and a wheel from the build that is already there.
DIST ?= dist
dist: $(BUILT)
	$(BIN)/python -m pip install build
	$(BIN)/python -m build --no-isolation --skip-dependency-check --sdist --wheel --outdir $(DIST)

# A wheel for every supported GPU, and for every Linux whose C library is as new as this machine's.
# The release workflow builds the same in an older one.
wheel: export RRCONV_CUDA = ON
wheel: $(VENV)/build-tools
	$(BIN)/python -m pip install auditwheel build patchelf
	rm -rf build/wheel
	CUDAARCHS='$(call setting,print(p['tool']['cibuildwheel']['overrides'][0]['environment']['CUDAARCHS']))' \
	  RRCONV_BUILD_PACKAGES= $(BIN)/python -m build --outdir build/wheel
	$(BIN)/auditwheel repair --wheel-dir $(DIST) build/wheel/*.whl

reference: $(call with,flax)
	$(BIN)/python docs/write_reference.py

lint: $(call with,test lint)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(NATIVE) tests/native/*
	$(BIN)/mypy

format: $(call with,lint)
	$(BIN)/ruff format
	$(BIN)/ruff check --fix
	$(BIN)/clang-format -i $(NATIVE) tests/native/*

clean:
	rm -rf $(VENV) $(VENV)-sanitize build

$(VENV)/build-tools: pyproject.toml
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install cmake ninja $(filter-out 'jaxlib%,$(BUILD_NEEDS))
	$(INSTALL_APART) --no-deps $(filter 'jaxlib%,$(BUILD_NEEDS))
	touch $@

$(VENV)/nvcc-$(RRCONV_CUDA): $(VENV)/build-tools tools/toolchain.py
	$(PYTHON) tools/toolchain.py requirements > $@.txt
	test ! -s $@.txt || $(INSTALL_APART) -r $@.txt
	touch $@

$(BUILT): $(VENV)/nvcc-$(RRCONV_CUDA) CMakeLists.txt cpu/module.cmake $(NATIVE)
	$(INSTALL) -e '.$(JAX_EXTRA:%=[%])' $(REQUIREMENTS)
	rm -f $(VENV)/built-*
	touch $@

$(VENV)/extra-%: pyproject.toml | $(BUILT)
	$(INSTALL) -e '.[$*]' $(REQUIREMENTS)
	touch $@
