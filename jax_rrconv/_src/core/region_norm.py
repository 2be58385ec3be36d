"""Group norm within regions, in terms of their sums."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jax_rrconv._src.core.epilogue import ACTIVATIONS
from jax_rrconv._src.core.spec import Arrays, accumulator
from jax_rrconv._src.core.statistics import Statistic, broadcast, has_region, reduce, sizes


def normalize_regions(
    op: Statistic, arrays: Arrays, groups: int, epsilon: float, center: bool, activation: str | None
) -> jax.Array:
    regions, dtype = arrays["regions"], accumulator(op.dtype)
    op, counts = dataclasses.replace(op, dtype=dtype), jnp.maximum(sizes(op, regions), 1)
    # What lies outside the regions, even NaN, reaches no gradient.
    inside = lambda values: jnp.where(has_region(op, regions)[..., None], values.astype(dtype), 0)
    spread = lambda values: broadcast(op, values, regions)

    def mean(values: jax.Array) -> jax.Array:
        sums = reduce(op, values, regions)
        by_group = sums.reshape(*sums.shape[:-1], groups, sums.shape[-1] // groups)
        means = jnp.broadcast_to(by_group.mean(-1, keepdims=True), by_group.shape)
        return means.reshape(sums.shape) / counts

    x = inside(arrays["x"])
    if center:
        # The first mean takes away what would cancel, and the second that one's rounding error.
        x -= spread(mean(lax.stop_gradient(x)))
        x -= spread(mean(x))
    y = x * spread(lax.rsqrt(mean(x * x) + epsilon))
    by_channel = lambda role: jnp.broadcast_to(arrays[role].astype(dtype), y.shape)
    if "scale" in arrays:
        y *= by_channel("scale")
    if "bias" in arrays:
        y += by_channel("bias")
    if "residual" in arrays:
        y += inside(arrays["residual"])
    return inside(y if activation is None else ACTIVATIONS[activation](y)).astype(arrays["x"].dtype)
