"""Up-sampling and pooling that respect regions."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jax_rrconv._src.arguments.checks import (
    Activation,
    ArrayInput,
    as_values,
    check_implementation,
    parse_flag,
    parse_precision,
)
from jax_rrconv._src.arguments.conv import Conv, float_values, parse_conv
from jax_rrconv._src.arguments.geometry import IntsLike, PaddingLike, parse_pool
from jax_rrconv._src.arguments.layout import DimensionNumbers, parse_pool_layout
from jax_rrconv._src.arguments.padding import AxisNames, PaddingMode, parse_mesh_axes
from jax_rrconv._src.arguments.public import public
from jax_rrconv._src.arguments.result_sharding import conv_spec
from jax_rrconv._src.core.marks import with_stored_cotangent
from jax_rrconv._src.core.region_pool import region_average, region_maximum
from jax_rrconv._src.core.spec import Spec


@public(conv_spec)
def region_conv_transpose(
    x: ArrayInput,
    kernel: ArrayInput,
    regions: ArrayInput | None = None,
    out_regions: ArrayInput | None = None,
    *,
    transpose_kernel: bool = False,
    pad_label: int | None = None,
    bias: ArrayInput | None = None,
    residual: ArrayInput | None = None,
    activation: Activation = None,
    strides: IntsLike = 1,
    padding: PaddingLike = "SAME",
    padding_mode: PaddingMode = "zeros",
    kernel_dilation: IntsLike = 1,
    feature_group_count: int = 1,
    dimension_numbers: DimensionNumbers = None,
    dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    implementation: str | None = None,
    spatial_axis_names: AxisNames = None,
) -> jax.Array:
    """``lax.conv_transpose`` with groups, in which a tap counts only between equal labels.

    The arguments that are not described here are those of `region_conv`.

    Args:
        kernel: ``(*window, in_channels // feature_group_count, out_channels)``.
        regions: Labels on the grid of ``x``.
        out_regions: Labels on the result's grid. Pass both or neither.
        transpose_kernel: Whether ``kernel`` is that of the convolution in the other direction,
            ``(*window, out_channels // feature_group_count, in_channels)``.
        strides: How far apart the inputs land.
        padding: ``"SAME"`` gives ``size * stride`` outputs, and so does Flax's ``"CIRCULAR"``.
            ``"VALID"`` gives all that a tap reaches. Numbers pad ``x`` once it is spread out.
        padding_mode: ``"zeros"``, or ``"wrap"`` for a periodic result. With ``transpose_kernel``
            that is the adjoint of a periodic convolution. ``"CIRCULAR"`` places its windows as Flax
            does, and so is not always one.
    """
    if (regions is None) != (out_regions is None):
        raise ValueError(
            "regions and out_regions come together, one for each grid. A U-Net's decoder has both "
            "from its encoder."
        )
    conv = parse_conv(
        float_values(x, kernel, bias, residual, dtype), activation, strides, padding, padding_mode,
        kernel_dilation, feature_group_count, dimension_numbers, precision, implementation,
        spatial_axis_names, transpose_kernel=parse_flag("transpose_kernel", transpose_kernel),
    )  # fmt: skip
    return conv.with_labels(regions, out_regions, pad_label).run()


@public(conv_spec)
def region_pool(
    x: ArrayInput,
    regions: ArrayInput | None,
    out_regions: ArrayInput | None = None,
    *,
    pool_window: IntsLike,
    pool_strides: IntsLike | None = None,
    pool_padding: PaddingLike = "VALID",
    pool: str = "max",
    pad_label: int | None = None,
    dimension_numbers: DimensionNumbers = None,
    implementation: str | None = None,
    spatial_axis_names: AxisNames = None,
) -> jax.Array:
    """The maximum or the mean of the taps that have the output's label; 0 if there are none.

    The other arguments are those of `region_conv` and `conv_pool`.

    Args:
        x: ``(*batch, *spatial, channels)``.
        regions: ``(*batch, *spatial)`` or ``spatial``. None means no labels.
        out_regions: By default, what `propagate_regions` gives for the pool's geometry.
        pool_window: One size for each spatial axis. An int is that size on all of them, and needs
            ``x`` to have exactly one batch axis.
        pool: ``"max"`` gives a tie's gradient to the first maximum. ``"avg"`` divides by the number
            of taps kept, so it does not count the padding.
        dimension_numbers: As for a convolution. The kernel's part only names the spatial axes.
        implementation: An average runs on the depthwise kernels, and a maximum has its own.

    Returns:
        ``(*batch, *pooled_spatial, channels)``, or the layout that ``dimension_numbers`` gives.
    """
    check_implementation(implementation)
    values = as_values({"x": x})["x"]
    layout = parse_pool_layout(values.shape, pool_window, dimension_numbers)
    values = values.transpose(layout.x)
    batch, spatial = values.shape[: -1 - layout.rank], values.shape[-1 - layout.rank : -1]
    window = parse_pool(spatial, pool, pool_window, pool_strides, pool_padding).window
    spec = Spec(window, None, None, parse_precision("highest"), implementation)
    spec = dataclasses.replace(spec, mesh_axes=parse_mesh_axes(window, spatial_axis_names))
    call = Conv(spec, {"x": jnp.expand_dims(values, -1)}, layout, batch)
    call = call.with_labels(regions, out_regions, pad_label)
    reduce = region_maximum if pool == "max" else region_average
    return with_stored_cotangent(layout.to_caller(reduce(call.spec, call.arrays).squeeze(-1)))
