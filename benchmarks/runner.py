"""Compiles a workload for each contender, checks the answers and times them."""

import concurrent.futures
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.contenders import BATCH_AXES, CONTENDERS, move_channels, ours, reference
from benchmarks.timing import Timing, measure
from benchmarks.workloads import Inputs, Workload

Forward = Callable[[Inputs], jax.Array]
Mode = Callable[[Forward, Inputs, jax.Array], list[jax.Array]]
Row = dict[str, list[Timing]]  # for each contender: the forward pass, and the training step

# The reference is not timed, so XLA need not search for its fastest form.
_UNTUNED = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


def forward_pass(forward: Forward, inputs: Inputs, dy: jax.Array) -> list[jax.Array]:
    y = forward(inputs)
    if inputs.mlp is not None:
        widen, narrow = inputs.mlp
        y = inputs.x + jax.nn.gelu(jax.nn.standardize(y) @ widen) @ narrow
    return jax.tree.leaves(y)


def training_step(forward: Forward, inputs: Inputs, dy: jax.Array) -> list[jax.Array]:
    model = lambda values: forward_pass(forward, values._replace(regions=inputs.regions), dy)
    y, pull = jax.vjp(model, inputs._replace(regions=None))
    (grads,) = pull(jax.tree.leaves(dy))
    # The results that have a batch axis come first.
    return jax.tree.leaves([y, grads.x, grads.residual, grads.kernel, grads.bias, grads.mlp])


def by_example(mode: Mode, forward: Forward, inputs: Inputs, dy: jax.Array) -> list[jax.Array]:
    return jax.vmap(partial(mode, forward), (BATCH_AXES, 0))(inputs, dy)


def make_operands(workload: Workload) -> tuple[Inputs, jax.Array]:
    inputs = workload.inputs()
    y = jax.eval_shape(partial(ours, workload), inputs)
    normal = lambda part: jax.random.normal(jax.random.key(1), part.shape).astype(part.dtype)
    return inputs, jax.tree.map(normal, y)


def modes(workload: Workload) -> list[Mode]:
    return [forward_pass] if workload.is_quantized else [forward_pass, training_step]


def reference_step(workload: Workload, inputs: Inputs, dy: jax.Array) -> list[jax.Array]:
    widen = lambda a: a.astype(jnp.float32) if jnp.issubdtype(a.dtype, jnp.floating) else a
    return modes(workload)[-1](partial(reference, workload), *jax.tree.map(widen, (inputs, dy)))


@jax.jit
def errors(result: jax.Array, wanted: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The largest error over the largest value, and the same for root mean squares."""
    wanted = wanted.astype(jnp.float32)
    error = result.astype(jnp.float32) - wanted
    tiny = jnp.finfo(jnp.float32).tiny  # a pool's kernel has no gradient
    return abs(error).max() / (abs(wanted).max() + tiny), jnp.sqrt(
        (error**2).sum() / ((wanted**2).sum() + tiny)
    )


def find_fault(workload: Workload, rival: bool, results: list[Any], wanted: list[Any]) -> str:
    # Only depthwise float32 never uses TF32. Rivals round their partial sums, and a block rounds
    # after each layer.
    accurate = workload.dtype in ("float32", "float64") and workload.groups is None
    limit = 0 if workload.is_quantized else 1e-4 if accurate else 1e-2
    limit += 3e-2 * (rival or workload.block)
    for i, pair in enumerate(zip(results, wanted, strict=False)):
        largest, typical = errors(*pair)
        # Rounding moves a few values across a kink, where the gradient jumps.
        kinked = i > 0 and workload.activation in ("relu", "relu6", "hard_swish")
        if not (typical <= 5 * limit if kinked else largest <= limit):
            return f"result {i} is wrong by {largest:.2g} of its largest value"
    return ""


def channels_first(inputs: Inputs, dy: Any) -> tuple[Inputs, jax.Array]:
    return move_channels(inputs, -1, 1), jnp.moveaxis(dy, -1, 1)


def start_compiling(
    pool: concurrent.futures.Executor, workload: Workload, names: list[str]
) -> dict[tuple[str, int], concurrent.futures.Future[Any]]:
    make = partial(make_operands, workload)
    operands = jax.eval_shape(make)
    lowered = {
        ("operands", 0): jax.jit(make).lower(),
        ("reference", 0): jax.jit(partial(reference_step, workload)).lower(*operands),
    }
    for name in names:
        contender = CONTENDERS[name].on(workload)
        if contender.applies(workload):
            types = (
                jax.eval_shape(channels_first, *operands) if contender.channels_first else operands
            )
            for i, mode in enumerate(modes(workload)[: 1 + contender.trains]):
                run = partial(by_example, mode) if contender.by_example else mode
                lowered[name, i] = jax.jit(
                    partial(run, partial(contender.forward, workload))
                ).lower(*types)
    return {
        key: pool.submit(program.compile, None if key[0] in CONTENDERS else _UNTUNED)
        for key, program in lowered.items()
    }


def finish_compiling(title: str, pending: dict[tuple[str, int], Any]) -> dict[tuple[str, int], Any]:
    """Leaves out the rivals that XLA cannot compile, such as some integer convolutions."""
    failed = set()
    for (name, _), future in pending.items():
        if name in CONTENDERS and CONTENDERS[name].rival and future.exception():
            print(f"{title}, {name}: {str(future.exception())[:200]}", file=sys.stderr)
            failed.add(name)
    return {key: future.result() for key, future in pending.items() if key[0] not in failed}


def time_workload(title: str, workload: Workload, programs: dict[tuple[str, int], Any]) -> Row:
    """Leaves out a rival whose answer is wrong, as that of a sum of squares can be."""
    operands = programs.pop(("operands", 0))()
    wanted = programs.pop(("reference", 0))(*operands)
    row: Row = {}
    wrong = set()
    for (name, _), program in programs.items():
        contender = CONTENDERS[name].on(workload)
        run = partial(
            program, *(channels_first(*operands) if contender.channels_first else operands)
        )
        if contender.same_answer(workload):
            results, batched = run(), 1 + len(jax.tree.leaves([operands[1], operands[0].residual]))
            if contender.channels_first:
                results[:batched] = [jnp.moveaxis(result, 1, -1) for result in results[:batched]]
            if contender.by_example:
                results[batched:] = [result.sum(0) for result in results[batched:]]
            if fault := find_fault(workload, contender.rival, results, wanted):
                if not contender.rival:
                    raise SystemExit(f"{title}, {name}: {fault}")
                print(f"{title}, {name}: {fault}", file=sys.stderr)
                wrong.add(name)
        row.setdefault(name, []).append(measure(run))
    return {name: timings for name, timings in row.items() if name not in wrong}


def time_all(
    workloads: dict[str, Workload], contenders_of: Callable[[Workload], list[str]]
) -> Iterator[tuple[str, Row]]:
    # Everything is compiled first, so that autotuning cannot disturb a measurement.
    print("Compiling; XLA takes minutes to autotune the rivals of a whole suite.", file=sys.stderr)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pending = {}
        for name, workload in workloads.items():
            with jax.enable_x64(workload.dtype == "float64"):
                pending[name] = start_compiling(pool, workload, contenders_of(workload))
    for name, workload in workloads.items():
        with jax.enable_x64(workload.dtype == "float64"):
            yield name, time_workload(name, workload, finish_compiling(name, pending.pop(name)))


def speedups(workload: Workload, row: Row, name: str) -> list[float]:
    """A contender's, over the fastest plain JAX that gives the same answer. Empty without one."""
    rivals = [
        t for n, t in row.items() if CONTENDERS[n].rival and CONTENDERS[n].same_answer(workload)
    ]
    return [
        min(r[i].microseconds for r in rivals) / t.microseconds
        for i, t in enumerate(row.get(name, []))
        if rivals
    ]
