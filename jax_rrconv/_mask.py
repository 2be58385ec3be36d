"""Masks: checking them, and carrying them to the output grid."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_rrconv._arguments import ArrayInput, as_array, check_no_channel_axis, names_errors
from jax_rrconv._explicit import like_batch_of
from jax_rrconv._window import IntsLike, PaddingLike, copy_mode, parse_window_over


def as_mask(value: Any) -> jax.Array | np.ndarray:
    mask = as_array("mask", value, "bools or integers")
    if not (jnp.issubdtype(mask.dtype, jnp.integer) or mask.dtype == bool):
        got = "None" if value is None else mask.dtype
        raise TypeError(f"mask must be bool or integer; got {got}. Pass one such as mask != 0.")
    return mask


@names_errors
@like_batch_of("mask")
def propagate_mask(
    mask: ArrayInput,
    kernel_size: IntsLike,
    *,
    strides: IntsLike = 1,
    padding: PaddingLike = "SAME",
    kernel_dilation: IntsLike = 1,
) -> jax.Array:
    """The outputs that a mask of the inputs reaches: 1 where any tap of the window is nonzero.

    The window runs over the last axes of the mask, one for each entry of ``kernel_size``::

        propagate_mask(image_mask, (3, 3))  # (height, width): spreads along both
        propagate_mask(image_mask, 3)       # a batch of rows: spreads along the width alone

    Args:
        mask: Bool or integer, ``(*batch, *spatial)``, with no channel axis.
        kernel_size: The window, one size per spatial axis. As in Flax, an int means one axis.
        strides: As in `region_conv`.
        padding: As in `region_conv`.
        kernel_dilation: As in `region_conv`.

    Returns:
        Zeros and ones of the same type, ``(*batch, *out_spatial)``, for `masked_conv`.
    """
    mask = as_mask(mask)
    window = parse_window_over("mask", mask.shape, kernel_size, strides, padding, kernel_dilation)
    check_no_channel_axis("mask", mask.shape, window.shape)
    dtype, batch = jax.dtypes.canonicalize_dtype(mask.dtype), mask.shape[: -window.rank]
    if 0 in window.out_shape:
        return jnp.zeros(batch + window.out_shape, dtype)

    reached, widths = jnp.asarray(mask != 0, jnp.uint8), ((0, 0),) * len(batch) + window.padding
    if mode := copy_mode(padding):
        reached = jnp.pad(reached, widths, mode)
    else:
        reached = lax.pad(reached, np.uint8(0), [(*pair, 0) for pair in widths])
    # One axis at a time costs the sum of the window's sizes, not their product.
    for axis, along in enumerate(zip(window.shape, window.strides, window.dilation, strict=True)):
        shape, steps, dilation = (
            [value if i == len(batch) + axis else 1 for i in range(mask.ndim)] for value in along
        )
        reached = lax.reduce_window(
            reached, np.uint8(0), lax.max, shape, steps, "VALID", window_dilation=dilation
        )
    return reached.astype(dtype)
