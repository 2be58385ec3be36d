"""Lowers each primitive to what its plan says."""

import functools
import warnings
from collections.abc import Mapping
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_rrconv import _custom_call, _partition, _xla
from jax_rrconv._batch import BatchFold
from jax_rrconv._plan import DIRECTIONS, EXPANSIONS, Plan, folded_results, plan
from jax_rrconv._primitives import PRIMITIVES
from jax_rrconv._spec import Op, Shaped, channels


@functools.cache
def warn_once(reason: str) -> None:
    message = f"Convolutions on this device use the much slower XLA path: {reason}"
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def _run(
    primitive: Primitive, op: Op, chosen: Plan, sharded: bool, *operands: jax.Array
) -> list[jax.Array]:
    arrays = dict(zip(op.operands, operands, strict=True))
    if chosen.family is None and primitive in EXPANSIONS:
        return EXPANSIONS[primitive](op, arrays)
    direction, fold = DIRECTIONS[primitive], BatchFold(op, arrays)
    folded, types = {role: fold.fold(a) for role, a in arrays.items()}, folded_results(op, arrays)
    if chosen.family is None:
        results = {
            role: _xla.compute(direction, op.spec, folded, t.shape, sharded)
            for role, t in types.items()
        }
    else:
        results = _custom_call.call(direction, op.spec, folded, types, chosen.scratch_bytes)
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
    return is_folded or (channels(avals)[1] > 1 and _xla.method(op.spec, avals) == "conv")


def _lower(primitive: Primitive, platform: str, ctx: Any, *operands: Any, op: Op) -> Any:
    # jax.export refuses custom calls by default, so on a CPU it gets one only by asking for it.
    exporting = ctx.module_context.lowering_parameters.for_export
    if platform == "cpu" and exporting and op.spec.implementation is None:
        platform = "other"

    avals = dict(zip(op.operands, ctx.avals_in, strict=True))
    chosen = plan(primitive, op, avals, platform)
    if chosen.lacks_build:
        warn_once(chosen.reason)
    if _partition.applies(ctx) and _needs_partition_rule(primitive, op, avals, chosen):
        # Each shard comes back here.
        return _partition.lower(primitive, op, chosen.family, ctx, operands)
    run = functools.partial(_run, primitive, op, chosen, _partition.is_pending(ctx))
    return mlir.lower_fun(run, multiple_results=True)(ctx, *operands)


for _primitive in PRIMITIVES:
    mlir.register_lowering(_primitive, functools.partial(_lower, _primitive, "other"))
    for _platform in ("cuda", "cpu"):
        mlir.register_lowering(
            _primitive, functools.partial(_lower, _primitive, _platform), platform=_platform
        )
