"""Plans and lowers the update of a pool of states, and splits it over its channels."""

from collections.abc import Mapping
from typing import Any

import jax
from jax.interpreters import mlir

from jax_rrconv._src.backends import mixer_call, native
from jax_rrconv._src.core import compat
from jax_rrconv._src.core.spec import ForcedFamily, Shaped
from jax_rrconv._src.core.update import PER_REQUEST, Update, cut_channels, define_update, update_p
from jax_rrconv._src.lowering import partitioning, platforms
from jax_rrconv._src.lowering.plan import NATIVE_PLATFORMS, Plan
from jax_rrconv._src.lowering.rules import warn_of_missing_kernels


def plan_update(op: Update, arrays: Mapping[str, Shaped], device: native.Device) -> Plan:
    sizes = [size for array in arrays.values() for size in array.shape]
    platform, fastest = device.platform, "the fastest family that takes this call"
    if op.implementation == "xla":
        return Plan(None, "implementation='xla' was asked for")
    if 0 in sizes:
        return Plan(None, "an array is empty")
    if platform not in NATIVE_PLATFORMS:
        chosen = Plan(None, "the native kernels need a CPU or an NVIDIA GPU")
    elif any(map(jax.export.is_symbolic_dim, sizes)):
        chosen = Plan(None, "the native kernels need sizes that are not symbolic")
    elif device.kernels is None:
        chosen = Plan(None, device.obstacle, lacks_kernels=True)
    elif isinstance(op.implementation, ForcedFamily):
        chosen = Plan(op.implementation.name, "it was asked for")
    elif platform == "cpu":
        chosen = Plan(device.kernels.update_family(), fastest)
    elif limit := mixer_call.update_limit(op, arrays):
        chosen = Plan("general", fastest, {"mixer": limit})
    else:
        chosen = Plan("mixer", fastest)
    if chosen.family is None and op.implementation is not None:
        raise ValueError(f"implementation={op.implementation!r} cannot run: {chosen.reason}")
    return chosen


def _split(op: Update, arrays: Mapping[str, Shaped], family: str) -> partitioning.Split:
    def along(rank: int) -> partitioning.Factors:
        return [*[None] * (rank - 1), "groups"]

    whole: partitioning.Factors = [None]
    factors = [whole if role in PER_REQUEST else along(len(a.shape)) for role, a in arrays.items()]
    run = lambda _, *operands: update_p.bind(*operands, op=op)
    factors += [along(2), along(3)]
    return partitioning.Split(factors, {}, run, f"{family} {op}", sums=(False, False))


def _lower(platform: str, ctx: Any, *operands: Any, op: Update) -> Any:
    avals = dict(zip(op.operands, ctx.avals_in, strict=True))
    chosen = plan_update(op, avals, native.find_device(platform))
    warn_of_missing_kernels(chosen)

    def run(*values: jax.Array) -> list[jax.Array]:
        arrays = dict(zip(op.operands, values, strict=True))
        if chosen.family is None:
            return define_update(op, arrays)
        if not compat.can_call_back(ctx):
            return mixer_call.call_update(op, arrays, platform)
        # The shards of a wider x would not line up with those of the pool.
        cut_op, arrays = cut_channels(op, arrays)
        return partitioning.call(_split(cut_op, arrays, chosen.family), devices, *arrays.values())

    devices: tuple[Any, ...] = ()
    if chosen.family is not None and compat.can_call_back(ctx):
        ctx, devices = compat.with_device_assignment(ctx)
    return mlir.lower_fun(run, multiple_results=True)(ctx, *operands)


platforms.register(update_p, _lower)
