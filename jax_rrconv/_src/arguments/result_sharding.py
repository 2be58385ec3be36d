"""How the result of a convolution is sharded over Explicit mesh axes."""

from typing import Any

import numpy as np
from jax.sharding import AbstractMesh, PartitionSpec

from jax_rrconv._src.arguments.checks import as_array, parse_flag
from jax_rrconv._src.arguments.explicit_meshes import Arguments, Entry, entries, first_free
from jax_rrconv._src.arguments.geometry import (
    parse_int,
    parse_pool,
    parse_window,
    parse_window_over,
)
from jax_rrconv._src.arguments.layout import Layout, parse_layout, parse_pool_layout
from jax_rrconv._src.arguments.mixer import count_channels, parse_parts
from jax_rrconv._src.arguments.stream import parse_stream
from jax_rrconv._src.arguments.transposed import parse_transposed_window
from jax_rrconv._src.core.mixer import PER_TOKEN
from jax_rrconv._src.core.spec import Shape

_LABELS = ("regions", "out_regions", "mask")
_MIXER = (*PER_TOKEN, "kernel", "token_kernel", "bias")


def _shape_of(arguments: Arguments, name: str) -> Shape:
    return as_array(name, arguments[name], "numbers").shape


def _layout_of(arguments: Arguments) -> Layout:
    x, numbers = _shape_of(arguments, "x"), arguments.get("dimension_numbers")
    if "kernel" not in arguments:
        return parse_pool_layout(x, arguments["pool_window"], numbers)
    return parse_layout(x, _shape_of(arguments, "kernel"), numbers)


def _geometry(arguments: Arguments) -> tuple[Any, ...]:
    return arguments["strides"], arguments["padding"], arguments["kernel_dilation"]


def _out_shape(arguments: Arguments, layout: Layout) -> Shape:
    x = _shape_of(arguments, "x")
    shape = tuple(x[axis] for axis in layout.x[-1 - layout.rank : -1])
    if "kernel" in arguments:
        window = [_shape_of(arguments, "kernel")[axis] for axis in layout.kernel[:-2]]
        if "state" in arguments:
            names = "strides", "padding", "padding_mode", "kernel_dilation", "transpose"
            stream = parse_stream(shape[1:], window, *(arguments[name] for name in names))
            return stream.out_shape(shape[0])
        if "transpose_kernel" in arguments:
            return parse_transposed_window(shape, window, *_geometry(arguments)).in_shape
        shape = parse_window(shape, window, *_geometry(arguments)).out_shape
    if "pool" in arguments:
        options = (arguments[f"pool{end}"] for end in ("", "_window", "_strides", "_padding"))
        shape = parse_pool(shape, *options).window.out_shape
    return shape


def conv_spec(mesh: AbstractMesh, arguments: Arguments) -> PartitionSpec:
    """Each axis is split as in the first operand that splits it; channels, by whole groups."""
    layout = _layout_of(arguments)
    batch_rank = len(layout.x) - 1 - layout.rank

    def ordered(name: str, order: tuple[int, ...]) -> list[Entry]:
        given = entries(arguments.get(name))
        return [given[axis] if len(given) == len(order) else None for axis in order]

    values = [ordered("x", layout.x), ordered("residual", layout.y)]
    labels = [ordered(name, tuple(range(len(layout.x) - 1))) for name in _LABELS]
    weights = [ordered("kernel", layout.kernel), ordered("bias", (0,))]
    spec: list[Entry] = []
    for axis in range(batch_rank):
        spec.append(first_free(mesh, [operand[axis] for operand in values + labels], spec))
    for axis, size in enumerate(_out_shape(arguments, layout), batch_rank):
        spec.append(first_free(mesh, [operand[axis] for operand in values], spec, size))
    # A pool keeps every channel apart.
    channels = _shape_of(arguments, "x")[layout.x[-1]]
    groups = parse_int("feature_group_count", arguments.get("feature_group_count", channels))
    spec.append(first_free(mesh, [operand[-1] for operand in values + weights], spec, groups))
    return PartitionSpec(*(spec[axis] for axis in np.argsort(layout.y)))


def partial_specs(mesh: AbstractMesh, arguments: Arguments) -> tuple[PartitionSpec, PartitionSpec]:
    """The new mask is split as the result is."""
    y, layout = conv_spec(mesh, arguments), _layout_of(arguments)
    batch, spatial = layout.y[: -1 - layout.rank], layout.y[-1 - layout.rank : -1]
    return y, PartitionSpec(*(y[axis] for axis in (*batch, *sorted(spatial))))


def propagated_spec(mesh: AbstractMesh, arguments: Arguments) -> PartitionSpec:
    name = "mask" if "mask" in arguments else "regions"
    shape, given = _shape_of(arguments, name), entries(arguments[name])
    window = parse_window_over(name, shape, arguments["kernel_size"], *_geometry(arguments))
    spatial = zip(given[-window.rank :], window.out_shape, strict=False)
    return PartitionSpec(
        *given[: -window.rank], *(first_free(mesh, [e], [], n) for e, n in spatial)
    )


def mixer_spec(mesh: AbstractMesh, arguments: Arguments) -> Any:
    """The tokens are split as in x, and whole heads as in the first operand that splits them."""
    x = _shape_of(arguments, "x")
    tokens = list(entries(arguments["x"])[:-1] or [None] * (len(x) - 1))
    offers = list(sum((entries(arguments.get(name))[-1:] for name in ("pool", *_MIXER)), ()))
    channels = count_channels(x[-1] if x else 0, arguments["channels"])
    parts = parse_parts(arguments["split"], arguments["l2_norm"], 0, channels, np.dtype("float32"))
    specs = tuple(
        PartitionSpec(*tokens, first_free(mesh, offers, tokens, size // (head or 1)))
        for size, head in zip(parts.sizes(channels), parts.heads, strict=True)
    )
    return specs[0] if arguments["split"] is None else specs


def update_specs(mesh: AbstractMesh, arguments: Arguments) -> tuple[Any, PartitionSpec]:
    return mixer_spec(mesh, arguments), PartitionSpec(*entries(arguments["pool"]))


def matmul_spec(_: AbstractMesh, arguments: Arguments) -> PartitionSpec:
    a = entries(arguments["a"])
    rows = int(parse_flag("transpose_a", arguments["transpose_a"]))
    return PartitionSpec(*a[rows : rows + 1])
