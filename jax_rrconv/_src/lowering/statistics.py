"""Runs the sums and broadcasts of regions, and splits them over devices."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax import lax

from jax_rrconv._src.core.spec import Arrays
from jax_rrconv._src.core.statistics import Statistic, reduce_p
from jax_rrconv._src.lowering import partitioning
from jax_rrconv._src.lowering.plan import KINDS, Call, Kind, Offer, Plan


def _offers(call: Call) -> Plan:
    is_allowed = call.op.implementation in (None, "xla")
    refusals = {"every family": "lacks a kernel for statistics"}
    return Plan([Offer("xla:taps", form="taps")] * is_allowed, refusals)


def _run(call: Call, offer: Offer, arrays: Arrays) -> list[jax.Array]:
    return call.primitive.expanded(call.op, arrays)


def _split(call: Call, offers: list[Offer], avals: Sequence[Any]) -> Callable[..., Any] | None:
    """Shards of space exchange only their statistics."""
    primitive, op = call.primitive, call.op
    if 0 in call.sizes:
        return None
    batch = [f"batch{i}" for i in range(call.arrays["regions"].ndim - op.rank)]
    space = [f"space{i}" for i in range(op.rank)]
    x: partitioning.Factors = [*batch, *space, "groups"]
    values: partitioning.Factors = [*batch, None, "groups"]

    def run(assigned: dict[str, partitioning.MeshAxes], *operands: jax.Array) -> list[jax.Array]:
        (result,) = primitive.bind(*operands, op=op)
        names = sum((assigned.get(factor, ()) for factor in space), ())
        if op.maximum and names:  # a NaN must win, which XLA's all-reduce does not promise
            result = lax.all_gather(result, names).max(0)
        return [result]

    factors = [x, x[:-1], values] if primitive is reduce_p else [values, x[:-1], x]
    split = partitioning.Split(factors, {}, run, f"{primitive} {op}", sums=[not op.maximum])
    return partial(partitioning.call, split)


def _describe(call: Call) -> str:
    op, (source, regions) = call.op, call.arrays.values()
    what = "broadcast" if "values" in call.arrays else "maximum" if op.maximum else "sum"
    return f"{op.dtype.name} {(*regions.shape, source.shape[-1])}, {what} of {op.count} regions"


KINDS[Statistic] = Kind(_offers, _run, _split, lambda call, offer: 0, _describe)
