"""The public convolutions."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_rrconv import _labels
from jax_rrconv._arguments import ArrayInput, as_values, check_choice, names_errors, parse_precision
from jax_rrconv._derivatives import convolve
from jax_rrconv._layout import DimensionNumbers, Layout, parse_layout
from jax_rrconv._normalize import normalized_conv
from jax_rrconv._spec import ACTIVATIONS, LABELS, ForcedFamily, Shape, Spec
from jax_rrconv._window import IntsLike, PaddingLike, copy_mode, parse_int, parse_window


@dataclasses.dataclass(frozen=True)
class _Conv:
    """A checked call, with its arrays as the primitives take them."""

    spec: Spec
    arrays: dict[str, jax.Array]
    layout: Layout
    batch: Shape
    copy_mode: str | None

    def run(self, normalize: str | None = None) -> jax.Array:
        spec, arrays = self.spec, dict(self.arrays)
        if self.copy_mode is not None:
            widths = ((0, 0),) * len(self.batch) + spec.window.padding
            arrays["x"] = jnp.pad(arrays["x"], (*widths, (0, 0), (0, 0)), self.copy_mode)
            if "regions" in arrays:
                arrays["regions"] = jnp.pad(arrays["regions"], widths, self.copy_mode)
            spec = dataclasses.replace(spec, window=spec.window.without_padding())
        y = (
            convolve(spec, arrays)
            if normalize is None
            else normalized_conv(spec, arrays, normalize)
        )
        return self.layout.to_caller(y.reshape(*y.shape[:-2], y.shape[-2] * y.shape[-1]))

    def with_labels(self, regions: Any, out_regions: Any, pad_label: Any) -> "_Conv":
        def arrange(name: str, value: Any, spatial: Shape) -> _labels.Labels:
            labels = _labels.as_labels(name, value)
            return self.layout.arrange_labels(name, labels, self.batch, spatial)

        window = self.spec.window
        ins = arrange("regions", regions, window.in_shape)
        if out_regions is None:
            outs = _labels.propagate(ins, window)
        else:
            outs = arrange("out_regions", out_regions, window.out_shape)
        if pad_label is not None:
            is_bool = getattr(pad_label, "dtype", None) == jnp.bool_
            pad_label = parse_int("pad_label", pad_label.astype(int) if is_bool else pad_label)
        *labels, pad_label = _labels.unify(ins, outs, pad_label)
        return dataclasses.replace(
            self,
            spec=dataclasses.replace(self.spec, pad_label=pad_label),
            arrays=self.arrays | dict(zip(LABELS, labels, strict=True)),
        )


def _check_channels(values: dict[str, jax.Array], layout: Layout, groups: int) -> None:
    x, kernel = values["x"].shape, values["kernel"].shape
    ins, per_group, outs = x[layout.x[-1]], kernel[layout.kernel[-2]], kernel[layout.kernel[-1]]
    count = f"feature_group_count={groups}"
    if groups < 1:
        raise ValueError(f"{count} must be at least 1.")
    if ins % groups:
        raise ValueError(f"{count} must divide the {ins} input channels (x has shape {x}).")
    if outs % groups:
        raise ValueError(
            f"{count} must divide the {outs} output channels (kernel has shape {kernel})."
        )
    if per_group * groups != ins:
        hint = f" For a depthwise kernel pass feature_group_count={ins}." if per_group == 1 else ""
        raise ValueError(
            f"kernel has shape {kernel}, with {per_group} input channels per group, but x has "
            f"shape {x} and {count}, which needs {ins} // {groups} = {ins // groups}.{hint}"
        )
    if "bias" in values and values["bias"].shape != (outs,):
        raise ValueError(
            f"bias has shape {values['bias'].shape}; it must be ({outs},), one per output channel."
        )


def _parse(
    x: ArrayInput,
    kernel: ArrayInput,
    bias: ArrayInput | None,
    residual: ArrayInput | None,
    activation: str | None,
    strides: IntsLike,
    padding: PaddingLike,
    kernel_dilation: IntsLike,
    feature_group_count: int,
    dimension_numbers: DimensionNumbers,
    precision: lax.PrecisionLike,
    implementation: str | ForcedFamily | None,
) -> _Conv:
    check_choice("activation", activation, ACTIVATIONS)
    if not isinstance(implementation, ForcedFamily):
        check_choice("implementation", implementation, ("native", "xla"))
    optional = {name: v for name, v in (("bias", bias), ("residual", residual)) if v is not None}
    values = as_values({"x": x, "kernel": kernel} | optional)
    layout = parse_layout(values["x"].shape, values["kernel"].shape, dimension_numbers)
    groups = parse_int("feature_group_count", feature_group_count)
    _check_channels(values, layout, groups)

    arrays = {
        "x": values["x"].transpose(layout.x),
        "kernel": values["kernel"].transpose(layout.kernel),
    }
    shape, (*window_shape, _, outs) = arrays["x"].shape, arrays["kernel"].shape
    if 0 in window_shape:
        raise ValueError(
            f"kernel has shape {values['kernel'].shape}; its window must not be empty."
        )
    batch, spatial = shape[: -1 - layout.rank], shape[-1 - layout.rank : -1]
    window = parse_window(spatial, window_shape, strides, padding, kernel_dilation)
    if "residual" in values:
        wanted = layout.caller_shape((*batch, *window.out_shape, outs))
        if values["residual"].shape != wanted:
            raise ValueError(
                f"residual has shape {values['residual'].shape}; it must have the output's, "
                f"{wanted}."
            )
        arrays["residual"] = values["residual"].transpose(layout.y)
    if "bias" in values:
        arrays["bias"] = values["bias"]

    for role, array in arrays.items():
        shared = (1,) * len(batch) if role in ("kernel", "bias") else ()
        arrays[role] = array.reshape(*shared, *array.shape[:-1], groups, array.shape[-1] // groups)
    spec = Spec(window, None, activation, parse_precision(precision), implementation)
    return _Conv(spec, arrays, layout, batch, copy_mode(padding))


@names_errors
def region_conv(
    x: ArrayInput,
    kernel: ArrayInput,
    regions: ArrayInput,
    out_regions: ArrayInput | None = None,
    *,
    pad_label: int | None = None,
    normalize: str | None = None,
    bias: ArrayInput | None = None,
    residual: ArrayInput | None = None,
    activation: str | None = None,
    strides: IntsLike = 1,
    padding: PaddingLike = "SAME",
    kernel_dilation: IntsLike = 1,
    feature_group_count: int = 1,
    dimension_numbers: DimensionNumbers = None,
    precision: lax.PrecisionLike = None,
    implementation: str | None = None,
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
        out_regions: The outputs' labels, likewise. By default `propagate_regions` gives them.
        pad_label: A static label. Inputs with it feed nothing and get zero gradient; outputs with
            it are exactly 0.
        normalize: Applied before the bias. ``"count"`` multiplies by window size / taps kept, as a
            partial convolution does. ``"weight"`` divides by the sum of the weights kept, as a
            smoothing filter does. Where the divisor is 0 the quotient and its gradients are 0.
        bias: ``(out_channels,)``.
        residual: Added before the activation; it has the output's shape.
        activation: ``"relu"``, ``"sigmoid"``, ``"hard_swish"``, ``"silu"`` or ``"gelu"``, as in
            ``jax.nn``.
        strides: An int, or one per spatial axis.
        padding: ``"SAME"``, ``"SAME_LOWER"``, ``"VALID"``, ``"CAUSAL"`` (1-D), ``"CIRCULAR"``,
            ``"REFLECT"``, an int, or per axis an int or ``(low, high)``; negative amounts crop.
            ``"CIRCULAR"`` and ``"REFLECT"`` pad labels like values.
        kernel_dilation: An int, or one per spatial axis.
        feature_group_count: Any divisor of both channel counts; ``in_channels`` is depthwise.
        dimension_numbers: None for the layouts above, or any ``lax`` spelling, such as
            ``("NCHW", "OIHW", "NCHW")``. Labels still have the batch first and no channel axis;
            their spatial axes come in the same order as those of the values they label.
        precision: As in ``lax``. It only affects the matrix products of the XLA path: depthwise
            convolution and the CUDA kernels always keep float32 accuracy.
        implementation: None for the fastest path, ``"native"`` for the CUDA kernels or an error
            that says why not, ``"xla"`` for plain JAX on any platform. See `explain`.

    Returns:
        ``(*batch, *out_spatial, out_channels)``, or the layout that ``dimension_numbers`` gives.

    Raises:
        ValueError, TypeError: While tracing, if a shape, type or option does not fit.
    """
    check_choice("normalize", normalize, ("count", "weight"))
    conv = _parse(
        x, kernel, bias, residual, activation, strides, padding, kernel_dilation,
        feature_group_count, dimension_numbers, precision, implementation,
    )  # fmt: skip
    return conv.with_labels(regions, out_regions, pad_label).run(normalize)


@names_errors
def grouped_conv(
    x: ArrayInput,
    kernel: ArrayInput,
    *,
    bias: ArrayInput | None = None,
    residual: ArrayInput | None = None,
    activation: str | None = None,
    strides: IntsLike = 1,
    padding: PaddingLike = "SAME",
    kernel_dilation: IntsLike = 1,
    feature_group_count: int = 1,
    dimension_numbers: DimensionNumbers = None,
    precision: lax.PrecisionLike = None,
    implementation: str | None = None,
) -> jax.Array:
    """``activation(conv(x, kernel) + bias + residual)``, dense, grouped or depthwise.

    This is `region_conv` without labels; the arguments and the result are described there.
    """
    return _parse(
        x, kernel, bias, residual, activation, strides, padding, kernel_dilation,
        feature_group_count, dimension_numbers, precision, implementation,
    ).run()  # fmt: skip
