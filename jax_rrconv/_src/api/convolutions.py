"""The public convolutions."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_rrconv._src.arguments.checks import Activation, ArrayInput, as_values, parse_flag
from jax_rrconv._src.arguments.conv import float_values, int8_values, parse_conv, parse_scales
from jax_rrconv._src.arguments.geometry import IntsLike, PaddingLike
from jax_rrconv._src.arguments.layout import DimensionNumbers
from jax_rrconv._src.arguments.normalization import (
    check_given_weights,
    check_weight_sums,
    parse_normalization,
)
from jax_rrconv._src.arguments.padding import AxisNames, PaddingMode
from jax_rrconv._src.arguments.public import public
from jax_rrconv._src.arguments.result_sharding import conv_spec, matmul_spec, partial_specs

_SCALES = ("x_scale", "kernel_scale", "out_scale")


@public(conv_spec, check_values=check_given_weights)
def region_conv(
    x: ArrayInput,
    kernel: ArrayInput,
    regions: ArrayInput | None = None,
    out_regions: ArrayInput | None = None,
    *,
    pad_label: int | None = None,
    boundary: str = "skip",
    normalize: str | None = None,
    empty_value: ArrayLike = 0,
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
    """A convolution in which a tap counts only where the input's label equals the output's.

    With ``i`` the input position that tap ``k`` gives output ``o``, and ``ci`` running over the
    channels of ``co``'s group::

        y[n, o, co] = activation(
            bias[co] + residual[n, o, co] + sum over k and ci of
            [regions[n, i] == out_regions[n, o]] * kernel[k, ci, co] * x[n, i, ci])

    A tap in another region or in the padding is skipped, not multiplied by zero: changing one
    region's values, even to NaN, changes no bit of another region's outputs or input gradients.
    The result is differentiable to any order in ``x``, ``kernel``, ``bias`` and ``residual``, which
    promote to one of float32, bfloat16, float16 and float64. Half types accumulate in float32.

    Args:
        x: ``(*batch, *spatial, in_channels)``, with any number of batch axes and 1 to 3 spatial.
        kernel: ``(*window, in_channels // feature_group_count, out_channels)``.
        regions: Integer or bool labels, ``(*batch, *spatial)``, or ``spatial`` to share them across
            the batch. Every value is an ordinary label, and new labels never recompile.
            None means no labels, so that ``pad_label`` has nothing to match.
        out_regions: The outputs' labels, likewise. By default `propagate_regions` gives them.
        pad_label: A static label. Inputs with it feed nothing and get zero gradient; outputs with
            it are exactly 0.
        boundary: With ``"center"``, a tap that would be skipped reads ``x`` at the output's own
            position instead. A Laplacian then has no flux through a region's edge, and Sobel gives
            0 on a constant region. The output must have the input's grid, and no ``normalize``.
        normalize: Applied before the bias. ``"count"`` multiplies by window size / taps kept, as a
            partial convolution does. ``"weight"`` divides by the sum of the weights kept, as a
            smoothing filter does. Weights that cancel get a warning, unless they are traced.
        empty_value: The quotient where the divisor is 0, as in a window that keeps nothing. No
            gradient reaches ``x`` or ``kernel`` from there.
        bias: ``(out_channels,)``.
        residual: Added before the activation; it has the output's shape.
        activation: ``"relu"``, ``"relu6"``, ``"sigmoid"``, ``"hard_swish"``, ``"silu"`` (or
            ``"swish"``), ``"gelu"``, which is JAX's tanh form, or ``"gelu_exact"``, which is
            PyTorch's erf form; or the ``jax.nn`` function of that name.
        strides: An int, or one per spatial axis.
        padding: ``"SAME"``, ``"SAME_LOWER"``, ``"VALID"``, ``"CAUSAL"`` (1-D), ``"CIRCULAR"``,
            ``"REFLECT"``, an int, or per axis an int or ``(low, high)``; negative amounts crop.
            ``"CIRCULAR"`` and ``"REFLECT"`` are Flax's, and imply a ``padding_mode``.
        padding_mode: What lies in the padding, for all axes or for each: ``"zeros"``, whose taps
            are skipped, or the copies of ``jnp.pad``'s ``"wrap"``, ``"reflect"``, ``"symmetric"``
            or ``"edge"``. Labels are padded like values.
        kernel_dilation: An int, or one per spatial axis.
        feature_group_count: Any divisor of both channel counts; ``in_channels`` is depthwise.
        dimension_numbers: None for the layouts above, or any ``lax`` spelling, such as
            ``("NCHW", "OIHW", "NCHW")``. Labels still have the batch first and no channel axis;
            their spatial axes come in the same order as those of the values they label.
        dtype: The type of the computation and the result, which the values are cast to. A float32
            ``kernel`` or ``bias`` still gets its gradient in float32, never rounded to a half type.
        precision: As in ``lax``. Below ``"highest"``, a GPU may round float32 operands to TF32.
            A dot algorithm counts as ``"default"``, as it does for ``lax``'s convolution. Depthwise
            convolution always keeps float32 accuracy.
        implementation: None for the fastest path, ``"native"`` for our CUDA or CPU kernels or an
            error that says why not, ``"xla"`` for plain JAX on any platform. See `explain`.
        spatial_axis_names: Inside ``shard_map``: for each spatial axis the mesh axis that splits
            it, a tuple of them, or None. The shards then exchange halos, and padding applies to
            the edges of the whole array. Under ``jit`` alone this happens by itself.

    Returns:
        ``(*batch, *out_spatial, out_channels)``, or the layout that ``dimension_numbers`` gives.

    Raises:
        ValueError, TypeError: While tracing, if a shape, type or option does not fit.
    """
    normalization = parse_normalization(normalize, empty_value)
    if not (isinstance(boundary, str) and boundary in ("skip", "center")):
        raise ValueError(f"boundary={boundary!r} must be 'skip' or 'center'.")
    if boundary == "center" and normalize is not None:
        raise ValueError(f"boundary='center' skips no tap, so it takes no normalize={normalize!r}.")
    conv = parse_conv(
        float_values(x, kernel, bias, residual, dtype), activation, strides, padding, padding_mode,
        kernel_dilation, feature_group_count, dimension_numbers, precision, implementation,
        spatial_axis_names,
    )  # fmt: skip
    check_weight_sums(normalize, kernel, conv.layout)
    conv = conv.with_labels(regions, out_regions, pad_label)
    return conv.run_with_center() if boundary == "center" else conv.run(normalization)


@public(conv_spec)
def grouped_conv(
    x: ArrayInput,
    kernel: ArrayInput,
    *,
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
    """``activation(conv(x, kernel) + bias + residual)``, dense, grouped or depthwise.

    This is `region_conv` without labels; the arguments and the result are described there.
    """
    return parse_conv(
        float_values(x, kernel, bias, residual, dtype), activation, strides, padding, padding_mode,
        kernel_dilation, feature_group_count, dimension_numbers, precision, implementation,
        spatial_axis_names,
    ).run()  # fmt: skip


@public(conv_spec)
def masked_conv(
    x: ArrayInput,
    kernel: ArrayInput,
    mask: ArrayInput,
    *,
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
    """``where(mask, grouped_conv(x, kernel, ...), 0)``, without the work of masked outputs.

    A masked output is exactly 0, bias or not, and its cotangent reaches no gradient, even if it is
    NaN. The other arguments and the result are those of `region_conv`.

    Args:
        mask: Bool or integer, nonzero where an output is wanted: ``(*batch, *out_spatial)``, or
            ``out_spatial`` to share it across the batch. A new mask never recompiles.
            `propagate_mask` makes one from a mask of the inputs.
    """
    conv = parse_conv(
        float_values(x, kernel, bias, residual, dtype), activation, strides, padding, padding_mode,
        kernel_dilation, feature_group_count, dimension_numbers, precision, implementation,
        spatial_axis_names,
    )  # fmt: skip
    return conv.with_mask(mask).run()


@public(partial_specs)
def partial_conv(
    x: ArrayInput,
    kernel: ArrayInput,
    mask: ArrayInput,
    *,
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
) -> tuple[jax.Array, jax.Array]:
    """The partial convolution of Liu et al. (2018), for inputs with holes::

        y = activation(sum over the valid inputs * slots / valid slots + bias + residual)

    A slot is a tap, or with a mask by channel a tap and an input channel of the output's group.
    Padding of zeros is not valid. Where no slot is valid ``y`` is exactly 0. What ``x`` holds under
    the mask, even NaN, reaches no result or gradient. The other arguments are those of
    `region_conv`.

    Args:
        mask: Bool or integer, nonzero where ``x`` is valid. It is shaped like labels, or has the
            axes of ``x`` with one channel or all of them.

    Returns:
        ``y``, and the mask for the next layer: bool, ``(*batch, *out_spatial)``, true where any
        slot is valid.
    """
    return parse_conv(
        float_values(x, kernel, bias, residual, dtype), activation, strides, padding, padding_mode,
        kernel_dilation, feature_group_count, dimension_numbers, precision, implementation,
        spatial_axis_names,
    ).run_partial(mask)  # fmt: skip


@public(conv_spec)
def conv_pool(
    x: ArrayInput,
    kernel: ArrayInput,
    *,
    pool_window: IntsLike,
    pool_strides: IntsLike | None = None,
    pool_padding: PaddingLike = "VALID",
    pool: str = "max",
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
    """``pool(activation(conv(x, kernel) + bias + residual))``.

    Where the pool's windows do not overlap, the CUDA kernels never write the convolution's output,
    and training does not keep it. The other arguments are those of `region_conv`; ``residual`` has
    the shape of the convolution's output, before pooling.

    Args:
        pool_window: An int, or one per spatial axis.
        pool_strides: Likewise. None means ``pool_window``.
        pool_padding: ``"VALID"``, ``"SAME"``, ``"SAME_LOWER"``, an int, or per axis an int or
            ``(low, high)``.
        pool: ``"max"`` skips the padding, and gives a tie's gradient to the first maximum.
            ``"avg"`` counts the padding as zeros.

    Returns:
        ``(*batch, *pooled_spatial, out_channels)``, or the layout that ``dimension_numbers`` gives.
    """
    conv = parse_conv(
        float_values(x, kernel, bias, residual, dtype), activation, strides, padding, padding_mode,
        kernel_dilation, feature_group_count, dimension_numbers, precision, implementation,
        spatial_axis_names,
    )  # fmt: skip
    return conv.with_pool(pool, pool_window, pool_strides, pool_padding).run()


def _check_given_scales(given: Mapping[str, Any]) -> None:
    parse_scales(**{name: given[name] for name in _SCALES}, count=np.size(given["kernel_scale"]))


@public(conv_spec, *_SCALES, check_values=_check_given_scales)
def quantized_conv(
    x: ArrayInput,
    kernel: ArrayInput,
    *,
    x_scale: ArrayInput,
    kernel_scale: ArrayInput,
    out_scale: ArrayInput,
    bias: ArrayInput | None = None,
    activation: Activation = None,
    strides: IntsLike = 1,
    padding: PaddingLike = "SAME",
    padding_mode: PaddingMode = "zeros",
    kernel_dilation: IntsLike = 1,
    feature_group_count: int = 1,
    dimension_numbers: DimensionNumbers = None,
    implementation: str | None = None,
    spatial_axis_names: AxisNames = None,
) -> jax.Array:
    """A grouped convolution of int8 values, for inference.

    An integer ``q`` with scale ``s`` stands for ``q * s``; there are no zero points. The sum and
    its bias are added exactly, and each later step is one float32 operation::

        real = (conv(x, kernel) + bias) * (x_scale * kernel_scale)
        y = clip(round(activation(real) / out_scale), -128, 127)

    Halves round away from zero. With no activation, ``"relu"``, ``"relu6"`` or ``"hard_swish"``
    every path gives the same bits. The other arguments are those of `region_conv`.

    Args:
        x: int8, ``(*batch, *spatial, in_channels)``.
        kernel: int8, ``(*window, in_channels // feature_group_count, out_channels)``.
        x_scale: A positive scalar. The scales may be traced.
        kernel_scale: A positive scalar, or ``(out_channels,)``.
        out_scale: A positive scalar.
        bias: int32, ``(out_channels,)``, in units of ``x_scale * kernel_scale``.

    Returns:
        int8, ``(*batch, *out_spatial, out_channels)``.

    Raises:
        TypeError: If it is differentiated.
    """
    conv = parse_conv(
        int8_values(x, kernel, bias), activation, strides, padding, padding_mode,
        kernel_dilation, feature_group_count, dimension_numbers, "default", implementation,
        spatial_axis_names,
    )  # fmt: skip
    return conv.with_scales(x_scale, kernel_scale, out_scale).run()


@public(matmul_spec, "a", "b")
def conv1x1_matmul(
    a: ArrayInput,
    b: ArrayInput,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    precision: lax.PrecisionLike = None,
    implementation: str | None = None,
) -> jax.Array:
    """The matrix product ``a @ b``, as a convolution with one tap. ``vmap`` gives batches.

    Args:
        a: ``(m, k)``, or ``(k, m)`` with ``transpose_a``.
        b: ``(k, n)``, or ``(n, k)`` with ``transpose_b``.
        transpose_a: Whether to multiply by ``a.T``.
        transpose_b: Whether to multiply by ``b.T``.
        precision: As in `region_conv`.
        implementation: As in `region_conv`. ``"xla"`` runs XLA's own matrix product.

    Returns:
        ``(m, n)``.
    """
    matrices = as_values({"a": a, "b": b})
    for name, matrix in matrices.items():
        if matrix.ndim != 2:
            raise ValueError(
                f"{name} has shape {matrix.shape}; it must have 2 axes. Use jax.vmap for batches."
            )
    lhs = matrices["a"].T if parse_flag("transpose_a", transpose_a) else matrices["a"]
    rhs = matrices["b"].T if parse_flag("transpose_b", transpose_b) else matrices["b"]
    if lhs.shape[1] != rhs.shape[0]:
        raise ValueError(
            f"a has shape {matrices['a'].shape} with transpose_a={transpose_a}, and b has shape "
            f"{matrices['b'].shape} with transpose_b={transpose_b}; the sizes that are summed "
            f"over, {lhs.shape[1]} and {rhs.shape[0]}, must be equal."
        )
    values = {"x": lhs, "kernel": rhs[None]}
    return parse_conv(
        values, None, 1, "VALID", "zeros", 1, 1, None, precision, implementation
    ).run()
