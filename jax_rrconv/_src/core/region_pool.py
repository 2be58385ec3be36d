"""Pooling over the taps that have the output's label."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_rrconv._src.core.derivatives import convolve
from jax_rrconv._src.core.epilogue import keep_pixels, zero_padding
from jax_rrconv._src.core.padding import Border
from jax_rrconv._src.core.roles import LABELS
from jax_rrconv._src.core.slices import SHORT_WINDOW, Index, pad_axes, strided_slice
from jax_rrconv._src.core.spec import Arrays, Spec, accumulator


def region_average(spec: Spec, arrays: Arrays) -> jax.Array:
    x, window = arrays["x"], spec.window
    dtype, shared = accumulator(x.dtype), (1,) * len(spec.batch_of("x", x))

    def sums(values: jax.Array) -> jax.Array:
        ones = jnp.ones((*shared, *window.shape, 1, *values.shape[-2:]), dtype)
        labels = {role: arrays[role] for role in LABELS if role in arrays}
        return convolve(spec, {"x": values, "kernel": ones, **labels})

    counts = sums(jnp.ones((*shared, *window.in_shape, 1, 1), dtype))
    return (sums(x.astype(dtype)) / jnp.maximum(counts, 1)).astype(x.dtype)


def region_maximum(spec: Spec, arrays: Arrays) -> jax.Array:
    """In JAX operations. The winners are found first, so that derivatives only select."""
    x, border = arrays["x"], Border(spec.window, spec.mesh_axes)
    window, first_axis = border.remaining, len(spec.batch_of("x", x))
    if 0 in (*window.out_shape, *window.in_shape):
        return jnp.zeros((*x.shape[:first_axis], *window.out_shape, *x.shape[-2:]), x.dtype)

    sizes = window.out_shape
    steps = [stride if size > 1 else 1 for size, stride in zip(sizes, window.strides, strict=True)]

    def pad(array: jax.Array) -> jax.Array:
        axes = zip(window.padding, steps, strict=True)
        widths = [(low, high + step - 1, 0) for (low, high), step in axes]
        return pad_axes(border.fill(array, first_axis), first_axis, widths)

    values, present = pad(x), pad(jnp.ones((1,) * first_axis + spec.window.in_shape, bool))
    labels = pad(arrays["regions"]) if "regions" in arrays else None
    starts = np.indices(window.shape, np.int32).reshape(window.rank, -1).T
    taps = np.arange(window.taps, dtype=np.int32), starts

    def shift(array: jax.Array, start: Index) -> jax.Array:
        # The transpose of a strided slice would be the interior padding that `pad_axes` avoids.
        spans, ones = tuple(np.multiply(sizes, steps).tolist()), (1,) * window.rank
        array = strided_slice(array, first_axis, start, spans, ones)
        for axis, pair in enumerate(zip(sizes, steps, strict=True), first_axis):
            array = array.reshape(*array.shape[:axis], *pair, *array.shape[axis + 1 :])
            array = lax.index_in_dim(array, 0, axis + 1, keepdims=False)
        return array

    def fold(step: Any, carry: Any) -> Any:
        if window.taps > SHORT_WINDOW:
            # A first step gives the carry its full type.
            body = jax.checkpoint(lambda carry, tap: (step(carry, *tap), None))
            return lax.scan(body, step(carry, 0, starts[0]), jax.tree.map(lambda a: a[1:], taps))[0]
        for tap in zip(*taps, strict=True):
            carry = step(carry, *tap)
        return carry

    def compare(best: tuple[jax.Array, jax.Array], tap: Any, start: Index) -> Any:
        (maximum, winner), value = best, shift(lax.stop_gradient(values), start)
        counts = shift(present, start)
        if labels is not None:
            counts &= shift(labels, start) == arrays["out_regions"]
        wins = (winner < 0) | (value > maximum) | jnp.isnan(value)
        wins = keep_pixels(counts, wins)
        return jnp.where(wins, value, maximum), jnp.where(wins, tap, winner)

    zero = jnp.zeros((), x.dtype)
    _, winners = fold(compare, (zero, np.int32(-1)))
    select = lambda y, tap, start: jnp.where(winners == tap, shift(values, start), y)
    return zero_padding(spec, arrays, fold(select, zero))
