"""Runs a function on one path, and asserts that the path ran.

A path is "xla" or the name of a CUDA or CPU family.
"""

import jax
import pytest

import jax_rrconv as rr
from jax_rrconv._src.backends import native
from jax_rrconv._src.core.spec import ForcedFamily
from jax_rrconv._src.lowering import plan
from tests.support.sampling import EXHAUSTIVE

ON_GPU = jax.default_backend() == "gpu" and native.cuda is not None

needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU and the CUDA build")
# The wide family needs code for sm_90a, and on a GPU that GPU must be a Hopper.
HAS_WIDE = native.cuda is not None and any(gpu.facts()[-1] for gpu in native.cuda.known_gpus())
RUNS_WIDE = ON_GPU and native.find_device("cuda").gpu.facts()[-1]

needs_hopper = pytest.mark.skipif(not RUNS_WIDE, reason="needs a Hopper GPU and a build for it")
needs_cuda_build = pytest.mark.skipif(native.cuda is None, reason="needs the CUDA build")

# The instruction sets that this processor has, best first. With a GPU, the suite runs there alone.
ON_CPU = jax.default_backend() == "cpu" and native.cpu is not None
CPU_FAMILIES = native.cpu.families() if ON_CPU else []
INSTRUCTION_SETS = list(dict.fromkeys(family.split("-")[1] for family in CPU_FAMILIES))

needs_cpu = pytest.mark.skipif(not ON_CPU, reason="needs the CPU build, and no GPU")


def cpu_paths(*methods, every_set=False):
    """Tests of what the instruction sets share run on the best one, unless asked otherwise."""
    names = INSTRUCTION_SETS if every_set or EXHAUSTIVE else INSTRUCTION_SETS[:1]
    return [f"{method}-{name}" for method in methods for name in names]


# The paths that take every grouped, masked, pooled and int8 call; and all but the int8 ones.
GROUPED_PATHS = ("xla", "general", "gemm")
FLOAT_PATHS = (*GROUPED_PATHS, *cpu_paths("grouped"))
HALF_ONLY = ("toeplitz", "banded", "stem", "wide")

OPTIMIZED = {"xla_backend_optimization_level": 3}


def is_cpu(path):
    return path.rpartition("-")[2] in INSTRUCTION_SETS


def on_path(path, *values, name=""):
    """A pytest parameter set that starts with the path."""
    gpu = needs_hopper if path == "wide" else needs_gpu
    marks = () if path == "xla" else pytest.mark.cpu_kernels if is_cpu(path) else gpu
    return pytest.param(path, *values, marks=marks, id=f"{path}-{name}".rstrip("-"))


def native_rows(rows):
    """The parameter sets of `on_path` that run our kernels."""
    return [row for row in rows if row.values[0] != "xla"]


def skip_normalize_on(path):
    if path in HALF_ONLY:
        pytest.skip("a divisor of weights needs float32 sums, which this family does not have")


def implementation(path):
    return path if path in ("xla", None) else ForcedFamily(path)


def prefer(monkeypatch, *names):
    """Puts the offers with these names first, whatever they cost."""
    rank = plan._rank
    monkeypatch.setattr(plan, "_rank", lambda offer: (offer.name not in names, rank(offer)))


def launch_counts():
    module = native.cpu if ON_CPU else native.cuda
    return module.launch_counts() if module else {}


def cuda_text(fn, *args):
    return jax.jit(fn).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def _compile_and_run(path, fn, args, helpers, optimized=False):
    fn = jax.jit(fn, compiler_options=OPTIMIZED if optimized else None)
    before = launch_counts()
    result = jax.block_until_ready(fn(*args))
    choices = rr.explain(fn.__wrapped__ if optimized else fn, *args)
    launched = {key for key, count in launch_counts().items() if count > before.get(key, 0)}

    kernels = {choice.kernel for choice in choices}
    if path == "xla":
        assert kernels and kernels <= {"xla:taps", "xla:conv", "xla:dot"}
        assert not launched
    else:
        prefix = "cpu:" if ON_CPU else "cuda:"
        assert prefix + path in kernels
        assert helpers or len(kernels) == 1
        assert launched == {(c.kernel.removeprefix(prefix), c.direction) for c in choices}
    return fn, result


def run_on(path, fn, *args, helpers=False, optimized=False):
    """The result of ``fn`` under jit. ``helpers`` allows other families beside the path's.

    The suite compiles with few optimisations. ``optimized`` gives those that users have, for
    tests that run long or depend on how XLA rounds.
    """
    return _compile_and_run(path, fn, args, helpers, optimized)[1]


def compile_on(path, fn, *args, helpers=False, optimized=False):
    """Jits ``fn``, after a run on the path."""
    return _compile_and_run(path, fn, args, helpers, optimized)[0]
