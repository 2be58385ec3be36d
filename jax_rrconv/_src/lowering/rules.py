"""The one lowering rule, for every primitive and platform."""

import functools
import warnings
from typing import Any

from jax.interpreters import mlir

from jax_rrconv._src.backends import native
from jax_rrconv._src.core import compat
from jax_rrconv._src.core.operation import OPERATIONS, Operation
from jax_rrconv._src.lowering import conv, mixer, statistics, update  # noqa: F401 (their kinds)
from jax_rrconv._src.lowering.plan import Call, choose


@functools.cache
def _warn_once(reason: str) -> None:
    message = f"Convolutions on this device use the much slower XLA path: {reason}"
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def _lower_call(call: Call, ctx: Any, operands: Any) -> Any:
    offers = choose(call).offers
    offer = offers[0]
    if offer.is_fallback:
        _warn_once(call.obstacle)
    # Other platforms, such as TPUs, have no way to call a partitioning rule.
    can_split = call.device.platform in native.NATIVE_PLATFORMS and compat.can_call_back(ctx)
    if can_split and (split := call.kind.split(call, offers, [*ctx.avals_in, *ctx.avals_out])):
        # Each shard comes back here.
        ctx, devices = compat.with_device_assignment(ctx)
        return mlir.lower_fun(functools.partial(split, devices), True)(ctx, *operands)
    call = call._replace(partitioned=compat.will_be_partitioned(ctx))
    run = lambda *values: call.kind.run(call, offer, dict(zip(call.arrays, values, strict=True)))
    return mlir.lower_fun(run, multiple_results=True)(ctx, *operands)


def _lower(primitive: Operation, platform: str, ctx: Any, *operands: Any, op: Any) -> Any:
    # jax.export refuses custom calls by default, so on a CPU it gets one only by asking for it.
    is_portable = platform == "cpu" and compat.is_exporting(ctx) and op.implementation is None
    # XLA aborts on a custom call in the part of a GPU's program that runs on the host.
    platform = "other" if is_portable or compat.is_moved_to_host(ctx) else platform
    avals = dict(zip(op.operands, ctx.avals_in, strict=True))
    with compat.keeping_types(ctx.avals_in):
        return _lower_call(Call(primitive, op, avals, native.find_device(platform)), ctx, operands)


for _primitive in OPERATIONS:
    mlir.register_lowering(_primitive, functools.partial(_lower, _primitive, "other"))
    for _platform in native.NATIVE_PLATFORMS:
        _rule = functools.partial(_lower, _primitive, _platform)
        mlir.register_lowering(_primitive, _rule, platform=_platform)
