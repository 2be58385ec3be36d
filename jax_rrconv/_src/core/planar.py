"""Channels-first calls with a few groups of one input each, as batches of images with one channel.

The groups and their filters become the last two batch axes. The kernel varies along both, x along
the first, and the labels along neither. That is the order in which the caller's arrays lie, so XLA
cancels the transposes here against those that brought the channels last.
"""

import jax
import jax.numpy as jnp

from jax_rrconv._src.core.roles import LABELS
from jax_rrconv._src.core.spec import Arrays, Spec, channels, is_quantized, value_dtype
from jax_rrconv._src.core.window import Window

# With more, the kernels that spread threads across channels make up for the transposes. That takes
# twice as many where the stencil family is at its best.
_MOST_PLANES = 8
# The same for all the filters of a channel multiplier. With more taps, only the stencil family
# beats tensor cores.
_MOST_FILTERS, _MOST_FILTER_TAPS = 24, 9
# Smaller planes leave much of a tile empty.
_LEAST_SIDE = 32


def _suits_stencil(window: Window, arrays: Arrays) -> bool:
    is_short = max(*window.strides, *window.dilation) == 1 and set(window.shape) <= {3, 5, 7}
    fills_tiles = window.rank > 1 and min(window.in_shape) >= _LEAST_SIDE
    is_aligned = window.in_shape[-1] % 4 == 0
    return is_short and fills_tiles and is_aligned and value_dtype(arrays) == "float32"


def suits_planes(spec: Spec, arrays: Arrays) -> bool:
    ins, groups, outs = channels(arrays)
    if ins > 1 or spec.pool is not None or is_quantized(arrays) or spec.replaces_lax:
        return False
    if any(map(jax.export.is_symbolic_dim, spec.window.in_shape)):  # an item's, under per_item
        return False
    window, suits_stencil = spec.window, _suits_stencil(spec.window, arrays)
    if outs == 1:
        return 1 < groups <= _MOST_PLANES * (2 if suits_stencil else 1)
    is_short = window.taps <= _MOST_FILTER_TAPS and min(window.in_shape) >= _LEAST_SIDE
    is_few = groups * outs <= _MOST_FILTERS
    return spec.implementation is None and is_few and (is_short or suits_stencil)


def as_planes(arrays: Arrays) -> dict[str, jax.Array]:
    """The arrays have one batch axis, and get two more."""

    def split(array: jax.Array) -> jax.Array:
        batch, *rest, groups, members = array.shape
        # XLA cancels only a transpose that moves the channels as one axis.
        first = jnp.moveaxis(array.reshape(batch, *rest, groups * members), -1, 1)
        return first.reshape(batch, groups, members, *rest, 1, 1)

    return {role: a[:, None, None] if role in LABELS else split(a) for role, a in arrays.items()}


def from_planes(y: jax.Array) -> jax.Array:
    batch, groups, members, *spatial, _, _ = y.shape
    last = jnp.moveaxis(y.reshape(batch, groups * members, *spatial), 1, -1)
    return last.reshape(batch, *spatial, groups, members)
