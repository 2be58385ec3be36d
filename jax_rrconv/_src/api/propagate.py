"""Carries labels and masks from the input grid to the output grid."""

from typing import cast

import jax
import jax.numpy as jnp

from jax_rrconv._src.arguments.checks import ArrayInput, check_no_channel_axis
from jax_rrconv._src.arguments.geometry import IntsLike, PaddingLike, parse_int, parse_window_over
from jax_rrconv._src.arguments.labels import as_labels, as_mask, mark_mixed, propagate, too_wide
from jax_rrconv._src.arguments.padding import PaddingMode, with_modes
from jax_rrconv._src.arguments.public import public
from jax_rrconv._src.arguments.result_sharding import propagated_spec
from jax_rrconv._src.core.marks import over_whole_axes
from jax_rrconv._src.core.padding import Border
from jax_rrconv._src.core.pooling import combine_taps


@public(propagated_spec)
def propagate_regions(
    regions: ArrayInput,
    kernel_size: IntsLike,
    *,
    strides: IntsLike = 1,
    padding: PaddingLike = "SAME",
    kernel_dilation: IntsLike = 1,
    mixed_label: int | None = None,
) -> jax.Array:
    """The labels that `region_conv` gives its outputs by default, for use in the next layer.

    Along each axis, output ``o`` takes the label at
    ``clip(o * stride + (dilated_window - 1 - total_padding) // 2, 0, size - 1)``. That is
    ``regions`` itself for SAME and CAUSAL padding at stride 1, and the window's centre for VALID.
    With SAME and strides it may be another tap: the first, for window 3, stride 2 and an even size.

    Args:
        regions: Integer or bool labels, ``(*batch, *spatial)``, with no channel axis.
        kernel_size: The window, one size per spatial axis. As in Flax, an int means one axis.
        strides: As in `region_conv`.
        padding: As in `region_conv`.
        kernel_dilation: As in `region_conv`.
        mixed_label: A label for the outputs whose taps read several, which must fit the labels'
            type. Under VALID, each packed item then keeps just the outputs that it has alone.

    Returns:
        Labels of the same type, ``(*batch, *out_spatial)``. NumPy labels that JAX would truncate
        to 32 bits come back as a NumPy array.
    """
    labels = as_labels("regions", regions)
    window = parse_window_over(
        "regions", labels.shape, kernel_size, strides, padding, kernel_dilation
    )
    check_no_channel_axis("regions", labels.shape, window.shape)
    result = propagate(labels, window)
    if mixed_label is not None:
        result = mark_mixed(labels, result, window, parse_int("mixed_label", mixed_label))
    return cast(jax.Array, result) if too_wide(result) else jnp.asarray(result)


@public(propagated_spec)
def propagate_mask(
    mask: ArrayInput,
    kernel_size: IntsLike,
    *,
    strides: IntsLike = 1,
    padding: PaddingLike = "SAME",
    padding_mode: PaddingMode = "zeros",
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
        padding_mode: As in `region_conv`.
        kernel_dilation: As in `region_conv`.

    Returns:
        Zeros and ones of the same type, ``(*batch, *out_spatial)``, for `masked_conv`.
    """
    mask = as_mask(mask)
    window = parse_window_over("mask", mask.shape, kernel_size, strides, padding, kernel_dilation)
    check_no_channel_axis("mask", mask.shape, window.shape)
    dtype, batch = jax.dtypes.canonicalize_dtype(mask.dtype), mask.shape[: -window.rank]
    border = Border(with_modes(window, padding, padding_mode))
    grow = lambda mask: combine_taps(
        jax.lax.max, border.remaining, border.fill(mask, len(batch)), len(batch)
    )
    reached = over_whole_axes(grow, jnp.asarray(mask != 0, jnp.uint8), window, len(batch))
    return reached.astype(dtype)
