import os

# Test workers share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# The suite compiles thousands of tiny programs.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=1 --xla_gpu_autotune_level=0 "
    "--xla_gpu_enable_triton_gemm=false",
)

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")
pytest.register_assert_rewrite("tests.paths", "tests.tolerance")


def pytest_sessionstart():
    from jax_rrconv import _native

    required = os.environ.get("RRCONV_REQUIRE", "")
    if required in ("cuda-build", "gpu") and _native.cuda is None:
        raise pytest.UsageError(f"RRCONV_REQUIRE={required}: {_native.unavailable_reason}")
    if required in ("cpu-build", "cuda-build") and _native.cpu is None:
        raise pytest.UsageError(f"RRCONV_REQUIRE={required}: {_native.cpu_unavailable_reason}")
    if required == "gpu" and jax.default_backend() != "gpu":
        raise pytest.UsageError("RRCONV_REQUIRE=gpu, but JAX finds no GPU")
