"""The ways to compute a workload's statistic: ours, and those of plain JAX."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import jax_rrconv as rr
from benchmarks.workloads import Inputs, Workload

# From (batch, positions, channels) and the labels to each region's sums; and the way back.
Sums = Callable[[int, jax.Array, jax.Array], jax.Array]
Spread = Callable[[jax.Array, jax.Array], jax.Array]


def ours(w: Workload, a: Inputs, precision: Any = None, **options: Any) -> jax.Array:
    assert a.regions is not None
    if w.statistic == "mean":
        means = rr.region_reduce(a.x, a.regions, w.label_count, reduction="mean", **options)
        return jnp.moveaxis(means, -1, options.get("channel_axis", -1))
    options |= {"bias": a.bias, "residual": a.residual, "activation": w.activation}
    return rr.region_norm(
        a.x, a.regions, w.label_count, groups=w.group_count, scale=a.kernel.ravel(), **options
    )


def _sums_by_label(count: int, x: jax.Array, labels: jax.Array) -> jax.Array:
    masks = (labels[..., None] == label for label in range(count))
    return jnp.stack([jnp.where(mask, x, 0).sum(1, "float32") for mask in masks], 1)


def _spread_by_label(table: jax.Array, labels: jax.Array) -> jax.Array:
    rows = [table[:, label, None] for label in range(table.shape[1])]
    return jnp.asarray(sum(jnp.where(labels[..., None] == i, row, 0) for i, row in enumerate(rows)))


def _sums_by_product(count: int, x: jax.Array, labels: jax.Array) -> jax.Array:
    """A NaN spreads to every region."""
    one_hot = jax.nn.one_hot(labels, count, dtype=x.dtype)
    return jnp.einsum("bpr,bpc->brc", one_hot, x, preferred_element_type="float32")


def _spread_by_product(table: jax.Array, labels: jax.Array) -> jax.Array:
    return jax.nn.one_hot(labels, table.shape[1]) @ table


def _segment_sums(count: int, x: jax.Array, labels: jax.Array) -> jax.Array:
    return jax.vmap(partial(jax.ops.segment_sum, num_segments=count))(x.astype("float32"), labels)


def _gathered(table: jax.Array, labels: jax.Array) -> jax.Array:
    return jax.vmap(lambda rows, labels: rows.at[labels].get(mode="clip"))(table, labels)


def _plain(sums: Sums, spread: Spread, w: Workload, a: Inputs) -> jax.Array:
    """The variance is that of Flax's layers, from the mean square."""
    x = a.x.reshape(len(a.x), -1, w.channels)
    labels = jnp.reshape(jnp.asarray(a.regions), x.shape[:2])
    sizes = jnp.maximum(sums(w.label_count, jnp.ones_like(x[..., :1]), labels), 1)
    means = sums(w.label_count, x, labels) / sizes
    if w.statistic == "mean":
        return means.astype(x.dtype)
    by_group = lambda table: table.reshape(*sizes.shape[:2], w.group_count, -1).mean(-1)
    at_positions = lambda table: spread(table.repeat(w.channels // w.group_count, -1), labels)
    squares = by_group(sums(w.label_count, x.astype("float32") ** 2, labels) / sizes)
    inverse = jax.lax.rsqrt(jnp.maximum(squares - by_group(means) ** 2, 0) + 1e-6)
    y = (x - at_positions(by_group(means))) * at_positions(inverse) * a.kernel.reshape(1, 1, -1)
    y += 0 if a.bias is None else a.bias[None, None]
    y += 0 if a.residual is None else a.residual.reshape(x.shape)
    y = y if w.activation is None else getattr(jax.nn, w.activation)(y)
    return jnp.where(labels[..., None] < 0, 0, y).astype(x.dtype).reshape(a.x.shape)


by_label = partial(_plain, _sums_by_label, _spread_by_label)
by_product = partial(_plain, _sums_by_product, _spread_by_product)
by_segment = partial(_plain, _segment_sums, _gathered)


def ignoring_labels(w: Workload, a: Inputs) -> jax.Array:
    """The ordinary layer. A mean is repeated for each region."""
    sums = lambda count, x, _: x.sum(1, "float32", keepdims=True).repeat(count, 1)
    everywhere = a._replace(regions=jnp.zeros(a.x.shape[:-1], "int32"))
    return _plain(sums, lambda table, _: table[:, :1], w, everywhere)
