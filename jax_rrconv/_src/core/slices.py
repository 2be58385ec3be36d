"""The slice of an array that one tap of a window reads."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jax_rrconv._src.core.spec import Shape

# The most taps that are written out with static slices. More make a loop.
SHORT_WINDOW = 32

# A position for each spatial axis: integers if the window is written out, and otherwise traced.
Index = np.ndarray | jax.Array


def strided_slice(
    array: jax.Array, first_axis: int, start: Index, shape: Shape, steps: Shape
) -> jax.Array:
    """Takes ``shape`` positions, ``steps`` apart, along the axes from ``first_axis`` on."""
    axes = slice(first_axis, first_axis + len(shape))
    begin, end, strides = [0] * array.ndim, list(array.shape), [1] * array.ndim
    spans = [(size - 1) * step + 1 for size, step in zip(shape, steps, strict=True)]
    if isinstance(start, np.ndarray):
        begin[axes], end[axes] = start.tolist(), (start + spans).tolist()
    else:
        starts: list[Any] = [np.int32(0)] * array.ndim
        starts[axes], end[axes] = list(start), spans
        array = lax.dynamic_slice(array, starts, end, allow_negative_indices=False)
    strides[axes] = steps
    return lax.slice(array, begin, end, strides)


def pad_axes(
    array: jax.Array, first_axis: int, widths: Sequence[Sequence[int]], fill: int = 0
) -> jax.Array:
    """``lax.pad`` with a ``(low, high, interior)`` for the axes from ``first_axis`` on.

    XLA's partitioner (up to JAX 0.12.1 at least) can give wrong values for interior padding of a
    split axis. So the gaps are padded along a new axis, which a reshape then merges.
    """
    value, config = np.array(fill, array.dtype), [(0, 0, 0)] * array.ndim
    for axis, (low, high, gap) in enumerate(widths, first_axis):
        gap = gap if array.shape[axis] > 1 else 0
        if gap:
            gaps = [(0, gap * (i == axis + 1), 0) for i in range(array.ndim + 1)]
            spread = lax.pad(lax.expand_dims(array, [axis + 1]), value, gaps)
            array = lax.collapse(spread, axis, axis + 2)
        config[axis] = (low, high - gap, 0)
    return lax.pad(array, value, config)
