"""The fused convolution and pool: its expansion, and derivatives that keep little."""

import math
from functools import partial
from typing import Any

import jax

from jax_rrconv._src.core.derivatives import convolve, tangent_from_outputs
from jax_rrconv._src.core.marks import over_whole_axes
from jax_rrconv._src.core.operation import jvp_of, zero_tangent
from jax_rrconv._src.core.pooling import DisjointWindows, reduce_windows
from jax_rrconv._src.core.primitives import bind, forward_p
from jax_rrconv._src.core.region_pool import region_maximum
from jax_rrconv._src.core.spec import Arrays, Op, Spec


def expand_pool(op: Op, arrays: Arrays) -> list[jax.Array]:
    """A pooled call as a convolution and a separate pool."""
    assert op.spec.pool is not None
    z = convolve(op.spec.unpooled(), arrays)
    if "winners" in op.results:
        return list(DisjointWindows(op.spec.pool.window).maxima(z))
    pool, first_axis = op.spec.pool, len(op.spec.batch_of("y", z))
    # XLA's gradient of an overlapping maximum is many times slower than that of `region_pool`.
    has_kernel = pool.kind == "max" and op.implementation in (None, "native")
    if has_kernel and pool.overlaps and pool.window.always_reaches_input:
        spec = Spec(pool.window, None, None, op.spec.precision, op.implementation)
        y = region_maximum(spec, {"x": z.reshape(*z.shape[:-2], math.prod(z.shape[-2:]), 1)})
        return [y.reshape(*y.shape[:-2], *z.shape[-2:])]
    # XLA loses the gradient of a maximum whose window reaches over a whole stride into a halo.
    sizes = enumerate(zip(pool.window.shape, pool.window.strides, strict=True))
    deep = [axis for axis, (taps, step) in sizes if pool.kind == "max" and taps >= 2 * step]
    return [over_whole_axes(partial(reduce_windows, pool), z, pool.window, first_axis, deep)]


def _recomputed_tangent(
    spec: Spec,
    windows: DisjointWindows,
    arrays: Arrays,
    tangents: Arrays,
    winners: jax.Array | None = None,
) -> jax.Array:
    unpooled = lambda varied: convolve(spec.unpooled(), {**arrays, **varied})
    _, dz = jax.jvp(unpooled, ({role: arrays[role] for role in tangents},), (tangents,))
    return windows.average(dz) if winners is None else windows.select(dz, winners)


def _pool_jvp(op: Op, arrays: Arrays, tangents: Arrays) -> tuple[Any, Any]:
    spec = op.spec
    assert spec.pool is not None
    windows = DisjointWindows.of(spec.pool)
    if windows is None:
        # The convolution's output is written in any case, so keeping it beats recomputing it.
        return jvp_of(expand_pool, op, arrays, tangents)

    is_max = spec.pool.kind == "max"
    results = bind(forward_p, spec, arrays, ("y", "winners") if is_max else ("y",))
    if is_max and spec.activation in (None, "relu"):
        dy = tangent_from_outputs(
            spec, arrays, tangents, output=results[0], output_winners=results[1]
        )
    else:
        dy = jax.checkpoint(partial(_recomputed_tangent, spec, windows))(
            arrays, tangents, *results[1:]
        )
    results = results[: len(op.results)]
    return results, [dy, *map(zero_tangent, results[1:])]


forward_p.define(expand_pool, _pool_jvp, when=lambda op: op.spec.pool)
