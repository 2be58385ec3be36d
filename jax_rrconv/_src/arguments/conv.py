"""A public call, checked and brought to the layout of the primitives."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jax_rrconv._src.arguments.checks import (
    Activation,
    ArrayInput,
    as_integers,
    as_numbers,
    as_scale,
    as_values,
    check_implementation,
    check_shape,
    is_real,
    parse_activation,
    parse_precision,
    parse_value_type,
)
from jax_rrconv._src.arguments.geometry import (
    IntsLike,
    PaddingLike,
    parse_int,
    parse_pool,
    parse_window,
)
from jax_rrconv._src.arguments.labels import (
    Labels,
    as_labels,
    as_mask,
    parse_pad_label,
    propagate,
    unify,
)
from jax_rrconv._src.arguments.layout import DimensionNumbers, Layout, parse_layout
from jax_rrconv._src.arguments.padding import AxisNames, PaddingMode, parse_mesh_axes, with_modes
from jax_rrconv._src.arguments.transposed import (
    check_transposed_modes,
    parse_transposed_window,
    untransposed,
)
from jax_rrconv._src.core.center import skipped_terms
from jax_rrconv._src.core.marks import with_stored_cotangent
from jax_rrconv._src.core.normalize import Normalization, normalized_conv
from jax_rrconv._src.core.partial import partial_conv
from jax_rrconv._src.core.planar import as_planes, from_planes, suits_planes
from jax_rrconv._src.core.primitives import bind, forward_p
from jax_rrconv._src.core.roles import LABELS, PARAMETERS
from jax_rrconv._src.core.spec import (
    ForcedFamily,
    Shape,
    Spec,
    accumulator,
    channels,
    parameter_type,
)
from jax_rrconv._src.core.transposed import transposed_conv


@dataclasses.dataclass(frozen=True)
class Conv:
    """A checked call, with its arrays as the primitives take them."""

    spec: Spec
    arrays: dict[str, jax.Array]
    layout: Layout
    batch: Shape
    transposed: bool = False  # if so, the window runs from the result to x

    def _to_caller(self, y: jax.Array) -> jax.Array:
        y = self.layout.to_caller(y.reshape(*y.shape[:-2], y.shape[-2] * y.shape[-1]))
        return with_stored_cotangent(y)

    def run(self, normalization: Normalization | None = None) -> jax.Array:
        spec, arrays = self.spec, self.arrays
        if self.transposed:
            return self._to_caller(transposed_conv(spec, arrays))
        by_planes = self.layout.is_channels_first and suits_planes(spec, arrays)
        arrays = as_planes(arrays) if by_planes else arrays
        if normalization is not None:
            y = normalized_conv(spec, arrays, normalization)
        else:
            (y,) = bind(forward_p, spec, arrays, ("y",))
        return self._to_caller(from_planes(y) if by_planes else y)

    def run_with_center(self) -> jax.Array:
        """Half types run in float32, so that the two parts of a sum are rounded once."""
        window, dtype = self.spec.window, self.arrays["x"].dtype
        if not window.keeps_size:
            raise ValueError(
                "boundary='center' needs outputs on the grid of the inputs, at a stride of 1; "
                f"{window.in_shape} gives {window.out_shape} at strides={window.strides}."
            )
        spec = dataclasses.replace(self.spec, wide_gradients=False)
        arrays = {
            role: a if role in LABELS else a.astype(accumulator(dtype))
            for role, a in self.arrays.items()
        }
        arrays["residual"] = arrays.get("residual", 0) + skipped_terms(spec, arrays)
        return dataclasses.replace(self, spec=spec, arrays=arrays).run().astype(dtype)

    def run_partial(self, mask: Any) -> tuple[jax.Array, jax.Array]:
        """The result, and the new mask in the order of the result's spatial axes."""
        valid = self.layout.arrange_validity(as_mask(mask) != 0, self.arrays["x"].shape)
        y, kept = partial_conv(self.spec, self.arrays, valid)
        return self._to_caller(y), self.layout.labels_to_caller(kept)

    def with_spec(self, **changes: Any) -> "Conv":
        return dataclasses.replace(self, spec=dataclasses.replace(self.spec, **changes))

    def with_arrays(self, **arrays: jax.Array) -> "Conv":
        return dataclasses.replace(self, arrays=self.arrays | arrays)

    def with_labels(self, regions: Any, out_regions: Any, pad_label: Any) -> "Conv":
        def arrange(name: str, value: Any, spatial: Shape) -> Labels:
            labels = as_labels(name, value)
            return self.layout.arrange_labels(name, labels, self.batch, spatial)

        window, pad_label = self.spec.window, parse_pad_label(pad_label)
        if regions is None:
            if out_regions is not None:
                raise ValueError(
                    "out_regions needs regions: with regions=None there are no labels."
                )
            return self
        grids = (window.in_shape, window.out_shape)[:: -1 if self.transposed else 1]
        ins = arrange("regions", regions, grids[0])
        if out_regions is None:
            outs = propagate(ins, window)
            is_pointwise = window.taps == 1 and set(window.padding) == {(0, 0)}
            if is_pointwise and pad_label is None and not self.transposed:
                return self  # the one tap reads the pixel that gives the output its label
        else:
            outs = arrange("out_regions", out_regions, grids[1])
        regions, out_regions, pad_label = unify(ins, outs, pad_label)
        labelled = self.with_spec(pad_label=pad_label)
        return labelled.with_arrays(regions=regions, out_regions=out_regions)

    def with_mask(self, mask: Any) -> "Conv":
        """A mask is a labelling: all inputs have label 0, and masked outputs the pad label."""
        window, mask = self.spec.window, as_mask(mask)
        ins = self.layout.caller_spatial("x", window.in_shape)
        outs = self.layout.caller_spatial("y", window.out_shape)
        if ins != outs and mask.shape[-window.rank :] == ins:
            raise ValueError(
                f"mask has shape {mask.shape}, which fits the input, but it selects outputs, whose "
                f"spatial shape is {outs}. propagate_mask carries a mask from inputs to outputs."
            )
        hidden = self.layout.arrange_labels("mask", mask == 0, self.batch, window.out_shape)
        regions = jnp.zeros((1,) * len(self.batch) + window.in_shape, jnp.int32)
        labelled = self.with_spec(pad_label=1, whole_windows=True)
        return labelled.with_arrays(regions=regions, out_regions=jnp.asarray(hidden, jnp.int32))

    def with_pool(
        self, pool: str, window: IntsLike, strides: IntsLike | None, padding: PaddingLike
    ) -> "Conv":
        parsed = parse_pool(self.spec.window.out_shape, pool, window, strides, padding)
        for axis, names in enumerate(self.spec.mesh_axes):
            if names and not parsed.stays_in_shards(axis):
                raise ValueError(
                    f"spatial_axis_names splits spatial axis {axis}, and the pool's windows must "
                    f"stay within a shard: pool_window={window!r} must fit in the strides, which "
                    f"must divide the shard's {parsed.window.in_shape[axis]} outputs, with no "
                    "padding before them."
                )
        return self.with_spec(pool=parsed)

    def with_scales(self, x_scale: Any, kernel_scale: Any, out_scale: Any) -> "Conv":
        _, groups, outs = channels(self.arrays)
        count = groups * outs
        scales = parse_scales(x_scale, kernel_scale, out_scale, count)
        shape = (1,) * len(self.batch) + (groups, outs)
        arrays = {role: jnp.broadcast_to(s, (count,)).reshape(shape) for role, s in scales.items()}
        return self.with_arrays(**arrays)


def parse_scales(x_scale: Any, kernel_scale: Any, out_scale: Any, count: int) -> dict[str, Any]:
    factors = as_scale("x_scale", x_scale), as_scale("kernel_scale", kernel_scale, count)
    with np.errstate(over="ignore", under="ignore"):
        product = factors[0] * factors[1]
    return {
        "scale": as_scale("x_scale * kernel_scale", product, count),
        "out_scale": as_scale("out_scale", out_scale),
    }


def _check_layout(x: Shape, kernel: Shape, groups: int) -> None:
    """Names the cause where channels do not fit the default layout, but fit a common other one."""
    rank = len(kernel) - 2
    spatial = ("W", "HW", "DHW")[rank - 1]
    ins = {f"N{spatial}C": x[-1], f"NC{spatial}": x[-1 - rank]}
    per_group = {f"{spatial}IO": kernel[-2], f"OI{spatial}": kernel[1]}
    fitting = [(a, b) for b in per_group for a in ins if ins[a] == groups * per_group[b]]
    if fitting and x[-1] != groups * kernel[-2]:
        lhs, rhs = fitting[0]
        hint = (
            f" For a depthwise kernel pass feature_group_count={x[-1]}." if kernel[-2] == 1 else ""
        )
        raise ValueError(
            f"x has shape {x} and kernel has shape {kernel}, whose channels do not fit the default "
            f"layouts, N{spatial}C and {spatial}IO, with feature_group_count={groups}. If they are "
            f"{lhs} and {rhs}, pass dimension_numbers={(lhs, rhs, lhs)}.{hint}"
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
    if "bias" in values:
        check_shape("bias", values["bias"], (outs,), "one per output channel")


def float_values(
    x: ArrayInput,
    kernel: ArrayInput,
    bias: ArrayInput | None,
    residual: ArrayInput | None,
    dtype: DTypeLike | None = None,
) -> dict[str, jax.Array]:
    """All have one type, but beside a half ``dtype``, wider parameters become float32."""
    optional = {name: v for name, v in (("bias", bias), ("residual", residual)) if v is not None}
    given = {"x": x, "kernel": kernel} | optional
    if dtype is None:
        return as_values(given)
    dtype, arrays = parse_value_type(dtype), {n: as_numbers(n, v) for n, v in given.items()}
    for name, array in arrays.items():
        if not (is_real(array.dtype) or array.dtype == bool):
            raise TypeError(f"{name} is {array.dtype}, which cannot be cast to dtype={dtype.name}.")
    parameters = parameter_type(dtype, (arrays[name] for name in PARAMETERS if name in arrays))
    return {
        name: lax.convert_element_type(array, parameters if name in PARAMETERS else dtype)
        for name, array in arrays.items()
    }


def int8_values(x: ArrayInput, kernel: ArrayInput, bias: ArrayInput | None) -> dict[str, jax.Array]:
    values = {"x": as_integers("x", x, "int8"), "kernel": as_integers("kernel", kernel, "int8")}
    return values if bias is None else values | {"bias": as_integers("bias", bias, "int32")}


def parse_conv(
    values: dict[str, jax.Array],
    activation: Activation,
    strides: IntsLike,
    padding: PaddingLike,
    padding_mode: PaddingMode,
    kernel_dilation: IntsLike | None,
    feature_group_count: int,
    dimension_numbers: DimensionNumbers,
    precision: lax.PrecisionLike,
    implementation: str | ForcedFamily | None,
    spatial_axis_names: AxisNames = None,
    transpose_kernel: bool | None = None,
) -> Conv:
    """``transpose_kernel`` is None unless the convolution is a transposed one."""
    activation = parse_activation(activation)
    check_implementation(implementation)
    layout = parse_layout(values["x"].shape, values["kernel"].shape, dimension_numbers)
    groups = parse_int("feature_group_count", feature_group_count)
    if transpose_kernel:
        values = values | {"kernel": untransposed(values["kernel"], values["x"], layout, groups)}
    if dimension_numbers is None:
        _check_layout(values["x"].shape, values["kernel"].shape, groups)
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
    geometry = spatial, window_shape, strides, padding, kernel_dilation
    if transpose_kernel is None:
        window = with_modes(parse_window(*geometry), padding, padding_mode)
    else:
        window = parse_transposed_window(*geometry, transpose_kernel)
        window = with_modes(window, padding, padding_mode)
        check_transposed_modes(window)
    if "residual" in values:
        grid = window.out_shape if transpose_kernel is None else window.in_shape
        wanted = layout.caller_shape((*batch, *grid, outs))
        check_shape("residual", values["residual"], wanted, "that of the output")
        arrays["residual"] = values["residual"].transpose(layout.y)
    if "bias" in values:
        arrays["bias"] = values["bias"]

    for role, array in arrays.items():
        shared = (1,) * len(batch) if role in ("kernel", "bias") else ()
        arrays[role] = array.reshape(*shared, *array.shape[:-1], groups, array.shape[-1] // groups)
    spec = Spec(
        window, None, activation, parse_precision(precision), implementation,
        wide_gradients=arrays["kernel"].dtype != arrays["x"].dtype,
        mesh_axes=parse_mesh_axes(window, spatial_axis_names),
    )  # fmt: skip
    return Conv(spec, arrays, layout, batch, transposed=transpose_kernel is not None)
