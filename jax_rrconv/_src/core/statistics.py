"""The primitives of statistics within regions, and the JAX operations that define them.

``x`` is ``(*batch, *spatial, channels)``, or has its channels before the spatial axes. ``values``
is ``(*batch, regions, channels)``, in the accumulator's type. ``regions`` is int32,
``(*batch, *spatial)``, and a label that is no row of ``values`` belongs to no region. A reduction
also gives the regions' sizes. The sum and the broadcast transpose into each other.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_rrconv._src.core.operation import Dims, Operation, mapped_first, zero_tangent
from jax_rrconv._src.core.primitives import bind_by_role
from jax_rrconv._src.core.spec import Arrays, ForcedFamily, Shape, accumulator

# Positions are summed in runs of at least this many, so that rounding errors grow slowly.
_SHORTEST_RUN = 1024


@dataclasses.dataclass(frozen=True)
class Statistic:
    count: int  # of the regions in a row
    rank: int  # the number of spatial axes
    dtype: jnp.dtype  # that of x
    implementation: str | ForcedFamily | None
    channels_first: bool = False
    reduction: str = "sum"
    is_gradient: bool = False  # whether a broadcast is a sum's
    # Those of a norm.
    group_channels: int = 1
    epsilon: float = 0.0
    center: bool = True
    activation: str | None = None
    operands: tuple[str, ...] = ()

    @property
    def channel_axis(self) -> int:
        return -1 - self.rank if self.channels_first else -1

    def laid_out(self, positions: Sequence[Any], channels: Any) -> tuple[Any, ...]:
        """The axes of x, given those of the labels."""
        place = len(positions) + 1 + self.channel_axis
        return (*positions[:place], channels, *positions[place:])

    def batch_of(self, regions: Any) -> Shape:
        return tuple(regions.shape[: -self.rank])

    def plain(self, reduction: str = "sum") -> "Statistic":
        """A reduction or a broadcast over the same regions."""
        layout = self.count, self.rank, self.dtype, self.implementation, self.channels_first
        return Statistic(*layout, reduction)


def typed_like(array: Any, shape: Shape, dtype: Any) -> Any:
    """The abstract value of a result."""
    sharding = array.sharding.update(spec=jax.P())
    return array.update(shape=shape, dtype=jnp.dtype(dtype), weak_type=False, sharding=sharding)


class StatisticOperation(Operation):
    is_saveable = False

    def result_types(self, *avals: Any, op: Statistic) -> list[Any]:
        source, regions = avals
        if self is broadcast_p:
            return [typed_like(source, op.laid_out(regions.shape, source.shape[-1]), op.dtype)]
        table = (*op.batch_of(regions), op.count)
        values = typed_like(source, (*table, source.shape[op.channel_axis]), accumulator(op.dtype))
        return [values, typed_like(source, table, "int32")]

    def batch(self, size: Any, args: Sequence[Any], dims: Dims, op: Statistic) -> list[jax.Array]:
        return self.bind(
            *(mapped_first(size, *pair) for pair in zip(args, dims, strict=True)), op=op
        )


reduce_p = StatisticOperation("reduce", "forward")
broadcast_p = StatisticOperation("broadcast", "input_grad")


def reduce(
    op: Statistic, x: jax.Array, regions: jax.Array, reduction: str = "sum"
) -> list[jax.Array]:
    """The values and the sizes. The maximum and minimum of an empty region are infinite."""
    op = dataclasses.replace(op.plain(reduction), dtype=x.dtype)
    return bind_by_role(reduce_p, op, {"x": x, "regions": regions})


def broadcast(op: Statistic, values: jax.Array, regions: jax.Array) -> jax.Array:
    return bind_by_role(broadcast_p, op.plain(), {"values": values, "regions": regions})[0]


def divided(sums: jax.Array, sizes: jax.Array) -> jax.Array:
    """An empty region's mean is 0."""
    return sums / jnp.maximum(sizes, 1).astype(sums.dtype)[..., None]


def has_region(op: Statistic, regions: jax.Array) -> jax.Array:
    return (regions >= 0) & (regions < op.count)


def _as_rows(op: Statistic, regions: jax.Array) -> jax.Array:
    """``(rows, positions)``, with a label past the last for what belongs to no region."""
    shape = math.prod(regions.shape[: -op.rank]), math.prod(regions.shape[-op.rank :])
    return jnp.where(has_region(op, regions), regions, op.count).reshape(shape)


def _define_reduce(op: Statistic, arrays: Arrays) -> list[jax.Array]:
    labels, x = _as_rows(op, arrays["regions"]), jnp.moveaxis(arrays["x"], op.channel_axis, -1)
    x = x.reshape(*labels.shape, x.shape[-1]).astype(accumulator(op.dtype))
    # Each run has sums of its own. Together they take at most a quarter of the memory of x.
    length = max(_SHORTEST_RUN, 4 * op.count)
    runs = jnp.arange(labels.shape[1], dtype=jnp.int32) // length
    shape = (labels.shape[1] // length + 1, op.count, x.shape[-1])

    def of_row(x: jax.Array, labels: jax.Array) -> list[jax.Array]:
        if op.reduction == "sum":
            values = jnp.zeros(shape, x.dtype).at[runs, labels].add(x, mode="drop").sum(0)
        else:
            sign = 1 if op.reduction == "max" else -1
            lowest = jnp.full(shape[1:], -jnp.inf, x.dtype)
            values = sign * lowest.at[labels].max(sign * x, mode="drop")
        return [values, jnp.zeros(op.count, "int32").at[labels].add(1, mode="drop")]

    batch = op.batch_of(arrays["regions"])
    return [table.reshape(*batch, *table.shape[1:]) for table in jax.vmap(of_row)(x, labels)]


def _define_mean(op: Statistic, arrays: Arrays) -> list[jax.Array]:
    sums, sizes = reduce(op, arrays["x"], arrays["regions"])
    return [divided(sums, sizes), sizes]


def _define_broadcast(op: Statistic, arrays: Arrays) -> list[jax.Array]:
    labels, channels = _as_rows(op, arrays["regions"]), arrays["values"].shape[-1]
    values = arrays["values"].reshape(labels.shape[0], op.count, channels).astype(op.dtype)
    rows = jax.vmap(lambda row, labels: row.at[labels].get(mode="fill", fill_value=0))(
        values, labels
    )
    return [jnp.moveaxis(rows.reshape(*arrays["regions"].shape, channels), -1, op.channel_axis)]


def _reduce_jvp(op: Statistic, arrays: Arrays, tangents: Arrays) -> tuple[Any, Any]:
    x, regions, tangent = arrays["x"], arrays["regions"], tangents["x"]
    values, sizes = reduce(op, x, regions, op.reduction)
    sums = lambda array: reduce(op, array, regions)[0]
    if op.reduction in ("max", "min"):  # ties share the gradient
        wins = x == broadcast(op, jax.lax.stop_gradient(values), regions)
        result = sums(jnp.where(wins, tangent, 0)) / jnp.maximum(sums(wins.astype(x.dtype)), 1)
    else:
        result = divided(sums(tangent), sizes) if op.reduction == "mean" else sums(tangent)
    return [values, sizes], [result, zero_tangent(sizes)]


def _broadcast_jvp(op: Statistic, arrays: Arrays, tangents: Arrays) -> tuple[Any, Any]:
    primal, tangent = (broadcast(op, a["values"], arrays["regions"]) for a in (arrays, tangents))
    return [primal], [tangent]


def _transpose(
    op: Statistic, cotangents: list[jax.Array], known: Arrays, linear: Mapping[str, Any]
) -> Arrays:
    cotangent, regions = cotangents[0], known["regions"]
    if "values" in linear:
        return {"values": reduce(op, cotangent, regions)[0]}
    if op.reduction in ("max", "min"):
        raise TypeError("a maximum is not linear, and cannot be transposed; use jax.vjp.")
    if op.reduction == "mean":
        ones = jnp.ones(op.laid_out(regions.shape, 1), op.dtype)
        cotangent = divided(cotangent, reduce(op, ones, regions)[1])
    op = dataclasses.replace(op.plain(), is_gradient=True)
    return {"x": bind_by_role(broadcast_p, op, {"values": cotangent, "regions": regions})[0]}


reduce_p.define(_define_reduce, _reduce_jvp, _transpose)
reduce_p.define(_define_mean, _reduce_jvp, _transpose, when=lambda op: op.reduction == "mean")
broadcast_p.define(_define_broadcast, _broadcast_jvp, _transpose)
