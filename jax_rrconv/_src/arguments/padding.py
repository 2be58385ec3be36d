"""What lies in the padding: nothing, copies of the input, or the neighbouring shards."""

import dataclasses
from collections.abc import Sequence

import jax

from jax_rrconv._src.arguments.geometry import COPY_MODES, PaddingLike, per_axis
from jax_rrconv._src.core.padding import MeshAxes
from jax_rrconv._src.core.window import Window

PaddingMode = str | Sequence[str]
AxisNames = str | Sequence[str | Sequence[str] | None] | None

_MODES = ("zeros", "wrap", "reflect", "symmetric", "edge")


def with_modes(window: Window, padding: PaddingLike, padding_mode: PaddingMode) -> Window:
    modes = per_axis("padding_mode", padding_mode, window.rank, "string")
    if not all(isinstance(mode, str) and mode in _MODES for mode in modes):
        raise ValueError(
            f"padding_mode={padding_mode!r} must be one of {', '.join(map(repr, _MODES))}, or one "
            "of them for each spatial axis."
        )
    if isinstance(padding, str) and (implied := COPY_MODES.get(padding.upper())):
        if set(modes) not in ({"zeros"}, {implied}):
            raise ValueError(
                f"padding={padding!r} means padding_mode={implied!r}, which contradicts "
                f"padding_mode={padding_mode!r}. Give the amounts instead, such as padding='SAME'."
            )
        modes = [implied] * window.rank
    # A negative amount crops, whatever the mode.
    copies = [m != "zeros" and max(pair) > 0 for m, pair in zip(modes, window.padding, strict=True)]
    if any(size == 0 and copied for size, copied in zip(window.in_shape, copies, strict=True)):
        raise ValueError(
            f"padding_mode={padding_mode!r} cannot pad an empty spatial shape {window.in_shape}."
        )
    return dataclasses.replace(window, modes=tuple(map(str, modes))) if any(copies) else window


def parse_mesh_axes(window: Window, spatial_axis_names: AxisNames) -> tuple[MeshAxes, ...]:
    """``window`` lies over one shard."""
    if spatial_axis_names is None:
        return ()
    given = f"spatial_axis_names={spatial_axis_names!r}"
    entries = [spatial_axis_names] if isinstance(spatial_axis_names, str) else spatial_axis_names
    if not isinstance(entries, Sequence) or len(entries) != window.rank:
        raise ValueError(
            f"{given} must have one entry for each of the {window.rank} spatial axes: the name of "
            "a mesh axis, a tuple of names, or None."
        )
    mesh_axes = tuple(
        () if entry is None else tuple(entry) if isinstance(entry, tuple | list) else (entry,)
        for entry in entries
    )
    names, manual = sum(mesh_axes, ()), jax.sharding.get_abstract_mesh().manual_axes
    if not all(name in manual for name in names) or len(set(names)) < len(names):
        raise ValueError(
            f"{given} must name different manual axes of an enclosing shard_map, which are "
            f"{manual}. Outside shard_map leave it out: halos are exchanged without it."
        )
    for axis in range(window.rank):
        if mesh_axes[axis] and not window.lines_up(axis):
            raise ValueError(
                f"{given} splits spatial axis {axis}, so each shard must give one output for each "
                f"stride. With {window.in_shape[axis]} positions, stride {window.strides[axis]} "
                f"and padding {window.padding[axis]} it gives {window.out_shape[axis]}. Use SAME "
                "or CAUSAL padding, and shards that the stride divides."
            )
    return mesh_axes
