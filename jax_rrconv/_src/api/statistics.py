"""Sums, means and norms within regions."""

import dataclasses
import numbers
from typing import Any

import jax
import jax.numpy as jnp

from jax_rrconv._src.arguments.checks import (
    Activation,
    ArrayInput,
    as_numbers,
    as_values,
    check_implementation,
    holds,
    is_real,
    parse_activation,
    parse_flag,
)
from jax_rrconv._src.arguments.explicit_meshes import Arguments
from jax_rrconv._src.arguments.labels import as_labels
from jax_rrconv._src.arguments.public import public
from jax_rrconv._src.arguments.statistics import (
    broadcast_spec,
    check_range,
    norm_spec,
    parse_axes,
    parse_count,
    parse_regions,
    reduced_spec,
)
from jax_rrconv._src.core.primitives import bind_by_role
from jax_rrconv._src.core.region_norm import norm_p
from jax_rrconv._src.core.spec import accumulator
from jax_rrconv._src.core.statistics import Statistic, broadcast, reduce

_REDUCTIONS = ("sum", "mean", "max", "min")


def _check_labels(given: Arguments) -> None:
    count = given["values"].shape[-2] if "values" in given else given["num_regions"]
    check_range(given["regions"], count, given.get("pad_label"))


def _parse(
    x: Any, regions: Any, num_regions: Any, pad_label: Any, batch_rank: Any, channel_axis: Any,
    implementation: Any,
) -> tuple[Statistic, jax.Array, jax.Array, int]:  # fmt: skip
    """The call, x with its channels last or first, the labels, and where the channels were."""
    check_implementation(implementation)
    x, count = as_values({"x": x})["x"], parse_count("num_regions", num_regions)
    batch, axis = parse_axes(x.ndim, batch_rank, channel_axis, f"x has shape {x.shape}")
    op = Statistic(count, x.ndim - 1 - batch, x.dtype, implementation, axis == batch)
    labels = parse_regions(regions, x.shape[:axis] + x.shape[axis + 1 :], op.rank, count, pad_label)
    return op, jnp.moveaxis(x, axis, op.channel_axis), labels, axis


@public(reduced_spec, check_values=_check_labels)
def region_reduce(
    x: ArrayInput,
    regions: ArrayInput,
    num_regions: int,
    *,
    reduction: str = "sum",
    pad_label: int | None = None,
    batch_rank: int = 1,
    channel_axis: int = -1,
    implementation: str | None = None,
) -> jax.Array:
    """The sum, mean, maximum or minimum of each region, for each channel.

    Changing one region's values, even to NaN, changes no other region's result or gradient. Half
    types accumulate in float32. An empty region gives 0, and ties share the gradient.

    Args:
        x: ``(*batch, *spatial, channels)``, with 1 to 3 spatial axes.
        regions: Integer or bool labels, ``(*batch, *spatial)``, or ``spatial`` to share them across
            the batch. A negative label belongs to no region. One of ``num_regions`` or more is an
            error where the labels are known, and otherwise also belongs to none.
        num_regions: The number of regions in each example. It is static.
        reduction: ``"sum"``, ``"mean"``, ``"max"`` or ``"min"``.
        pad_label: A further static label that belongs to no region.
        batch_rank: The number of batch axes, which may be 0.
        channel_axis: The axis of ``x`` that has the channels, such as 1 for channels-first.
        implementation: As in `region_conv`.

    Returns:
        ``(*batch, num_regions, channels)``, in the type of ``x``.
    """
    if not (isinstance(reduction, str) and reduction in _REDUCTIONS):
        raise ValueError(
            f"reduction={reduction!r} must be one of {', '.join(map(repr, _REDUCTIONS))}."
        )
    op, x, labels, _ = _parse(
        x, regions, num_regions, pad_label, batch_rank, channel_axis, implementation
    )
    result, sizes = reduce(op, x, labels, reduction)
    if reduction in ("max", "min"):
        result = jnp.where(sizes[..., None] > 0, result, 0)
    return result.astype(x.dtype)


@public(broadcast_spec, "values", check_values=_check_labels)
def region_broadcast(
    values: ArrayInput,
    regions: ArrayInput,
    *,
    pad_label: int | None = None,
    channel_axis: int = -1,
    implementation: str | None = None,
) -> jax.Array:
    """Gives each position its region's row of ``values``, or 0 if it has no region.

    This is the transpose of `region_reduce`'s sum, whose other arguments it has. By default it
    mostly runs as XLA's gather, which fuses into the operations that use the result.

    Args:
        values: ``(*batch, num_regions, channels)``.
        regions: ``(*batch, *spatial)``, with 1 to 3 spatial axes.
        channel_axis: The axis of the result that gets the channels.

    Returns:
        ``(*batch, *spatial, channels)``, in the type of ``values``.
    """
    check_implementation(implementation)
    values, labels = as_values({"values": values})["values"], as_labels("regions", regions)
    batch = values.shape[:-2]
    if values.ndim < 2 or labels.shape[: len(batch)] != batch or values.shape[-2] == 0:
        raise ValueError(
            f"values has shape {values.shape} and regions {labels.shape}; they must be "
            "(*batch, num_regions, channels) and (*batch, *spatial), with at least one region."
        )
    _, axis = parse_axes(
        labels.ndim + 1, len(batch), channel_axis, f"regions has shape {labels.shape}"
    )
    rank, is_first = labels.ndim - len(batch), axis == len(batch)
    op = Statistic(values.shape[-2], rank, values.dtype, implementation, is_first)
    labels = parse_regions(labels, labels.shape, op.rank, op.count, pad_label)
    result = broadcast(op, values.astype(accumulator(op.dtype)), labels)
    return jnp.moveaxis(result, op.channel_axis, axis)


def _operand(name: str, value: Any, shape: tuple[int, ...]) -> jax.Array:
    array = as_numbers(name, value)
    if not is_real(array.dtype):
        raise TypeError(f"{name} must hold real numbers; got {array.dtype}.")
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}; it must be {shape}.")
    return array


@public(norm_spec, "scale", check_values=_check_labels)
def region_norm(
    x: ArrayInput,
    regions: ArrayInput,
    num_regions: int,
    *,
    groups: int,
    scale: ArrayInput | None = None,
    bias: ArrayInput | None = None,
    epsilon: float = 1e-6,
    center: bool = True,
    residual: ArrayInput | None = None,
    activation: Activation = None,
    pad_label: int | None = None,
    batch_rank: int = 1,
    channel_axis: int = -1,
    implementation: str | None = None,
) -> jax.Array:
    """Group norm, with the statistics of each region alone::

        y = activation(scale * (x - mean) / sqrt(variance + epsilon) + bias + residual)

    The variance stays accurate when the mean is far larger than the spread. A position in no region
    gives 0, and nothing there reaches a gradient. The other arguments are those of `region_reduce`.

    Args:
        groups: The runs of channels that share statistics. As many as channels is instance norm.
        scale: ``(channels,)``. It may be float32 beside a half type, as may ``bias``.
        bias: ``(channels,)``.
        epsilon: A static number, at least 0.
        center: False leaves the mean out, as RMS norm does.
        residual: It has the shape of ``x``.
        activation: As in `region_conv`.

    Returns:
        An array with the shape and type of ``x``.
    """
    op, x, labels, axis = _parse(
        x, regions, num_regions, pad_label, batch_rank, channel_axis, implementation
    )
    channels, groups = x.shape[op.channel_axis], parse_count("groups", groups)
    if channels % groups:
        raise ValueError(f"groups={groups} must divide the {channels} channels of x.")
    if not (isinstance(epsilon, numbers.Real) and float(epsilon) >= 0):
        raise ValueError(
            f"epsilon={epsilon!r} must be a number, at least 0 and known while tracing."
        )
    arrays, wide = {"x": x}, accumulator(x.dtype)
    if residual is not None:
        shape = (*labels.shape[:axis], channels, *labels.shape[axis:])
        residual = jnp.moveaxis(_operand("residual", residual, shape), axis, op.channel_axis)
        dtype = x.dtype if holds(x.dtype, residual.dtype) else wide
        arrays = {"x": x.astype(dtype), "residual": residual.astype(dtype)}
    for name, value in ("scale", scale), ("bias", bias):
        if value is not None:
            arrays[name] = _operand(name, value, (channels,)).astype(wide)
    op = dataclasses.replace(
        op,
        dtype=arrays["x"].dtype,
        group_channels=max(channels // groups, 1),
        epsilon=float(epsilon),
        center=parse_flag("center", center),
        activation=parse_activation(activation),
    )
    y, _ = bind_by_role(norm_p, op, arrays | {"regions": labels})
    return jnp.moveaxis(y.astype(x.dtype), op.channel_axis, axis)


def group_norm_layer(
    layer: Any, x: ArrayInput, regions: ArrayInput, num_regions: int, scale: Any, bias: Any
) -> jax.Array:
    """The call of a layer with the fields of Flax's ``GroupNorm``."""
    name, x = type(layer).__name__, as_numbers("x", x)
    if layer.reduction_axes is not None or layer.axis_name is not None:
        raise ValueError(f"{name} reduces over regions, and takes no reduction_axes or axis_name.")
    groups, size = layer.num_groups, layer.group_size
    if groups is None and not (size and size > 0 and x.shape[-1] % size == 0):
        raise ValueError(f"{name}: group_size={size} must divide the {x.shape[-1]} channels of x.")
    given = (array for array in (x, scale, bias) if array is not None)
    dtype = layer.dtype or jnp.result_type(*given, float)
    y = region_norm(
        x.astype(jnp.promote_types(x.dtype, dtype)), regions, num_regions,
        groups=x.shape[-1] // size if groups is None else groups, scale=scale, bias=bias,
        epsilon=layer.epsilon, activation=layer.activation, pad_label=layer.pad_label,
    )  # fmt: skip
    return y.astype(dtype)
