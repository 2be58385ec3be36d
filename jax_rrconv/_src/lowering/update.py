"""Plans and runs the update of a pool of states, and splits it over its channels."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax

from jax_rrconv._src.backends import mixer_call
from jax_rrconv._src.core.parts import WHOLE
from jax_rrconv._src.core.spec import Arrays, forced_name
from jax_rrconv._src.core.update import REQUESTS, Update, cut_channels, update_p, with_parts_apart
from jax_rrconv._src.lowering import partitioning
from jax_rrconv._src.lowering.mixer import describe_options, refusal
from jax_rrconv._src.lowering.plan import KINDS, Call, Kind, Offer, Plan


def _offers(call: Call) -> Plan:
    """Each way only stands in for the one before, so there is nothing to rank."""
    op, device = call.op, call.device
    if call.obstacle:
        is_allowed = op.implementation in (None, "xla") or 0 in call.sizes
        return Plan(
            [Offer("xla:taps", form="taps", is_fallback=call.lacks_kernels)] * is_allowed, {}
        )
    limit = mixer_call.update_limit(op, call.arrays, device.platform)
    family = "general" if limit else "mixer"
    family = "update" + device.kernels.FAMILY_SUFFIX if device.platform == "cpu" else family
    family, refusals = forced_name(op.implementation) or family, refusal(op, limit)
    if op.parts != WHOLE and (limit or family == "general"):
        return Plan([Offer("the parts in a separate pass", expand=with_parts_apart)], refusals)
    return Plan([Offer(family, family=family)], refusals)


def _run(call: Call, offer: Offer, arrays: Arrays) -> list[jax.Array]:
    if offer.family is None:
        return (offer.expand or update_p.expanded)(call.op, arrays)
    return mixer_call.call_update(call.op, arrays, call.device.platform)


def _by_channels(op: Update, family: str, devices: Sequence[Any], *operands: jax.Array) -> Any:
    # The shards of a wider x would not line up with those of the pool.
    arrays = dict(zip(op.operands, operands, strict=True))
    groups, count = op.parts.independent_groups(arrays), len(op.parts.heads)
    op, arrays = cut_channels(op, arrays)

    def along(rank: int) -> partitioning.Factors:
        return [*[None] * (rank - 1), "groups" if groups > 1 else None]

    whole: partitioning.Factors = [None]
    factors = [whole if role in REQUESTS else along(a.ndim) for role, a in arrays.items()]
    run = lambda _, *operands: update_p.bind(*operands, op=op)
    factors += [*[along(2)] * count, along(3)]
    split = partitioning.Split(
        factors, {"groups": groups}, run, f"{family} {op}", sums=[False] * (count + 1)
    )
    return partitioning.call(split, devices, *arrays.values())


def _split(call: Call, offers: list[Offer], _: Sequence[Any]) -> Callable[..., Any] | None:
    return partial(_by_channels, call.op, offers[0].family) if offers[0].family else None


def _describe(call: Call) -> str:
    x, kernel, slots, pool = (call.arrays[role] for role in ("x", "kernel", "slots", "pool"))
    requests = f"{slots.shape[0]} requests, pool {pool.shape}"
    options = describe_options(call.op, call.arrays) + ["parents"] * ("parents" in call.arrays)
    return ", ".join([f"{x.dtype.name} {x.shape}", f"window {kernel.shape[0]}", requests, *options])


KINDS[Update] = Kind(_offers, _run, _split, lambda call, offer: 0, _describe)
