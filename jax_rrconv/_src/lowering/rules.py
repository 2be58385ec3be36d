"""Lowers each primitive to what its plan says."""

import functools
import warnings
from collections.abc import Mapping
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_rrconv._src.backends import custom_call, native, xla
from jax_rrconv._src.core import compat
from jax_rrconv._src.core.primitives import PRIMITIVES
from jax_rrconv._src.core.spec import Op, Shaped, channels
from jax_rrconv._src.lowering import partitioning
from jax_rrconv._src.lowering.batch_folding import BatchFold
from jax_rrconv._src.lowering.crossovers import xla_method
from jax_rrconv._src.lowering.plan import (
    DIRECTIONS,
    EXPANSIONS,
    NATIVE_PLATFORMS,
    Plan,
    folded_results,
    plan,
)


@functools.cache
def _warn_once(reason: str) -> None:
    message = f"Convolutions on this device use the much slower XLA path: {reason}"
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def _run(
    primitive: Primitive, op: Op, chosen: Plan, partitioned: bool, *operands: jax.Array
) -> list[jax.Array]:
    arrays = dict(zip(op.operands, operands, strict=True))
    if chosen.family is None and primitive in EXPANSIONS:
        return EXPANSIONS[primitive](op, arrays)
    direction, fold = DIRECTIONS[primitive], BatchFold(op, arrays)
    folded, types = {role: fold.fold(a) for role, a in arrays.items()}, folded_results(op, arrays)
    if chosen.family is None:
        method = xla_method(op.spec, arrays, partitioned)
        results = {
            role: xla.compute(method, direction, op.spec, folded, t.shape)
            for role, t in types.items()
        }
    else:
        results = custom_call.call(direction, op.spec, folded, types, chosen.scratch_bytes)
    return [fold.unfold(results[role], shape) for role, shape in op.result_shapes(arrays).items()]


def _needs_partition_rule(
    primitive: Primitive, op: Op, avals: Mapping[str, Shaped], chosen: Plan
) -> bool:
    """XLA splits its own operations in more ways than ours, but gathers groups and folded axes."""
    if chosen.family is not None:
        return True
    if op.spec.implementation == "xla" or op.spec.replaces_lax or primitive in EXPANSIONS:
        return False
    is_folded = sum(size != 1 for size in op.spec.batch_shape(avals)) > 1
    return is_folded or (channels(avals)[1] > 1 and xla_method(op.spec, avals) == "conv")


def _lower(primitive: Primitive, platform: str, ctx: Any, *operands: Any, op: Op) -> Any:
    # jax.export refuses custom calls by default, so on a CPU it gets one only by asking for it.
    if platform == "cpu" and compat.is_exporting(ctx) and op.spec.implementation is None:
        platform = "other"

    avals = dict(zip(op.operands, ctx.avals_in, strict=True))
    chosen = plan(primitive, op, avals, native.find_device(platform))
    if chosen.lacks_build:
        _warn_once(chosen.reason)
    if compat.can_call_back(ctx) and _needs_partition_rule(primitive, op, avals, chosen):
        # Each shard comes back here.
        return partitioning.lower(primitive, op, chosen.family, ctx, operands)
    run = functools.partial(_run, primitive, op, chosen, compat.will_be_partitioned(ctx))
    return mlir.lower_fun(run, multiple_results=True)(ctx, *operands)


for _primitive in PRIMITIVES:
    mlir.register_lowering(_primitive, functools.partial(_lower, _primitive, "other"))
    for _platform in NATIVE_PLATFORMS:
        mlir.register_lowering(
            _primitive, functools.partial(_lower, _primitive, _platform), platform=_platform
        )
