"""The arguments of statistics within regions, checked and brought to one layout."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, PartitionSpec

from jax_rrconv._src.arguments.checks import as_array, as_indices, known_values
from jax_rrconv._src.arguments.explicit_meshes import Arguments, entries, first_free
from jax_rrconv._src.arguments.geometry import parse_int
from jax_rrconv._src.arguments.labels import as_labels, parse_pad_label
from jax_rrconv._src.core.spec import Shape


def parse_count(name: str, value: Any) -> int:
    if not 0 < (count := parse_int(name, value)) < 2**30:
        raise ValueError(f"{name}={count} must be from 1 to 2^30.")
    return count


def parse_axes(ndim: int, batch_rank: Any, channel_axis: Any, subject: str) -> tuple[int, int]:
    """The number of batch axes, and the place of the channels in an array with ``ndim`` axes."""
    batch, axis = parse_int("batch_rank", batch_rank), parse_int("channel_axis", channel_axis)
    if not (batch >= 0 and 1 <= ndim - 1 - batch <= 3):
        raise ValueError(
            f"{subject}, which with {batch} batch axes leaves {ndim - 1 - batch} spatial axes; "
            "there must be 1 to 3."
        )
    if not -ndim <= axis < ndim or axis % ndim < batch:
        raise ValueError(f"channel_axis={axis} must be an axis after the batch axes; {subject}.")
    return batch, axis % ndim


def check_range(regions: Any, count: int, pad_label: Any) -> None:
    """Traced labels cannot be checked."""
    labels, pad = known_values(regions), parse_pad_label(pad_label)
    if labels is None:
        return
    beyond = labels[labels >= count]
    if pad is not None:
        beyond = beyond[beyond != pad]
    if beyond.size:
        raise ValueError(
            f"regions has the label {beyond.max()}; with {count} regions, labels must be below "
            f"{count}. A negative label or pad_label marks a position in no region."
        )


def parse_regions(regions: Any, shape: Shape, rank: int, count: int, pad_label: Any) -> jax.Array:
    """As int32 of this shape, with -1 for the pad label."""
    labels, pad = as_labels("regions", regions), parse_pad_label(pad_label)
    if labels.shape not in (shape, shape[-rank:]):
        raise ValueError(
            f"regions has shape {labels.shape}; pass one label per position, with no channel axis: "
            f"{shape}, or {shape[-rank:]} to share them across the batch."
        )
    check_range(labels, count, pad)
    indices = as_indices("regions", labels.astype("uint8") if labels.dtype == bool else labels)
    # Any other pad label already belongs to no region.
    if pad is not None and 0 <= pad < count:
        indices = jnp.where(indices == pad, -1, indices)
    return jnp.broadcast_to(indices, shape)


def reduced_spec(mesh: AbstractMesh, arguments: Arguments) -> PartitionSpec:
    shape = as_array("x", arguments["x"], "numbers").shape
    options = arguments["batch_rank"], arguments["channel_axis"]
    batch, axis = parse_axes(len(shape), *options, f"x has shape {shape}")
    x = entries(arguments["x"]) or (None,) * len(shape)
    return PartitionSpec(*x[:batch], None, x[axis])


def broadcast_spec(mesh: AbstractMesh, arguments: Arguments) -> PartitionSpec:
    ndim = as_labels("regions", arguments["regions"]).ndim
    values = entries(arguments["values"]) or (None,) * (ndim + 1)
    spec = list(entries(arguments["regions"]) or (None,) * ndim)
    for axis, entry in enumerate(values[: min(len(values) - 2, ndim - 1)]):
        spec[axis] = spec[axis] or first_free(mesh, [entry], spec)
    axis = parse_int("channel_axis", arguments["channel_axis"]) % (ndim + 1)
    spec.insert(axis, first_free(mesh, [values[-1]], spec))
    return PartitionSpec(*spec)


def norm_spec(_: AbstractMesh, arguments: Arguments) -> PartitionSpec:
    return PartitionSpec(*entries(arguments["x"]))
