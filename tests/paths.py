"""Runs a function on one path, and asserts that the path ran.

A path is "xla" or the name of a CUDA or CPU family.
"""

import os

import jax
import pytest

import jax_rrconv as rr
from jax_rrconv import _native
from jax_rrconv._spec import ForcedFamily

ON_GPU = jax.default_backend() == "gpu" and _native.cuda is not None

needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU and the CUDA build")
needs_cuda_build = pytest.mark.skipif(_native.cuda is None, reason="needs the CUDA build")

# The instruction sets that this processor has, best first. With a GPU, the suite runs there alone.
ON_CPU = jax.default_backend() == "cpu" and _native.cpu is not None
CPU_FAMILIES = _native.cpu.families() if ON_CPU else []
INSTRUCTION_SETS = list(dict.fromkeys(family.split("-")[1] for family in CPU_FAMILIES))
EVERY_SET = os.environ.get("RRCONV_EVERY_SET") == "1"

needs_cpu = pytest.mark.skipif(not ON_CPU, reason="needs the CPU build, and no GPU")


def cpu_paths(*methods, every_set=False):
    """Tests of what the instruction sets share run on the best one, unless asked otherwise."""
    names = INSTRUCTION_SETS if every_set or EVERY_SET else INSTRUCTION_SETS[:1]
    return [f"{method}-{name}" for method in methods for name in names]


# The paths that take every grouped, masked, pooled and int8 call; and all but the int8 ones.
GROUPED_PATHS = ("xla", "general", "gemm")
FLOAT_PATHS = (*GROUPED_PATHS, *cpu_paths("grouped"))
HALF_ONLY = ("banded", "wide")


def on_path(path, *values, name=""):
    """A pytest parameter set that starts with the path."""
    marks = () if path == "xla" else pytest.mark.cpu_kernels if path in CPU_FAMILIES else needs_gpu
    return pytest.param(path, *values, marks=marks, id=f"{path}-{name}".rstrip("-"))


def native(rows):
    """The parameter sets of `on_path` that run our kernels."""
    return [row for row in rows if row.values[0] != "xla"]


def skip_normalize_on(path):
    if path in HALF_ONLY:
        pytest.skip("normalize sums in float32, which this family does not have")


def implementation(path):
    return path if path in ("xla", None) else ForcedFamily(path)


def launch_counts():
    module = _native.cpu if ON_CPU else _native.cuda
    return module.launch_counts() if module else {}


def cuda_text(fn, *args):
    return jax.jit(fn).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def run_on(path, fn, *args, helpers=False, optimized=False):
    """The result of ``fn`` under jit. ``helpers`` allows other families beside the path's.

    The suite compiles with few optimisations. ``optimized`` gives those that users have.
    """
    fn = jax.jit(fn, compiler_options={"xla_backend_optimization_level": 3} if optimized else None)
    choices = rr.explain(fn.__wrapped__, *args)
    before = launch_counts()
    result = jax.block_until_ready(fn(*args))
    launched = {key for key, count in launch_counts().items() if count > before.get(key, 0)}

    kernels = {choice.kernel for choice in choices}
    if path == "xla":
        assert kernels and kernels <= {"xla:taps", "xla:conv", "xla:dot"}
        assert not launched
    else:
        prefix = "cpu:" if path in CPU_FAMILIES else "cuda:"
        assert prefix + path in kernels
        assert helpers or len(kernels) == 1
        assert launched == {(c.kernel.removeprefix(prefix), c.direction) for c in choices}
    return result


def compile_on(path, fn, *args, helpers=False):
    """Jits ``fn``, after a run on the path."""
    run_on(path, fn, *args, helpers=helpers)
    return jax.jit(fn)
