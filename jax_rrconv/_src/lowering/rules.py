"""Lowers each primitive to what its plan says."""

import functools
import warnings
from collections.abc import Mapping
from typing import Any

import jax
from jax.interpreters import mlir

from jax_rrconv._src.backends import custom_call, native, xla
from jax_rrconv._src.core import (  # noqa: F401 (all but compat define rules)
    compat,
    normalize_derivatives,
    pool_derivatives,
    taylor,
)
from jax_rrconv._src.core.marks import axes_at_risk
from jax_rrconv._src.core.operation import Operation
from jax_rrconv._src.core.primitives import Convolution
from jax_rrconv._src.core.region_pool import POOL_DEFINITIONS
from jax_rrconv._src.core.slices import SHORT_WINDOW
from jax_rrconv._src.core.spec import Arrays, Op, Shaped, channels, operand_dtype, rounded
from jax_rrconv._src.lowering import partitioning, platforms
from jax_rrconv._src.lowering.batch_folding import BatchFold
from jax_rrconv._src.lowering.conv_split import split_conv
from jax_rrconv._src.lowering.crossovers import keeps_sums_apart, xla_method
from jax_rrconv._src.lowering.left_to_xla import convolution_axes_at_risk, keep_whole
from jax_rrconv._src.lowering.plan import (
    NATIVE_PLATFORMS,
    Plan,
    folded_results,
    plan,
    with_images_first,
)


@functools.cache
def _warn_once(reason: str) -> None:
    message = f"Convolutions on this device use the much slower XLA path: {reason}"
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def warn_of_missing_kernels(chosen: Plan) -> None:
    if chosen.lacks_kernels:
        _warn_once(chosen.reason)


def _run(
    primitive: Operation,
    platform: str,
    op: Op,
    chosen: Plan,
    method: xla.Method | None,
    arrays: Arrays,
) -> list[jax.Array]:
    arrays = {role: rounded(a, operand_dtype(role, arrays)) for role, a in arrays.items()}
    if chosen.expand is not None:
        return chosen.expand(op, arrays)
    if op.spec.maximum and chosen.family is None:
        return POOL_DEFINITIONS[primitive](op, arrays)
    op = with_images_first(op, chosen.images_first)
    direction, shapes = primitive.direction, op.result_shapes(arrays)
    if method == "taps" and keeps_sums_apart(platform, direction, op.spec, channels(arrays)[1]):
        arrays |= {role: jax.lax.optimization_barrier(arrays[role]) for role in ("x", "dy")}
    if method in xla.TAP_METHODS:
        (shape,) = shapes.values()
        return [xla.compute(method, direction, op.spec, arrays, shape, op.kept)]
    fold, types = BatchFold(op, arrays), folded_results(op, arrays)
    folded = {role: fold.fold(a) for role, a in arrays.items()}
    if method is None:
        results = custom_call.call(direction, op.spec, folded, types, chosen.scratch_bytes)
    else:
        results = {
            role: xla.compute(method, direction, op.spec, folded, t.shape)
            for role, t in types.items()
        }
    return [fold.unfold(results[role], shape) for role, shape in shapes.items()]


def _needs_partition_rule(
    primitive: Operation, platform: str, op: Op, avals: Mapping[str, Shaped], chosen: Plan
) -> bool:
    """Whether XLA, left to itself, would gather what our rule splits."""
    if op.spec.implementation == "xla" or primitive.direction == "tangent":
        return False
    if chosen.family is not None:
        return True
    if op.spec.window.modes:
        # A pool that reaches across shards is XLA's to split, and its convolution comes back here.
        pool = op.spec.pool
        return pool is None or all(map(pool.stays_in_shards, range(pool.window.rank)))
    if chosen.expand is not None:
        return False
    method = xla_method(platform, primitive.direction, op.spec, avals)
    if method == "conv":
        at_risk = convolution_axes_at_risk(op.spec.window, avals.values())
        if at_risk != axes_at_risk(op.spec.window):
            return True
    if op.spec.replaces_lax:
        return False
    if method in xla.TAP_METHODS:
        return method in ("loop", "planes")
    is_folded = sum(size != 1 for size in op.spec.batch_shape(avals)) > 1
    return is_folded or (channels(avals)[1] > 1 and method == "conv")


def _method_and_whole_axes(
    primitive: Operation,
    platform: str,
    op: Op,
    avals: Mapping[str, Any],
    chosen: Plan,
    partitioned: bool,
) -> tuple[xla.Method | None, set[int]]:
    """The form of a call on the XLA path, and the spatial axes that XLA must not split."""
    spec, window, method = op.spec, op.spec.window, None
    if chosen.family is None and chosen.expand is None:
        method = xla_method(platform, primitive.direction, spec, avals, partitioned)
    if not partitioned:
        return method, set()
    axes = axes_at_risk(window) | (axes_at_risk(spec.pool.window) if spec.pool else set())
    if method != "conv":
        return method, axes
    at_risk = convolution_axes_at_risk(window, avals.values())
    if at_risk == axes or spec.replaces_lax or window.taps > SHORT_WINDOW:
        return method, at_risk
    return "taps", axes


def _lower(primitive: Operation, platform: str, ctx: Any, *operands: Any, op: Op) -> Any:
    avals = dict(zip(op.operands, ctx.avals_in, strict=True))
    chosen = plan(primitive, op, avals, native.find_device(platform))
    warn_of_missing_kernels(chosen)
    # Other platforms, such as TPUs, have no way to call a partitioning rule.
    can_split = platform in NATIVE_PLATFORMS and compat.can_call_back(ctx)
    if can_split and _needs_partition_rule(primitive, platform, op, avals, chosen):
        # Each shard comes back here.
        ctx, devices = compat.with_device_assignment(ctx)
        split = split_conv(primitive, op, chosen.family, [*ctx.avals_in, *ctx.avals_out])
        split_call = functools.partial(partitioning.call, split, devices)
        return mlir.lower_fun(split_call, multiple_results=True)(ctx, *operands)
    partitioned = compat.will_be_partitioned(ctx)
    method, axes = _method_and_whole_axes(primitive, platform, op, avals, chosen, partitioned)

    def run(*values: jax.Array) -> list[jax.Array]:
        whole = functools.partial(keep_whole, op.spec, axes=axes)
        arrays = dict(zip(op.operands, map(whole, op.operands, values), strict=True))
        return list(map(whole, op.results, _run(primitive, platform, op, chosen, method, arrays)))

    return mlir.lower_fun(run, multiple_results=True)(ctx, *operands)


for _primitive in Convolution.every():
    platforms.register(_primitive, functools.partial(_lower, _primitive))
