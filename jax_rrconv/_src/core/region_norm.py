"""The primitives of group norm within regions, and the sums and broadcasts that define them.

``scale`` and ``bias`` are ``(channels,)`` or ``(*batch, channels)``, in the accumulator's type. A
backward pass gives their gradients for each example.

The forward pass also gives ``moments``, ``(*batch, regions, groups, 4)``: the mean as a sum of two
numbers, the variance, and the count of values. They only save the backward kernels from finding
them again. No definition reads them, so derivatives of every order follow from x alone.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_rrconv._src.core.derivatives import select, where_positive, with_tangents
from jax_rrconv._src.core.epilogue import ACTIVATIONS
from jax_rrconv._src.core.marks import with_stored_cotangent
from jax_rrconv._src.core.operation import (
    Dims,
    Operation,
    jvp_of,
    mapped_first,
    transpose_of,
    zero_tangent,
)
from jax_rrconv._src.core.primitives import bind_by_role
from jax_rrconv._src.core.spec import Arrays, accumulator
from jax_rrconv._src.core.statistics import (
    Statistic,
    broadcast,
    divided,
    has_region,
    reduce,
    typed_like,
)

BY_CHANNEL = ("scale", "bias")


def differentiable(arrays: Mapping[str, Any]) -> list[str]:
    """The operands that have gradients, in the order of a backward pass's results."""
    return [role for role in ("x", "residual", *BY_CHANNEL) if role in arrays]


class NormOperation(Operation):
    is_saveable = False

    def result_types(self, *avals: Any, op: Statistic) -> list[Any]:
        arrays = dict(zip(op.operands, avals, strict=True))
        x, batch, wide = arrays["x"], op.batch_of(arrays["regions"]), accumulator(op.dtype)
        y, channels = x.update(weak_type=False), x.shape[op.channel_axis]
        if self is norm_backward_p:
            by_channel = typed_like(x, (*batch, channels), wide)
            return [by_channel if role in BY_CHANNEL else y for role in differentiable(arrays)]
        moments = typed_like(x, (*batch, op.count, channels // op.group_channels, 4), wide)
        return [y, moments] if self is norm_p else [y]

    def batch(self, size: Any, args: Sequence[Any], dims: Dims, op: Statistic) -> list[jax.Array]:
        operands = dict(zip(op.operands, zip(args, dims, strict=True), strict=True))
        batch = op.batch_of(mapped_first(size, *operands["regions"]))

        def batched(role: str, array: jax.Array, dim: int | None) -> jax.Array:
            if role.removeprefix("d") not in BY_CHANNEL or array.ndim - (dim is not None) > 1:
                return mapped_first(size, array, dim)
            if dim is None:
                return array
            shape = (*batch, array.shape[1 - dim])
            return lax.broadcast_in_dim(jnp.moveaxis(array, dim, 0), shape, (0, len(batch)))

        return bind_by_role(self, op, {role: batched(role, *a) for role, a in operands.items()})


norm_p = NormOperation("norm", "forward")
norm_tangent_p = NormOperation("norm_tangent", "tangent")
norm_backward_p = NormOperation("norm_backward", "backward")


def _define_norm(op: Statistic, arrays: Arrays) -> list[jax.Array]:
    regions, wide = arrays["regions"], accumulator(op.dtype)
    summing = dataclasses.replace(op, dtype=wide)
    # What lies outside the regions, even NaN, reaches no gradient.
    is_inside = jnp.expand_dims(has_region(op, regions), op.channel_axis)
    inside = lambda values: jnp.where(is_inside, values.astype(wide), 0)
    spread = lambda table: broadcast(summing, jnp.repeat(table, op.group_channels, -1), regions)

    def mean(values: jax.Array) -> tuple[jax.Array, jax.Array]:
        sums, sizes = reduce(op, values, regions)
        groups = sums.shape[-1] // op.group_channels
        by_group = sums.reshape(*sizes.shape, groups, op.group_channels)
        return divided(by_group.mean(-1), sizes), sizes

    x, means = inside(arrays["x"]), []
    if op.center:
        # The first mean takes away what would cancel, and the second that one's rounding error.
        for varying in lax.stop_gradient, lambda x: x:
            means.append(mean(varying(x))[0])
            x -= spread(means[-1])
    variance, sizes = mean(x * x)
    y = x * spread(lax.rsqrt(variance + op.epsilon))

    def by_channel(role: str) -> jax.Array:
        axes = (*range(arrays[role].ndim - 1), y.ndim + op.channel_axis)
        return lax.broadcast_in_dim(arrays[role], y.shape, axes)

    if "scale" in arrays:
        y *= by_channel("scale")
    if "bias" in arrays:
        y += by_channel("bias")
    if "residual" in arrays:
        y += inside(arrays["residual"])
    y = inside(y if op.activation is None else ACTIVATIONS[op.activation](y)).astype(op.dtype)
    counts = op.group_channels * sizes.astype(wide)[..., None]
    moments = jnp.broadcast_arrays(*(means or [jnp.zeros((), wide)] * 2), variance, counts)
    return [with_stored_cotangent(y), jnp.stack(moments, -1)]


def _primals(arrays: Arrays) -> dict[str, jax.Array]:
    return {role: arrays[role] for role in (*differentiable(arrays), "regions")}


def _for_each_example(op: Statistic, arrays: Arrays) -> dict[str, jax.Array]:
    batch = op.batch_of(arrays["regions"])
    return {
        role: jnp.broadcast_to(a, (*batch, a.shape[-1]))
        if role.removeprefix("d") in BY_CHANNEL
        else a
        for role, a in arrays.items()
    }


def _define_tangent(op: Statistic, arrays: Arrays) -> list[jax.Array]:
    arrays = _for_each_example(op, arrays)
    tangents = {role: arrays[f"d{role}"] for role in differentiable(arrays) if f"d{role}" in arrays}
    return list(jvp_of(_define_norm, op, _primals(arrays), tangents)[1][:1])


def _define_backward(op: Statistic, arrays: Arrays) -> list[jax.Array]:
    primals = _for_each_example(op, _primals(arrays))
    (gradients,) = jax.vjp(lambda primals: _define_norm(op, primals)[0], primals)[1](arrays["dy"])
    return [gradients[role] for role in differentiable(arrays)]


def _jvp(op: Statistic, arrays: Arrays, tangents: Arrays) -> tuple[Any, Any]:
    y, moments = bind_by_role(norm_p, op, arrays)
    known = {**arrays, "moments": moments}
    if op.activation == "relu" and "residual" in arrays:
        # The result tells the slope. XLA applies that as it adds up the cotangents of a residual
        # block, and the kernels then need not read the residual, twice, or write its gradient.
        terms = list(select(tangents, "residual").values())
        if others := select(tangents, "x", *BY_CHANNEL):
            linear = with_tangents(select(known, "x", "regions", "moments", *BY_CHANNEL), others)
            terms += bind_by_role(norm_tangent_p, dataclasses.replace(op, activation=None), linear)
        slope = where_positive(y, sum(terms[1:], terms[0]))
    else:
        (slope,) = bind_by_role(norm_tangent_p, op, with_tangents(known, tangents))
    return [y, moments], [slope, zero_tangent(moments)]


def _transpose_tangent(
    op: Statistic, cotangents: list[jax.Array], known: Arrays, linear: Mapping[str, Any]
) -> Arrays:
    if differentiable(linear):
        return transpose_of(_define_tangent, op, cotangents, known, linear)
    operands = _primals(known) | {"moments": known["moments"], "dy": cotangents[0]}
    results = zip(differentiable(known), bind_by_role(norm_backward_p, op, operands), strict=True)
    gradients = {f"d{role}": result for role, result in results}
    return {
        role: gradients[role].sum(range(gradients[role].ndim - a.ndim))
        for role, a in linear.items()
    }


norm_p.define(_define_norm, _jvp)
norm_tangent_p.define(_define_tangent, transpose=_transpose_tangent)
norm_backward_p.define(_define_backward)
