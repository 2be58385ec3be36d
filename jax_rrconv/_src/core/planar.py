"""Channels-first depthwise calls with few channels, as batches of images with one channel.

The channel axis becomes the last batch axis, along which the kernel varies and the labels are
shared. That is the order in which the caller's arrays lie, so XLA cancels the transposes here
against those that brought the channels last.
"""

import jax
import jax.numpy as jnp

from jax_rrconv._src.core.roles import LABELS
from jax_rrconv._src.core.spec import (
    Arrays,
    Spec,
    channels,
    is_depthwise,
    is_quantized,
    value_dtype,
)
from jax_rrconv._src.core.window import Window

# With more, the kernels that spread threads across channels make up for the transposes. That takes
# twice as many where the stencil family is at its best.
_MOST_PLANES = 8


def _suits_stencil(window: Window, arrays: Arrays) -> bool:
    is_short = max(*window.strides, *window.dilation) == 1 and set(window.shape) <= {3, 5, 7}
    fills_tiles = window.rank > 1 and min(window.in_shape) >= 32 and window.in_shape[-1] % 4 == 0
    return is_short and fills_tiles and value_dtype(arrays) == "float32"


def suits_planes(spec: Spec, arrays: Arrays) -> bool:
    is_plain = spec.pool is None and not is_quantized(arrays) and not spec.replaces_lax
    most = _MOST_PLANES * (2 if _suits_stencil(spec.window, arrays) else 1)
    return is_plain and is_depthwise(arrays) and 1 < channels(arrays)[1] <= most


def as_planes(arrays: Arrays) -> dict[str, jax.Array]:
    """The arrays have one batch axis, and get a second."""
    return {
        role: a[:, None] if role in LABELS else jnp.moveaxis(a.squeeze(-1), -1, 1)[..., None, None]
        for role, a in arrays.items()
    }


def from_planes(y: jax.Array) -> jax.Array:
    return jnp.moveaxis(y.squeeze((-2, -1)), 1, -1)[..., None]
