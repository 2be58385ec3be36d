import os

import pytest

from tests.support.sampling import EXHAUSTIVE, pytest_collection_modifyitems  # noqa: F401

# Test workers share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# The suite compiles thousands of tiny programs, and already has a worker on each core.
os.environ.setdefault(
    "XLA_FLAGS",
    f"--xla_backend_optimization_level={int(EXHAUSTIVE)} --xla_cpu_parallel_codegen_split_count=1 "
    "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false",
)

import jax

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")
pytest.register_assert_rewrite(
    "tests.support.meshes", "tests.support.paths", "tests.support.tolerance"
)


def pytest_sessionstart():
    from jax_rrconv._src.backends import native

    required = os.environ.get("RRCONV_REQUIRE", "")
    if required in ("cuda-build", "gpu") and native.cuda is None:
        raise pytest.UsageError(f"RRCONV_REQUIRE={required}: {native.unavailable_reason}")
    if required in ("cpu-build", "cuda-build") and native.cpu is None:
        raise pytest.UsageError(f"RRCONV_REQUIRE={required}: {native.cpu_unavailable_reason}")
    if required == "gpu" and jax.default_backend() != "gpu":
        raise pytest.UsageError("RRCONV_REQUIRE=gpu, but JAX finds no GPU")
