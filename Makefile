# Each target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
# More for pip to install there, such as jax==0.10.2.
REQUIREMENTS ?=
# ON, OFF, or AUTO: build the CUDA kernels if this machine has both nvcc and an NVIDIA GPU.
export RRCONV_CUDA ?= AUTO

BIN := $(VENV)/bin
# JAX's own GPU support, in the newest CUDA version that the driver runs.
DRIVER_CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: \([0-9]*\).*/\1/p')
JAX_EXTRA := $(if $(DRIVER_CUDA),$(if $(filter 12,$(DRIVER_CUDA)),cuda12,cuda13))
INSTALLED := $(VENV)/installed-cuda-$(RRCONV_CUDA)
NATIVE := $(shell find core cpu cuda ffi -type f ! -name '*.cmake')

.PHONY: demo test sanitize sanitize-cuda benchmark reference lint format clean

demo: $(INSTALLED)
	$(BIN)/python examples/smooth_superpixels.py

test: $(INSTALLED)
	$(BIN)/python -m pytest -q -n auto --maxprocesses 16 $(ARGS)

# The CPU kernels' tests on every instruction set, under AddressSanitizer and UBSan. It needs Linux
# and GCC, and keeps its own environment and build.
sanitize:
	RRCONV_SANITIZE=ON SKBUILD_BUILD_DIR=build/sanitize \
	  $(MAKE) VENV=$(VENV)-sanitize RRCONV_CUDA=OFF $(VENV)-sanitize/installed-cuda-OFF
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0 RRCONV_EVERY_SET=1 RRCONV_REQUIRE=cpu-build JAX_PLATFORMS=cpu \
	  $(VENV)-sanitize/bin/python -m pytest -q -n auto --capture=sys -m cpu_kernels $(ARGS)

# Every CUDA family under each tool of compute-sanitizer. The platform allocator has no pool, so each
# buffer gets exactly its size. XLA probes the driver with calls that fail, which are not reported.
# pytest-xdist's workers do not start under the sanitizer, so `split` deals out the tests.
SANITIZER ?= compute-sanitizer
SANITIZER_TOOLS ?= memcheck racecheck synccheck initcheck
sanitize-cuda: $(INSTALLED)
	mkdir -p build && rm -f build/sanitize-cuda-*
	RRCONV_REQUIRE=gpu $(BIN)/python -m pytest -q --co tests/test_memory.py $(ARGS) > build/collected
	grep :: build/collected | split -e -n r/$$(nproc) - build/sanitize-cuda-
	set -e; for tool in $(SANITIZER_TOOLS); do \
	  ls build/sanitize-cuda-* | XLA_PYTHON_CLIENT_ALLOCATOR=platform RRCONV_REQUIRE=gpu \
	    xargs -P 0 -I % $(SANITIZER) --tool $$tool --error-exitcode 1 --report-api-errors no \
	    --show-backtrace device --target-processes application-only $(BIN)/python -m pytest -q @%; \
	done

benchmark: $(INSTALLED)
	$(BIN)/python -m benchmarks $(ARGS)

reference: $(INSTALLED)
	$(BIN)/python docs/write_reference.py

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/mypy

format: $(INSTALLED)
	$(BIN)/ruff format
	$(BIN)/ruff check --fix
	$(BIN)/clang-format -i $(NATIVE)

clean:
	rm -rf $(VENV) $(VENV)-sanitize build

$(INSTALLED): pyproject.toml CMakeLists.txt cpu/module.cmake $(NATIVE)
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -e '.[test,lint$(JAX_EXTRA:%=,%)]' $(REQUIREMENTS)
	rm -f $(VENV)/installed-*
	touch $@
