"""How the result of a convolution is sharded over Explicit mesh axes."""

import numpy as np
from jax.sharding import AbstractMesh, PartitionSpec

from jax_rrconv._src.arguments.checks import as_array, parse_flag
from jax_rrconv._src.arguments.explicit_meshes import (
    Arguments,
    Entry,
    entries,
    first_free,
    on_explicit_meshes,
)
from jax_rrconv._src.arguments.geometry import parse_int
from jax_rrconv._src.arguments.layout import Layout, parse_layout

_LABELS = ("regions", "out_regions", "mask")
_SCALARS = ("x_scale", "kernel_scale", "out_scale", "empty_value")
CONV_ARRAYS = ("x", "kernel", "bias", "residual", *_SCALARS, *_LABELS)


def _layout_of(arguments: Arguments) -> Layout:
    x, kernel = (as_array(name, arguments[name], "numbers").shape for name in ("x", "kernel"))
    return parse_layout(x, kernel, arguments.get("dimension_numbers"))


def conv_spec(mesh: AbstractMesh, arguments: Arguments) -> PartitionSpec:
    """The batch axes and whole groups are split as in the first operand that splits them."""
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
    groups = parse_int("feature_group_count", arguments["feature_group_count"])
    channels = first_free(mesh, [operand[-1] for operand in values + weights], spec, groups)
    spec += [None] * layout.rank + [channels]
    return PartitionSpec(*(spec[axis] for axis in np.argsort(layout.y)))


def _partial_specs(mesh: AbstractMesh, arguments: Arguments) -> tuple[PartitionSpec, PartitionSpec]:
    """The new mask is split along the batch as the result is."""
    y, layout = conv_spec(mesh, arguments), _layout_of(arguments)
    return y, PartitionSpec(*(y[axis] for axis in layout.y[: -1 - layout.rank]))


def _matmul_spec(_: AbstractMesh, arguments: Arguments) -> PartitionSpec:
    a = entries(arguments["a"])
    rows = int(parse_flag("transpose_a", arguments["transpose_a"]))
    return PartitionSpec(*a[rows : rows + 1])


sharded_conv = on_explicit_meshes(conv_spec, *CONV_ARRAYS)
sharded_partial_conv = on_explicit_meshes(_partial_specs, *CONV_ARRAYS)
sharded_matmul = on_explicit_meshes(_matmul_spec, "a", "b")
