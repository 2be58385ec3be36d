"""The primitives of statistics within regions, and the JAX operations that define them.

``x`` is ``(*batch, *spatial, channels)`` and ``values`` is ``(*batch, regions, channels)``, in the
accumulator's type. ``regions`` is int32, ``(*batch, *spatial)``, and a label that is no row of
``values`` belongs to no region. The sum and the broadcast transpose into each other.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_rrconv._src.core.operation import Dims, Operation
from jax_rrconv._src.core.primitives import vary_alike
from jax_rrconv._src.core.spec import Arrays, ForcedFamily, accumulator

# Positions are summed in runs of at least this many, so that rounding errors grow slowly.
_SHORTEST_RUN = 1024


@dataclasses.dataclass(frozen=True)
class Statistic:
    count: int  # of the regions in a row
    rank: int  # the number of spatial axes
    dtype: jnp.dtype  # that of x
    implementation: str | ForcedFamily | None
    maximum: bool = False  # whether it takes the place of the sum
    operands: tuple[str, ...] = ()


class StatisticOperation(Operation):
    is_saveable = False

    def result_types(self, *avals: Any, op: Statistic) -> list[Any]:
        source, regions = avals
        if self is broadcast_p:
            shape, dtype = regions.shape, op.dtype
        else:
            shape, dtype = (*regions.shape[: -op.rank], op.count), accumulator(op.dtype)
        sharding = source.sharding.update(spec=jax.P())
        shape = (*shape, source.shape[-1])
        return [source.update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)]

    def batch(self, size: Any, args: Sequence[Any], dims: Dims, op: Statistic) -> list[jax.Array]:
        first = (
            jnp.broadcast_to(array, (size, *array.shape))
            if dim is None
            else jnp.moveaxis(array, dim, 0)
            for array, dim in zip(args, dims, strict=True)
        )
        return self.bind(*first, op=op)


reduce_p = StatisticOperation("reduce", "forward")
broadcast_p = StatisticOperation("broadcast", "input_grad")


def reduce(op: Statistic, x: jax.Array, regions: jax.Array) -> jax.Array:
    """The maximum of an empty region is minus infinity."""
    op = dataclasses.replace(op, dtype=x.dtype, operands=("x", "regions"))
    return jnp.asarray(reduce_p.bind(*vary_alike([x, regions]), op=op)[0])


def broadcast(op: Statistic, values: jax.Array, regions: jax.Array) -> jax.Array:
    op = dataclasses.replace(op, maximum=False, operands=("values", "regions"))
    return jnp.asarray(broadcast_p.bind(*vary_alike([values, regions]), op=op)[0])


def sizes(op: Statistic, regions: jax.Array) -> jax.Array:
    """The positions of each region, as ``(*batch, regions, 1)``."""
    ones = jnp.ones((*regions.shape, 1), accumulator(op.dtype))
    return reduce(dataclasses.replace(op, maximum=False), ones, regions)


def has_region(op: Statistic, regions: jax.Array) -> jax.Array:
    return (regions >= 0) & (regions < op.count)


def _as_rows(op: Statistic, regions: jax.Array) -> jax.Array:
    """``(rows, positions)``, with a label past the last for what belongs to no region."""
    shape = math.prod(regions.shape[: -op.rank]), math.prod(regions.shape[-op.rank :])
    return jnp.where(has_region(op, regions), regions, op.count).reshape(shape)


def _define_reduce(op: Statistic, arrays: Arrays) -> list[jax.Array]:
    labels, channels = _as_rows(op, arrays["regions"]), arrays["x"].shape[-1]
    x = arrays["x"].reshape(*labels.shape, channels).astype(accumulator(op.dtype))
    # Each run has sums of its own. Together they take at most a quarter of the memory of x.
    length = max(_SHORTEST_RUN, 4 * op.count)
    runs = jnp.arange(labels.shape[1], dtype=jnp.int32) // length
    shape = (labels.shape[1] // length + 1, op.count, channels)

    def of_row(x: jax.Array, labels: jax.Array) -> jax.Array:
        if op.maximum:
            return jnp.full(shape[1:], -jnp.inf, x.dtype).at[labels].max(x, mode="drop")
        return jnp.zeros(shape, x.dtype).at[runs, labels].add(x, mode="drop").sum(0)

    return [jax.vmap(of_row)(x, labels).reshape(*arrays["regions"].shape[: -op.rank], *shape[1:])]


def _define_broadcast(op: Statistic, arrays: Arrays) -> list[jax.Array]:
    labels, channels = _as_rows(op, arrays["regions"]), arrays["values"].shape[-1]
    values = arrays["values"].reshape(len(labels), op.count, channels).astype(op.dtype)
    rows = jax.vmap(lambda row, labels: row.at[labels].get(mode="fill", fill_value=0))(
        values, labels
    )
    return [rows.reshape(*arrays["regions"].shape, channels)]


def _sum_jvp(op: Statistic, arrays: Arrays, tangents: Arrays) -> tuple[Any, Any]:
    return [reduce(op, arrays["x"], arrays["regions"])], [
        reduce(op, tangents["x"], arrays["regions"])
    ]


def _maximum_jvp(op: Statistic, arrays: Arrays, tangents: Arrays) -> tuple[Any, Any]:
    """Ties share the gradient."""
    x, regions, summing = arrays["x"], arrays["regions"], dataclasses.replace(op, maximum=False)
    maxima = reduce(op, x, regions)
    wins = x == broadcast(op, jax.lax.stop_gradient(maxima), regions)
    ties = jnp.maximum(reduce(summing, wins.astype(x.dtype), regions), 1)
    return [maxima], [reduce(summing, jnp.where(wins, tangents["x"], 0), regions) / ties]


def _broadcast_jvp(op: Statistic, arrays: Arrays, tangents: Arrays) -> tuple[Any, Any]:
    primal, tangent = (broadcast(op, a["values"], arrays["regions"]) for a in (arrays, tangents))
    return [primal], [tangent]


def _transpose(
    op: Statistic, cotangents: list[jax.Array], known: Arrays, linear: Mapping[str, Any]
) -> Arrays:
    if op.maximum:
        raise TypeError("a maximum is not linear, and cannot be transposed; use jax.vjp.")
    other = broadcast if "x" in linear else reduce
    return {op.operands[0]: other(op, cotangents[0], known["regions"])}


reduce_p.define(_define_reduce, _sum_jvp, _transpose)
reduce_p.define(_define_reduce, _maximum_jvp, _transpose, when=lambda op: op.maximum)
broadcast_p.define(_define_broadcast, _broadcast_jvp, _transpose)
