"""Plans and runs the update of a pool of states, and splits it over its channels."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax

from jax_rrconv._src.backends import mixer_call
from jax_rrconv._src.core.spec import Arrays, forced_name
from jax_rrconv._src.core.update import PER_REQUEST, Update, cut_channels, define_update, update_p
from jax_rrconv._src.lowering import partitioning
from jax_rrconv._src.lowering.plan import KINDS, Call, Kind, Offer, Plan


def _offers(call: Call) -> Plan:
    """Each of the three ways only stands in for the one before, so there is nothing to rank."""
    op, device = call.op, call.device
    if call.obstacle:
        is_allowed = op.implementation in (None, "xla") or 0 in call.sizes
        return Plan(
            [Offer("xla:taps", form="taps", is_fallback=call.lacks_kernels)] * is_allowed, {}
        )
    if device.platform == "cpu":
        family, limit = device.kernels.update_family(), ""
    else:
        limit = mixer_call.update_limit(op, call.arrays)
        family = "general" if limit else "mixer"
    family = forced_name(op.implementation) or family
    return Plan([Offer(family, family=family)], {"mixer": limit} if limit else {})


def _run(call: Call, offer: Offer, arrays: Arrays) -> list[jax.Array]:
    if offer.family is None:
        return define_update(call.op, arrays)
    return mixer_call.call_update(call.op, arrays, call.device.platform)


def _by_channels(op: Update, family: str, devices: Sequence[Any], *operands: jax.Array) -> Any:
    def along(rank: int) -> partitioning.Factors:
        return [*[None] * (rank - 1), "groups"]

    # The shards of a wider x would not line up with those of the pool.
    op, arrays = cut_channels(op, dict(zip(op.operands, operands, strict=True)))
    whole: partitioning.Factors = [None]
    factors = [whole if role in PER_REQUEST else along(a.ndim) for role, a in arrays.items()]
    run = lambda _, *operands: update_p.bind(*operands, op=op)
    factors += [along(2), along(3)]
    split = partitioning.Split(factors, {}, run, f"{family} {op}", sums=(False, False))
    return partitioning.call(split, devices, *arrays.values())


def _split(call: Call, offers: list[Offer], _: Sequence[Any]) -> Callable[..., Any] | None:
    return partial(_by_channels, call.op, offers[0].family) if offers[0].family else None


def _describe(call: Call) -> str:
    x, kernel, slots, pool = (call.arrays[role] for role in ("x", "kernel", "slots", "pool"))
    requests = f"{slots.shape[0]} requests, pool {pool.shape}"
    return f"{x.dtype.name} {x.shape}, window {kernel.shape[0]}, {requests}"


KINDS[Update] = Kind(_offers, _run, _split, lambda call, offer: 0, _describe)
